"""The largest value along an axis together with its index."""

import functools
import math
from types import ModuleType
from typing import Any, Literal, NamedTuple

import numpy as np

from cupf.checks import integer
from cupf.device.arrays import Array
from cupf.device.launch import by_value, ceil_div, power_of_two, struct_type
from cupf.device.sources import kernel, template
from cupf.layout import Shape
from cupf.ops.arguments import on_one_device, require_array
from cupf.ops.strides import in_elements, merged_axes

_THREADS = 256
_PACKS_A_THREAD = 4  # of 16 bytes along a row; shorter rows share a block
_ROWS_A_THREAD = 8  # down a column
_WIDEST_COLUMNS = 4
_ENOUGH_BLOCKS = 4096  # with fewer, a long axis is cut into chunks
_LONGEST_CHUNK = 2**30  # the kernels count within a chunk in 32 bits


def max_argmax(
    x: Array,
    axis: int | None = None,
    *,
    keepdims: bool = False,
    ties: Literal["first", "last"] = "first",
    packed: bool = False,
) -> Any:
    """`(x.max(axis), x.argmax(axis))` in one pass over x, which holds floats, integers or booleans.

    NaN beats every number, as in NumPy, and `ties` picks among equal values. Indices are int64; with no `axis` they
    count through the flattened array. `packed=True` gives one array `(..., 2)` of x's dtype: the value, then the index.
    """
    require_array(x=x)
    xp, (x,) = on_one_device(x=x)
    if ties not in ("first", "last"):
        raise ValueError(f"ties is {ties!r}. Pass 'first' or 'last'.")
    if axis is not None:
        axis = integer(axis, "axis", -(2**31))
    shape = _result_shape(x.shape, x.dtype, axis, bool(keepdims), bool(packed))
    if xp is np:
        return _on_cpu(x, axis, shape, ties == "last", packed)
    with x.device:
        return _on_gpu(xp, x, axis, shape, ties == "last", packed)


@functools.lru_cache(maxsize=256)
def _result_shape(shape: Shape, dtype: np.dtype, axis: int | None, keepdims: bool, packed: bool) -> Shape:
    """The shape of the values; an error if this reduction has no result."""
    if dtype.kind not in "biuf" or dtype.itemsize > 8:
        raise TypeError(
            f"x has dtype {dtype}. Pass floats of up to 64 bits, integers or booleans; for complex, abs(x)."
        )
    if axis is not None and not -len(shape) <= axis < len(shape):
        raise np.exceptions.AxisError(axis, len(shape))
    reduced = range(len(shape)) if axis is None else [axis % len(shape)]
    length = math.prod(shape[k] for k in reduced)
    if length == 0:
        raise ValueError(f"x has shape {shape}, so axis={axis} is empty and has no maximum.")
    if packed and length - 1 > _largest_exact_index(dtype):
        raise ValueError(
            f"packed=True stores indices as {dtype}, which holds them only up to {_largest_exact_index(dtype)}, "
            f"but they reach {length - 1}. Leave packed out, or pass x in a wider dtype."
        )
    return tuple(1 if k in reduced else extent for k, extent in enumerate(shape) if keepdims or k not in reduced)


def _largest_exact_index(dtype: np.dtype) -> int:
    if dtype.kind == "f":
        return 2 ** (np.finfo(dtype).nmant + 1)
    return 1 if dtype.kind == "b" else np.iinfo(dtype).max


def _on_cpu(x: np.ndarray, axis: int | None, shape: Shape, last: bool, packed: bool) -> Any:
    if axis is None:
        x, axis = x.reshape(-1), 0
    if last:
        indices = x.shape[axis] - 1 - np.flip(x, axis).argmax(axis, keepdims=True)
    else:
        indices = x.argmax(axis, keepdims=True)
    values, indices = np.take_along_axis(x, indices, axis).reshape(shape), indices.reshape(shape)
    if packed:
        return np.stack([values, indices.astype(x.dtype)], axis=-1)
    return values[()], indices.astype(np.int64, copy=False)[()]


def _on_gpu(cupy: ModuleType, x: Array, axis: int | None, shape: Shape, last: bool, packed: bool) -> Any:
    dtype = x.dtype
    values = cupy.ndarray((*shape, 2) if packed else shape, dtype)
    indices = None if packed else cupy.ndarray(shape, np.int64)
    if values.size:
        _reduce(cupy, x, axis, last, values, indices)
    return values if packed else (values, indices)


