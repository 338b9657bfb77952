"""The fast intrinsics of cuda/filter/arithmetic.cuh keep their stated error."""

import numpy as np
import pytest
from support.elementwise import each_row

from cupf.device.sources import source

PROBE = (
    source("filter/arithmetic.cuh")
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
    got, exact = each_row("gpu", PROBE, power, mean, divisor), np.array([2**power, np.log2(mean), mean / divisor])
    # The hardware's bound is from the rounded value, which is itself half an ulp from the exact one.
    allowed = 2.5 * np.spacing(np.abs(exact).astype(np.float32)) + np.array([[0], [2.0**-22], [0]])
    assert (np.abs(got - exact) <= allowed).all()
    assert got[:2, 0].tolist() == [1, 0]
