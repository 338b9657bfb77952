import tracemalloc

import numpy as np
import pytest
import scipy.stats
from support.views import need_gpu_memory, scrambled

import cupf
from cupf.device.arrays import to_host
from cupf.device.sources import compile_kernel, source
from cupf.ops.fields.draws import draw_rows


def assert_drawn_by(draws, weights):
    """By chi-square, over the directions and, so that it has power where they are many, over 16 runs of them."""
    counts = np.bincount(draws, minlength=len(weights))
    assert counts[weights == 0].sum() == 0
    counts, expected = counts[weights > 0], weights[weights > 0] / weights.sum() * len(draws)
    for cells in (16, len(draws) // 20):
        firsts = np.unique(np.linspace(0, len(counts), cells, endpoint=False).astype(int))
        if len(firsts) > 1:
            assert (
                scipy.stats.chisquare(np.add.reduceat(counts, firsts), np.add.reduceat(expected, firsts)).pvalue > 1e-5
            )


def one_voxel(xp, weights, walkers, **keywords):
    field = xp.asarray(np.reshape(weights, (1, 1, 1, -1)))
    return to_host(cupf.sample_field(field, xp.zeros((walkers, 3), np.int32), seed=1, **keywords))


@pytest.mark.parametrize("directions", [1, 3, 32, 129, 1000, 4501])
def test_draws_follow_the_positive_weights(xp, dtype, directions):
    rng = np.random.default_rng(directions)
    weights = (rng.uniform(1, 4, directions) * rng.choice([1, 1, 0, -1], directions)).astype(dtype)
    weights[-1] = 4
    assert_drawn_by(one_voxel(xp, weights, 10_000), np.maximum(weights, 0).astype(float))


def test_a_few_directions_among_very_many(xp):
    weights = np.zeros(140_001, np.float32)
    weights[[0, 128, 4096, 131_072, 140_000]] = 1, 2, 3, 4, 5
    assert_drawn_by(one_voxel(xp, weights, 300), weights.astype(float))


@pytest.mark.parametrize(("scale", "factor"), [(1e-42, 1), (8e37, 1), (1e-30, 1e-30), (1e30, 1e30)])
def test_float32_weights_neither_vanish_nor_overflow(xp, scale, factor):
    weights = np.float32([1, 0, 2, 4]) * np.float32(scale)
    condition = xp.asarray(np.full((4, 4), factor, np.float32))
    assert_drawn_by(one_voxel(xp, weights, 2000, condition=condition, previous=[0] * 2000), weights.astype(float))


@pytest.mark.parametrize("swap", [False, True])
def test_a_denormal_counts_where_the_other_factor_is_large(xp, swap):
    small, large = np.float32([1e-38, 0, 2e-38, 1e-39]), np.full(4, 1e30, np.float32)
    weights, factors = (large, small) if swap else (small, large)
    condition = xp.asarray(np.tile(factors[:, None], 4))
    assert_drawn_by(one_voxel(xp, weights, 2000, condition=condition, previous=[0] * 2000), small.astype(float))


def test_each_draw_conditions_the_next(xp):
    rng = np.random.default_rng(0)
    field, condition = rng.uniform(1, 3, (2, 3, 4, 5)).astype(np.float32), rng.integers(0, 3, (5, 5)) + np.eye(5)
    path = [(1, 2, 3), (0, 1, 2), (1, 0, 0)]
    voxels = np.repeat(np.array(path)[:, None], 20_000, axis=1)
    draws = cupf.sample_field(*(xp.asarray(array) for array in (field, voxels, condition)), seed=2)
    assert isinstance(draws, xp.ndarray) and draws.dtype == np.int64 and draws.shape == (3, 20_000)

    chance = field[path[0]].astype(float)
    for voxel in path[1:]:
        following = field[voxel] * condition.T
        chance = chance[..., None] * following / following.sum(axis=1, keepdims=True)
    assert_drawn_by(np.ravel_multi_index(tuple(to_host(draws)), chance.shape), chance.ravel())


@pytest.mark.parametrize("directions", [7, 200])
def test_views_draw_what_their_copies_draw(xp, directions):
    rng = np.random.default_rng(directions)
    field = rng.normal(size=(3, 1, 4, directions)).astype(np.float32)
    condition = (rng.random((directions, directions)) < 0.3).astype(np.float32)
    voxels, previous = rng.integers(0, (3, 1, 4), (4, 201, 3), np.int32), rng.integers(-1, directions, 201)
    arrays = field, voxels, condition, previous
    draws = to_host(cupf.sample_field(*map(xp.asarray, arrays), seed=3))
    for _ in range(3):
        assert np.array_equal(to_host(cupf.sample_field(*(scrambled(xp, a, rng) for a in arrays), seed=3)), draws)

    before = np.vstack([previous, draws[:-1]])
    possible = (field[tuple(np.moveaxis(voxels, -1, 0))] * condition.T[before] > 0) & (before >= 0)[..., None]
    assert np.array_equal(draws == -1, ~possible.any(-1)) and 0 < np.mean(draws == -1) < 0.9
    assert np.take_along_axis(possible, draws[..., None], -1)[draws >= 0].all()


def test_seeds(xp):
    arrays = xp.asarray(np.ones((1, 1, 1, 50), np.float32)), xp.zeros((100, 3), np.int32)
    draws = [tuple(cupf.sample_field(*arrays, seed=seed).tolist()) for seed in (1, 1, 2, None, None)]
    assert draws[0] == draws[1] and len(set(draws)) == 4


def test_lists_integers_and_no_walkers(xp):
    field = xp.asarray([[[[0, 3, 1], [0, 0, 0]]]])
    flip = [[False, True, False], [True, False, False], [False, False, False]]
    assert cupf.sample_field(field, [[0, 0, 0], [0, 0, 1], [0, 0, 0]], flip, [0, 0, 2]).tolist() == [1, -1, -1]
    assert cupf.sample_field(field, xp.zeros((2, 0, 3), int)).shape == (2, 0)
    assert cupf.sample_field(field, xp.zeros((0, 2, 3), int)).shape == (0, 2)


def test_the_extreme_uniforms_give_no_zero_weight_on_the_cpu():
    running = np.cumsum([[0, 1, 1, 0], [0, 5e-324, 5e-324, 0]], axis=1)
    assert draw_rows(running, np.zeros(2)).tolist() == [1, 1]
    assert draw_rows(running, np.full(2, np.nextafter(1, 0))).tolist() == [2, 2]


@pytest.mark.gpu
def test_the_extreme_words_give_no_zero_weight_on_the_gpu():
    import cupy

    code = """
    extern "C" __global__ void pick(const float* weights, u32 word, int* lanes) {
      const int lane = LaneWeights<float>(weights[blockIdx.x * 32 + threadIdx.x]).pick(word);
      if (threadIdx.x == 0) lanes[blockIdx.x] = lane;
    }"""
    pick = compile_kernel(source("ops/warp_draw.cuh") + code, "pick", cupy.cuda.runtime.getDevice())
    rng = np.random.default_rng(0)
    weights = (rng.lognormal(0, 6, (2000, 32)) * (rng.random((2000, 32)) < 0.5)).astype(np.float32)
    lanes = cupy.empty(2000, np.int32)
    for word in (0, 1, 2**32 - 300, 2**32 - 1):
        pick((2000,), (32,), (cupy.asarray(weights), np.uint32(word), lanes))
        assert (lanes.get() >= 0).all() and (weights[np.arange(2000), lanes.get()] > 0).all()


@pytest.mark.gpu
def test_a_field_of_more_than_2_to_the_31_elements():
    import cupy

    need_gpu_memory(10)
    field = cupy.zeros((130, 130, 130, 1000), np.float32)
    field[-1, -1, -1, 998] = 1
    assert cupf.sample_field(field, [[129, 129, 129], [0, 0, 0]]).tolist() == [998, -1]
    directions = cupy.asarray(np.tile([-1.0, 0, 0], (1000, 1)))
    tracks = cupf.track(field, directions, [[129, 129, 129]], [-1, 0, 0], step_size=0.5)
    assert tracks[0].tolist() == [[129, 129, 129], [128.5, 129, 129], [128, 129, 129]]


def test_the_cpu_holds_no_weights_for_every_walker():
    field, voxels = np.ones((1, 1, 1, 1000), np.float32), np.zeros((10_000, 3), int)
    tracemalloc.start()
    cupf.sample_field(field, voxels)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10_000 * 1000 / 2


@pytest.mark.parametrize(
    ("name", "at", "value", "words"),
    [
        ("voxels", (1, 70, 1), 3, r"voxels\[1, 70\] is \[1, 3, 1\].*out of range"),
        ("voxels", (0, 5, 2), -1, r"voxels\[0, 5\].*out of range"),
        ("voxels", (0, 5, 0), 2**32, r"voxels\[0, 5\].*out of range"),
        ("previous", 9, 6, r"previous\[9\] is 6.*out of range"),
        ("previous", 9, -2, r"previous\[9\] is -2.*out of range"),
        ("condition", (2, 3), -1e-42, r"condition\[2, 3\].*not negative"),
        ("condition", (2, 3), np.nan, r"condition\[2, 3\].*finite"),
        ("condition", (2, 3), np.inf, r"condition\[2, 3\].*finite"),
        ("field", (1, 1, 1, 5), np.nan, r"voxel \(1, 1, 1\) are not finite"),
        ("field", (1, 1, 1, 0), np.inf, r"voxel \(1, 1, 1\) are not finite"),
        ("field", (1, 1, 1, 0), -np.inf, r"voxel \(1, 1, 1\) are not finite"),
    ],
)
def test_a_bad_value_is_named(xp, name, at, value, words):
    arrays = {
        "field": np.ones((2, 3, 4, 6), np.float32),
        "voxels": np.ones((2, 99, 3), int),
        "condition": np.ones((6, 6), np.float32),
        "previous": np.zeros(99, int),
    }
    arrays[name][at] = value
    with pytest.raises(ValueError, match=words):
        cupf.sample_field(**{name: xp.asarray(array) for name, array in arrays.items()})


def test_bad_arguments(xp):
    field, voxels = xp.zeros((2, 3, 4, 6)), xp.zeros((5, 3), int)
    for arguments, error, words in [
        ((field[0], voxels), ValueError, "field has shape"),
        ((field[..., :0], voxels), ValueError, "field has shape"),
        ((xp.zeros(field.shape, complex), voxels), TypeError, "field has dtype"),
        ((field, voxels.T), ValueError, "voxels has shape"),
        ((field, xp.zeros((5, 3))), TypeError, "voxels has dtype float64"),
        ((field, voxels, xp.zeros((6, 5))), ValueError, "condition has shape"),
        ((field, voxels, xp.zeros((6, 6)), [0]), ValueError, "previous has shape"),
        ((xp.asarray(np.full(field.shape, 1e308)), voxels), ValueError, "their sum"),
    ]:
        with pytest.raises(error, match=words):
            cupf.sample_field(*arguments)
