"""`executor=`, on a Dask cluster and on pools that the tests start."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from support.checks import assert_same
from support.fitting import BOUNDS, PRIORS, assert_same_fit
from support.models import EVERYTHING, WALK_Y, BoxedWalk, Fragile, Station, Walk

import cupf
from cupf.parallel import run_tasks, shard_batch

pytestmark = pytest.mark.filterwarnings("ignore:The chains disagree", "ignore:if2 did not reach the maximum")


def process_pool():
    return ProcessPoolExecutor(2, mp_context=multiprocessing.get_context("spawn"))


@contextlib.contextmanager
def dask_client():
    distributed = pytest.importorskip("distributed")
    keywords = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    web = {"scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}  # it serves /health even with no dashboard
    with distributed.LocalCluster(**keywords, **web) as cluster, distributed.Client(cluster) as client:
        yield client


@pytest.fixture(scope="module")
def client():
    with dask_client() as started:
        yield started


@pytest.fixture(scope="module")
def pool():
    with process_pool() as started:
        yield started


@pytest.fixture(params=["pool", "client"])
def executor(request):
    return request.getfixturevalue(request.param)


def run(device, **keywords):
    y = {"speed": cupf.PerFilter(np.outer(np.arange(5), WALK_Y) / 4), "birds": np.arange(10) % 4}
    vary = {"drift": np.linspace(0.2, 0.6, 5)}
    return cupf.ParticleFilter(Station(), 100, vary=vary, seed=1, device=device, **EVERYTHING).run(y, **keywords)


def sample(device, model=None, priors=PRIORS, draws=12, **keywords):
    model = model or Walk()
    return cupf.pmmh(model, WALK_Y, priors, 40, chains=5, warmup=25, draws=draws, seed=2, device=device, **keywords)


def maximise(device, model=None, iterations=6, **keywords):
    sizes = {"vary": {"noise": [0.5, 0.8, 1.0]}, "iterations": iterations, "replicates": 2}
    return cupf.if2(model or Walk(), WALK_Y, BOUNDS, 100, seed=3, device=device, **sizes, **keywords)


def priors_that(act):
    """PRIORS, but a worker calls `act` whenever it moves its chains."""
    here, prior = os.getpid(), PRIORS["rho"]

    def logpdf(values):
        if os.getpid() != here:
            act()
        return prior.logpdf(values)

    return PRIORS | {"rho": SimpleNamespace(logpdf=logpdf, support=prior.support, ppf=prior.ppf)}


@pytest.mark.parametrize(("job", "check"), [(run, assert_same), (sample, assert_same_fit), (maximise, assert_same_fit)])
def test_the_same_bits_with_two_workers(executor, device, job, check):
    """On a GPU, the two share it."""
    assert shard_batch(5, executor) == [slice(0, 2), slice(2, 5)]
    check(job(device), job(device, executor=executor))


def test_threads_with_one_filter_each_and_resuming_elsewhere():
    with ThreadPoolExecutor(8) as threads:
        assert_same(run("cpu", executor=threads), run("cpu"))
        assert_same_fit(sample("cpu", draws=4).resume(8, executor=threads), sample("cpu"))
        assert_same_fit(maximise("cpu", iterations=2, executor=threads).resume(4), maximise("cpu"))


def test_chains_on_threads_share_a_device(device):
    with ThreadPoolExecutor(3) as threads:
        assert_same_fit(sample(device), sample(device, executor=threads))


def test_a_fits_workers_run_the_model_as_the_caller_sees_it(pool):
    pytest.importorskip("cloudpickle")

    class Homebound(Walk):
        def observation(self, x, step):
            return super().observation(x + os.getpid() / 1e7, step)

    for fit in (sample, maximise):
        assert_same_fit(fit("cpu", Homebound(), executor=pool), fit("cpu", Homebound()))


def test_the_particles_stay_on_the_workers(pool, tmp_path):
    pf = cupf.ParticleFilter(Walk(), 50, seed=4, device="cpu")
    result = pf.run(WALK_Y, executor=pool)
    assert pf.log_likelihood == result.log_likelihood
    for call, argument in [(pf.extend, WALK_Y), (pf.step, 0.0), (pf.forecast, 2), (pf.save, tmp_path / "filter")]:
        with pytest.raises(RuntimeError, match="stayed on the workers"):
            call(argument)
    assert_same(pf.run(WALK_Y), result)
    assert np.isfinite(pf.extend(WALK_Y).log_likelihood)


def test_failures_are_told_with_their_place_in_the_whole_batch(pool):
    pf = cupf.ParticleFilter(Fragile(), 50, batch=4, seed=5, device="cpu")
    with pytest.raises(cupf.ModelError, match="step 0 .* in filter 3"):
        pf.run(WALK_Y, inputs={"ceiling": cupf.PerFilter([99, 99, 99, 0])}, executor=pool)
    assert pf.particles is None
    with pytest.warns(RuntimeWarning, match="in 1 of 3 filters, first in filter 2") as caught:
        cupf.ParticleFilter(BoxedWalk(), 50, vary={"noise": [9, 9, 1e-9]}, device="cpu").run(WALK_Y, executor=pool)
    assert [each.filename for each in caught] == [__file__]


@pytest.mark.parametrize(("ceilings", "blamed"), [([0, np.nan], False), ([np.nan, 99], True)])
def test_only_the_failing_filters_inputs_are_blamed_however_the_batch_is_cut(ceilings, blamed):
    class Leaky(Fragile):
        def observation(self, x, step):
            return super().observation(x + step.inputs["ceiling"], step)

    pf, messages = cupf.ParticleFilter(Leaky(), 50, batch=2, seed=5, device="cpu"), set()
    with ThreadPoolExecutor(2) as threads:
        for executor in (None, threads):
            with pytest.raises(cupf.ModelError, match="in filter 0") as caught:
                pf.run(WALK_Y, inputs={"ceiling": cupf.PerFilter(ceilings)}, executor=executor)
            messages.add(str(caught.value))
    assert len(messages) == 1 and ("'ceiling', which holds NaN" in messages.pop()) == blamed


def test_a_models_error_comes_back_as_itself(executor):
    pytest.importorskip("cloudpickle")

    class Homesick(Exception):
        pass

    def complain():
        raise Homesick("not here")

    class Branching(Walk):
        def transition(self, x, step):
            return x if x > 0 else -x

    with pytest.raises(Homesick, match="not here"):
        sample("cpu", priors=priors_that(complain), executor=executor)
    for fit in (sample, maximise):
        with pytest.raises(cupf.ModelError, match="np.where"):
            fit("cpu", Branching(), executor=executor)


def test_a_worker_that_cannot_start_cuda_says_to_spawn(pool):
    with pytest.raises(ValueError) as caught:
        next(run_tasks(pool, int, [("cudaErrorInitializationError",)]))
    assert "get_context('spawn')" in caught.value.__notes__[-1]


def test_a_model_need_not_travel_but_its_names_must(pool):
    model = Walk()
    model.lock = threading.Lock()
    assert_same_fit(sample("cpu", model, executor=pool), sample("cpu", model))
    with pytest.raises(TypeError, match="cannot be sent to the workers"):
        cupf.ParticleFilter(model, 10, device="cpu").run(WALK_Y, inputs={model.lock: 0}, executor=pool)


def test_threads_leave_a_notebooks_class_as_it_was():
    notebook = {"__name__": "__main__", "Walk": Walk, "SHIFT": 1.0}
    exec("class Shifted(Walk):\n    def transition(self, x, step):\n        return 0 * x + SHIFT", notebook)
    with ThreadPoolExecutor(2) as threads:
        for notebook["SHIFT"] in (1.0, 2.0):
            pf = cupf.ParticleFilter(notebook["Shifted"](), 10, batch=2, device="cpu")
            assert pf.run([0.0], executor=threads).mean == pytest.approx(np.full((2, 1), notebook["SHIFT"]))


def test_a_killed_worker_loses_nothing(client, tmp_path):
    before = set(client.run(os.getpid).values())

    def kill_the_first():
        if os.getpid() in before:
            with contextlib.suppress(FileExistsError):
                (tmp_path / "killed").touch(exist_ok=False)
                os.kill(os.getpid(), signal.SIGKILL)

    assert_same_fit(sample("cpu", priors=priors_that(kill_the_first), executor=client), sample("cpu"))
    client.wait_for_workers(2, timeout=60)
    assert len(set(client.run(os.getpid).values()) & before) == 1


NOTEBOOK = """
import multiprocessing, sys
from concurrent.futures import ProcessPoolExecutor
import cupf
from cupf.distributions import Normal

def pulled(x):
    return 0.7 * x

class Mine(cupf.Model):
    def initial(self, step): return Normal(0.0, 1.0)
    def transition(self, x, step): return Normal(pulled(x), 1.0)
    def observation(self, x, step): return Normal(x, 1.0)

if sys.argv[1:]:
    from distributed import Client
    executor = Client(sys.argv[1])
else:
    executor = ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn"))
with executor:
    for each in (executor, None):
        print(cupf.ParticleFilter(Mine(), 50, batch=3, seed=1, device="cpu").run([1, 2], executor=each).mean.tolist())
"""


def test_a_class_defined_in_main(executor):
    """As in a notebook, there is no file from which a worker could import it."""
    pytest.importorskip("cloudpickle")
    address = [executor.scheduler.address] if hasattr(executor, "scheduler") else []
    done = subprocess.run([sys.executable, "-c", NOTEBOOK, *address], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    shared, alone = done.stdout.splitlines()
    assert shared == alone and "nan" not in shared
