"""Whatever a model reads from outside itself has one value for a filter's life."""

import copy
import importlib
import multiprocessing
import pickle
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
from scipy import stats

import cupf
from cupf.tracer.attributes import held_by, snapshot

pytestmark = pytest.mark.filterwarnings("ignore:The chains disagree")

SOURCE = """
import dataclasses, threading
import numpy as np
import cupf, drift_settings
from cupf.distributions import Normal

RATE, TABLE, OPTIONS, LOCK = 1.0, np.ones(2), {"rate": 1.0}, threading.Lock()

class Constants:
    rate = 1.0
    def read(self):
        return self.rate * TABLE[1]

def enclosing(rate):
    def change(new):
        nonlocal rate
        rate = new
    return (lambda: rate), change

enclosed, change = enclosing(1.0)

def helper():
    return OPTIONS["rate"] * Constants().read() * enclosed() * drift_settings.RATE

@dataclasses.dataclass
class Drift(cupf.Model):
    noise: float = 1.0
    def initial(self, step):
        return 0.0
    def transition(self, x, step):
        with LOCK:
            return x + RATE * helper()
    def observation(self, x, step):
        return Normal(x, self.noise)
"""
CHANGES = [
    "RATE = 3.0",
    "TABLE[1] = 3",
    "OPTIONS['rate'] = 3",
    "Constants.rate = 3",
    "change(3)",
    "drift_settings.RATE = 3",
    "helper = lambda: 3",
]
Y = np.array([1.5, 2.0, 2.5])


@pytest.fixture
def module(tmp_path, monkeypatch):
    (tmp_path / "drift_model.py").write_text(SOURCE)
    (tmp_path / "drift_settings.py").write_text("RATE = 1.0")
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("drift_model")
    del sys.modules["drift_model"], sys.modules["drift_settings"]


def filter_of(model, **keywords):
    return cupf.ParticleFilter(model, 4, seed=1, device="cpu", **keywords)


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_reaches_only_new_filters(module, change):
    used, unused = filter_of(module.Drift()), filter_of(module.Drift())
    used.run(Y)
    exec(change, vars(module))
    assert used.smooth(Y, n_paths=2).mean.tolist() == unused.run(Y).mean.tolist() == [1, 2, 3]
    assert used.forecast(1, n_paths=1).states.item() == 4
    for twin in (copy.copy(used), copy.deepcopy(used), pickle.loads(pickle.dumps(used))):
        assert twin.extend(Y).mean.tolist() == [4, 5, 6]
    assert filter_of(module.Drift()).run(Y).mean.tolist() == [3, 6, 9]


def test_a_deleted_global_is_kept_and_stays_deleted(module):
    pf = filter_of(module.Drift())
    del module.RATE
    assert pf.run(Y).mean.tolist() == [1, 2, 3] and not hasattr(module, "RATE")


def test_workers_use_the_callers_values(module):
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        for count, change in enumerate(CHANGES[:-1], 1):
            exec(change, vars(module))
            assert filter_of(module.Drift(), batch=2).run(Y, executor=pool).mean[:, 0].tolist() == [3**count] * 2


def test_threads_keep_their_own_values(module):
    with ThreadPoolExecutor(4) as threads:
        futures = []
        for module.RATE in range(20):
            futures.append(threads.submit(filter_of(module.Drift()).run, Y))
    assert [future.result().mean[0] for future in futures] == list(range(20)) and module.RATE == 19


@pytest.mark.filterwarnings("ignore:if2 did not reach")
def test_a_fit_keeps_its_values_and_its_model_does_not(module):
    fit = cupf.if2(module.Drift(), Y, {"noise": (0.1, 9)}, 4, starts=2, iterations=2, seed=1, device="cpu")
    posterior = cupf.pmmh(
        module.Drift(), Y, {"noise": stats.uniform(0.5, 1)}, 4, chains=2, warmup=2, draws=2, seed=1, device="cpu"
    )
    module.RATE = 3.0
    fit, posterior = fit.resume(1), posterior.resume(2)
    assert fit.log_likelihood == pytest.approx(stats.norm.logpdf(Y, [1, 2, 3], fit.model.noise).sum())
    exact = stats.norm.logpdf(Y, [1, 2, 3], posterior.draws["noise"][..., None]).sum(axis=-1)
    assert posterior.log_likelihoods == pytest.approx(exact)
    assert type(fit.model) is module.Drift and list(vars(fit.model)) == ["noise"]
    assert filter_of(fit.model).run(Y).mean.tolist() == [3, 6, 9]


def test_the_kept_values_are_no_attributes(module):
    assert held_by(snapshot(module.Drift())) == {"noise": 1.0}
