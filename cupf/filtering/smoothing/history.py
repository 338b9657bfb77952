"""A filter's history, kept on its device for smoothing. T steps, F filters, P particles, D values of the state."""

from typing import Any, NamedTuple

import numpy as np

from cupf.device.arrays import array_module, device_of, to_host
from cupf.device.cuda import Device
from cupf.engines.base import Settings, StepResults, history_specs

MOST_FILTERS = 1 << 18  # at once, so that all their fixed-point weights add up within an int64
_FIXED_ONE = 2.0**44  # a filter's whole weight in fixed point; sums of integers have the same bits in any order


class DeviceHistory(NamedTuple):
    """A history with time first, on the filter's device."""

    particles: Any  # (T, F, P, D)
    log_weights: Any  # (T, F, P), normalised
    ancestors: Any  # (T, F, P)

    @classmethod
    def empty(cls, settings: Settings, n_states: int, n_steps: int, device: Device) -> "DeviceHistory":
        specs = history_specs(settings, n_states, n_steps).values()
        with device.current():
            return cls(*(device.array_module.empty((t, f, *rest), dtype) for (f, t, *rest), dtype in specs))

    def on_span(self, results: StepResults, steps: slice) -> StepResults:
        """Takes a span's history out of its results."""
        with device_of(self.particles):
            for whole, part in zip(self, (results.particles, results.log_weights, results.ancestors), strict=True):
                whole[steps] = part.swapaxes(0, 1)
        return results.without_history()

    def make_safe(self, failed_at: np.ndarray) -> None:
        """Gives each filter that failed a history that is safe to walk through."""
        with device_of(self.particles):
            for which in np.flatnonzero(failed_at >= 0).tolist():
                self.log_weights[:, which], self.ancestors[:, which] = -np.log(self.log_weights.shape[2]), 0

    def select(self, filters: slice) -> "DeviceHistory":
        return DeviceHistory(*(array[:, filters] for array in self))

    def draw(self, step: int, uniforms: np.ndarray) -> Any:
        """A particle by its weight for each of the (F, n) uniforms, as an index among the step's F * P."""
        xp = array_module(self.log_weights)
        weights = (xp.exp(self.log_weights[step].astype(np.float64)) * _FIXED_ONE).astype(np.int64)
        cdf = xp.cumsum(weights.ravel())
        rows = cdf.reshape(weights.shape)
        starts = rows[:, :1] - weights[:, :1]
        goals = starts + (xp.asarray(uniforms) * (rows[:, -1:] - starts)).astype(np.int64)
        return xp.searchsorted(cdf, goals.ravel(), side="right").reshape(uniforms.shape)

    def parents(self, step: int, indices: Any) -> Any:
        return indices - indices % self.ancestors.shape[2] + self.ancestors[step].ravel().take(indices)

    def states(self, step: int, indices: Any) -> np.ndarray:
        return to_host(self.particles[step].reshape(-1, self.particles.shape[3]).take(indices, axis=0))
