"""Weighted quantiles: in NumPy, with the kernels emulated on the CPU, and on the GPU."""

import numpy as np
import pytest
from scipy.special import logsumexp
from support.device.compilers import ARCHITECTURES, nvrtc
from support.device.lockstep import PLACES, array_module_at

from cupf.device.arrays import to_host
from cupf.device.cuda import DeviceInfo
from cupf.device.sources import source
from cupf.ops import quantiles

# Enough particles for several blocks to share a row.
MANY = 20_003

KERNELS = tuple(
    f"{name}_float{bits}" for name in ("select_alone", "histogram_slice", "select_digit_shared") for bits in (32, 64)
)


@pytest.fixture(params=PLACES)
def xp(request, monkeypatch):
    if request.param == "emulated":
        monkeypatch.setattr(quantiles, "device_info", lambda device: DeviceInfo("emulated", 4, 0, 0))
    with array_module_at(request.param) as module:
        yield module


def weighted_quantiles(xp, values, log_weights, probabilities):
    found = quantiles.weighted_quantiles(xp.asarray(values), xp.asarray(log_weights), np.array(probabilities))
    assert isinstance(found, xp.ndarray)
    assert (found.shape, found.dtype) == ((len(values), len(probabilities), values.shape[2]), values.dtype)
    return to_host(found)


def cloud(shape, dtype):
    """Values of both signs and many scales, with ties in the last dimension, and NaN wherever the weight is zero."""
    generator = np.random.default_rng(1)
    values = generator.standard_normal(shape) * 10.0 ** generator.integers(-3, 4, (shape[0], 1, shape[2]))
    if shape[2] > 1:
        values[..., -1] = generator.poisson(2, shape[:2])
    log_weights = np.where(generator.random(shape[:2]) < 0.2, -np.inf, generator.standard_normal(shape[:2]))
    log_weights[:, 0] = 0
    values[log_weights == -np.inf] = np.nan
    return values.astype(dtype), (log_weights - logsumexp(log_weights, axis=1, keepdims=True)).astype(dtype)


@pytest.mark.parametrize(
    ("shape", "count"), [((3, 1, 1), 3), ((5, 33, 3), 8), ((2, 1000, 2), 19), ((1, MANY, 1), 3), ((2, MANY, 2), 11)]
)
def test_quantiles_invert_the_weighted_distribution(xp, dtype, shape, count):
    values, log_weights = cloud(shape, dtype)
    probabilities = np.concatenate([[1, 0], np.random.default_rng(2).random(count - 2)])
    found = weighted_quantiles(xp, values, log_weights, probabilities)
    slack = 10 * np.finfo(dtype).eps
    for row, weights in enumerate(np.exp(log_weights.astype(np.float64))):
        alive = values[row, weights > 0]
        low, high = (
            np.quantile(alive, np.clip(nearby, 0, 1), axis=0, weights=weights[weights > 0], method="inverted_cdf")
            for nearby in (probabilities - slack, probabilities + slack)
        )
        assert ((found[row] == low) | (found[row] == high)).all()
        assert np.array_equal(found[row, :2], [alive.max(axis=0), alive.min(axis=0)])


@pytest.mark.parametrize("count", [100, 20_000])
def test_equal_weights_reach_a_probability_exactly(xp, dtype, count):
    values = np.random.default_rng(3).permutation(np.arange(1, count + 1)).astype(dtype).reshape(1, count, 1)
    percents = np.array([1, 7, 7, 10, 28, 50, 55, 99])
    found = weighted_quantiles(xp, values, np.full((1, count), -np.log(count), dtype), percents / 100)
    assert np.array_equal(found.ravel(), percents * count // 100)


def test_extreme_values_and_faint_weights(xp, dtype):
    limits = np.finfo(dtype)
    values = np.array([np.inf, limits.max, limits.tiny, 0, -limits.tiny, -np.inf], dtype)
    log_weights = np.array([[-2000, *np.log([0.25] * 4), -2000]], dtype)
    found = weighted_quantiles(xp, values.reshape(1, 6, 1), log_weights, [1, 0.9, 0.6, 0.4, 0.1, 0])
    assert np.array_equal(found.ravel(), values)


def awkward_values(generator, count):
    """Rows that a histogram serves badly."""
    normal, rare = generator.standard_normal(count), generator.random(count) < 0.003
    return [
        generator.standard_cauchy(count) ** 3,
        np.where(rare, np.copysign(np.inf, normal), normal),
        np.where(rare, normal, 7.0),
        np.where(normal > 1, np.inf, normal),
        np.sign(normal) * 3e38,
        np.sort(normal),
        1 + 1e-7 * normal,
        np.rint(normal),
    ]


def test_outliers_ties_and_weight_in_a_tail(xp, dtype):
    generator = np.random.default_rng(4)
    values = np.array(2 * awkward_values(generator, 5000), dtype)
    weights = 2.0 ** generator.integers(-3, 1, values.shape)
    weights[8:][values[8:] < np.sort(values[8:])[:, -20, None]] *= 2.0**-16
    probabilities = [0, 1e-4, 0.0503, 0.5001, 0.9507, 1]
    log_weights = np.log(weights / weights.sum(axis=1, keepdims=True)).astype(dtype)
    found = weighted_quantiles(xp, values[..., None], log_weights, probabilities)
    for row, each, quantiles_found in zip(values, weights, found[..., 0], strict=True):
        assert np.array_equal(quantiles_found, np.quantile(row, probabilities, weights=each, method="inverted_cdf"))


@pytest.mark.parametrize("count", [5, MANY])
def test_only_a_row_without_sound_weights_gives_nan(xp, dtype, count):
    values, log_weights = cloud((4, count, 1), dtype)
    log_weights[0], log_weights[1], log_weights[3, -1] = -np.inf, np.nan, np.nan
    found = weighted_quantiles(xp, values, log_weights, [0, 0.5, 1])
    assert np.isnan(found[[0, 1, 3]]).all()
    assert np.isfinite(found[2]).all()


def test_a_row_does_not_depend_on_the_number_of_rows(xp):
    values, log_weights = cloud((12, MANY, 1), "float32")
    probabilities = np.linspace(0, 1, 200)  # so many that together the rows get a block a group
    together = weighted_quantiles(xp, values, log_weights, probabilities)
    alone = weighted_quantiles(xp, values[5:6], log_weights[5:6], probabilities[::25])
    assert np.array_equal(alone[0], together[5, ::25])


def test_no_rows_or_no_probabilities(xp):
    values, log_weights = cloud((2, 5, 1), "float64")
    assert weighted_quantiles(xp, values[:0], log_weights[:0], [0.5]).size == 0
    assert weighted_quantiles(xp, values, log_weights, []).size == 0


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_kernels_compile(architecture):
    _, binary = nvrtc(source("ops/quantiles.cu"), architecture)
    assert all(f".text.{name}".encode() in binary for name in KERNELS)
