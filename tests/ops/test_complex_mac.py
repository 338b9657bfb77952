import numpy as np
import pytest
import scipy.fft
import scipy.signal
from support.views import need_gpu_memory, scrambled

import cupf
from cupf.device.arrays import to_host

# batch, channels, filters, trailing axes
SHAPES = [(1, 5, 7, (33,)), (3, 3, 2, (5, 9)), (9, 17, 11, (3, 2, 5)), (18, 9, 35, (13,)), (5, 1, 4, ())]


def noise(rng, shape, dtype):
    real, imaginary = rng.normal(size=(2, *shape))
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else 3 * real).astype(dtype)


def assert_product(got, x, h, groups=1):
    pairs = zip(np.split(x.astype(complex), groups, 1), np.split(h.astype(complex), groups), strict=True)
    wanted = np.concatenate([(a[:, None] * b[None]).sum(2) for a, b in pairs], axis=1)
    assert got.shape == wanted.shape
    assert np.abs(to_host(got) - wanted).max() <= 20 * np.finfo(got.dtype).eps * np.abs(wanted).max()


def test_the_smallest_product_against_einsum(xp):
    x, h = noise(np.random.default_rng(0), (2, 1, 1, 4, 4), "complex64")
    got = cupf.complex_mac(xp.asarray(x), xp.asarray(h))
    assert isinstance(got, xp.ndarray) and got.dtype == np.complex64
    assert np.abs(to_host(got) - np.einsum("bcij,fcij->bfij", x, h)).max() < 1e-6


@pytest.mark.parametrize("kind", ["complex64", "complex128", "float32", "float64"])
@pytest.mark.parametrize(("batch", "channels", "filters", "trailing"), SHAPES)
def test_views_give_what_their_copies_give(xp, kind, batch, channels, filters, trailing):
    rng = np.random.default_rng(batch)
    x, h = noise(rng, (batch, channels, *trailing), kind), noise(rng, (filters, channels, *trailing), kind)
    got = cupf.complex_mac(scrambled(xp, x, rng), scrambled(xp, h, rng))
    assert got.dtype == kind
    assert_product(got, x, h)


