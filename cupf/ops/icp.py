"""Rigid alignment of two point clouds by iterated closest points (Besl and McKay 1992)."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

import numpy as np

from cupf.checks import integer, real_number
from cupf.device.arrays import Array, device_of, to_host
from cupf.ops.arguments import as_float, on_one_device, refuse_entries, require_array
from cupf.ops.cross_covariance import PairMoments, check_clouds, pair_moments

_LARGEST = 1e100  # of a coordinate, so that sums of squares stay finite


@dataclass(frozen=True, eq=False)
class Alignment:
    """What `icp` found."""

    transform: Array  # (D + 1, D + 1), float64, on the clouds' device: maps source to target
    fitness: float  # the fraction of source points that have a target point within max_distance
    inlier_rmse: float  # the root mean square distance of those pairs
    iterations: int
    converged: bool


def icp(
    source: Array,
    target: Array,
    max_distance: float,
    *,
    init: Array | None = None,
    max_iterations: int = 200,
    tolerance: float = 1e-6,
) -> Alignment:
    """The rotation and translation that lay `source`, `(N, D)`, onto `target`, `(M, D)`, with D = 2 or 3.

    Starting from the transform `init`, each iteration pairs every source point with its nearest target point, if that
    is closer than `max_distance`, and fits those pairs by least squares. It has converged once `fitness` and
    `inlier_rmse` both change by less than `tolerance`.
    """
    require_array(source=source, target=target)
    xp, (source, target) = on_one_device(source=source, target=target)
    check_clouds(source.shape, target.shape, range(2, 4))
    max_distance, tolerance = real_number(max_distance, "max_distance"), real_number(tolerance, "tolerance")
    max_iterations = integer(max_iterations, "max_iterations", 0)
    transform = _checked_init(init, source.shape[1])
    with device_of(source):
        source, target = _checked_cloud(xp, source, "source"), _checked_cloud(xp, target, "target")
        match = _matcher(xp, source, target, max_distance)
        moments, iterations, converged = match(transform), 0, False
        while moments.pairs and not converged and iterations < max_iterations:
            transform = _best_fit(moments) @ transform
            before, moments = _scores(moments, len(source)), match(transform)
            change = np.abs(np.subtract(_scores(moments, len(source)), before)).max()
            iterations, converged = iterations + 1, bool(moments.pairs and change < tolerance)
        return Alignment(xp.asarray(transform), *_scores(moments, len(source)), iterations, converged)


def _checked_cloud(xp: ModuleType, cloud: Array, name: str) -> Array:
    if len(cloud) == 0:
        raise ValueError(f"{name} is empty. Pass a cloud of at least one point.")
    cloud = xp.ascontiguousarray(as_float(cloud, name), np.float64)
    remedy = f"Drop the points that are not finite, or far too large: {name}[(abs({name}) < {_LARGEST}).all(axis=1)]."
    refuse_entries(~(xp.abs(cloud) < _LARGEST).all(axis=1), cloud, name, remedy)
    return cloud


def _checked_init(init: Array | None, dimensions: int) -> np.ndarray:
    identity = np.eye(dimensions + 1)
    if init is None:
        return identity
    _, (init,) = on_one_device(init=to_host(init))
    transform = as_float(init, "init").astype(np.float64)
    if transform.shape != identity.shape:
        raise ValueError(f"init has shape {transform.shape}. Pass a homogeneous transform of shape {identity.shape}.")
    refuse_entries(~np.isfinite(transform), transform, "init", "A transform must be finite.")
    if not np.allclose(transform[-1], identity[-1]):
        raise ValueError(
            f"init's last row is {transform[-1].tolist()}, not {identity[-1].tolist()}. "
            "If the translation is there, pass init.T."
        )
    if not np.linalg.det(transform[:-1, :-1]) > 0:
        raise ValueError("init mirrors or flattens the cloud, which no rotation undoes. Pass a rotation and a shift.")
    return transform


def _matcher(xp: ModuleType, source: Array, target: Array, max_distance: float) -> Callable[[np.ndarray], PairMoments]:
    """A function that moves `source` by a transform, pairs it with `target`, and sums the pairs up."""
    if xp is np:
        from scipy.spatial import KDTree
    else:
        from cupyx.scipy.spatial import KDTree  # type: ignore[no-redef]
    tree = KDTree(target)

    def match(transform: np.ndarray) -> PairMoments:
        *columns, moved = xp.asarray(np.ascontiguousarray(transform[:-1].T))
        for axis, column in enumerate(columns):  # a matrix product would need cuBLAS
            moved = moved + source[:, axis, None] * column
        moved = xp.ascontiguousarray(moved)  # CuPy's tree ignores strides
        distances, nearest = tree.query(moved, distance_upper_bound=max_distance)
        # A point with no neighbour has an index past the end, and a distance of infinity that keeps it out.
        return pair_moments(moved, target, xp.minimum(nearest, len(target) - 1), distances, max_distance)

    return match


def _best_fit(moments: PairMoments) -> np.ndarray:
    """The rigid transform of least squares, never a reflection (Kabsch 1976; Umeyama 1991)."""
    left, _, right = np.linalg.svd(moments.covariance)
    if np.linalg.det(left @ right) < 0:
        right[-1] *= -1
    transform = np.eye(len(left) + 1)
    transform[:-1, :-1] = rotation = (left @ right).T
    transform[:-1, -1] = moments.target_mean - rotation @ moments.source_mean
    return transform


def _scores(moments: PairMoments, points: int) -> tuple[float, float]:
    """The fitness and the inliers' root mean square distance."""
    return moments.pairs / points, math.sqrt(moments.squared_distances / max(moments.pairs, 1))
