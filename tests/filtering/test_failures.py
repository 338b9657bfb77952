"""Filters that no particle fits, NaN, and what an exception leaves behind."""

import pickle
import warnings
from dataclasses import dataclass

import numpy as np
import pytest
from support.checks import assert_close, assert_same, by_step, joined, now
from support.models import EVERYTHING, OUTBREAK_INPUTS, WALK_Y, BoxedWalk, Fragile, Outbreak, Walk, paired

import cupf
from cupf.device.arrays import to_host
from cupf.distributions import Binomial, Normal
from cupf.filtering import compiled

CALM = np.array([0.1, 0.3, 0.0, -0.2, 0.1, 0.2, 0.0])


def with_outlier(step):
    return np.where(np.arange(len(CALM)) == step, 50.0, CALM)


@paired
def test_a_failed_filter_is_reported_once_and_the_batch_goes_on(make, size):
    pf = make(BoxedWalk(), size, batch=3, **EVERYTHING)
    with pytest.warns(RuntimeWarning, match=r"2 of 3 filters, first in filter 2 at step 1 \(time 2\)") as caught:
        result = pf.run(cupf.PerFilter([with_outlier(3), CALM, with_outlier(1)]))
    assert len(caught) == 1 and caught[0].filename == __file__
    assert result.failed_at.tolist() == [3, -1, 1]
    assert result.log_likelihood[0] == result.log_likelihood[2] == pf.log_likelihood[0] == -np.inf
    assert result.increments[0, 3] == -np.inf and result.ess[0, 3] == 0 and not result.resampled[0, 3:].any()
    for summary in (result.mean, result.var, result.cov, result.quantiles):
        assert np.isfinite(summary[0, :3]).all() and np.isnan(summary[0, 3:]).all()
    for later in (result.increments, result.ess, result.history.particles, result.history.log_weights):
        assert np.isnan(later[0, 4:]).all()
    for current in (pf.particles, pf.log_weights):
        assert np.isnan(to_host(current)[[0, 2]]).all() and not np.isnan(to_host(current)[1]).any()
    healthy = make(BoxedWalk(), size, batch=3, **EVERYTHING).run(CALM)
    assert_same(*({name: array[1] for name, array in by_step(each).items()} for each in (result, healthy)))


@paired
def test_a_failure_is_the_same_however_the_series_is_cut(make, size, shorten_spans):
    y = np.stack([with_outlier(3), CALM])
    whole, steps, spans = (make(BoxedWalk(), size, batch=2, **EVERYTHING) for _ in range(3))
    with pytest.warns(RuntimeWarning) as caught:
        expected = whole.run(cupf.PerFilter(y))
        results = [steps.step(cupf.PerFilter(column)) for column in y.T]
        shorten_spans()
        assert_same(spans.run(cupf.PerFilter(y)), expected)
    assert len(caught) == 3
    assert_same(joined(results, 1, np.stack), by_step(expected))
    assert_same(now(steps), now(whole))
    for later in (results[-1], spans.extend(CALM)):
        assert later.failed_at.tolist() == [3, -1]
        assert later.log_likelihood[0] == -np.inf and np.isfinite(later.log_likelihood[1])
    assert spans.run(CALM).failed_at.tolist() == [-1, -1]


@dataclass
class Trials(Walk):
    p: float = 0.5

    def observation(self, x, step):
        return Binomial(5, self.p)


def test_an_impossible_count_is_minus_infinity_not_nan(make):
    with pytest.warns(RuntimeWarning, match="No particle fits"):
        result = make(Trials(), 10, vary={"p": [0, 0.5]}).run([1])
    assert_close(result.log_likelihood, [-np.inf, np.log(5 / 32)])
    assert result.failed_at.tolist() == [0, -1]


@dataclass
class FragileWeight(cupf.Model):
    """Its log-weight is `bad` above `ceiling`."""

    rho: float = 0.9
    sigma: float = 0.5

    def initial(self, step):
        return Normal(0.0, 1.0)

    def transition(self, x, step):
        return Normal(self.rho * x, self.sigma)

    def log_density(self, y, x, step):
        return np.where(x > step.inputs["ceiling"], step.inputs["bad"], -0.5 * (y - x) ** 2)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@paired
def test_one_bad_log_weight_is_an_error_that_says_where(make, size, bad):
    pf = make(FragileWeight(), size, t0=10, vary={"rho": [0.5, 0.625, 0.75]})
    pf.run(CALM[:3], inputs={"ceiling": 99, "bad": bad})
    ceiling = np.full((3, 4), 99.0)
    ceiling[1, 2] = np.sort(to_host(pf.particles)[1])[-2:].mean()  # only the highest particle is above it
    with pytest.raises(cupf.ModelError, match=r"(?s)step 2 \(time 13\) in filter 1.*rho=0.625.*sigma=0.5") as caught:
        pf.run(CALM[:4], inputs={"ceiling": cupf.PerFilter(ceiling), "bad": bad})
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@paired
def test_a_nan_state_is_an_error_even_where_nothing_is_observed(make, size, shorten_spans):
    shorten_spans()
    pf, twin = (make(Fragile(), size) for _ in range(2))
    for each in (pf, twin):
        each.run(CALM[:2], inputs={"ceiling": 99})
    with pytest.raises(cupf.ModelError, match=r"(?s)step 6 \(time 7\) in filter 0.*on_nan='drop'"):
        pf.extend([0, 0, 0, 0, np.nan, 0], inputs={"ceiling": [99, 99, 99, 99, 0, 99]})
    assert_same(now(pf), now(twin))
    assert_same(pf.extend(CALM, inputs={"ceiling": 99}), twin.extend(CALM, inputs={"ceiling": 99}))


