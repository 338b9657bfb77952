"""`smooth`: runs the filter, keeps its history on the device, and draws paths back through it."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from cupf import seeds
from cupf.checks import one_of, whole_number
from cupf.data.observations import count_steps
from cupf.data.series import Series, read_series
from cupf.device.cuda import Device
from cupf.device.memory import require_memory
from cupf.engines.base import NO_MOMENTS, count_bytes, history_specs
from cupf.errors import NoDensity, warn
from cupf.filtering.compiled import CompiledFilter
from cupf.filtering.matching import trace_series
from cupf.filtering.options import MAX_PARTICLES, Options, varied_of
from cupf.filtering.smoothing.backward import Density, walk_back
from cupf.filtering.smoothing.history import MOST_FILTERS, DeviceHistory
from cupf.ir.program import Program, Signature
from cupf.progress import progress_bar
from cupf.results.circular import circular_mean, circular_variance
from cupf.results.filter import Smoothed
from cupf.seeds import FILTERING, SMOOTHING
from cupf.tracer import trace_transition_density

_GROUP_CANDIDATES, _GROUP_PARTICLES = 1 << 17, 1 << 24  # of the filters that go back together
_GROUP_VALUES = 1 << 22  # in the states of those candidates
_MOST_CANDIDATES = 1 << 16


class Smoother:
    """For one call. B filters, N paths, T steps, D values of the state."""

    def __init__(self, options: Options, device: Device, n_paths: Any, method: Any, n_candidates: Any) -> None:
        self._options, self._device = options.with_settings(moments=NO_MOMENTS, history=True), device
        self._n_paths = whole_number(n_paths, "n_paths", 1, MAX_PARTICLES)
        self._n_candidates = whole_number(n_candidates, "n_candidates", 1, _MOST_CANDIDATES)
        self._method = one_of(method, "method", ("auto", "backward", "ancestors"))
        self._seed = seeds.checked_seed(options.seed)

    def smooth(self, y: Any, times: Any, inputs: Any, progress: bool | None) -> Smoothed:
        options, settings = self._options, self._options.settings
        self._require_room(count_steps(y), 1, None)  # before y is copied
        series = read_series(y, times, inputs, previous_time=options.t0, n_filters=options.batch, labels=options.labels)
        program, series = trace_series(options.model, series, varied_of(options.varied))
        density = self._trace_density(program.signature)
        self._require_room(len(series), program.n_states, density)

        paths = np.empty((settings.n_filters, self._n_paths, len(series), program.n_states), settings.dtype)
        distinct = np.empty((settings.n_filters, len(series)), np.int64)
        log_likelihood, failed_at = np.zeros(settings.n_filters), np.full(settings.n_filters, -1)
        if len(series):
            history = DeviceHistory.empty(settings, program.n_states, len(series), self._device)
            compiled, key = CompiledFilter(options, program, self._device), seeds.key(self._seed, FILTERING)
            state, results = compiled.run(series, key, on_span=history.on_span, progress=progress)
            log_likelihood, failed_at = results.log_likelihood, state.failed_at
            del compiled, state  # the walk back needs their memory
            history.make_safe(failed_at)
            with self._device.current(), progress_bar(distinct.size, progress, "step") as bar:
                for filters, step, states, counts in self._walk_back(history, density, series):
                    paths[filters, :, step], distinct[filters, step] = states, counts
                    bar.update(len(counts))
            paths[failed_at >= 0], distinct[failed_at >= 0] = np.nan, 0
            _warn_if_few(distinct[failed_at < 0], min(self._n_paths, settings.n_particles), density is not None)

        at = 0 if options.batch is None else slice(None)
        states, mean, var = (program.layout.split(flat[at]) for flat in (paths, *_moments(paths, program.angles)))
        return Smoothed(
            states=states, mean=mean, var=var, distinct=distinct[at], state_names=program.layout.labels,
            method="ancestors" if density is None else "backward", seed=self._seed, device=self._device.name,
            log_likelihood=log_likelihood[at], failed_at=failed_at[at], times=series.times, index=series.index,
        )  # fmt: skip

    def _trace_density(self, signature: Signature) -> Program | None:
        """None if the paths are to follow their ancestors."""
        try:
            return None if self._method == "ancestors" else trace_transition_density(self._options.model, signature)
        except NoDensity as error:
            if self._method == "backward":
                raise NoDensity(f"{error}\nOr smooth with method='ancestors', which needs no density.") from None
            return None

    def _n_choices(self, density: Program | None) -> int:
        """The particles among which a path chooses at each step: its parent, and any candidates."""
        return 1 if density is None else 1 + self._n_candidates

    def _require_room(self, n_steps: int, n_states: int, density: Program | None) -> None:
        settings, n_paths = self._options.settings, self._n_paths
        history = count_bytes(history_specs(settings, n_states, n_steps))
        what = f"The history of {settings.n_filters * settings.n_particles:,} particles over {n_steps:,} steps"
        require_memory(history, what, "Use fewer particles or steps.", self._device)
        state = n_states * settings.dtype.itemsize
        on_host = n_paths * (settings.n_filters * n_steps * state + self._n_choices(density) * (4 * state + 48))
        on_host += history if self._device.index is None else 0
        require_memory(on_host, f"Smoothing {n_paths:,} path(s) of {n_steps:,} steps", "Ask for fewer paths.")

    def _walk_back(self, history: DeviceHistory, density: Program | None, series: Series) -> Iterator[tuple]:
        """A few filters at a time: their slice, and what `walk_back` gives for each step."""
        settings, key = self._options.settings, seeds.key(self._seed, *SMOOTHING)
        candidates = min(_GROUP_CANDIDATES, _GROUP_VALUES // history.particles.shape[-1])
        by_candidates = candidates // (self._n_paths * self._n_choices(density))
        group = max(min(by_candidates, _GROUP_PARTICLES // settings.n_particles, MOST_FILTERS), 1)
        for start in range(0, settings.n_filters, group):
            filters, transition = slice(start, min(start + group, settings.n_filters)), None
            if density is not None:
                constants = density.constants(self._options.shard(filters).varied)
                transition = Density(density, series.select(filters), constants, settings.dtype)
            generators = [np.random.default_rng([key, which]) for which in range(filters.start, filters.stop)]
            for found in walk_back(history.select(filters), transition, self._n_paths, self._n_candidates, generators):
                yield filters, *found


def _warn_if_few(distinct: np.ndarray, possible: int, backward: bool) -> None:
    if not distinct.size:
        return
    # Backward paths may thin out for a while at an outlier, and recover; ancestral ones never do.
    fewest = min(5 * distinct.min(), np.median(distinct, axis=1).min()) if backward else distinct.min()
    if fewest >= min(possible, 200) / 4:
        return
    remedy = "more particles or n_candidates" if backward else "more particles, or a shorter series"
    warn(
        f"The paths have only {distinct.min()} distinct ancestor(s) at step {distinct.min(axis=0).argmin()}, so "
        f"their mean there is noisy and their spread too small (see .distinct). Use {remedy}."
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
