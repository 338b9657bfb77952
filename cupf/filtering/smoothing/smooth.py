"""`smooth`: runs the filter, keeps its history on the device, and draws paths back through it."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from cupf import seeds
from cupf.data.coerce import whole_number
from cupf.data.observations import count_steps
from cupf.data.series import Series, read_series
from cupf.device.arrays import placed
from cupf.device.cuda import free_bytes
from cupf.device.memory import require_host_memory
from cupf.engines.base import Settings
from cupf.errors import NoDensity
from cupf.filtering.compiled import make_engine, met_nan, run_series
from cupf.filtering.diagnostics import nan_error, warn_of_failures
from cupf.filtering.matching import trace_series
from cupf.filtering.options import FILTERING, MAX_PARTICLES, Options, one_of
from cupf.filtering.plans import value_names
from cupf.filtering.smoothing.backward import Density, walk_back
from cupf.filtering.smoothing.history import MOST_FILTERS, Collector, Genealogy
from cupf.ir.program import Program
from cupf.ops.arguments import device_of
from cupf.progress import progress_bar
from cupf.results.circular import circular_mean, circular_variance
from cupf.results.smoothed import Smoothed
from cupf.tracer.signature import Signature
from cupf.tracer.trace import trace_transition_density

_PATHS = 1  # a purpose within FILTERING, for `seeds.key`
_GROUP_CANDIDATES, _GROUP_PARTICLES = 1 << 17, 1 << 24  # of the filters that go back together
_MOST_CANDIDATES = 1 << 16


def smooth(
    model: Any, options: Options, index: int | None, device: str, y: Any, times: Any, inputs: Any,
    n_paths: Any, method: Any, n_candidates: Any, progress: bool | None,
) -> Smoothed:  # fmt: skip
    n_paths = whole_number(n_paths, "n_paths", 1, MAX_PARTICLES)
    n_candidates = whole_number(n_candidates, "n_candidates", 1, _MOST_CANDIDATES)
    method = one_of(method, "method", ("auto", "backward", "ancestors"))
    settings, seed = replace(options.settings, moments=0, history=True), seeds.checked_seed(options.seed)
    _require_room(settings, index, count_steps(y), 1, n_paths, 0)  # before y is copied
    series = read_series(y, times, inputs, previous_time=options.t0, n_filters=options.batch)
    program, series = trace_series(model, series, options.varied_shapes)
    density = _trace_density(model, Signature(series.observed, series.input_shapes, options.varied_shapes), method)
    n_candidates = 0 if density is None else n_candidates
    _require_room(settings, index, len(series), program.n_states, n_paths, n_candidates)

    paths = np.empty((settings.n_filters, n_paths, len(series), program.n_states), settings.dtype)
    distinct = np.empty((settings.n_filters, len(series)), np.int64)
    log_likelihood, failed_at = np.zeros(settings.n_filters), np.full(settings.n_filters, -1)
    if len(series):
        collector = Collector(settings, index, len(series), program.n_states)
        cloud, records = run_series(
            make_engine(program, settings, index), program, series, program.constants(options.varied),
            seeds.key(seed, FILTERING), progress=progress, digest=collector.keep,
        )  # fmt: skip
        if met_nan(records):
            raise nan_error(model, options, program, series, records.nan_at)
        log_likelihood, failed_at = records.log_likelihood, cloud.failed_at
        warn_of_failures(options, series, failed_at, stacklevel=3)
        history, key = collector.finish(failed_at), seeds.key(seed, FILTERING, _PATHS)
        _draw_paths(history, density, series, options, n_candidates, key, progress, paths, distinct)
        paths[failed_at >= 0], distinct[failed_at >= 0] = np.nan, 0
        _warn_if_few(distinct[failed_at < 0], min(n_paths, settings.n_particles), density is not None)

    at = 0 if options.batch is None else slice(None)
    states, mean, var = (program.layout.split(flat[at]) for flat in (paths, *_moments(paths, program.angles)))
    return Smoothed(
        states, mean, var, distinct[at], "ancestors" if density is None else "backward", log_likelihood[at],
        failed_at[at], series.times, seed, device, series.index, value_names(program.layout),
    )  # fmt: skip


def _trace_density(model: Any, signature: Signature, method: str) -> Program | None:
    try:
        return None if method == "ancestors" else trace_transition_density(model, signature)
    except NoDensity as error:
        if method == "backward":
            raise NoDensity(f"{error}\nOr smooth with method='ancestors', which needs no density.") from None
        return None


def _require_room(settings: Settings, index: int | None, steps: int, values: int, paths: int, candidates: int) -> None:
    size, particles = settings.dtype.itemsize, settings.n_filters * settings.n_particles
    history = steps * particles * ((values + 1) * size + 4)
    drawn = paths * (settings.n_filters * steps * values * size + (candidates + 1) * (4 * values * size + 48))
    what, remedy = f"The history of {particles:,} particles over {steps:,} steps", "Use fewer particles or steps."
    if index is None:
        require_host_memory(history, what, remedy)
    else:
        with device_of(placed(np.empty(1), index)):
            free = free_bytes()
        if history > free:
            raise MemoryError(
                f"{what} would take at least {history / 1e9:,.1f} GB of the GPU's memory, and {free / 1e9:,.1f} GB "
                f"is free. {remedy}"
            )
    on_host = drawn + (history if index is None else 0)
    require_host_memory(on_host, f"Smoothing {paths:,} path(s) of {steps:,} steps", "Ask for fewer paths.")


def _draw_paths(
    history: Genealogy, density: Program | None, series: Series, options: Options, n_candidates: int, key: int,
    progress: bool | None, paths: np.ndarray, distinct: np.ndarray,
) -> None:  # fmt: skip
    """Fills `paths`, (B, N, T, D), and `distinct`, (B, T), for a few filters at a time."""
    n_filters, n_paths = paths.shape[:2]
    fitting = _GROUP_CANDIDATES // (n_paths * (n_candidates + 1)), _GROUP_PARTICLES // options.settings.n_particles
    group = max(min(*fitting, MOST_FILTERS), 1)
    with device_of(history.particles), progress_bar(distinct.size, progress, "step") as bar:
        for start in range(0, n_filters, group):
            filters, transition = slice(start, start + group), None
            if density is not None:
                constants = density.constants({name: values[filters] for name, values in options.varied.items()})
                transition = Density(density, series.select(filters), constants, paths.dtype)
            generators = [np.random.default_rng([key, which]) for which in range(n_filters)[filters]]
            walk = walk_back(history.select(filters), transition, n_paths, n_candidates, generators)
            for step, states, counts in walk:
                paths[filters, :, step], distinct[filters, step] = states, counts
                bar.update(len(generators))


def _warn_if_few(distinct: np.ndarray, possible: int, backward: bool) -> None:
    if not distinct.size:
        return
    # Backward paths may thin out for a while at an outlier, and recover; ancestral ones never do.
    fewest = min(5 * distinct.min(), np.median(distinct, axis=1).min()) if backward else distinct.min()
    if fewest >= min(possible, 200) / 4:
        return
    remedy = "more particles or n_candidates" if backward else "more particles, or a shorter series"
    warnings.warn(
        f"The paths have only {distinct.min()} distinct ancestor(s) at step {distinct.min(axis=0).argmin()}, so "
        f"their mean there is noisy and their spread too small (see .distinct). Use {remedy}.",
        RuntimeWarning,
        stacklevel=4,
    )


@np.errstate(invalid="ignore")
def _moments(paths: np.ndarray, angles: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The (B, T, D) mean and variance, a filter at a time so that no copy is as large as the paths of a batch."""
    mean, var = np.empty((2, len(paths), *paths.shape[2:]), paths.dtype)
    for which, each in enumerate(paths):
        features = np.concatenate((each, np.sin(each[..., list(angles)])), axis=-1, dtype=np.float64)
        features[..., list(angles)] = np.cos(features[..., list(angles)])
        mean[which] = circular_mean(features.mean(axis=0), angles)
        var[which] = circular_variance(features.var(axis=0), angles)
    return mean, var
