"""cuda/doubles.cuh keeps its stated error, built with g++ and on the GPU."""

import numpy as np
import pytest
from support.elementwise import BUILDS, each_row

from cupf.device.sources import source

PROBE = (
    source("math/doubles.cuh")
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
