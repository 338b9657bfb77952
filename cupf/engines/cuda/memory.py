"""Takes the GPU's memory for a batch of filters, or refuses with the sizes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cupf.device.cuda import free_bytes
from cupf.engines.base import Settings

_ASK_ABOVE = 1 << 28  # asking the driver what is free takes longer than a small job


class Memory:
    """Its GPU must be current."""

    def __init__(self, settings: Settings, n_states: int) -> None:
        import cupy

        self._empty, self._alloc = cupy.ndarray, cupy.cuda.alloc
        self._dtype = settings.dtype
        self._weights = (settings.n_filters, settings.n_particles)
        self._particles = (*self._weights, n_states)
        particles = settings.n_filters * settings.n_particles
        self.cloud_bytes = particles * (n_states + 1) * settings.dtype.itemsize
        self.history_bytes = (self.cloud_bytes + 4 * particles) * settings.history  # of one step

    def require(self, need: int) -> None:
        if need > _ASK_ABOVE and need > free_bytes():
            raise self._refusal(need)

    def scratch(self, size: int) -> Any:
        return self._taken(size, self._alloc, size)

    def cloud(self) -> tuple[Any, Any]:
        """Particles and log-weights."""
        return self._taken(self.cloud_bytes, self._cloud)

    def for_span(self, n_clouds: int, steps: int) -> tuple[list[Any], tuple[Any, ...]]:
        """Clouds and, if one is kept, the particles, log-weights and ancestors of a history."""
        return self._taken(n_clouds * self.cloud_bytes + steps * self.history_bytes, self._for_span, n_clouds, steps)

    def _taken(self, need: int, take: Callable[..., Any], *arguments: int) -> Any:
        self.require(need)
        try:
            return take(*arguments)
        except MemoryError:
            pass  # leaving this block lets go of the traceback, and so of what had been taken
        raise self._refusal(need)

    def _cloud(self) -> tuple[Any, Any]:
        return self._empty(self._particles, self._dtype), self._empty(self._weights, self._dtype)

    def _for_span(self, n_clouds: int, steps: int) -> tuple[list[Any], tuple[Any, ...]]:
        clouds = [self._cloud() for _ in range(n_clouds)]
        if not self.history_bytes:
            return clouds, ()
        filters, particles, states = self._particles
        empty, dtype, shape = self._empty, self._dtype, (filters, steps, particles)
        return clouds, (empty((*shape, states), dtype), empty(shape, dtype), empty(shape, np.int32))

    def _refusal(self, need: int) -> MemoryError:
        filters, particles = self._weights
        return MemoryError(
            f"{filters:,} filter(s) of {particles:,} particles need {need / 1e9:,.3f} GB more of the GPU's memory, and "
            f"{free_bytes() / 1e9:,.3f} GB is free. Use fewer particles, a smaller batch, or dtype='float32'."
        )
