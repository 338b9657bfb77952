"""The cross-covariance of matched points, the reduction at the heart of rigid alignment."""

import functools
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from cupf.checks import real_number
from cupf.device.arrays import Array, device_of, to_host
from cupf.device.cuda import device_info
from cupf.device.launch import by_value, ceil_div, struct_type
from cupf.device.sources import kernel, template
from cupf.layout import Shape
from cupf.ops.arguments import as_dtype, as_float, as_indices, float_dtype, on_one_device, refuse_entries, require_array
from cupf.ops.faults import Faults, cleared_faults
from cupf.ops.launches import Launches, launch_kind
from cupf.ops.strides import in_elements

MOST_DIMENSIONS = 8  # a thread keeps the whole matrix in registers
_FILE = "ops/cross_covariance.cu"
_BLOCK = (256,)
_PAIRS_A_THREAD = 2
_MOST_BLOCKS = 528  # the same on every card, since it decides the order of the sums
_CACHE_FRACTION = 0.4  # of L2, for the target; a large L2 is two halves, which may both hold a line
_IN_RANGE = 1  # the kernel's status if all indices are in range
_Launch = tuple[Any, Shape, Any, Callable[[], Array], int]  # kernel, grid, layout, a maker of the result, device


class _Workspace(threading.local):
    """Room for the blocks' sums. A kernel outlasts its call, so only launches on one stream may share it."""

    stream = device = faults = None

    def move_to(self, faults: Faults, device: int) -> None:
        import cupy

        self.stream = None
        self.memory = cupy.zeros(1 + _MOST_BLOCKS * (MOST_DIMENSIONS * (MOST_DIMENSIONS + 4) + 2))
        start = self.memory.data.ptr
        addresses = {"arrived": start, "checked": start + 4, "of_block": start + 8, "status": faults.address}
        self.argument = by_value(struct_type(_FILE, "Workspace")(**addresses))
        self.device, self.faults, self.stream = device, faults, faults.stream


_launches = Launches()
_workspace = _Workspace()


def cross_covariance(
    source: Array,
    target: Array,
    correspondences: Array,
    distances: Array | None = None,
    max_distance: float = np.inf,
    *,
    center: bool = False,
) -> Array:
    """The `(D, D)` sum of `outer(source[i], target[correspondences[i]])` over the i with `distances[i] < max_distance`.

    `source` is `(N, D)` and `target` `(M, D)`; `correspondences` and `distances` are `(N,)`. A correspondence of -1
    means no partner. `center` takes the points about the means of the accepted pairs. Sums are in float64, the result
    has the clouds' dtype, and the same arguments give the same bits.
    """
    max_distance = real_number(max_distance, "max_distance")
    if distances is None and max_distance < np.inf:
        raise ValueError(f"max_distance is {max_distance}, but there are no distances to compare. Pass distances too.")
    sums = _sums((source, target, correspondences, distances), max_distance, bool(center))
    if not center:
        return sums
    dimensions = np.shape(source)[1]
    return sums[: dimensions**2].reshape(dimensions, dimensions)


class PairMoments(NamedTuple):
    """The accepted pairs, summed up on the host."""

    covariance: np.ndarray
    source_mean: np.ndarray
    target_mean: np.ndarray
    pairs: int
    squared_distances: float


def pair_moments(source: Array, target: Array, partners: Array, distances: Array, max_distance: float) -> PairMoments:
    """All that aligning needs, from the one pass of `cross_covariance`. The clouds are float64."""
    dimensions = source.shape[1]
    sums = to_host(_sums((source, target, partners, distances), max_distance, center=True))
    rows = sums[:-2].reshape(-1, dimensions)
    return PairMoments(rows[:-2], rows[-2], rows[-1], int(sums[-2]), float(sums[-1]))


def check_clouds(source: Shape, target: Shape, dimensions: range = range(1, MOST_DIMENSIONS + 1)) -> None:
    for name, shape in (("source", source), ("target", target)):
        if len(shape) != 2 or shape[1] not in dimensions:
            raise ValueError(
                f"{name} has shape {shape}, but a cloud is (points, dimensions), with {dimensions[0]} to "
                f"{dimensions[-1]} dimensions. If its points are its columns, pass {name}.T."
            )
    if source[1] != target[1]:
        raise ValueError(f"source has shape {source} and target {target}. Their points need the same dimensions.")


