"""The filters that one worker runs for a fit, and the cutting and joining of their arrays."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from cupf.data.series import Series
from cupf.device.cuda import choose
from cupf.engines.base import FilterState, StepResults, rows_of
from cupf.filtering.compiled import CompiledFilter
from cupf.filtering.matching import trace_series
from cupf.inference.problem import Problem
from cupf.ir.program import Program, Varied
from cupf.parallel import run_tasks, shard_batch
from cupf.seeds import EVALUATING

# Why fitted values give a NaN where the model's own do not.
NAN_CAUSES = (
    "Each fitted value moves freely within its range: round one that must be whole in the model, and build a "
    "covariance or a set of probabilities from unconstrained values."
)


class Estimates(NamedTuple):
    """Of each filter's likelihood."""

    log_likelihood: np.ndarray  # -inf if no particle fitted, or if `nan_at` is a step
    nan_at: np.ndarray  # the first step with a NaN that makes the estimate void, else -1
    failed_at: np.ndarray  # the step at which no particle fitted, else -1


class NanCount:
    """Counts the particles that each filter loses to NaN, span by span."""

    def __init__(self, n_filters: int) -> None:
        self.lost, self.first_step = np.zeros(n_filters, np.int64), np.full(n_filters, -1)

    def on_span(self, results: StepResults, steps: slice) -> StepResults:
        if results.dropped.max():
            newly = results.dropped.sum(axis=1)
            first = steps.start + (results.dropped > 0).argmax(axis=1)
            self.first_step = np.where((self.lost == 0) & (newly > 0), first, self.first_step)
            self.lost += newly
        return results


@dataclass(eq=False)
class Likelihood:
    """A shard of a fit's filters. It traces and compiles the model once, in whichever process runs it."""

    problem: Problem
    filters: slice
    varied: tuple[Varied, ...]
    rewrite: Callable[[Program], Program] | None = None

    @functools.cached_property
    def compiled(self) -> tuple[CompiledFilter, Series]:
        problem, device = self.problem, choose(self.problem.device)
        program, series = trace_series(problem.options.model, problem.series, self.varied)
        # NaN particles are always dropped, so that one filter's NaN leaves the others' results whole.
        options = problem.options.shard(self.filters).with_settings(drop_nan=True)
        compiled = CompiledFilter(options, self.rewrite(program) if self.rewrite else program, device)
        return compiled, replace(series, kept_spans={})

    def run(
        self, values: dict[Any, np.ndarray], key: int, state: FilterState | None = None
    ) -> tuple[FilterState, StepResults, NanCount]:
        """Filters the series, restarting `state` if there is one. The results are those of the last span."""
        (compiled, series), nans = self.compiled, NanCount(self.filters.stop - self.filters.start)
        restart = state is not None
        return *compiled.run(
            series, key, state, varied=values, restart=restart, on_span=nans.on_span, join=False, warns=False
        ), nans

    def estimate(self, values: dict[str, np.ndarray], key: int) -> Estimates:
        state, _, nans = self.run(values, key)
        nan_at = nans.first_step
        if self.problem.options.settings.drop_nan:
            nan_at = np.where(state.failed_at >= 0, nan_at, -1)
        return Estimates(np.where(nan_at < 0, state.log_likelihood, -np.inf), nan_at, state.failed_at)

    def replicate(self, values: dict[str, np.ndarray], count: int, iteration: int) -> np.ndarray:
        """(filters, count) independent log-likelihoods."""
        keys = [self.problem.key(EVALUATING, iteration, k) for k in range(count)]
        return np.column_stack([self.estimate(values, key).log_likelihood for key in keys])


def shard_likelihood(
    problem: Problem, executor: Any, varied: tuple[Varied, ...], rewrite: Any = None
) -> list[Likelihood]:
    """One for each worker."""
    return [Likelihood(problem, filters, varied, rewrite) for filters in shard_batch(problem.n_filters, executor)]


def on_shards(executor: Any, shards: list[Likelihood], method: Any, values: dict[str, np.ndarray], *rest: Any) -> list:
    """What a method of Likelihood gives for each shard, with its own rows of `values`."""
    return list(run_tasks(executor, method, [(shard, rows_of(values, shard.filters), *rest) for shard in shards]))


def device_used(problem: Problem, executor: Any) -> str:
    """That of one of the workers."""
    return next(run_tasks(executor, choose, [(problem.device,)])).name


def joined(parts: Any, axis: int = 0) -> Any:
    """Named tuples of arrays as one."""
    parts = list(parts)
    return parts[0] if len(parts) == 1 else parts[0]._make(np.concatenate(x, axis) for x in zip(*parts, strict=True))
