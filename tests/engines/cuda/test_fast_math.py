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
