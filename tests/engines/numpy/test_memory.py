"""The NumPy engine works in parts, and counts what it will hold."""

import tracemalloc

import numpy as np
import pytest
from support.checks import assert_same

import cupf
from cupf.device import memory
from cupf.distributions import MultivariateNormal, Normal
from cupf.engines.numpy import engine


def peak_bytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


class Channels(cupf.Model):
    def initial(self, step):
        return Normal(0.0, 0.1)

    def transition(self, x, step):
        return Normal(0.9 * x, 0.1)

    def observation(self, x, step):
        return MultivariateNormal(x * np.ones(12), 0.5 + 0.5 * np.eye(12))


def test_the_values_of_many_steps_and_filters_are_worked_out_in_parts(monkeypatch):
    rng = np.random.default_rng(0)
    y = cupf.PerFilter(np.where(rng.random((60, 100, 12)) < 0.05, np.nan, rng.normal(size=(60, 100, 12))))
    results, peaks = [], []
    for held in (1 << 30, 1 << 18, 1 << 15):
        monkeypatch.setattr(engine, "_SPAN_STEP_VALUES", held)
        pf = cupf.ParticleFilter(Channels(), 10, batch=60, seed=1, device="cpu")
        pf.run(cupf.PerFilter(y.values[:, :1]))
        results.append(pf.run(cupf.PerFilter(y.values[:, :4])))
        peaks.append(peak_bytes(lambda: pf.run(y)) if held > 1 << 15 else 0)  # noqa: B023
        assert_same(results[-1], results[0])
    assert peaks[1] < 2 * 8 * 2**18 < peaks[0] / 3


class ManyDraws(Channels):
    def transition(self, x, step):
        return step.rng.normal(size=200).mean()

    def observation(self, x, step):
        return Normal(x, 1.0)


def test_a_steps_draws_are_counted_before_they_are_made(monkeypatch):
    def run():
        cupf.ParticleFilter(ManyDraws(), 50_000, device="cpu").run([0.0])

    needed = peak_bytes(run)
    monkeypatch.setattr(memory, "_free_host_bytes", lambda: 1.3 * needed)
    run()
    monkeypatch.setattr(memory, "_free_host_bytes", lambda: 0.9 * needed)
    with pytest.raises(MemoryError, match="50,000 particles"):
        run()
