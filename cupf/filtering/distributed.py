"""`ParticleFilter.run` on an executor: each worker filters a share of the batch, and the results are joined."""

from dataclasses import fields, replace
from typing import Any

import numpy as np

from cupf import seeds
from cupf.data.observations import count_steps
from cupf.data.series import Series, read_series
from cupf.data.timeline import check_steps
from cupf.device.arrays import device_name
from cupf.device.cuda import choose
from cupf.filtering.compiled import any_marked, met_nan, run_series
from cupf.filtering.diagnostics import nan_error, warn_of_failures
from cupf.filtering.matching import trace_series
from cupf.filtering.options import FILTERING, Options
from cupf.filtering.plans import Planner
from cupf.filtering.summaries import Quantiles, make_result
from cupf.parallel import cut, run_tasks
from cupf.progress import progress_bar
from cupf.results.filter import History, Result

_BY_FILTER = (
    "log_likelihood", "increments", "ess", "resampled", "failed_at", "dropped", "mean", "var", "cov", "quantiles",
    "history",
)  # fmt: skip


def run_shared(
    planner: Planner, device: str, seed: int, y: Any, times: Any, inputs: Any, executor: Any, progress: bool | None
) -> Result:
    """For one step or more. `device` is as it was asked for, so that each worker chooses for itself."""
    model, options = planner.model, planner.options
    check_steps(count_steps(y))
    planner.require_room(count_steps(y))
    series = read_series(y, times, inputs, previous_time=options.t0, n_filters=options.batch)
    program, _ = trace_series(model, series, options.varied_shapes)  # a faulty model is refused before it is sent
    planner.require_room(len(series), program)
    shares = cut(options.settings.n_filters, executor)
    tasks = [(model, _options_of(options, filters), series.select(filters), device, seed) for filters in shares]
    outcomes = []
    with progress_bar(options.settings.n_filters, progress, "filter") as bar:
        for outcome in run_tasks(executor, _run_share, tasks):
            outcomes.append(outcome)
            bar.update(len(outcome[0]))
    if any_marked(nan_at := np.concatenate([each for each, _ in outcomes])):
        raise nan_error(model, options, program, series, nan_at)
    parts = [result for _, result in outcomes]
    result = replace(parts[0], **{name: _joined([getattr(part, name) for part in parts]) for name in _BY_FILTER})
    warn_of_failures(options, series, np.atleast_1d(result.failed_at), stacklevel=3)
    return result


def _options_of(options: Options, filters: slice) -> Options:
    count = filters.stop - filters.start
    return replace(
        options,
        settings=replace(options.settings, n_filters=count, first_filter=filters.start),
        batch=None if options.batch is None else count,
        varied={name: values[filters] for name, values in options.varied.items()},
    )


def _run_share(
    model: Any, options: Options, series: Series, device: str, seed: int
) -> tuple[np.ndarray, Result | None]:
    """Each filter's `nan_at`, and the result if none has one."""
    index = choose(device)
    plan = Planner(model, options, index).plan(series)
    quantiles = None if options.quantiles is None else Quantiles(options, plan.program, len(series))
    cloud, records = run_series(
        plan.engine, plan.program, series, plan.constants, seeds.key(seed, FILTERING),
        digest=None if quantiles is None else quantiles.digest,
    )  # fmt: skip
    if met_nan(records):
        return records.nan_at, None
    name = device_name(device, index)
    return records.nan_at, make_result(options, plan, series, records, quantiles, cloud.failed_at, seed, name, False)


def _joined(parts: list[Any]) -> Any:
    first = parts[0]
    if len(parts) == 1 or first is None:
        return first
    if isinstance(first, History):
        return History(*(_joined([getattr(part, field.name) for part in parts]) for field in fields(first)))
    if isinstance(first, dict):
        return {name: _joined([part[name] for part in parts]) for name in first}
    return np.concatenate(parts)
