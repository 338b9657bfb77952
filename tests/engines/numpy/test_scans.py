"""Running totals take one of two ways, by how many particles there are. Both give the same bits."""

import numpy as np
import pytest

from cupf.ir.numpy_operations import fold


@pytest.mark.parametrize("particles", [1, 1000])
@pytest.mark.parametrize("function", [np.add, np.maximum, np.logaddexp, np.logical_or])
def test_a_scan_is_numpys_and_leaves_its_argument(function, particles, dtype):
    values = np.random.default_rng(0).normal(size=(24, 2, particles)).astype(dtype)
    values = values > 1 if function is np.logical_or else values
    before, expected = values.copy(), np.concatenate([function.accumulate(row) for row in np.split(values, 3)])
    found = fold(function, 8, True, values)
    assert found.dtype == values.dtype and np.array_equal(found, expected) and np.array_equal(values, before)