def _checked(source: Array, target: Array, partners: Array, distances: Array) -> tuple[Array, Array, Array, Array]:
    """The arguments in dtypes that the kernel takes; an error if they do not go together."""
    check_clouds(source.shape, target.shape)
    for name, array in (("correspondences", partners), ("distances", distances)):
        if array is not None and array.shape != source.shape[:1]:
            raise ValueError(f"{name} has shape {array.shape}. Pass one for each point of source: {source.shape[:1]}.")
    dtype = np.result_type(float_dtype(source.dtype, "source"), float_dtype(target.dtype, "target"))
    distances = None if distances is None else as_float(distances, "distances")
    return as_dtype(source, dtype), as_dtype(target, dtype), as_indices(partners, "correspondences"), distances


def _check_partners(partners: Array, targets: int) -> None:
    remedy = (
        f"That is out of range: target has {targets} points. "
        f"Pass -1 for no partner, also where a KD-tree that found none gives {targets}."
    )
    refuse_entries((partners < -1) | (partners > targets - 1), partners, "correspondences", remedy)


def _sums(arrays: tuple[Array, ...], max_distance: float, center: bool) -> Array:
    """The matrix. With `center` it is flat, and followed by both means, the count and the sum of squared distances."""
    if launch := _launches.get(launch_kind(arrays, center)):
        return _on_gpu(launch, arrays, max_distance)
    source, target, partners, distances = arrays
    require_array(source=source, target=target, correspondences=partners)
    xp, (source, *others) = on_one_device(source=source, target=target, correspondences=partners, distances=distances)
    with device_of(source):
        checked = _checked(source, *others)
        if xp is np:
            return _on_cpu(*checked, max_distance, center)
        launch = _plan(xp, *checked, center)
        _launches.keep(checked, center, launch)
        return _on_gpu(launch, checked, max_distance)


@np.errstate(over="ignore", invalid="ignore")  # as on the GPU, infinity and NaN show in the result alone
def _on_cpu(
    source: Array, target: Array, partners: Array, distances: Array, max_distance: float, center: bool
) -> np.ndarray:
    _check_partners(partners, len(target))
    if distances is None:
        distances = np.broadcast_to(0.0, partners.shape)
    accepted = (partners >= 0) & (distances < max_distance)
    clouds = [points.astype(np.float64, order="C") for points in (source[accepted], target[partners[accepted]])]
    if not center:
        return np.einsum("ni,nj->ij", *clouds).astype(source.dtype)
    means = [_subtract_mean(points) for points in clouds]
    totals = [accepted.sum(), np.square(distances[accepted], dtype=np.float64).sum()]
    return np.concatenate([np.einsum("ni,nj->ij", *clouds).ravel(), *means, totals]).astype(source.dtype)


def _subtract_mean(points: np.ndarray) -> np.ndarray:
    """Centres the points in place, and gives their mean. Taking one off first keeps it accurate far from zero."""
    if len(points) == 0:
        return np.zeros(points.shape[1])
    origin = points[0].copy()
    points -= origin
    mean = points.mean(axis=0)
    points -= mean
    return origin + mean


def _on_gpu(launch: _Launch, arrays: tuple[Array, ...], max_distance: float) -> Array:
    run, grid, layout, new_result, device = launch
    out, faults = new_result(), cleared_faults()
    if _workspace.stream is not faults.stream or _workspace.faults is not faults or _workspace.device != device:
        _workspace.move_to(faults, device)
    run(grid, _BLOCK, (*arrays, max_distance, layout, out, _workspace.argument))
    if faults.status() != _IN_RANGE:
        _check_partners(arrays[2], len(arrays[1]))
    return out


def _plan(cupy: ModuleType, source: Array, target: Array, partners: Array, distances: Array, center: bool) -> _Launch:
    sources, dimensions = source.shape
    gate = source[:, 0] if distances is None else distances  # lends its dtype and stride to distances that are not read
    name = template("cross_covariance", source.dtype, partners.dtype, gate.dtype, dimensions, center)
    shape = (dimensions * (dimensions + 2) + 2,) if center else (dimensions, dimensions)
    device = source.data.device_id
    cached_targets = max(int(_CACHE_FRACTION * device_info(device).cache_bytes) // (dimensions * target.itemsize), 1)
    layout = struct_type(_FILE, "Layout")(sources=sources, targets=len(target), cached_targets=cached_targets)
    layout.source_row, layout.source_column = in_elements(source.strides, source.dtype)
    layout.target_row, layout.target_column = in_elements(target.strides, target.dtype)
    (layout.partner_stride,), (layout.distance_stride,) = (in_elements(x.strides, x.dtype) for x in (partners, gate))
    grid = (min(max(ceil_div(sources, _BLOCK[0] * _PAIRS_A_THREAD), 1), _MOST_BLOCKS),)
    new_result = functools.partial(cupy.ndarray, shape, source.dtype)
    return kernel(_FILE, name, device).kernel, grid, by_value(layout), new_result, device
