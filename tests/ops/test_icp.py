import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation
from support.views import scrambled

import cupf
from cupf.device.arrays import to_host

pytestmark = pytest.mark.filterwarnings("error:icp")


def surface(points, seed=0):
    u, v = np.random.default_rng(seed).uniform(-1, 1, (2, points))
    return np.stack([u, v, 0.4 * np.sin(3 * u) * np.cos(4 * v) + 0.3 * u**2], axis=1)


def rigid(rotation_vector, translation):
    transform = np.eye(4)
    transform[:3, :3], transform[:3, 3] = Rotation.from_rotvec(rotation_vector).as_matrix(), translation
    return transform


def moved(cloud, transform):
    return cloud @ transform[:-1, :-1].T + transform[:-1, -1]


def test_recovers_a_motion_despite_outliers(xp):
    target, truth = surface(900), rigid([0.05, -0.08, 0.1], [0.04, -0.03, 0.02])
    source = np.concatenate([moved(target[:600], np.linalg.inv(truth)), 5 + surface(200, 1)])
    rng = np.random.default_rng(0)
    fit = cupf.icp(scrambled(xp, source.astype(np.float32), rng), scrambled(xp, target, rng), 0.3)
    assert isinstance(fit.transform, xp.ndarray)
    assert np.abs(to_host(fit.transform) - truth).max() < 1e-6
    assert (fit.fitness, fit.converged) == (0.75, True) and fit.inlier_rmse < 1e-6 and 1 < fit.iterations < 200


def test_one_iteration_is_the_least_squares_fit_of_the_close_pairs(xp):
    source, target, init = surface(300, 1), surface(400, 2), rigid([0, 0.1, 0], [0.1, 0, 0])
    distances = cdist(moved(source, init), target)
    close = distances.min(1) < 0.1
    a, b = source[close], target[distances.argmin(1)[close]]
    rotation = Rotation.align_vectors(b - b.mean(0), a - a.mean(0))[0]
    wanted = rigid(rotation.as_rotvec(), b.mean(0) - rotation.apply(a.mean(0)))
    after = cdist(moved(source, wanted), target).min(1)

    fit = cupf.icp(xp.asarray(source), xp.asarray(target), 0.1, init=init, max_iterations=1)
    assert 0.2 < close.mean() < 0.8
    assert np.abs(to_host(fit.transform) - wanted).max() < 1e-12
    assert fit.fitness == np.mean(after < 0.1)
    assert fit.inlier_rmse == pytest.approx(np.sqrt(np.mean(after[after < 0.1] ** 2)))
    assert (fit.iterations, fit.converged) == (1, False)


def test_a_mirror_image_gives_a_rotation(xp):
    tetrahedron = np.array([[0, 0, 0.1], [4, 0, -0.1], [0, 3, -0.2], [5, 5, 0.3]])
    fit = cupf.icp(xp.asarray(tetrahedron), xp.asarray(tetrahedron * [1, 1, -1]), np.inf)
    assert np.linalg.det(to_host(fit.transform)) == pytest.approx(1)
    assert fit.inlier_rmse > 0.1


def test_works_in_a_plane_far_from_the_origin(xp):
    target = surface(200)[:, :2] + 1e7
    fit = cupf.icp(xp.asarray(target + [0.01, -0.02]), xp.asarray(target), 0.5)
    assert np.abs(moved(target + [0.01, -0.02], to_host(fit.transform)) - target).max() < 1e-6


def test_no_pairs_leave_the_start(xp):
    fit = cupf.icp(xp.asarray([[0, 0, 0]]), xp.asarray([[2, 0, 0], [0, 3, 0]]), 2)
    assert np.array_equal(to_host(fit.transform), np.eye(4))
    assert (fit.fitness, fit.inlier_rmse, fit.iterations, fit.converged) == (0, 0, 0, False)


def test_bad_arguments(xp):
    cloud = xp.asarray(surface(10))
    holed = surface(10)
    holed[7, 1] = np.nan
    for changes, words in [
        ({"source": cloud.T}, r"source\.T"),
        ({"target": cloud[:0]}, "target is empty"),
        ({"target": xp.asarray(holed)}, r"target\[7\].*not finite"),
        ({"source": cloud * 1e200}, r"source\[0\].*too large"),
        ({"source": cloud * 1e-200}, "source has no coordinate as large"),
        ({"init": rigid([0, 0, 0], [1e-9, 0, 0]).T}, r"init\.T"),
        ({"init": np.diag([1, 1, -1, 1])}, "init mirrors"),
        ({"init": np.diag([1, 1, 0, 1])}, "init mirrors or flattens"),
        ({"max_distance": -1}, "max_distance"),
        ({"max_iterations": -1}, "max_iterations"),
        ({"init": np.eye(3)}, "init has shape"),
        ({"init": np.full((4, 4), np.nan)}, "finite"),
        ({"init": rigid([0, 0, 0], [1, 2, 3]).T}, r"init\.T"),
    ]:
        with pytest.raises(ValueError, match=words):
            cupf.icp(**{"source": cloud, "target": cloud, "max_distance": 1} | changes)


