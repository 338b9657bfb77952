"""Probabilistic tractography: walkers that follow the directions which they draw from a field."""

import dataclasses
import functools
import math
from types import ModuleType
from typing import Literal

import numpy as np

from cupf.checks import integer, real_number
from cupf.device.arrays import Array, device_of
from cupf.ops.arguments import as_float, float_dtype, on_one_device, refuse_entries, require_array
from cupf.ops.fields.draws import check_field
from cupf.ops.fields.halves import first_steps, join
from cupf.ops.fields.walks import Tracks, Walk, walk_on_cpu, walk_on_gpu
from cupf.seeds import TRACKING, checked_seed, key

_COSINE_SLACK = 1e-6  # lets in a direction at exactly max_angle, however its cosine is rounded


def track(
    field: Array,
    directions: Array,
    starts: Array,
    headings: Array,
    *,
    step_size: float,
    max_angle: float = 30,
    threshold: float = 0.1,
    mask: Array | None = None,
    max_steps: int = 1000,
    interpolation: Literal["trilinear", "nearest"] = "trilinear",
    seed: int | None = None,
    both_ways: bool = False,
) -> Tracks:
    """Walks from `starts`, `(N, 3)`, through `field`, `(X, Y, Z, K)`, which weighs the axes `directions`, `(K, 3)`.

    At each step a walker interpolates the weights, and drops those below `threshold` times the largest and those more
    than `max_angle` degrees from its heading. It draws among the rest, turns that direction forwards, and moves
    `step_size` along it. It stops when no weight is left, after `max_steps`, or before it would leave `mask` or the
    field. Lengths are in voxels, with integers at their centres. `headings` is `(N, 3)`, or `(3,)` for all walkers.
    With `both_ways` each walker also goes back from its start, against its first step, and the two halves are joined:
    `max_steps` limits each, and the start appears once.
    The method is that of DIPY's probabilistic tracking (Garyfallidis et al. 2014).
    """
    require_array(field=field, directions=directions, starts=starts, headings=headings)
    xp, (field, directions, starts, headings, mask) = on_one_device(
        field=field, directions=directions, starts=starts, headings=headings, mask=mask
    )
    _check_shapes(field, directions, starts, headings, mask)
    if interpolation not in ("trilinear", "nearest"):
        raise ValueError(f"interpolation is {interpolation!r}. Pass 'trilinear' or 'nearest'.")
    if real_number(step_size, "step_size") in (0, np.inf):
        raise ValueError(f"step_size is {step_size}. Pass a finite length above 0, in voxels.")
    seed = checked_seed(seed)
    with device_of(field):
        walk = Walk(
            step_size=float(step_size),
            least_cosine=math.cos(math.radians(real_number(max_angle, "max_angle", 0, 180))) - _COSINE_SLACK,
            threshold=real_number(threshold, "threshold", 0, 1),
            max_steps=integer(max_steps, "max_steps", 0),
            trilinear=interpolation == "trilinear",
            key=key(seed, TRACKING),
            field=field,
            directions=_unit_vectors(xp, directions, "directions"),
            starts=_checked_starts(xp, starts, field),
            headings=xp.broadcast_to(_unit_vectors(xp, headings.reshape(-1, 3), "headings"), starts.shape),
            mask=None if mask is None else _checked_mask(xp, mask),
        )
        run = walk_on_cpu if xp is np else functools.partial(walk_on_gpu, xp)
        forwards = run(walk)
        if not both_ways or not len(forwards):
            return forwards
        against = _unit_vectors(xp, -first_steps(xp, forwards, walk.headings), "headings")
        backwards = run(dataclasses.replace(walk, headings=against, key=key(seed, TRACKING, 1)))
        return join(xp, backwards, forwards, run(dataclasses.replace(walk, max_steps=0)).visits)


def _check_shapes(field: Array, directions: Array, starts: Array, headings: Array, mask: Array) -> None:
    check_field(field)
    if directions.shape != (field.shape[3], 3):
        raise ValueError(f"directions has shape {directions.shape}, but this field needs {(field.shape[3], 3)}.")
    if starts.ndim != 2 or starts.shape[1] != 3:
        raise ValueError(f"starts has shape {starts.shape}. Pass (walkers, 3).")
    if headings.shape not in (starts.shape, (3,)):
        raise ValueError(f"headings has shape {headings.shape}. Pass {starts.shape}, as starts, or (3,) for all.")
    if mask is not None and mask.shape != field.shape[:3]:
        raise ValueError(f"mask has shape {mask.shape}, but the field has {field.shape[:3]} voxels.")


def _unit_vectors(xp: ModuleType, vectors: Array, name: str) -> Array:
    vectors = xp.ascontiguousarray(as_float(vectors, name), np.float64)
    x, y, z = xp.abs(vectors).T
    largest = xp.maximum(xp.maximum(x, y), z)
    refuse_entries(~((largest > 0) & (largest < np.inf)), vectors, name, "A direction must be finite and not zero.")
    x, y, z = (scaled := vectors / largest[:, None]).T  # whose length neither overflows nor is denormal
    return scaled / xp.hypot(xp.hypot(x, y), z)[:, None]


def _checked_starts(xp: ModuleType, starts: Array, field: Array) -> Array:
    starts = xp.ascontiguousarray(as_float(starts, "starts"), np.float64)
    nearest = xp.rint(starts)
    outside = ~((nearest >= 0) & (nearest < xp.asarray(field.shape[:3])))
    remedy = f"That is out of range for a field of {field.shape[:3]} voxels. Pass positions in voxels, not millimetres."
    refuse_entries(outside[:, 0] | outside[:, 1] | outside[:, 2], starts, "starts", remedy)
    return starts


def _checked_mask(xp: ModuleType, mask: Array) -> Array:
    if mask.dtype != bool:
        float_dtype(mask.dtype, "mask")
        refuse_entries(xp.isnan(mask), mask, "mask", "Pass booleans, such as anisotropy > 0.2.")
    return xp.ascontiguousarray(mask, bool)
