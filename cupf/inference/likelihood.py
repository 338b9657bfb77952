"""The filters that one worker runs for a fit, and the cutting and joining of their arrays."""

import functools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from cupf.device.arrays import device_name
from cupf.device.cuda import choose
from cupf.engines.base import Cloud, Engine, Records, Span
from cupf.filtering.compiled import make_engine
from cupf.filtering.matching import trace_series
from cupf.inference.problem import JUDGING, Problem
from cupf.ir.program import Program
from cupf.layout import Shape
from cupf.parallel import cut, run_tasks
from cupf.tracer.signature import Moving

# Why fitted values give a NaN where the model's own do not.
NAN_CAUSES = (
    "Each fitted value moves freely within its range: round one that must be whole in the model, and build a "
    "covariance or a set of probabilities from free values."
)


class Estimates(NamedTuple):
    """Of each filter's likelihood."""

    log_likelihood: np.ndarray  # -inf if no particle fitted, or if `nan_at` is a step
    nan_at: np.ndarray  # the first step with a NaN that makes the estimate void, else -1
    failed_at: np.ndarray  # the step at which no particle fitted, else -1


class _Prepared(NamedTuple):
    program: Program
    engine: Engine
    spans: list[Span]
    device_index: int | None


@dataclass(eq=False)
class Share:
    """Some of a fit's filters. It traces the model and makes its engine once, in whichever process runs it."""

    problem: Problem
    filters: slice
    varied: tuple[tuple[str, Shape], ...]
    moving: tuple[Moving, ...] = ()

    @functools.cached_property
    def prepared(self) -> _Prepared:
        problem, index = self.problem, choose(self.problem.device)
        program, series = trace_series(problem.model, problem.series, self.varied, self.moving)
        # The engine always drops NaN particles, so that one filter's NaN leaves the others' results whole.
        settings = replace(
            problem.settings, n_filters=self.filters.stop - self.filters.start, first_filter=self.filters.start,
            drop_nan=True, moments=int(bool(self.moving)),
        )  # fmt: skip
        engine = make_engine(program, settings, index)
        longest, n_steps = engine.longest_span(series.most_substeps(program)), len(series)
        spans = [series.span(program, start, min(start + longest, n_steps)) for start in range(0, n_steps, longest)]
        return _Prepared(program, engine, spans, index)

    def run(
        self, values: dict[str, np.ndarray], key: int, cloud: Cloud | None = None
    ) -> tuple[Cloud, Records, np.ndarray, np.ndarray]:
        """Filters the series, restarting `cloud` if there is one, which is then given up.

        Returns the cloud, the last span's records, and each filter's count of NaN particles and first step with one.
        """
        program, engine, spans, _ = self.prepared
        constants, restarting = program.constants(values), cloud is not None
        lost, nan_at = np.zeros(self.filters.stop - self.filters.start, np.int64), np.array(-1)
        for span in spans:
            first = span.first_step
            if restarting:  # numbered from 1, since a cloud is never resampled before step 0
                span = span._replace(first_step=first + 1, restart=first == 0)
            cloud, records = engine.filter(cloud, span, constants, key, True)
            assert records.dropped is not None
            if records.dropped.max():
                newly = records.dropped.sum(axis=1)
                nan_at = np.where((lost == 0) & (newly > 0), first + (records.dropped > 0).argmax(axis=1), nan_at)
                lost += newly
        assert cloud is not None
        return cloud, records, lost, np.broadcast_to(nan_at, lost.shape)

    def estimate(self, values: dict[str, np.ndarray], key: int) -> Estimates:
        cloud, _, _, nan_at = self.run(values, key)
        if self.problem.settings.drop_nan:
            nan_at = np.where(cloud.failed_at >= 0, nan_at, -1)
        return Estimates(np.where(nan_at < 0, cloud.log_likelihood, -np.inf), nan_at, cloud.failed_at)

    def replicate(self, values: dict[str, np.ndarray], count: int, iteration: int) -> np.ndarray:
        """(filters, count) independent log-likelihoods."""
        keys = [self.problem.key(JUDGING, iteration, k) for k in range(count)]
        return np.column_stack([self.estimate(values, key).log_likelihood for key in keys])


def share_out(
    problem: Problem, executor: Any, values: dict[str, np.ndarray], moving: tuple[Moving, ...] = ()
) -> list[Share]:
    """A share for each worker, for attributes shaped like `values`, which have a leading axis of filters."""
    varied = tuple((name, each.shape[1:]) for name, each in values.items())
    return [Share(problem, filters, varied, moving) for filters in cut(problem.settings.n_filters, executor)]


def on_shares(executor: Any, shares: list[Share], method: Any, values: dict[str, np.ndarray], *rest: Any) -> list[Any]:
    """What a method of Share gives for each of them, with its own rows of `values`."""
    return list(run_tasks(executor, method, [(share, rows_of(values, share.filters), *rest) for share in shares]))


def device_used(problem: Problem, executor: Any) -> str:
    """That of one of the workers."""
    return device_name(problem.device, next(run_tasks(executor, choose, [(problem.device,)])))


def rows_of(arrays: Any, rows: Any) -> Any:
    """Those rows of every array in a dict or a named tuple."""
    if isinstance(arrays, dict):
        return {name: array[rows] for name, array in arrays.items()}
    return arrays._make(array[rows] for array in arrays)


def joined(parts: Any, axis: int = 0) -> Any:
    """Named tuples of arrays as one."""
    parts = list(parts)
    return parts[0] if len(parts) == 1 else parts[0]._make(np.concatenate(x, axis) for x in zip(*parts, strict=True))
