"""Rigid alignment of two point clouds by iterated closest points (Besl and McKay 1992)."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

import numpy as np

from cupf.checks import integer, real_number
from cupf.device.arrays import Array, device_of, to_host
from cupf.errors import warn
from cupf.ops.arguments import as_float, on_one_device, refuse_entries, require_array
from cupf.ops.cross_covariance import PairMoments, check_clouds, pair_moments

_SMALLEST, _LARGEST = 1e-100, 1e100  # of a cloud's coordinates, so that sums of squares are neither zero nor infinite
_SUMS_ROUNDING = 1e-13  # of a covariance, as a fraction of its largest singular value
_LOOSEST = 1e-6  # of the pairs' size: a fit that is still far off can change its rmse by little more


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
    is closer than `max_distance`, and fits those pairs by least squares. It has converged once `fitness` changes by
    less than `tolerance`, and `inlier_rmse` by that fraction of the pairs' size at most, so the unit does not matter.
    A tolerance above 1e-6 loosens only the test of `fitness`.
    Pairs in a line leave a free axis, about which the cloud is not turned. If that leaves part of `source` unplaced,
    there is a warning, and `converged` is False.
    """
    require_array(source=source, target=target)
    xp, (source, target) = on_one_device(source=source, target=target)
    check_clouds(source.shape, target.shape, range(2, 4))
    max_distance, tolerance = real_number(max_distance, "max_distance"), real_number(tolerance, "tolerance")
    max_iterations = integer(max_iterations, "max_iterations", 0)
    transform = _checked_init(init, source.shape[1])
    with device_of(source):
        precisions = _precision(source), _precision(target)
        source, target = _checked_cloud(xp, source, "source"), _checked_cloud(xp, target, "target")
        match = _matcher(xp, source, target, max_distance)
        moments, iterations, converged = match(transform), 0, False
        while moments.pairs and not converged and iterations < max_iterations:
            transform = _best_fit(moments, _rounding(moments, transform, precisions)) @ transform
            before, moments = moments, match(transform)
            iterations, converged = iterations + 1, _has_settled(before, moments, len(source), tolerance)
        if converged and not _pairs_fix_source(xp, source, moments, _rounding(moments, transform, precisions)):
            converged = False
            warn(
                f"icp cannot tell how to turn source: its {moments.pairs} pairs lie in a line or at a point, to within "
                "their distances, so converged is False. Pass clouds that share more of their shape, a closer init, "
                "or a max_distance that pairs all of what they share and no more."
            )
        return Alignment(xp.asarray(transform), moments.pairs / len(source), _rmse(moments), iterations, converged)


def _precision(cloud: Array) -> float:
    """The largest relative error of a coordinate, as the user stored it."""
    return float(np.finfo(cloud.dtype if cloud.dtype.kind == "f" else np.float64).eps) / 2


def _checked_cloud(xp: ModuleType, cloud: Array, name: str) -> Array:
    if len(cloud) == 0:
        raise ValueError(f"{name} is empty. Pass a cloud of at least one point.")
    cloud = xp.ascontiguousarray(as_float(cloud, name), np.float64)
    remedy = f"Drop the points that are not finite, or far too large: {name}[(abs({name}) < {_LARGEST}).all(axis=1)]."
    refuse_entries(~(xp.abs(cloud) < _LARGEST).all(axis=1), cloud, name, remedy)
    if 0 < float(xp.abs(cloud).max()) < _SMALLEST:
        raise ValueError(f"{name} has no coordinate as large as {_SMALLEST}. Pass the clouds in a smaller unit.")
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
    slack = 1e-8 if transform[:-1, -1].any() else 0  # a transposed transform has no translation, in whatever unit
    if not np.allclose(transform[-1], identity[-1], atol=slack):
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


def _best_fit(moments: PairMoments, rounding: float) -> np.ndarray:
    """The rigid transform of least squares, never a reflection (Kabsch 1976; Umeyama 1991).

    Where several rotations fit equally well, it has the smallest.
    """
    left, _, right = np.linalg.svd(moments.covariance)
    dimensions, axes = len(left), _axes(moments, rounding)
    if axes == dimensions - 1:
        if np.linalg.det(left @ right) < 0:
            right[-1] *= -1
        rotation = (left @ right).T
    else:
        rotation = _shortest_turn(left[:, 0], right[0]) if axes else np.eye(dimensions)
    transform = np.eye(dimensions + 1)
    transform[:-1, :-1], transform[:-1, -1] = rotation, moments.target_mean - rotation @ moments.source_mean
    return transform


def _shortest_turn(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """Rodrigues' rotation from one unit vector to another. Nearest neighbours never make the two opposite."""
    skew = np.outer(end, start) - np.outer(start, end)
    return np.eye(3) + skew + skew @ skew / (1 + start @ end)


def _axes(moments: PairMoments, least_width: float) -> int:
    """Along how many axes the pairs spread by more than `least_width`. D - 1 fix a rotation, so no more are counted."""
    variances = np.linalg.svd(moments.covariance, compute_uv=False)[:-1] / moments.pairs
    return int((variances > max(least_width**2, _SUMS_ROUNDING * variances[0])).sum())


def _rounding(moments: PairMoments, transform: np.ndarray, precisions: tuple[float, float]) -> float:
    """The width that the rounding of their coordinates alone could give to pairs in a line."""
    source_mean = np.linalg.solve(transform[:-1, :-1], moments.source_mean - transform[:-1, -1])
    reaches = np.linalg.norm([source_mean, moments.target_mean], axis=1) + _radius(moments)
    error = float(reaches @ precisions)
    return math.sqrt(error * (error + _rmse(moments)))  # one cloud's error also multiplies the other's true width


def _pairs_fix_source(xp: ModuleType, source: Array, moments: PairMoments, rounding: float) -> bool:
    """Whether the pairs fix every turn that would move `source`. A width like their distances may be all noise."""
    axes = _axes(moments, max(rounding, 2 * _rmse(moments)))
    if axes == source.shape[1] - 1:
        return True
    with_itself = pair_moments(source, source, xp.arange(len(source)), xp.zeros(len(source)), np.inf)
    return axes >= _axes(with_itself, rounding)


def _has_settled(before: PairMoments, after: PairMoments, points: int, tolerance: float) -> bool:
    if not after.pairs or abs(after.pairs - before.pairs) >= tolerance * points:
        return False
    # The size is three radii each way. A few far points would inflate it, so the pairs' distances cap it.
    size = min(6 * _radius(after), 1000 * _rmse(after))
    # Rounding keeps changing the distances of an exact fit, by up to some tens of ulps.
    rounding = 1e-14 * (float(np.linalg.norm(after.target_mean)) + _radius(after))
    return abs(_rmse(after) - _rmse(before)) <= max(min(tolerance, _LOOSEST) * size, rounding)


def _radius(moments: PairMoments) -> float:
    """The pairs' root mean square distance from their centre, as far as both clouds agree on it."""
    return math.sqrt(abs(np.trace(moments.covariance)) / moments.pairs)


def _rmse(moments: PairMoments) -> float:
    return math.sqrt(moments.squared_distances / max(moments.pairs, 1))