@paired
def test_dropped_particles_are_counted_once_and_spoil_no_summary(make, size):
    pf = make(Fragile(), size, on_nan="drop", ess_threshold=0, **EVERYTHING)
    result = pf.run([0.2, 0.1, np.nan, 0.3], inputs={"ceiling": [99, 0.4, 0.4, 99]})
    x, logs = result.history.particles, result.history.log_weights
    assert result.dropped.tolist() == [0, (x[0] > np.float32(0.4)).sum(), (x[1] > np.float32(0.4)).sum(), 0]
    assert result.dropped[1:3].all() and np.array_equal(np.isnan(x), logs == -np.inf)
    weights, x = np.exp(logs.astype(float)), np.nan_to_num(x)
    assert_close(result.mean, (weights * x).sum(axis=1), atol=1e-5)
    assert_close(result.var, (weights * (x - result.mean[:, None]) ** 2).sum(axis=1), rtol=1e-4)
    assert_close(result.increments[2], np.log(weights[1][logs[2] > -np.inf].sum()), atol=1e-5)
    assert np.isfinite(result.quantiles).all() and np.isfinite(result.log_likelihood)


@paired
def test_dropping_every_particle_is_a_failure(make, size):
    with pytest.warns(RuntimeWarning, match=r"at step 1 \(time 2\)"):
        result = make(Fragile(), size, on_nan="drop", **EVERYTHING).run([0, 0], inputs={"ceiling": [99, -99]})
    assert (result.failed_at, result.log_likelihood, result.dropped.tolist()) == (1, -np.inf, [0, size])


class Runaway(Walk):
    def transition(self, x, step):
        return np.where(x > 0, np.inf, x)


@paired
def test_an_infinite_state_of_no_weight_spoils_no_moment(make, size):
    result = make(Runaway(), size, ess_threshold=0, **EVERYTHING).run([0.0, 0.0])
    x, weights = result.history.particles[1], np.exp(result.history.log_weights[1].astype(float))
    assert np.isinf(x).any()
    assert_close(result.mean[1], np.average(x[x <= 0], weights=weights[x <= 0]), rtol=1e-4)
    assert np.isfinite(result.var).all() and np.isfinite(result.quantiles).all()


@dataclass
class Exits(cupf.Model):
    count: float
    rate: float = 1.0

    def initial(self, step):
        return {"n": self.count, "left": np.zeros(2)}

    def transition(self, x, step):
        return {"n": x["n"], "left": step.rng.euler_multinomial(x["n"], [self.rate, 2 * self.rate], step.dt)}

    def observation(self, x, step):
        return Normal(0.0, 1.0)


@pytest.mark.parametrize("model", [Outbreak(susceptible=1000000.5), Exits(1000000.5)], ids=["binomial", "exits"])
def test_a_fractional_size_is_among_the_likely_causes(make, model):
    with pytest.raises(cupf.ModelError, match=r"(?s)step 0.*1000000\.5.*fractional"):
        make(model, 100).run([1], inputs=OUTBREAK_INPUTS)


@pytest.mark.parametrize("model", [Exits(0.0), Exits(50.0, rate=0.0)], ids=["nobody", "no rate"])
def test_nobody_leaves_an_empty_class_or_at_no_rate(make64, model):
    pf = make64(model, 100)
    pf.run([0])
    assert_close(pf.particles["left"], np.zeros((100, 2)))


def test_a_count_too_large_for_float32_asks_for_float64(make64):
    with pytest.raises(cupf.ModelError, match=r"2\^24.*float64"), pytest.warns(RuntimeWarning, match="n starts at"):
        make64(Exits(2.0**24 + 2), 100, dtype="float32").run([0])
    assert_close(make64(Exits(2.0**24 + 2), 100).run([0]).mean["left"].sum(), 2**24 * (1 - np.exp(-3)), rtol=1e-4)


def test_a_nan_input_is_named(make64):
    with pytest.raises(cupf.ModelError, match=r"(?s)step 1.*input 'people'"):
        make64(Outbreak(), 100).run([11, 24], inputs={"people": [2500, None]})


@pytest.mark.parametrize("call", ["run", "extend"])
def test_an_interrupted_call_leaves_the_filter_as_it_was(make64, size, call, shorten_spans, monkeypatch):
    shorten_spans()
    pf, twin = (make64(Walk(), size) for _ in range(2))
    pf.run(CALM), twin.run(CALM)
    bar = compiled.progress_bar(0, False, "step")
    done = []

    def update(steps):
        done.append(steps)
        if len(done) == 3:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(bar, "update", update)
        patch.setattr(compiled, "progress_bar", lambda *_: bar)
        getattr(pf, call)(WALK_Y)
    assert_same(now(pf), now(twin))
    assert_same(pf.extend(WALK_Y), twin.extend(WALK_Y))


def test_a_warning_made_an_error_leaves_the_filter_as_it_was(make64):
    pf = make64(BoxedWalk(), 100, **EVERYTHING)
    pf.run(CALM)
    before = now(pf)
    with warnings.catch_warnings(action="error"), pytest.raises(RuntimeWarning):
        pf.step(50.0)
    assert_same(now(pf), before)
