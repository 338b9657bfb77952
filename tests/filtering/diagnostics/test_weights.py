"""Filters that collapse, and particles of weight zero."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import stats
from support.checks import assert_close, assert_mean_is, assert_same, assert_unbiased, now
from support.data import eur_gbp
from support.models import EVERYTHING, WALK_Y, GuidedWalk, Volatility, Walk, paired

import cupf
from cupf.distributions import LogNormal, Normal, Poisson

pytestmark = pytest.mark.filterwarnings("error")
SHARP = {"rho": 1.0, "sigma": 1.0, "noise": 0.01}


def test_a_collapse_gets_one_warning_with_its_step(make, shorten_spans):
    pf = make(Walk(**SHARP), 10_000)
    for call, y in [(pf.run, [0, 9]), (pf.run, [0, 9, 20, 20, 20, 20, 20])]:
        with pytest.warns(RuntimeWarning, match=r"collapsed at step 1 \(time 2\).*`proposal`") as caught:
            call(y)
        assert [each.filename for each in caught] == [__file__]
        shorten_spans()
    pf.run([0.0])
    before = now(pf)
    with pytest.raises(RuntimeWarning, match="collapsed at step 1"):
        pf.step(9.0)
    assert_same(now(pf), before)
    with pytest.warns(RuntimeWarning) as caught:
        pf.smooth([0, 9])
    assert "collapsed at step 1" in str(caught[0].message)
    make(GuidedWalk(**SHARP), 10_000).run([0, 0.5, 6])


@paired
def test_a_batch_says_which_filters_collapsed(make, size):
    pf, y = make(Walk(noise=0.3), size, batch=3), cupf.PerFilter([[0, 0, 300], [0, 0, 0], [0, 300, 0]])
    with ThreadPoolExecutor(2) as executor:
        for keywords in ({}, {"executor": executor}):
            with pytest.warns(
                RuntimeWarning, match="collapsed in 2 of 3 filters, first in filter 2 at step 1"
            ) as caught:
                pf.run(y, **keywords)
            assert len(caught) == 1


def test_an_outlier_that_the_filter_survives_gets_no_warning(make):
    returns = eur_gbp()[340:380]
    for size in (100, 1000, 10_000):
        result = make(Volatility(-1.55, 0.95, 0.23), size, batch=10).run(returns)
        assert result.ess.min() < size / 30
    assert_close(make(Walk(), 1).run(WALK_Y).ess, 1)


class Positive(cupf.Model):
    """A particle that goes below 0 gets no weight, and its next state is NaN."""

    def initial(self, step):
        return 1.0

    def transition(self, x, step):
        return Normal(x, 0.5 * np.sqrt(x))

    def log_density(self, y, x, step):
        return np.where(x > 0, Normal(x, 1).log_density(y), -np.inf)


def positive_likelihood(y):
    """By quadrature over the root of x, in which the narrow densities near 0 are resolved."""
    root = (np.arange(1500) + 0.5) / 500
    x, widths = root**2, 2 * root / 500
    weights, before = np.ones(1), np.ones(1)
    for value in y:
        weights = (
            stats.norm.pdf(x[:, None], before, 0.5 * np.sqrt(before)) @ weights * stats.norm.pdf(value, x) * widths
        )
        before = x
    return np.log(weights.sum())


@paired
def test_a_particle_of_weight_zero_can_do_no_harm(make, size):
    exact = positive_likelihood([1, 1, 1])
    assert_close(exact, -3.3255, atol=1e-3)
    pf = make(Positive(), size, batch=100, **EVERYTHING)
    result = pf.run([1, 1, 1])
    assert_unbiased(result.log_likelihood, exact)
    assert np.isnan(result.history.particles).any()
    assert all(np.isfinite(each).all() for each in (result.mean, result.var, result.cov, result.quantiles))
    assert np.isfinite(pf.smooth([1, 1, 1], n_paths=50).states).all()


class Overshooting(cupf.Model):
    """Its proposal goes where its transition cannot, and where its observation has no density."""

    def initial(self, step):
        return 1.0

    def transition(self, x, step):
        return LogNormal(0.0, 0.5)

    def proposal(self, x, y, step):
        return Normal(1.0, 1.5)

    def observation(self, x, step):
        return Poisson(x)


@paired
def test_nor_can_one_that_the_transition_rules_out(make, size):
    exact = stats.lognorm(0.5).expect(lambda x: stats.poisson.pmf(1, x))
    assert_mean_is(np.exp(make(Overshooting(), size, batch=100).run([1]).log_likelihood), exact, within=0.03)


def test_advance_passes_over_a_nan_of_weight_zero(xp, device):
    particles, log_weights = np.array([[[1.0], [-1.0], [np.nan]]]), np.array([[0, -np.inf, -np.inf]])
    pf = cupf.ParticleFilter(Positive(), 3, seed=1, device=device)
    moved, equal = pf.advance(xp.asarray(particles), xp.asarray(log_weights), [[1]], noise=np.ones((1, 3, 1)))
    assert_close(moved, 1.5)
    assert_close(equal, -np.log(3))
