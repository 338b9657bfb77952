"""Draws a direction for each walker from the weights at its voxel."""

from types import ModuleType

import numpy as np

from cupf.device.arrays import Array, array_module, device_of, to_host
from cupf.device.launch import ceil_div
from cupf.device.sources import kernel, template
from cupf.ops.arguments import as_dtype, as_float, as_indices, on_one_device, refuse_entries, require_array
from cupf.ops.faults import cleared_faults
from cupf.ops.fields.draws import BLOCK, batches, check_field, draw_rows, field_layout, grid, not_finite, raise_fault
from cupf.ops.strides import in_elements
from cupf.seeds import DRAWING, checked_seed, key

_RUN = 4  # directions that a thread loads at once


def sample_field(
    field: Array,
    voxels: Array,
    condition: Array | None = None,
    previous: Array | None = None,
    *,
    seed: int | None = None,
) -> Array:
    """Walker n draws direction k with weight `max(0, field[*voxels[n], k]) * condition[k, previous[n]]`.

    `field` is `(X, Y, Z, K)`, `condition` `(K, K)` and `previous` `(N,)`. `voxels` is `(N, 3)`, or `(steps, N, 3)`,
    where each draw is the next one's `previous`. The draws are int64, shaped `(N,)` or `(steps, N)`. A walker whose
    weights are all zero draws -1, and -1 stays -1. Without `previous` the first draw has no condition.
    """
    require_array(field=field, voxels=voxels)
    xp, (field, voxels, condition, previous) = on_one_device(
        field=field, voxels=voxels, condition=condition, previous=previous
    )
    _check_shapes(field, voxels, condition, previous)
    draw_key = key(checked_seed(seed), DRAWING)
    with device_of(field):
        voxels = as_indices(voxels, "voxels")
        if condition is not None:  # float32 holds booleans exactly, and spares a float32 field float64 sums
            condition = as_float(condition.astype(np.float32) if condition.dtype == bool else condition, "condition")
        if previous is not None:
            previous = as_indices(previous, "previous")
        if xp is np:
            return _on_cpu(field, voxels, condition, previous, draw_key)
        return _on_gpu(xp, as_float(field, "field"), voxels, condition, previous, draw_key)


def _check_shapes(field: Array, voxels: Array, condition: Array, previous: Array) -> None:
    check_field(field)
    if voxels.ndim not in (2, 3) or voxels.shape[-1] != 3:
        raise ValueError(f"voxels has shape {voxels.shape}. Pass (walkers, 3) or (steps, walkers, 3).")
    square = field.shape[3:] * 2
    if condition is not None and condition.shape != square:
        raise ValueError(f"condition has shape {condition.shape}. Pass (directions, directions), which is {square}.")
    if previous is not None and previous.shape != voxels.shape[-2:-1]:
        raise ValueError(f"previous has shape {previous.shape}. Pass one for each walker: {voxels.shape[-2:-1]}.")


def _check_values(field: Array, voxels: Array, condition: Array, previous: Array) -> None:
    """On the GPU the kernels check as they read, and this only finds the words for what they saw."""
    xp, directions = array_module(field), field.shape[3]
    outside = ((voxels < 0) | (voxels >= xp.asarray(field.shape[:3]))).any(axis=-1)
    refuse_entries(outside, voxels, "voxels", f"That is out of range for a field of {field.shape[:3]} voxels.")
    if previous is not None:
        remedy = f"That is out of range: pass a direction from 0 to {directions - 1}, or -1 for a walker that stopped."
        refuse_entries((previous < -1) | (previous >= directions), previous, "previous", remedy)
    if condition is not None:
        condition = to_host(condition)  # CuPy takes a tiny negative float32 for zero
        bad = ~np.isfinite(condition) | (condition < 0)
        refuse_entries(bad, condition, "condition", "Its entries must be finite and not negative.")


def _on_cpu(field: np.ndarray, voxels: np.ndarray, condition: Array, previous: Array, draw_key: int) -> np.ndarray:
    _check_values(field, voxels, condition, previous)
    generator = np.random.default_rng(draw_key)
    steps = voxels if voxels.ndim == 3 else voxels[None]
    draws = np.full(steps.shape[:2], -1, np.int64)
    for places, drawn in zip(steps, draws, strict=True):
        uniforms = generator.random(len(places))
        moving = np.arange(len(places)) if previous is None else np.flatnonzero(previous >= 0)
        for batch in batches(moving, field.shape[3]):
            factors = 1.0 if condition is None or previous is None else condition.T[previous[batch]]
            drawn[batch] = draw_rows(_running_sums(field, places[batch], factors), uniforms[batch])
        previous = drawn
    return draws.reshape(voxels.shape[:-1])


def _running_sums(field: np.ndarray, voxels: np.ndarray, factors: np.ndarray | float) -> np.ndarray:
    values = field[tuple(voxels.T)]
    with np.errstate(over="ignore", invalid="ignore"):
        running = np.cumsum(np.maximum(values, 0, dtype=np.float64) * factors, axis=1)
    finite = np.isfinite(values).all(axis=1) & np.isfinite(running[:, -1])
    if not finite.all():
        raise not_finite(voxels[finite.argmin()])
    return running


def _on_gpu(cupy: ModuleType, field: Array, voxels: Array, condition: Array, previous: Array, draw_key: int) -> Array:
    faults = cleared_faults()
    rows = None if condition is None else _condition_rows(cupy, condition, faults.address)
    factors = field.dtype if rows is None else rows.dtype
    name = template("sample_field", field.dtype, factors, voxels.dtype, _has_aligned_runs(field))
    steps, walkers = (1, *voxels.shape[:-1])[-2:]
    before = None if previous is None else cupy.ascontiguousarray(as_dtype(previous, np.dtype(np.int64)))
    draws = cupy.empty(voxels.shape[:-1], np.int64)
    given = (field, field_layout(field), rows, cupy.ascontiguousarray(voxels), before, steps, walkers)
    run = kernel("ops/sample_field.cu", name, field.data.device_id)
    run(grid(walkers), BLOCK, (*given, np.uint64(draw_key), draws, faults.address))
    bad_argument, bad_voxel = faults.wait()
    if bad_argument:
        _check_values(field, voxels, condition, previous)
    raise_fault(bad_voxel, field)
    return draws


def _condition_rows(cupy: ModuleType, condition: Array, faults: int) -> Array:
    """The condition transposed, since a walker reads one column of it."""
    directions = len(condition)
    rows = cupy.empty((directions, ceil_div(directions, _RUN) * _RUN), condition.dtype)
    run = kernel("ops/sample_field.cu", template("condition_rows", condition.dtype), condition.data.device_id)
    strides = in_elements(condition.strides, condition.dtype)
    run((ceil_div(rows.size, BLOCK[0]),), BLOCK, (condition, directions, *strides, rows, faults))
    return rows


def _has_aligned_runs(field: Array) -> bool:
    """Whether every voxel's weights can be loaded 16 bytes at a time."""
    *between_voxels, between_directions = field.strides
    aligned = not any(offset % 16 for offset in (field.data.ptr, *between_voxels))
    return aligned and between_directions == field.itemsize and field.shape[3] % _RUN == 0