@pytest.mark.parametrize("groups", [1, 2, 6])
def test_groups_and_conjugate_into_a_strided_out(xp, groups):
    rng = np.random.default_rng(groups)
    x, h = noise(rng, (5, 6, 7, 3), "complex64"), noise(rng, (18, 6 // groups, 7, 3), "complex64")
    whole = xp.asarray(np.full((6, 20, 8, 7), np.nan, np.complex64))
    out = whole[1:, 18:0:-1, :7, 1::2]
    assert cupf.complex_mac(xp.asarray(x), xp.asarray(h), conjugate=True, groups=groups, out=out) is out
    written = to_host(whole)
    assert_product(written[1:, 18:0:-1, :7, 1::2], x, h.conj(), groups)
    assert np.isnan(written).sum() == whole.size - out.size


@pytest.mark.parametrize(
    ("first", "second", "result"),
    [
        ("float32", "complex64", "complex64"),
        ("complex64", "float64", "complex128"),
        ("int16", "float32", "float32"),
        ("int64", "int64", "float64"),
        ("float16", "float16", "float32"),
    ],
)
def test_dtypes_promote(xp, first, second, result):
    rng = np.random.default_rng(0)
    x, h = noise(rng, (1, 5, 33), first), noise(rng, (7, 5, 33), second)
    got = cupf.complex_mac(xp.asarray(x), xp.asarray(h))
    assert got.dtype == result
    assert_product(got, x, h)


def test_correlation_by_fft_from_pairs_of_reals(xp):
    rng = np.random.default_rng(0)
    image, template = rng.normal(size=(3, 12, 10)), rng.normal(size=(3, 4, 5))
    spectra = [scipy.fft.rfft2(array[None], (12, 10)) for array in (image, template)]
    pairs = [xp.asarray(np.stack([spectrum.real, spectrum.imag], -1)) for spectrum in spectra]
    product = cupf.complex_mac(*(pair.view(np.complex128)[..., 0] for pair in pairs), conjugate=True)
    scores = scipy.fft.irfft2(to_host(product))[0, :, :9, :6]
    assert np.abs(scores - scipy.signal.correlate(image, template, "valid", "direct")).max() < 1e-12


def test_empty_axes(xp):
    def product(x, h):
        return cupf.complex_mac(xp.zeros(x, np.complex64), xp.zeros(h, np.complex64))

    assert product((0, 2, 5), (3, 2, 5)).shape == (0, 3, 5)
    assert product((1, 2, 0), (3, 2, 0)).shape == (1, 3, 0)
    assert product((1, 0, 2), (1, 0, 2)).tolist() == [[[0, 0]]]


def test_out_may_interleave_with_an_argument_but_not_overlap_it(xp):
    values = noise(np.random.default_rng(0), (2, 2, 12), "complex64")
    whole = xp.asarray(values.copy())
    x, h = whole[..., 0::3], whole[..., 1::3]
    for out, words in [(x, "overlaps x"), (h[::-1], "overlaps h"), (xp.broadcast_to(xp.zeros(4, "F"), x.shape), "own")]:
        with pytest.raises(ValueError, match=words):
            cupf.complex_mac(x, h, out=out)
    assert np.array_equal(to_host(whole), values)
    assert_product(cupf.complex_mac(x, h, out=whole[..., 2::3]), values[..., 0::3], values[..., 1::3])


@pytest.mark.gpu
def test_rows_that_lie_2_to_the_31_elements_apart():
    import cupy

    need_gpu_memory(14)
    x, h = noise(np.random.default_rng(0), (2, 4, 2, 5), "float32")
    far_apart = cupy.empty((4, 2, 3 * 2**27), np.float32)[..., -5:]
    far_apart[...] = cupy.asarray(x)
    assert_product(cupf.complex_mac(far_apart, cupy.asarray(h)), x, h)


def test_bad_arguments(xp):
    x, h = xp.zeros((2, 4, 5), np.complex64), xp.zeros((3, 4, 5), np.complex64)
    for changes, error, words in [
        ({"x": x[0, 0]}, ValueError, r"\(batch, channels"),
        ({"h": h[..., :1]}, ValueError, "same trailing axes"),
        ({"h": h[:, :2]}, ValueError, "x has 4 channels"),
        ({"h": h[:, :2], "groups": 2}, ValueError, "3 filters"),
        ({"groups": 0}, ValueError, "groups"),
        ({"groups": 1.5}, TypeError, "groups"),
        ({"out": xp.zeros((3, 2, 5), np.complex64)}, ValueError, "out has shape"),
        ({"out": xp.zeros((2, 3, 5), np.float32)}, TypeError, "out has dtype"),
        ({"out": [0]}, TypeError, "out is a list"),
    ]:
        with pytest.raises(error, match=words):
            cupf.complex_mac(**{"x": x, "h": h} | changes)


@pytest.mark.parametrize("kind", ["complex64", "float32"])
def test_float32_denormals_are_not_taken_for_zero(xp, kind):
    x, h = (np.full((1, 2, 3), value, np.float32).astype(kind) for value in (2.0**-140, 2.0**100))
    assert cupf.complex_mac(xp.asarray(x), xp.asarray(h)).tolist() == [[[2.0**-39] * 3]]
    if kind == "complex64":
        assert cupf.complex_mac(xp.asarray(1j * x), xp.asarray(1j * h)).tolist() == [[[-(2.0**-39)] * 3]]


def test_calls_that_look_alike_do_not_take_each_others_launch(xp):
    x, h = noise(np.random.default_rng(0), (2, 2, 2, 6), "complex64")
    a, b = xp.asarray(x), xp.asarray(h)
    for _ in range(2):
        first, second = cupf.complex_mac(a, b), cupf.complex_mac(b, a)
        assert_product(first, x, h)
        assert_product(second, h, x)
        assert_product(cupf.complex_mac(a, b, conjugate=True), x, h.conj())
        assert_product(cupf.complex_mac(a.swapaxes(0, 1), b), x.swapaxes(0, 1), h)
        assert_product(cupf.complex_mac(a, b.real), x, h.real)
        with pytest.raises(ValueError, match="groups=2"):
            cupf.complex_mac(a, b, groups=2)


def test_a_read_only_out_is_refused():
    x = np.ones((1, 1, 2))
    with pytest.raises(ValueError, match="out is read-only"):
        cupf.complex_mac(x, x, out=np.frombuffer(bytes(16)).reshape(x.shape))
