"""Multiply-accumulate over channels in every frequency bin: the middle step of convolution by FFT."""

import functools
import math
from typing import Any

import numpy as np

from cupf.checks import integer
from cupf.device.arrays import Array, device_of, on_gpu
from cupf.device.launch import by_value, ceil_div, power_of_two, set_fields, struct_type
from cupf.device.sources import kernel, template
from cupf.layout import Shape
from cupf.ops.arguments import as_dtype, on_one_device, require_array
from cupf.ops.launches import Launches, launch_kind
from cupf.ops.strides import in_elements, merged_axes, overlap, overlaps_itself

_Launch = tuple[Any, Shape, Shape, Any]  # the kernel, its grid, its block and its layout

_FILE = "ops/complex_mac.cu"
_THREADS = 128
_launches = Launches()


def complex_mac(x: Array, h: Array, *, conjugate: bool = False, groups: int = 1, out: Array | None = None) -> Array:
    """`einsum("bc...,fc...->bf...", x, h)` for complex or real arrays with any strides.

    `x` is `(B, C, ...)`, `h` is `(F, C // groups, ...)` and the result `(B, F, ...)`. `conjugate` applies to `h`, which
    turns a convolution into a correlation. With `groups`, the g-th group of the filters sees the g-th group of the
    channels. `out` is overwritten and returned.
    """
    options = bool(conjugate), integer(groups, "groups", 1)
    if out is None and (known := _launches.get(launch_kind((x, h), options))):
        (run, grid, block, layout), new_result = known
        out = new_result()
        run(grid, block, (x, h, out, layout))
        return out
    return _check_and_multiply(x, h, out, *options)


def _check_and_multiply(x: Array, h: Array, out: Array | None, conjugate: bool, groups: int) -> Array:
    require_array(x=x, h=h)
    if out is not None and not (isinstance(out, np.ndarray) or on_gpu(out)):
        raise TypeError(f"out is a {type(out).__name__}. Pass an array to write into, or leave it out.")
    xp, (x, h, written) = on_one_device(x=x, h=h, out=out)
    shape, dtype = _result(x.shape, h.shape, x.dtype, h.dtype, groups)
    new_result = functools.partial(xp.ndarray, shape, dtype)
    with device_of(x):
        if out is None:
            written = new_result()
        else:
            _check_out(written, shape, dtype, x, h)
        if written.size:
            x, h = as_dtype(x, dtype), as_dtype(h, dtype)
            multiply = _on_cpu if xp is np else _on_gpu
            launch = multiply(x, h, written, conjugate and dtype.kind == "c", groups)
            if launch and out is None:
                _launches.keep((x, h), (conjugate, groups), (launch, new_result))
    return written if out is None else out


@functools.lru_cache(maxsize=256)
def _result(x: Shape, h: Shape, x_dtype: np.dtype, h_dtype: np.dtype, groups: int) -> tuple[Shape, np.dtype]:
    """The result's shape and dtype; an error if x and h do not go together."""
    for name, dtype in (("x", x_dtype), ("h", h_dtype)):
        if not np.can_cast(dtype, np.complex128):
            raise TypeError(f"{name} has dtype {dtype}. Pass complex64, complex128, float32 or float64.")
    if min(len(x), len(h)) < 2 or x[2:] != h[2:]:
        raise ValueError(
            f"x has shape {x} and h {h}. They must be (batch, channels, ...) and (filters, channels, ...), "
            "with the same trailing axes: transform both at one size."
        )
    if x[1] != h[1] * groups:
        raise ValueError(
            f"x has {x[1]} channels, but h, of shape {h}, takes {h[1] * groups} with groups={groups}. "
            "h must be (filters, channels // groups, ...); if it is stored channels first, pass h.swapaxes(0, 1)."
        )
    if h[0] % groups:
        raise ValueError(f"h has {h[0]} filters, which cannot be shared out evenly among groups={groups}.")
    dtype = np.result_type(x_dtype, h_dtype)
    return (x[0], h[0], *x[2:]), np.result_type(dtype, np.float32 if dtype.kind in "fc" else np.float64)


