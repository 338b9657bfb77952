"""The error for a NaN shows a particle that met it, and the user's line."""

import re
from dataclasses import dataclass

import numpy as np
import pytest
from support.models import Fragile, Outbreak, Volatility, paired

import cupf
from cupf.distributions import MultivariateNormal, Normal, Poisson
from cupf.filtering import compiled


@dataclass
class Falling(cupf.Model):
    start: float = -4.321
    fall: float = 0.0
    noise: float = 0.0

    def initial(self, step):
        return self.start

    def transition(self, x, step):
        return Normal(x - self.fall, self.noise)

    def observation(self, x, step):
        counts = Poisson(x)
        return counts


def error_of(call, *arguments, **keywords):
    with pytest.raises(cupf.ModelError) as caught:
        call(*arguments, **keywords)
    return str(caught.value)


def state_in(message):
    return float(re.search(r"for x = (\S+),", message)[1])


@paired
def test_the_state_and_the_line_that_made_the_distribution(make, size):
    message = error_of(make(Falling(), size).run, [1])
    assert "observation, for x = -4.321," in message and __file__ in message and "counts = Poisson(x)" in message


@pytest.mark.parametrize("large", [False, True])
def test_a_rare_nan_late_in_one_filter_of_a_batch(make64, large, shorten_spans, monkeypatch):
    shorten_spans()
    monkeypatch.setattr(compiled, "_KEPT_BYTES", 0 if large else 1 << 20)
    pf = make64(Falling(start=8.8, noise=0.1), 5000, vary={"fall": [0.0, 1.0]})
    pf.run([np.nan])
    message = error_of(pf.extend, [np.nan] * 6 + [1])
    assert "step 7 (time 8) in filter 1" in message and -0.5 < state_in(message) < 0


def test_a_line_inside_the_transition(make64):
    message = error_of(make64(Fragile(), 100).run, [0, 0, 0], inputs={"ceiling": [9, 9, 0.5]})
    assert "in the transition" in message and state_in(message) > 0.5 and "np.sqrt(-1 - x * x)" in message


def test_a_substep_of_a_dict_state(make64):
    message = error_of(make64(Outbreak(susceptible=1000000.5), 100).run, [1], inputs={"people": 2500})
    assert "{'S': 1000000.5, 'I': 20.0, 'cases': 0.0}" in message and 'infected = step.rng.binomial(x["S"]' in message


def test_a_nan_that_all_particles_share_in_the_initial_state(make64):
    message = error_of(make64(Volatility(0.0, 0.5, 0.2), 100, vary={"rho": [0.5, 1.5]}).run, [1])
    assert "in the initial state" in message and "np.sqrt(1 - self.rho**2)" in message


class Correlated(cupf.Model):
    def initial(self, step):
        return np.array([np.nan, 2.0])  # the transition overwrites the NaN

    def transition(self, x, step):
        return np.stack([0.25, x[1]])

    def observation(self, x, step):
        return MultivariateNormal(x, [[1, x[1]], [x[1], 1]])


def test_a_harmless_nan_is_not_blamed():
    pf = cupf.ParticleFilter(Correlated(), 10, device="cpu")
    for message in (error_of(pf.run, [[0, 0]]), error_of(pf.forecast, 1)):
        assert "for x = [0.25, 2.0]" in message and "return MultivariateNormal" in message


class Spike(Falling):
    def log_density(self, y, x, step):
        spike = -np.log(np.abs(x - y))
        return spike - x * x


def test_an_infinite_density():
    assert "spike = -np.log" in error_of(cupf.ParticleFilter(Spike(start=2.0), 10, device="cpu").run, [2])