@pytest.mark.parametrize("same_points", [True, False])
@pytest.mark.parametrize(("unit", "origin"), [(1e-3, 0), (1e-9, 0), (1e-60, 0), (1e12, 0), (1, 1e6), (1e-3, 1e3)])
def test_the_unit_and_the_origin_do_not_matter(xp, unit, origin, same_points):
    target, truth = surface(900), rigid([0.1, -0.15, 0.2], [0.1, -0.1, 0.05])
    source = moved(surface(900, 0 if same_points else 1), np.linalg.inv(truth))
    plain = cupf.icp(xp.asarray(source), xp.asarray(target), 0.5)
    source_there, target_there = source * unit + origin, target * unit + origin
    fit = cupf.icp(xp.asarray(source_there), xp.asarray(target_there), 0.5 * unit)
    aligned = (moved(source_there, to_host(fit.transform)) - origin) / unit
    assert np.abs(aligned - moved(source, to_host(plain.transform))).max() < 1e-7
    assert np.abs(aligned - moved(source, truth)).max() < (1e-7 if same_points else 0.05)
    assert (fit.fitness, fit.iterations, fit.converged) == (plain.fitness, plain.iterations, True)


@pytest.mark.parametrize("tolerance", [1e-4, 1e-3, 1e-2, 1])
@pytest.mark.parametrize(("unit", "origin"), [(1000, 0), (1e-3, 0), (1, 1e8)])
def test_a_loose_tolerance_does_not_end_the_fit_early(xp, tolerance, unit, origin):
    target = surface(900) * [1, 1, 0.25]
    source, target = (cloud * unit + origin for cloud in (moved(target, rigid([0, 0, 0.15], [0.1, 0.05, 0])), target))
    fit = cupf.icp(xp.asarray(source), xp.asarray(target), 0.5 * unit, tolerance=tolerance)
    assert fit.converged and np.abs(moved(source, to_host(fit.transform)) - target).max() < 1e-5 * unit


def test_a_far_point_does_not_end_the_fit_early(xp):
    target, truth = np.concatenate([surface(900), [[0, 0, 1e6]]]), rigid([0, 0, 0.3], [0, 0, 0])
    fit = cupf.icp(xp.asarray(moved(target, np.linalg.inv(truth))), xp.asarray(target), np.inf)
    assert fit.converged and np.abs(to_host(fit.transform) - truth).max() < 1e-3


@pytest.mark.parametrize("origin", [0, 100])
@pytest.mark.parametrize("points", [2, 9])
def test_a_line_is_not_turned_about(xp, dtype, points, origin):
    for seed in range(5):
        along, across = Rotation.from_quat(np.random.default_rng(seed).normal(size=4)).as_matrix()[:2]
        line, truth = np.linspace(-1, 1, points)[:, None] * along, rigid(0.05 * across, [0.01, 0.02, -0.01])
        source, target = (xp.asarray((cloud + origin).astype(dtype)) for cloud in (line, moved(line, truth)))
        fit = cupf.icp(source, target, 0.5)
        assert np.abs(to_host(fit.transform)[:3, :3] - truth[:3, :3]).max() < 1e-4
        assert fit.converged and fit.inlier_rmse < 1e-4


def test_a_line_rounded_far_away_is_not_turned_about_after_init(xp):
    line = np.linspace(-1, 1, 9)[:, None] * [0.3, 0.5, 0.7]
    source, target = (line + 1000).astype(np.float32), (line + 0.01).astype(np.float32)
    fit = cupf.icp(xp.asarray(source), xp.asarray(target), 0.5, init=rigid([0, 0, 0], [-1000] * 3))
    assert fit.converged and np.abs(to_host(fit.transform)[:3, :3] - np.eye(3)).max() < 1e-4


def test_a_thin_cloud_is_turned_about_its_length(xp):
    target, truth = surface(30) * [1, 1e-4, 1e-4], rigid([0.3, 0, 0], [0, 0, 0])
    fit = cupf.icp(xp.asarray(moved(target, np.linalg.inv(truth))), xp.asarray(target), 0.5)
    assert fit.converged and np.abs(to_host(fit.transform) - truth).max() < 1e-6


@pytest.mark.parametrize(("dimensions", "pairs"), [(3, 1), (3, 2), (2, 1)])
def test_too_few_pairs_to_place_the_cloud_are_reported(xp, dimensions, pairs):
    source = 100 * surface(20)[:, :dimensions]
    with pytest.warns(RuntimeWarning, match=f"its {pairs} pairs lie in a line.*max_distance"):
        fit = cupf.icp(xp.asarray(source), xp.asarray(source[:pairs] + 0.01), 0.1)
    assert not fit.converged and np.abs(moved(source, to_host(fit.transform)) - source - 0.01).max() < 1e-9


@pytest.mark.parametrize("points", [10, 300])
def test_a_line_whose_width_is_noise_is_reported(xp, points):
    line = np.linspace(-1, 1, points)[:, None] * [0.3, 0.5, 0.7]
    source, target = line + np.random.default_rng(0).normal(0, 0.003, (2, points, 3))
    with pytest.warns(RuntimeWarning, match="lie in a line"):
        assert not cupf.icp(xp.asarray(source), xp.asarray(target), 0.5).converged


def test_clouds_of_one_point(xp):
    fit = cupf.icp(xp.asarray([[0, 0, 0]]), xp.asarray([[1, 2, 3]]), 4)
    assert np.array_equal(to_host(fit.transform), rigid([0, 0, 0], [1, 2, 3])) and fit.converged
