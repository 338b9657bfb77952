"""Describes the memory of strided arrays, to the kernels and for checks."""

from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np

from cupf.device.arrays import Array, on_gpu
from cupf.layout import Shape


def in_elements(strides: Shape, dtype: np.dtype) -> Shape:
    if any(stride % dtype.itemsize for stride in strides):
        raise ValueError(f"An array of {dtype} has strides {strides}, which split its items. View a copy instead.")
    return tuple(stride // dtype.itemsize for stride in strides)


def merged_axes(shape: Sequence[int], *strides: Sequence[int]) -> list[Shape]:
    """The fewest axes that walk arrays of one shape in C order, each as (extent, *strides). At least one."""
    axes: list[Shape] = []
    for extent, *steps in zip(shape, *strides, strict=True):
        if extent == 1:
            continue
        if axes and axes[-1][1:] == tuple(extent * step for step in steps):
            extent *= axes.pop()[0]
        axes.append((extent, *steps))
    return axes or [(1,) * (1 + len(strides))]


def overlap(first: Array, second: Array) -> bool:
    """Whether two arrays of one device share an element; True also if that is too hard to decide."""
    if on_gpu(first):
        one, other = first.data.mem, second.data.mem
        if one.size and other.size and (one.ptr + one.size <= other.ptr or other.ptr + other.size <= one.ptr):
            return False
        first, second = _addresses(first), _addresses(second)
    try:
        return np.shares_memory(first, second, max_work=10**6)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _addresses(array: Array) -> np.ndarray:
    """A NumPy array with the addresses of a CuPy array, for NumPy to reason about. It must never be read."""
    interface = {"shape": array.shape, "strides": array.strides, "typestr": array.dtype.str, "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface | {"data": (array.data.ptr, True)}))


def overlaps_itself(array: Array) -> bool:
    """Whether the axes are not nested in memory, as those of a broadcast array are not."""
    reach = array.itemsize
    for stride, extent in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if extent > 1 and stride < reach:
            return True
        reach += stride * (extent - 1)
    return False
