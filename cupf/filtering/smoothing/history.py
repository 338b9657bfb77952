"""A filter's history, kept on its device for smoothing. T steps, F filters, P particles, D values of the state."""

from typing import Any, NamedTuple

import numpy as np

from cupf.device.arrays import placed
from cupf.device.cuda import array_module, to_host
from cupf.engines.base import Records, Settings
from cupf.ops.arguments import device_of

MOST_FILTERS = 1 << 18  # at once, so that all their ticks fit an int64
_TICKS = 2.0**44  # in a filter's whole weight; sums of integers have the same bits in any order


class Genealogy(NamedTuple):
    """A history with time first, on the filter's device."""

    particles: Any  # (T, F, P, D)
    log_weights: Any  # (T, F, P), normalised
    ancestors: Any  # (T, F, P)

    def select(self, filters: slice) -> "Genealogy":
        return Genealogy(*(array[:, filters] for array in self))

    def draw(self, step: int, uniforms: np.ndarray) -> Any:
        """A particle by its weight for each of the (F, n) uniforms, as a position among the step's F * P."""
        xp = array_module(self.log_weights)
        ticks = (xp.exp(self.log_weights[step].astype(np.float64)) * _TICKS).astype(np.int64)
        cumulative = xp.cumsum(ticks.ravel())
        rows = cumulative.reshape(ticks.shape)
        starts = rows[:, :1] - ticks[:, :1]
        goals = starts + (xp.asarray(uniforms) * (rows[:, -1:] - starts)).astype(np.int64)
        return xp.searchsorted(cumulative, goals.ravel(), side="right").reshape(uniforms.shape)

    def parents(self, step: int, positions: Any) -> Any:
        return positions - positions % self.ancestors.shape[2] + self.ancestors[step].ravel().take(positions)

    def states(self, step: int, positions: Any) -> np.ndarray:
        return to_host(self.particles[step].reshape(-1, self.particles.shape[3]).take(positions, axis=0))


class Collector:
    """Collects the spans' histories on their device."""

    def __init__(self, settings: Settings, index: int | None, n_steps: int, n_values: int) -> None:
        here, shape = placed(np.empty(1), index), (n_steps, settings.n_filters, settings.n_particles)
        empty, dtype = array_module(here).empty, settings.dtype
        with device_of(here):
            self._history = Genealogy(empty((*shape, n_values), dtype), empty(shape, dtype), empty(shape, np.int32))
        self._done = 0

    def keep(self, records: Records) -> Records:
        steps = slice(self._done, self._done + records.increments.shape[1])
        parts = records.particles, records.log_weights, records.ancestors
        with device_of(records.particles):
            for whole, part in zip(self._history, parts, strict=True):
                whole[steps] = part.swapaxes(0, 1)
        self._done = steps.stop
        return records._replace(particles=None, log_weights=None, ancestors=None)

    def finish(self, failed_at: np.ndarray) -> Genealogy:
        """A filter that failed gets a history that is safe to walk through."""
        history = self._history
        with device_of(history.particles):
            for which in np.flatnonzero(failed_at >= 0).tolist():
                history.log_weights[:, which] = -np.log(history.log_weights.shape[2])
                history.ancestors[:, which] = 0
        return history
