import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.views import need_gpu_memory, scrambled

import cupf
from cupf.device.arrays import to_host

DTYPES = [
    "float16",
    "float32",
    "float64",
    "bool",
    "int8",
    "int16",
    "int32",
    "int64",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
]
SHAPES = [(1,), (37,), (3, 1, 5), (2, 4099), (4100, 3), (33, 64), (5, 6, 8, 4), (70_001,), (9, 260)]


def expected(x, axis, ties="first"):
    """From a comparison with the maximum, not from argmax."""
    if axis is None:
        x, axis = x.ravel(), 0
    x = np.moveaxis(x, axis, -1)
    wins = (x == x.max(-1, keepdims=True)) | (x != x)
    places = np.arange(x.shape[-1])
    found = np.where(wins, places, len(places)).min(-1) if ties == "first" else np.where(wins, places, -1).max(-1)
    return x.max(-1), found


def check(given, x, axis, ties="first"):
    values, indices = cupf.max_argmax(given, axis, ties=ties)
    largest, found = expected(x, axis, ties)
    assert_array_equal(to_host(values), largest, strict=True)
    assert_array_equal(to_host(indices), found.astype(np.int64), strict=True)


def awkward_values(rng, shape, dtype):
    """Few distinct values, so many ties, among them the extremes of the dtype."""
    if dtype == "bool":
        return rng.random(shape) < 0.1
    if dtype.startswith("float"):
        pool = [-np.inf, np.finfo(dtype).min, -1, -0.0, 0.0, np.finfo(dtype).smallest_subnormal, 2, np.inf, np.nan]
    else:
        least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
        pool = [least, least + 1, most // 2, most // 2 + 1, most - 1, most]
    pool = np.array(pool, dtype)[: rng.integers(1, len(pool) + 1)]
    odds = 0.3 ** np.arange(len(pool))
    return rng.choice(pool, shape, p=odds / odds.sum())


@pytest.mark.parametrize("ties", ["first", "last"])
def test_packed_along_the_first_axis_of_an_array_full_of_ties(xp, ties):
    x = np.random.default_rng(0).integers(0, 3, (4, 8, 28)).astype(np.float32)
    packed = cupf.max_argmax(xp.asarray(x), 0, ties=ties, packed=True)
    assert isinstance(packed, xp.ndarray)
    assert_array_equal(to_host(packed), np.stack(expected(x, 0, ties), -1).astype(np.float32), strict=True)


@pytest.mark.parametrize("kind", DTYPES)
def test_any_shape_axis_and_strides(xp, kind):
    rng = np.random.default_rng(DTYPES.index(kind))
    for shape in SHAPES:
        for axis in (None, *range(-1, len(shape) - 1)):
            x = awkward_values(rng, shape, kind)
            check(xp.asarray(x), x, axis)
            check(scrambled(xp, x, rng), x, axis, "last" if kind in ("float16", "float32", "int8") else "first")


@pytest.mark.parametrize("ties", ["first", "last"])
@pytest.mark.parametrize(("shape", "axis"), [((300_001,), 0), ((3, 100_003), 1), ((50_001, 3), 0), ((3, 9001, 8), 1)])
def test_ties_between_the_chunks_of_a_long_axis(xp, shape, axis, ties):
    rng = np.random.default_rng(1)
    x = rng.integers(0, shape[axis] // 6, shape).astype(np.float32)
    check(xp.asarray(x), x, axis, ties)
    packed = cupf.max_argmax(xp.asarray(x), axis, ties=ties, packed=True)
    assert_array_equal(to_host(packed), np.stack(expected(x, axis, ties), -1))
    x[rng.random(shape) < 3 / shape[axis]] = np.nan
    check(xp.asarray(x), x, axis, ties)


def test_every_place_of_rows_that_start_anywhere(xp):
    for length in (3, 16, 45, 131):
        x = np.eye(length, dtype=np.int8)
        assert_array_equal(to_host(cupf.max_argmax(xp.asarray(x), 1)[1]), np.arange(length))


@pytest.mark.parametrize(
    ("x", "index"),
    [([1, np.nan, 3], 1), ([-np.inf] * 3, 0), ([-0.0, 0.0], 0), ([1e-45, 3e-45, 0], 1), ([-3e-45, 0], 1)],
)
def test_special_values(xp, x, index):
    x = np.array(x, np.float32)
    value, found = cupf.max_argmax(xp.asarray(x))
    assert int(found) == index
    assert to_host(value).tobytes() == x[index].tobytes()


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements_on_the_gpu():
    import cupy

    need_gpu_memory(3)
    x = cupy.zeros(2**31 + 2, np.uint8)
    x[2**31] = 7
    assert [int(part) for part in cupf.max_argmax(x[:-1])] == [7, 2**31]
    assert [int(part) for part in cupf.max_argmax(x[::-1])] == [7, 1]
    assert cupf.max_argmax(x.reshape(-1, 2), 0)[1].tolist() == [2**30, 0]
    assert cupf.max_argmax(x.reshape(2, -1), 1)[1].tolist() == [0, 2**30 - 1]


def test_more_than_2_to_the_31_elements_on_the_cpu():
    x = np.zeros(2**31 + 1, np.uint8)  # pages that are only read take no memory
    x[-1] = 7
    assert cupf.max_argmax(x) == (7, 2**31)


def test_shapes_of_results(xp):
    x = xp.asarray(np.ones((2, 3, 4), np.float32))
    assert [part.shape for part in cupf.max_argmax(x, 1, keepdims=True)] == [(2, 1, 4)] * 2
    assert cupf.max_argmax(x, keepdims=True, packed=True).shape == (1, 1, 1, 2)
    assert cupf.max_argmax(x, packed=True).shape == (2,)
    assert [part.shape for part in cupf.max_argmax(x[:0], 1)] == [(0, 4)] * 2
    assert [float(part) for part in cupf.max_argmax(xp.asarray(np.float32(5)))] == [5, 0]
    assert cupf.max_argmax(xp.broadcast_to(x[0, 0, :1], (9, 4)), 0, ties="last")[1].tolist() == [8] * 4


@pytest.mark.parametrize(("kind", "longest"), [("float16", 2049), ("int8", 128), ("bool", 2)])
def test_a_packed_index_is_exact_or_refused(xp, kind, longest):
    x = xp.asarray((np.arange(longest + 1) == longest - 1).astype(kind))
    assert cupf.max_argmax(x[:longest], packed=True).tolist() == [1, longest - 1]
    with pytest.raises(ValueError, match=f"only up to {longest - 1}"):
        cupf.max_argmax(x, packed=True)


def test_bad_arguments(xp):
    x = xp.zeros((2, 0), np.float32)
    for call, error, words in [
        (lambda: cupf.max_argmax(x, 1), ValueError, "empty"),
        (lambda: cupf.max_argmax(x), ValueError, "empty"),
        (lambda: cupf.max_argmax(x, 2), np.exceptions.AxisError, "axis 2"),
        (lambda: cupf.max_argmax(x, (0, 1)), TypeError, "axis"),
        (lambda: cupf.max_argmax(x, 0, ties="any"), ValueError, "'first' or 'last'"),
        (lambda: cupf.max_argmax(xp.zeros(3, complex)), TypeError, "complex128"),
        (lambda: cupf.max_argmax(xp.zeros(2**24 + 2, np.float32), packed=True), ValueError, "16777216"),
    ]:
        with pytest.raises(error, match=words):
            call()
