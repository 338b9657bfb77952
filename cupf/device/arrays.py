"""Puts arrays on a filter's device, and reads a cloud there."""

import math
from typing import Any

import numpy as np

from cupf.device.cuda import array_module
from cupf.engines.base import Cloud
from cupf.ops.arguments import device_of


def device_name(asked: str, index: int | None) -> str:
    """The GPU's number is told where it was asked for, or is not 0."""
    return "cpu" if index is None else f"cuda:{index}" if index or ":" in asked else "cuda"


def placed(array: np.ndarray, device_index: int | None) -> Any:
    array = np.ascontiguousarray(array)
    if device_index is None:
        return array
    import cupy

    with cupy.cuda.Device(device_index):
        return cupy.asarray(array)


def current_particles(cloud: Cloud) -> Any:
    """A (B, P, D) copy; NaN for a filter that has failed."""
    with device_of(cloud.particles):
        particles = cloud.particles.copy()
        if (cloud.failed_at >= 0).any():
            particles[array_module(particles).asarray(cloud.failed_at >= 0)] = np.nan
    return particles


@np.errstate(all="ignore")
def current_log_weights(cloud: Cloud, log_base: float) -> Any:
    """(B, P) normalised natural logarithms; NaN for a filter that has failed."""
    xp = array_module(cloud.log_weights)
    with device_of(cloud.log_weights):
        logs = cloud.log_weights.astype(np.float64) * math.log(log_base)
        logs -= logs.max(axis=1, keepdims=True)
        # Sums of integers are exact in any order, so the bits do not depend on the size of the batch.
        ticks = xp.exp(logs) * 2.0**32
        whole = ticks.astype(np.int64)
        rest = ((ticks - whole) * 2.0**32).astype(np.int64)
        logs -= xp.log((whole.sum(axis=1, keepdims=True) + rest.sum(axis=1, keepdims=True) * 2.0**-32) * 2.0**-32)
        if (cloud.failed_at >= 0).any():
            logs[xp.asarray(cloud.failed_at >= 0)] = np.nan
        return logs.astype(cloud.log_weights.dtype, copy=False)
