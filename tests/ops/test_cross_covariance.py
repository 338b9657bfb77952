import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.views import scrambled

import cupf
from cupf.device.arrays import to_host


def expected(source, target, partners, accepted=True, center=False):
    accepted = (partners >= 0) & accepted
    a, b = source[accepted].astype(np.longdouble), target[partners[accepted]].astype(np.longdouble)
    if center and len(a):
        a, b = a - a.mean(0), b - b.mean(0)
    return (a.T @ b).astype(np.float64)


def assert_close(got, wanted, tolerance):
    assert got.shape == wanted.shape
    assert np.abs(to_host(got) - wanted).max() <= tolerance * np.abs(wanted).max()


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize(
    ("dimensions", "real", "index"),
    [
        (3, "float32", "int32"),
        (3, "float64", "int64"),
        (2, "float32", "int64"),
        (1, "float64", "int32"),
        (8, "float64", "int64"),
    ],
)
def test_any_sizes_and_strides(xp, dimensions, real, index, center):
    rng = np.random.default_rng(dimensions)
    for sources, targets in [(0, 4), (1, 1), (5, 900), (257, 3), (1025, 700), (9001, 4000)]:
        source, target = (rng.normal(2, 1, (n, dimensions)).astype(real) for n in (sources, targets))
        partners, distances = rng.integers(-1, targets, sources).astype(index), rng.random(sources).astype(real)
        arrays = [scrambled(xp, array, rng) for array in (source, target, partners, distances)]
        tolerance = 1e-7 if real == "float32" else 1e-12
        gated = cupf.cross_covariance(*arrays, 0.6, center=center)
        assert isinstance(gated, xp.ndarray) and gated.dtype == real
        assert_close(gated, expected(source, target, partners, distances < 0.6, center), tolerance)
        assert_close(
            cupf.cross_covariance(*arrays[:3], center=center),
            expected(source, target, partners, True, center),
            tolerance,
        )


def test_ten_million_float32_pairs_are_accurate_and_repeatable(xp):
    rng = np.random.default_rng(0)
    source, target = rng.random((2, 1000, 3), np.float32)
    partners = rng.integers(0, 1000, 1000, np.int32)
    arrays = [xp.asarray(array) for array in (np.tile(source, (10_000, 1)), target, np.tile(partners, 10_000))]
    first = cupf.cross_covariance(*arrays)
    assert_close(first, 10_000 * expected(source, target, partners), 1e-7)
    assert to_host(cupf.cross_covariance(*arrays)).tobytes() == to_host(first).tobytes()


@pytest.mark.parametrize(("real", "offset", "tolerance"), [("float32", 1e5, 1e-7), ("float64", 1e10, 1e-12)])
def test_centring_far_from_the_origin_ignores_rejected_points(xp, real, offset, tolerance):
    rng = np.random.default_rng(1)
    source = (offset + rng.normal(size=(300_000, 3))).astype(real)
    target = (rng.normal(size=source.shape) - source).astype(real)
    partners, distances = np.arange(len(source)), rng.random(len(source)).astype(real)
    distances[:3000], source[:1500], source[1500:3000] = 9, np.nan, 0
    wanted = expected(source - offset, target + offset, partners, distances < 0.5, center=True)
    arrays = [xp.asarray(array) for array in (source, target, partners, distances)]
    results = [to_host(cupf.cross_covariance(*arrays, 0.5, center=True)) for _ in range(3)]
    assert_close(results[0], wanted, tolerance)
    assert len({result.tobytes() for result in results}) == 1


def test_the_gate_is_strict_and_not_squared(xp):
    source = xp.asarray(np.float32([[1], [10], [100], [1000], [10_000]]))
    distances = xp.asarray(np.float32([0.6, 0.7, 0.8, np.nan, np.inf]))
    arrays = source, xp.asarray(np.float32([[1]])), xp.zeros(5, np.int32), distances
    assert [cupf.cross_covariance(*arrays, gate).item() for gate in (0.7, 0.71, np.inf, 0)] == [1, 11, 111, 0]


def test_lists_integers_and_mixed_dtypes(xp):
    result = cupf.cross_covariance(xp.asarray(np.float32([[1, 2], [3, 4]])), [[5, 6]], xp.zeros(2, np.uint8))
    assert_array_equal(to_host(result), np.float64([[20, 24], [30, 36]]), strict=True)


@pytest.mark.parametrize("bad", [-2, 4, 2**31 - 1, 2**32, -(2**63), np.uint64(2**64 - 1)])
def test_an_index_out_of_range_is_named_even_if_the_gate_rejects_it(xp, bad):
    source, target, distances = (xp.asarray(np.ones(shape)) for shape in [(3000, 3), (4, 3), 3000])
    partners = np.zeros(3000, np.asarray(bad).dtype)
    partners[2900] = bad
    with pytest.raises(ValueError, match=r"correspondences\[2900\].*out of range"):
        cupf.cross_covariance(source, target, xp.asarray(partners), distances, 0.5)
    assert cupf.cross_covariance(source, target, xp.zeros(3000, np.int64)).tolist() == [[3000] * 3] * 3


def test_bad_arguments(xp):
    cloud, partners, distances = xp.zeros((20, 3)), xp.zeros(20, np.int64), xp.zeros(20)
    for arguments, error, words in [
        ((cloud.T, cloud, partners), ValueError, r"source\.T"),
        ((cloud, cloud[:, :2], partners), ValueError, "same dimensions"),
        ((cloud, cloud, partners[1:]), ValueError, "correspondences has shape"),
        ((cloud, cloud, distances), TypeError, "integers"),
        ((cloud, xp.zeros((20, 3), complex), partners), TypeError, "target has dtype complex"),
        ((cloud, cloud[:0], partners), ValueError, "target has 0 points"),
        ((cloud, cloud, partners, distances[1:]), ValueError, "distances has shape"),
        ((cloud, cloud, partners, None, 1.0), ValueError, "no distances"),
        ((cloud, cloud, partners, distances, np.nan), ValueError, "max_distance"),
        ((cloud, cloud, None), TypeError, "correspondences is None"),
    ]:
        with pytest.raises(error, match=words):
            cupf.cross_covariance(*arguments)


@pytest.mark.parametrize("at", [0, 1_300_000, 1_400_000, 4_499_999])
def test_an_index_out_of_range_is_found_anywhere_in_a_long_list(xp, at):
    source, partners = xp.ones((4_500_000, 3), np.float32), xp.zeros(4_500_000, np.int32)
    assert cupf.cross_covariance(source, source[:4], partners).tolist() == [[4_500_000] * 3] * 3
    partners[at] = 4
    with pytest.raises(ValueError, match=rf"correspondences\[{at}\] is 4"):
        cupf.cross_covariance(source, source[:4], partners)


@pytest.mark.filterwarnings("error")
def test_both_ends_of_the_range_of_float32(xp):
    tiny = 2.0**-149
    source, target = xp.asarray(np.float32([[tiny], [2 * tiny], [4 * tiny]])), xp.ones((1, 1), np.float32)
    arrays = source, target, xp.zeros(3, np.int32), xp.asarray(np.float32([0, tiny, 3e38]))
    sums = [to_host(cupf.cross_covariance(*arrays, gate)).item() for gate in (tiny, 2 * tiny, 1e300)]
    assert sums == [tiny, 3 * tiny, 7 * tiny]
    assert cupf.cross_covariance(*arrays, center=True).item() == 0
