"""Arrays laid out as awkwardly as users' are, and a way to skip tests that need a large GPU."""

import numpy as np
import pytest

from cupf.device.memory import free_gpu_bytes


def scrambled(xp, array, rng):
    """The values of `array` on `xp`'s device, as a view whose axes are permuted, offset, stepped and reversed."""
    order = rng.permutation(array.ndim)
    steps = [int(step) for step in rng.choice([1, 1, 1, -1, 2, -2], array.ndim)]
    margins = [int(margin) for margin in rng.choice([0, 0, 1, 3], array.ndim)]
    shape = [array.shape[axis] * abs(step) + margin for axis, step, margin in zip(order, steps, margins, strict=True)]

    def view(whole):
        inside = whole[(*(slice(margin, None) for margin in margins), ...)]
        return inside[(*(slice(None, None, step) for step in steps), ...)].transpose(np.argsort(order).tolist())

    # Whatever reads beside the view meets values that show.
    whole = np.full(shape, np.nan if array.dtype.kind in "fc" else 127).astype(array.dtype)
    view(whole)[...] = array
    return view(xp.asarray(whole))


def need_gpu_memory(gigabytes):
    if free_gpu_bytes() < gigabytes * 1e9:
        pytest.skip(f"needs {gigabytes} GB on the GPU")
