"""`pool` against the definition, and against the spread that it claims."""

import numpy as np
import pytest
from scipy.special import logsumexp
from support.checks import assert_close

import cupf


@pytest.mark.parametrize(
    "logs", [[-3.0, -1.0, -2.5, -2.0], [-9e4, -9e4 + 900, -9e4 - 2], [-1.0, -np.inf, -2.0], [4, 5]]
)
def test_is_the_jackknife_of_the_mean_likelihood(logs):
    n = len(logs)
    without = np.array([logsumexp(np.delete(logs, k)) - np.log(n - 1) for k in range(n)])
    error = np.sqrt((n - 1) / n * np.sum((without - without.mean()) ** 2))
    assert_close(cupf.pool(logs), [logsumexp(logs) - np.log(n), error], rtol=1e-10)


def test_the_error_is_the_spread_of_pooled_values():
    logs = np.random.default_rng(0).normal(-100 - 0.125, 0.5, (50, 4000))  # likelihoods whose mean is exp(-100)
    pooled, errors = cupf.pool(logs, axis=0)
    assert pooled.shape == (4000,) and abs(pooled.mean() + 100) < 0.01
    assert np.sqrt(np.mean(errors**2)) == pytest.approx(pooled.std(), rel=4.5 / np.sqrt(2 * 4000))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("logs", "pooled"), [(-2.0, -2.0), ([-np.inf, 0.0], -np.log(2)), ([-np.inf] * 3, -np.inf)])
def test_fewer_than_two_successes_give_an_infinite_error(logs, pooled):
    assert cupf.pool(logs) == (pooled, np.inf)


@pytest.mark.parametrize("logs", [[], [0.0, np.nan], [0.0, np.inf], np.ma.masked_equal([1.0, 2.0], 2)])
def test_bad_values_are_refused(logs):
    with pytest.raises(ValueError, match="log-likelihood"):
        cupf.pool(logs)


def test_a_result_is_refused_with_the_remedy(make):
    with pytest.raises(TypeError, match="result.log_likelihood"):
        cupf.pool(make(cupf.models.StochasticVolatility(0, 0.5, 1)).run([1.0]))


def test_prints_plain_numbers():
    assert repr(cupf.pool([0.0, np.log(3)])) == "Pooled(log_likelihood=0.693, standard_error=0.549)"
