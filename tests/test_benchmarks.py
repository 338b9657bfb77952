"""The exact values by which the benchmarks check a filter, and that the check can tell a wrong one."""

import numpy as np
import pytest
from support.kalman import kalman_filter

import cupf
from benchmarks import exact, models
from benchmarks.cases import Case


def test_the_linear_value_is_the_kalman_filters():
    y = models.series("linear", 2, 1, "float64", steps=30)
    expected = [kalman_filter(each, **vars(models.linear())).log_likelihood for each in y]
    np.testing.assert_allclose(exact.linear(y), expected, rtol=1e-12, equal_nan=False)


@pytest.mark.parametrize("name", exact.EXACT)
@pytest.mark.filterwarnings("ignore:The filter collapsed")
def test_the_check_passes_a_filter_and_fails_one_that_never_resamples(name):
    case = Case(name, "float32", 8, 1024, steps=300)

    def log_likelihoods(ess_threshold):
        pf = cupf.ParticleFilter(
            models.model_named(name), 1024, batch=8, ess_threshold=ess_threshold, seed=1, device="cpu"
        )
        return pf.run(cupf.PerFilter(case.y)).log_likelihood

    case.check(log_likelihoods(1), "cupf")
    with pytest.raises(AssertionError, match="off by"):
        case.check(log_likelihoods(0), "cupf")