def _reduce(
    cupy: ModuleType, x: Array, axis: int | None, last: bool, values: Array, indices: Array, origins: Array = None
) -> None:
    """Fills `values` and `indices`. `origins` holds the index that each element of x stands for."""
    memory = x.data
    launch = _plan(x.shape, x.strides, x.dtype, axis, last, memory.ptr % 16 == 0, memory.device_id)
    if launch is None:
        return _reduce(cupy, x.copy("C"), axis, last, values, indices)
    run, grid, block, layout = launch
    if grid[1] == 1:
        return run(grid, block, (x, layout, values, indices, origins))
    outputs = values.size // 2 if indices is None else values.size
    winners, found_at = cupy.ndarray((outputs, grid[1]), x.dtype), cupy.ndarray((outputs, grid[1]), np.int64)
    run(grid, block, (x, layout, winners, found_at, None))
    _reduce(cupy, winners, 1, last, values, indices, found_at)


class _Walk(NamedTuple):
    """An array as outputs in an (outer, inner) grid, and the axis that is reduced. Strides count elements."""

    outputs: int
    inner: int
    outer_stride: int
    inner_stride: int
    length: int
    stride: int


def _walk(shape: Shape, strides: Shape, axis: int | None) -> _Walk | None:
    """None if the axes do not merge into those three."""
    if axis is None:
        kept, reduced = merged_axes((), ()), merged_axes(shape, strides)
    else:
        others = [k for k in range(len(shape)) if k != axis % len(shape)]
        kept = merged_axes([shape[k] for k in others], [strides[k] for k in others])
        reduced = merged_axes([shape[axis]], [strides[axis]])
    if len(kept) > 2 or len(reduced) > 1:
        return None
    (outer, outer_stride), (inner, inner_stride) = [(1, 0), *kept][-2:]
    return _Walk(outer * inner, inner, outer_stride, inner_stride, *reduced[0])


@functools.lru_cache(maxsize=256)
def _plan(
    shape: Shape, strides: Shape, dtype: np.dtype, axis: int | None, last: bool, aligned: bool, device: int
) -> tuple | None:
    """The launch for such an array, or None if it has to be copied first."""
    walk = _walk(shape, in_elements(strides, dtype), axis)
    if walk is None:
        return None
    if walk.stride == 1:
        name = template("max_along_rows", dtype, last)
        per_thread = _PACKS_A_THREAD * 16 // dtype.itemsize
        slots = power_of_two(ceil_div(walk.length, per_thread), _THREADS)
        block, across = (slots, _THREADS // slots), _THREADS // slots
    else:
        width = _column_width(walk, dtype) if aligned else 1
        name = template("max_down_columns", dtype, last, width)
        per_thread = _ROWS_A_THREAD
        # A warp lies across the outputs, unless the axis is the nearer neighbour in memory.
        side_by_side = 1 if abs(walk.stride) < abs(walk.inner_stride) else power_of_two(walk.inner // width, 32)
        slots = power_of_two(ceil_div(walk.length, per_thread), _THREADS // side_by_side)
        block, across = (_THREADS // slots, slots), _THREADS // slots * width
    output_blocks = ceil_div(walk.outputs, across)
    chunk = _chunk_length(walk.length, output_blocks, 8 * slots * per_thread)
    grid = (output_blocks, ceil_div(walk.length, chunk))
    layout = struct_type("ops/max_argmax.cu", "Layout")(**walk._asdict(), chunk=chunk)
    return kernel("ops/max_argmax.cu", name, device).kernel, grid, block, by_value(layout)


def _column_width(walk: _Walk, dtype: np.dtype) -> int:
    """How many neighbouring outputs a thread can load at once."""
    width = min(_WIDEST_COLUMNS, 16 // dtype.itemsize)
    return width if walk.inner_stride == 1 and math.gcd(walk.inner, walk.outer_stride, walk.stride) % width == 0 else 1


def _chunk_length(length: int, output_blocks: int, least: int) -> int:
    """A multiple of `least`. That is at least `_ENOUGH_BLOCKS` along a row, so a second launch has a single chunk."""
    chunks = max(_ENOUGH_BLOCKS // output_blocks, 1)
    return min(ceil_div(ceil_div(length, chunks), least) * least, _LONGEST_CHUNK)
