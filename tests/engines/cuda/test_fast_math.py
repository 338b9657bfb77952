"""The functions of cuda/math/fast_math.cuh keep their stated error."""

import numpy as np
import pytest
from support.device.elementwise import BUILDS, each_row

from cupf.device.sources import source

PROBE = (
    source("math/fast_math.cuh")
    + """
__device__ void element(i64, double* row) {
  row[1] = plain_quotient(3.0, row[0]);
  row[2] = plain_sqrt(row[0]);
  row[0] = plain_log(row[0]);
  row[3] = plain_exp2(row[3]);
  plain_sincos(row[4], row[4], row[5]);
}
"""
)


@pytest.mark.parametrize("build", BUILDS)
def test_each_function_is_within_four_ulps(build):
    rng, count = np.random.default_rng(0), 50_000
    near_one = 1 + np.geomspace(2**-53, 0.5, count) * rng.choice([-1, 1], count)
    positive = np.concatenate([np.geomspace(1e-300, 1e300, count), near_one, rng.random(count)])
    power = -np.append(0, np.geomspace(1e-9, 1000, 3 * count - 1))
    turn = np.linspace(-0.5, 0.5, 3 * count)
    got = each_row(build, PROBE, positive, 0, 0, power, turn, 0)
    positive, power, angle = (each.astype(np.longdouble) for each in (positive, power, turn))
    angle *= np.arccos(np.longdouble(0))
    exact = np.array([np.log(positive), 3 / positive, np.sqrt(positive), np.exp2(power), np.sin(angle), np.cos(angle)])
    assert (np.abs(got - exact) <= 4 * np.spacing(np.abs(exact).astype(float))).all()
    assert got[3, 0] == 1


FLOAT_PROBE = (
    source("math/fast_math.cuh")
    + """
__device__ void element(i64, double* row) {
  row[2] = quotient((float)row[1], (float)row[2]);
  row[1] = log_two((float)row[1]);
  row[0] = weight_of((float)row[0]);
}
"""
)


@pytest.mark.gpu
def test_float32_weights_are_within_two_ulps():
    count = 200_001
    power = -np.append(0, np.geomspace(1e-6, 120, count - 1))
    mean = np.append(1, np.geomspace(2.0**-32, 2, count - 1))
    divisor = 2 ** np.random.default_rng(0).uniform(-2, 63, count)
    power, mean, divisor = (each.astype(np.float32).astype(float) for each in (power, mean, divisor))
    got, exact = each_row("gpu", FLOAT_PROBE, power, mean, divisor), np.array([2**power, np.log2(mean), mean / divisor])
    # The hardware's bound is from the rounded value, which is itself half an ulp from the exact one.
    allowed = 2.5 * np.spacing(np.abs(exact).astype(np.float32)) + np.array([[0], [2.0**-22], [0]])
    assert (np.abs(got - exact) <= allowed).all()
    assert got[:2, 0].tolist() == [1, 0]


DIVISION_PROBE = (
    source("math/operations.cuh")
    + """
__device__ void element(i64, double* row) { row[0] = operations::divide_by_same((float)row[0], (float)row[1]); }
"""
)


@pytest.mark.parametrize("build", BUILDS)
@np.errstate(all="ignore")
def test_division_in_a_loop_gives_numpys_quotient(build):
    rng, special = np.random.default_rng(0), [0.0, -0.0, np.inf, -np.inf, np.nan, 1, -3, 3e38, 0.05, 1e-30]
    pairs = [rng.normal(size=(2, 200_000)) * 2.0 ** rng.integers(-126, 127, (2, 200_000))]
    pairs += [np.reshape(np.meshgrid(special, special), (2, -1)), [np.arange(50_000) * 0.05, np.full(50_000, 0.05)]]
    a, b = np.hstack(pairs).astype(np.float32)
    got, exact, tiny = each_row(build, DIVISION_PROBE, a, b)[0], a / b, np.finfo(np.float32).tiny
    flushed = np.any([(each != 0) & (np.abs(each) < 2 * tiny) for each in (a, b, exact)], axis=0)
    near = ~flushed & (np.abs(a) < 2.0**-100)  # the remainder is flushed to zero
    np.testing.assert_allclose(got[near], exact[near], rtol=2.0**-22)
    np.testing.assert_array_equal(got[~flushed & ~near], exact[~flushed & ~near])
    assert (np.signbit(got) == np.signbit(exact))[~np.isnan(exact) & ~flushed].all()
