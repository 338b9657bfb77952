"""`smooth`, `pmmh` and `if2` through the GPU's engine and kernels, run on the CPU."""

import numpy as np
import pytest
from support.device.lockstep import emulated_gpu
from support.fitting import BOUNDS, PRIORS, assert_same_fit
from support.kalman import kalman_filter, kalman_smoother
from support.models import WALK_Y, Walk

import cupf

pytestmark = pytest.mark.filterwarnings("ignore:The chains disagree")
KEYWORDS = {"seed": 1, "device": "cuda"}


@pytest.fixture(autouse=True)
def _emulated():
    with emulated_gpu():
        yield


def exact(rho, sigma):
    return kalman_filter(WALK_Y, **Walk(rho, sigma).system()).log_likelihood


def test_smooth():
    smoothed = cupf.ParticleFilter(Walk(), 500, batch=16, **KEYWORDS).smooth(WALK_Y, n_paths=100)
    errors = smoothed.mean - kalman_smoother(WALK_Y, **Walk().system()).mean[:, 0]
    assert (np.abs(errors.mean(axis=0)) < 5 * errors.std(axis=0) / 4).all() and errors.std() < 0.1


def test_pmmh_keeps_the_likelihood_of_each_draw():
    fit = cupf.pmmh(Walk(), WALK_Y, PRIORS, 300, chains=3, draws=10, warmup=10, **KEYWORDS)
    errors = fit.log_likelihoods - np.vectorize(exact)(**fit.draws)
    assert fit.device == "cuda" and fit.accepted.any() and (np.abs(errors) < 6 * fit.noise).all() and fit.noise < 0.3


def test_if2_climbs_and_resumes():
    whole, first = (
        cupf.if2(Walk(sigma=0.1), WALK_Y, BOUNDS, 200, starts=2, iterations=n, rw_sd=0.15, **KEYWORDS) for n in (12, 5)
    )
    assert_same_fit(first.resume(7), whole)
    assert exact(whole.model.rho, whole.model.sigma) > exact(0.9, 0.1) + 0.5
    assert abs(whole.log_likelihood - exact(whole.model.rho, whole.model.sigma)) < 5 * whole.standard_error < 0.5
