"""What `sample_field` and `track` share: the field's checks and layout, and the draw by weight on the CPU."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from cupf.device.arrays import Array
from cupf.device.launch import by_value, ceil_div, struct_type
from cupf.layout import Shape
from cupf.ops.arguments import float_dtype
from cupf.ops.strides import in_elements

BLOCK = (128,)
_WALKERS_A_BLOCK = 4  # a warp is a walker
_WEIGHTS_AT_ONCE = 2**16  # on the CPU, so that they stay in its cache
_MOST_DIRECTIONS = 2**31 - 1


def check_field(field: Array) -> None:
    float_dtype(field.dtype, "field")
    if field.ndim != 4 or not 0 < field.shape[3] <= _MOST_DIRECTIONS:
        raise ValueError(
            f"field has shape {field.shape}. Pass (x, y, z, directions), with 1 to 2^31 - 1 directions; "
            "a plane is field[:, :, None]."
        )


def not_finite(voxel: Sequence[int] | np.ndarray) -> ValueError:
    return ValueError(
        f"The field's weights at or next to voxel {tuple(int(index) for index in voxel)} are not finite, or their sum "
        "is not. Replace NaN and infinity, as with np.nan_to_num(field, posinf=0), or scale the field down."
    )


def raise_fault(fault: int, field: Array) -> None:
    """A kernel reports weights that are not finite by their voxel's number plus one."""
    if fault:
        raise not_finite(np.array(np.unravel_index(fault - 1, field.shape[:3])))


def field_layout(field: Array) -> Any:
    layout, strides = struct_type("ops/warp_draw.cuh", "FieldLayout"), in_elements(field.strides, field.dtype)
    return by_value(
        layout(extents=field.shape[:3], directions=field.shape[3], strides=strides[:3], direction_stride=strides[3])
    )


def grid(walkers: int) -> Shape:
    return (max(ceil_div(walkers, _WALKERS_A_BLOCK), 1),)


def batches(walkers: np.ndarray, directions: int) -> Iterator[np.ndarray]:
    """The walkers, a few at a time: nobody holds walkers x directions weights."""
    size = ceil_div(_WEIGHTS_AT_ONCE, directions)
    return (walkers[first : first + size] for first in range(0, len(walkers), size))


def draw_rows(running: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
    """An index for each row of running sums of weights, or -1 for a total of zero. Never that of a zero weight."""
    totals = running[:, -1]
    goals = np.minimum(uniforms * totals, np.nextafter(totals, 0))
    return np.where(totals > 0, (running > goals[:, None]).argmax(axis=1), -1)
