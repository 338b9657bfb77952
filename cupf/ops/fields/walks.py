"""The walk that `track` describes, on the CPU and on the GPU, and its result."""

import functools
import itertools
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType

import numpy as np

from cupf.device.arrays import Array, to_host
from cupf.device.launch import by_value, set_fields, struct_type
from cupf.device.sources import kernel, template
from cupf.ops.arguments import as_float, float_dtype
from cupf.ops.faults import cleared_faults
from cupf.ops.fields.draws import BLOCK, batches, draw_rows, field_layout, grid, not_finite, raise_fault


@dataclass(frozen=True, eq=False, repr=False)
class Tracks:
    """The walkers' paths, on the field's device. `tracks[n]` is walker n's `(lengths[n] + 1, 3)` points."""

    lengths: Array  # (N,) int64: the steps that each walker took
    points: Array  # (lengths.sum() + N, 3) float64: one walker after another
    visits: Array  # (X, Y, Z) int64: the points that lie nearest to each voxel, starts included

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, walker: int) -> Array:
        walker = operator.index(to_host(walker))
        if not -len(self) <= walker < len(self):
            raise IndexError(f"There is no track {walker}: there are {len(self)}.")
        walker %= len(self)
        return self.points[int(self._edges[walker]) : int(self._edges[walker + 1])]

    def __iter__(self) -> Iterator[Array]:
        return (self[walker] for walker in range(len(self)))

    def __repr__(self) -> str:
        return f"<Tracks: {len(self)} walkers, {len(self.points)} points>"

    @functools.cached_property
    def _edges(self) -> np.ndarray:
        return np.concatenate([[0], np.cumsum(to_host(self.lengths) + 1)])


@dataclass(frozen=True)
class Walk:
    """The checked arguments of `track`."""

    field: Array
    directions: Array  # these two are float64 unit vectors
    headings: Array
    starts: Array  # float64, inside the field
    mask: Array | None
    step_size: float
    least_cosine: float
    threshold: float
    max_steps: int
    trilinear: bool
    key: int


def walk_on_gpu(cupy: ModuleType, walk: Walk) -> Tracks:
    field, walkers = as_float(walk.field, "field"), len(walk.starts)
    run = kernel("ops/track.cu", template("track", field.dtype, 8 if walk.trilinear else 1), field.data.device_id)
    units = cupy.zeros((len(walk.directions), 4), np.float32)
    units[:, :3] = walk.directions
    rules = struct_type("ops/track.cu", "Rules")(step_size=walk.step_size, max_steps=walk.max_steps)
    set_fields(rules, least_cosine=walk.least_cosine, threshold=walk.threshold)
    lengths, faults = cupy.empty(walkers, np.int64), cleared_faults()
    arrays = (walk.directions, units, walk.mask, walk.starts, cupy.ascontiguousarray(walk.headings))
    given = (field, field_layout(field), *arrays, walkers, by_value(rules), np.uint64(walk.key), lengths)

    run(grid(walkers), BLOCK, (*given, None, None, None, faults.address))
    raise_fault(faults.wait()[0], field)
    ends = cupy.cumsum(lengths + 1)
    points, visits = cupy.empty((int(ends[-1]) if walkers else 0, 3)), cupy.zeros(field.shape[:3], np.int64)
    run(grid(walkers), BLOCK, (*given, ends - lengths - 1, points, visits, faults.address))
    return Tracks(lengths, points, visits)


def walk_on_cpu(walk: Walk) -> Tracks:
    generator = np.random.default_rng(walk.key)
    walkers, positions, headings = np.arange(len(walk.starts)), walk.starts, walk.headings
    trail = [(walkers, positions)]
    while len(walkers) and len(trail) <= walk.max_steps:
        drawn = _draw(walk, positions, headings, generator.random(len(walkers)))
        axes = walk.directions[drawn]
        headings = np.where((axes * headings).sum(axis=1, keepdims=True) < 0, -axes, axes)
        positions = positions + walk.step_size * headings
        going = (drawn >= 0) & _allowed(walk, positions)
        walkers, positions, headings = walkers[going], positions[going], headings[going]
        trail.append((walkers, positions))
    return _collect(trail, walk.field.shape[:3])


def _draw(walk: Walk, positions: np.ndarray, headings: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
    drawn = np.empty(len(positions), np.int64)
    for batch in batches(np.arange(len(positions)), len(walk.directions)):
        values = _values_at(walk, positions[batch])
        largest = values.max(axis=1, keepdims=True)
        kept = (values > 0) & (values >= walk.threshold * largest)
        kept &= np.abs(np.einsum("na,ak->nk", headings[batch], walk.directions.T.copy())) >= walk.least_cosine
        weights = np.divide(values, largest, out=np.zeros(values.shape), where=kept)
        drawn[batch] = draw_rows(np.cumsum(weights, axis=1), uniforms[batch])
    return drawn


def _values_at(walk: Walk, positions: np.ndarray) -> np.ndarray:
    """The field's `(N, K)` values. Edges clamp, and a voxel that has no weight in a value is not read."""
    dtype = float_dtype(walk.field.dtype, "field")
    inside = np.clip(positions, 0, np.array(walk.field.shape[:3]) - 1)
    nearest = np.rint(inside).astype(np.intp)
    if walk.trilinear:
        below, above = np.floor(inside).astype(np.intp), np.ceil(inside).astype(np.intp)
        values = np.zeros((len(positions), walk.field.shape[3]), dtype)
        for corner in itertools.product((False, True), repeat=3):
            weight = np.where(corner, inside - below, 1 - (inside - below)).prod(axis=1, keepdims=True)
            with np.errstate(over="ignore", invalid="ignore"):
                values += weight.astype(dtype) * walk.field[tuple(np.where(corner, above, below).T)]
    else:
        values = walk.field[tuple(nearest.T)].astype(dtype, copy=False)
    finite = np.isfinite(values).all(axis=1)
    if not finite.all():
        raise not_finite(nearest[finite.argmin()])
    return values


def _allowed(walk: Walk, positions: np.ndarray) -> np.ndarray:
    nearest = np.rint(positions)
    allowed = ((nearest >= 0) & (nearest < walk.field.shape[:3])).all(axis=1)
    if walk.mask is not None:
        allowed[allowed] = walk.mask[tuple(nearest[allowed].astype(np.intp).T)]
    return allowed


def _collect(trail: list[tuple[np.ndarray, np.ndarray]], shape: tuple[int, ...]) -> Tracks:
    """Sorts the (walkers, positions) of each step into one run of points for each walker."""
    counts = np.bincount(np.concatenate([walkers for walkers, _ in trail]))
    firsts, points = np.cumsum(counts) - counts, np.empty((counts.sum(), 3))
    visits = np.zeros(shape, np.int64)
    for step, (walkers, positions) in enumerate(trail):
        points[firsts[walkers] + step] = positions
        np.add.at(visits, tuple(np.rint(positions).astype(np.intp).T), 1)
    return Tracks(counts - 1, points, visits)