def _check_out(out: Array, shape: Shape, dtype: np.dtype, x: Array, h: Array) -> None:
    if out.shape != shape:
        raise ValueError(f"out has shape {out.shape}, but the result has shape {shape}.")
    if out.dtype != dtype:
        raise TypeError(f"out has dtype {out.dtype}, but x of {x.dtype} and h of {h.dtype} give {dtype}.")
    if not on_gpu(out) and not out.flags.writeable:
        raise ValueError("out is read-only. Pass an array of its own, or leave it out.")
    if out.size and overlaps_itself(out):
        raise ValueError(f"out has strides {out.strides}, so its own elements overlap. Pass an array of its own.")
    for name, argument in (("x", x), ("h", h)):
        if out.size and argument.size and overlap(out, argument):
            raise ValueError(f"out overlaps {name}, which would be overwritten while it is read. Pass a separate out.")


def _on_cpu(x: np.ndarray, h: np.ndarray, out: np.ndarray, conjugate: bool, groups: int) -> None:
    def split(array: np.ndarray, axis: int) -> np.ndarray:  # splitting an axis always gives a view
        return array.reshape(*array.shape[:axis], groups, array.shape[axis] // groups, *array.shape[axis + 1 :])

    np.einsum("bgc...,gfc...->bgf...", split(x, 1), split(h.conj() if conjugate else h, 0), out=split(out, 1))


def _on_gpu(x: Array, h: Array, out: Array, conjugate: bool, groups: int) -> _Launch:
    run, grid, block, layout = launch = _plan(
        len(x), h.shape, (x.strides, h.strides, out.strides), out.dtype, conjugate, groups, out.data.device_id
    )
    run(grid, block, (x, h, out, layout))
    return launch


@functools.lru_cache(maxsize=256)
def _plan(
    batch: int, h: Shape, strides: tuple[Shape, ...], dtype: np.dtype, conjugate: bool, groups: int, device: int
) -> _Launch:
    filters, channels, bins = h[0] // groups, h[1], math.prod(h[2:])
    steps = [in_elements(of_array, dtype) for of_array in strides]
    extents, *trailing = zip(*reversed(merged_axes(h[2:], *(step[2:] for step in steps))), strict=True)
    (rows, columns, in_flight), block = _tiling(batch, filters, bins, dtype.itemsize)
    if max(rows, columns) * max(abs(steps[0][0]), abs(steps[1][0]), abs(steps[2][1])) >= 2**31:
        rows = columns = 1  # offsets within a tile are 32-bit
    counts = ceil_div(filters, columns * block[1]), ceil_div(batch, rows * block[2]), ceil_div(bins, block[0])
    layout = struct_type(_FILE, "Layout", AXES=len(extents))(batch=batch, filters=filters, channels=channels, bins=bins)
    set_fields(layout, extents=extents, filter_blocks=counts[0], batch_blocks=counts[1], bin_blocks=counts[2])
    for array, step, rest in zip((layout.x, layout.h, layout.out), steps, trailing, strict=True):
        set_fields(array, row=step[0], channel=step[1], trailing=rest)
    name = template("complex_mac", dtype, conjugate, rows, columns, in_flight, len(extents))
    return kernel(_FILE, name, device).kernel, (math.prod(counts) * groups,), block, by_value(layout)


def _tiling(batch: int, filters: int, bins: int, itemsize: int) -> tuple[Shape, Shape]:
    """A thread's (batch rows, filters, channels in flight), and the block's (bins, filter tiles, batch tiles)."""
    rows = 1 if batch < 3 else 4 if batch < 8 or itemsize > 8 else 8
    columns = 1 if filters == 1 else 2 if filters == 2 else 4
    down = power_of_two(ceil_div(batch, rows), 2)
    across = power_of_two(ceil_div(filters, columns), 4 // down)
    in_flight = 1 if rows == 8 else 2 if rows == 4 else 4
    return (rows, columns, in_flight), (power_of_two(bins, _THREADS // (down * across)), across, down)
