"""The GPU filter at its largest and longest, shared between threads, starved of memory and interrupted."""

import contextlib
import ctypes
import gc
import mmap
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from scipy.linalg import solve_discrete_are
from scipy.signal import lfilter
from scipy.stats import norm
from support.checks import assert_close, assert_mean_is, assert_same, assert_unbiased, leaves, now
from support.kalman import kalman_filter
from support.models import SIZES, WALK_Y, Walk

import cupf
from cupf.device.memory import free_gpu_bytes
from cupf.filtering.compiled import CompiledFilter

pytestmark = [pytest.mark.gpu, pytest.mark.load]

MEGABYTE = 2**20


def make(model, n_particles, **options):
    return cupf.ParticleFilter(model, n_particles, **{"seed": 1, "dtype": "float32", "device": "cuda"} | options)


@pytest.fixture(autouse=True)
def cupy():
    """Afterwards the card's memory goes back to whoever else is using it."""
    cupy = pytest.importorskip("cupy")
    yield cupy
    gc.collect()
    cupy.get_default_memory_pool().free_all_blocks()


def skip_without_room(n_particles, dtype="float32"):
    """Two clouds of states and weights, two cumulative sums, and as much as a cloud to spare."""
    need = 8 * n_particles * np.dtype(dtype).itemsize
    if need > free_gpu_bytes():
        pytest.skip(f"needs {need / 1e9:.0f} GB of the GPU's memory")


def memory_in_use(cupy):
    """Bytes on the device, and resident on the host."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return np.array([cupy.get_default_memory_pool().used_bytes(), pages * mmap.PAGESIZE])


def long_series(n_steps):
    """A model, data and their exact increments. It starts in the Kalman filter's steady state, whose gain is fixed."""
    rho, sigma, noise = 0.9, 0.5, 0.8
    predicted = solve_discrete_are(rho, 1.0, sigma**2, noise**2).item()
    gain = predicted / (predicted + noise**2)
    model = Walk(rho, sigma, noise, spread=np.sqrt((1 - gain) * predicted))
    rng = np.random.default_rng(0)
    y = lfilter([sigma], [1, -rho], rng.normal(size=n_steps)) + noise * rng.normal(size=n_steps)
    forecasts = lfilter([0, rho * gain], [1, -rho * (1 - gain)], y)
    exact = norm.logpdf(y, forecasts, np.sqrt(predicted + noise**2))
    assert_close(exact[:50], kalman_filter(y[:50], **model.system()).increments, rtol=1e-9)
    return model, y, exact


def likelihood_ratios(increments, exact, block=250):
    """Estimated over exact, for each block of steps. Their mean is 1, whereas that of their logarithms is below 0."""
    return np.exp((increments - exact).reshape(-1, block).sum(axis=1))


def test_2_to_the_28_particles_are_as_accurate_as_their_number_promises(dtype, n=2**28, few=5000):
    skip_without_room(n, dtype)
    model, options = Walk(), {"dtype": dtype, "ess_threshold": 1}
    exact = kalman_filter(WALK_Y, **model.system())
    replicates = make(model, few, batch=400, **options).run(WALK_Y)
    pf = make(model, n, **options)
    result = pf.run(WALK_Y)
    for name in ("log_likelihood", "mean", "var"):
        standard_error = getattr(replicates, name).std(axis=0) * np.sqrt(few / n)
        assert np.all(np.abs(getattr(result, name) - np.squeeze(getattr(exact, name))) < 5 * standard_error), name
        assert np.all(standard_error < 10 / np.sqrt(n)), name
    # The last particles have been moved like the rest: unweighted, they are draws from the prediction.
    last = pf.particles[-(2**16) :].get()
    assert abs(last.mean() - model.rho * exact.mean[-2, 0]) < 0.04
    assert abs(last.var() - model.rho**2 * exact.var[-2, 0] - model.sigma**2) < 0.04


@pytest.mark.parametrize("n", SIZES)
def test_100_000_filters_are_each_their_own(n, batch=100_000):
    skip_without_room(batch * n)
    rhos = np.array([0.5, 0.7, 0.9, 0.95])
    vary = np.tile(rhos, batch // len(rhos))
    result = make(Walk(), n, vary={"rho": vary}).run(WALK_Y)
    for k, rho in enumerate(rhos):
        exact = kalman_filter(WALK_Y, **Walk(rho).system()).log_likelihood
        assert_unbiased(result.log_likelihood[k :: len(rhos)], exact, within=10 / np.sqrt(batch))
    assert len(np.unique(result.increments, axis=0)) == batch
    assert_same(result.mean[:7], make(Walk(), n, vary={"rho": vary[:7]}).run(WALK_Y).mean)


def test_a_million_steps_neither_leak_nor_drift(cupy, n_steps=1_000_000):
    model, y, exact = long_series(n_steps)
    pf = make(model, 1000, batch=16, record=())
    ratios, memory, total = [], [], 0.0
    for part in np.split(np.arange(n_steps), 10):
        increments = pf.extend(y[part], progress=False).increments
        ratios.append(likelihood_ratios(increments, exact[part]))
        total += increments.sum(axis=1)
        memory.append(memory_in_use(cupy))
    on_device, on_host = memory[-1] - memory[2]
    assert on_device <= 0 and on_host < 48 * MEGABYTE  # the increments alone of seven parts are 90 MB
    assert_mean_is(np.transpose(ratios), 1.0, within=100 / np.sqrt(n_steps))
    assert_mean_is(np.ravel(ratios), 1.0, within=30 / np.sqrt(n_steps))
    assert_close(pf.log_likelihood, total, rtol=1e-10)
    assert make(model, 1000, record=()).run(y, progress=False).log_likelihood == pf.log_likelihood[0]


def test_100_000_calls_of_step_neither_leak_nor_drift(cupy, n_steps=100_000):
    model, y, exact = long_series(n_steps)
    pf = make(model, 1000, record=())
    increments, memory = np.full(n_steps, np.nan), []
    for part in np.split(np.arange(n_steps), 5):
        for t in part:
            increments[t] = pf.step(y[t]).log_likelihood
        memory.append(memory_in_use(cupy))
    on_device, on_host = memory[-1] - memory[0]
    assert on_device <= 0 and on_host < 4 * MEGABYTE  # about 50 bytes a call
    assert_mean_is(likelihood_ratios(increments, exact), 1.0, within=100 / np.sqrt(n_steps))
    whole = make(model, 1000, record=()).run(y, progress=False)
    assert_same(increments, whole.increments)
    assert pf.log_likelihood == whole.log_likelihood


@pytest.mark.parametrize("own_streams", [True, False])
def test_filters_on_several_threads_give_the_bits_of_running_alone(
    cupy, own_streams, sizes=(100, 100, 1000, 1000, 50_000, 50_000, 2**20, 2**20), n_steps=2000
):
    model, y, _ = long_series(n_steps)
    together = threading.Barrier(len(sizes), timeout=120)

    def job(seed, meet=lambda: None):
        pf = make(model, sizes[seed], seed=seed)
        pf.run(y[:2])  # compiles, so that the threads then overlap
        meet()
        results = {"run": pf.run(y, progress=False)} | {t: pf.step(y[t]) for t in range(n_steps // 40)}
        return leaves(results | now(pf))

    def on_a_thread(seed):
        with cupy.cuda.Stream(non_blocking=True) if own_streams else contextlib.nullcontext():
            return job(seed, together.wait)

    with ThreadPoolExecutor(len(sizes)) as threads:
        futures = [threads.submit(on_a_thread, seed) for seed in range(len(sizes))]
    assert [future.exception() for future in futures] == [None] * len(sizes)
    for seed, future in enumerate(futures):
        assert_same(future.result(), job(seed))


def started_twins(n):
    twins = [make(Walk(), n) for _ in range(2)]
    for pf in twins:
        pf.run(WALK_Y, progress=True)  # loads the progress bar too
    return twins


def assert_goes_on_alike(pf, twin):
    assert pf.log_likelihood == twin.log_likelihood
    assert (pf.particles == twin.particles).all()
    assert_same(pf.extend(WALK_Y), twin.extend(WALK_Y))


def test_the_filter_goes_on_after_running_out_of_memory(cupy, n=2**25):
    skip_without_room(2 * n)
    pf, twin = started_twins(n)

    # The default pool's limit is seen beforehand.
    pool = cupy.get_default_memory_pool()
    limit = pool.get_limit()
    pool.set_limit(size=pool.used_bytes() + MEGABYTE)
    try:
        with pytest.raises(MemoryError, match="fewer particles"):
            pf.extend(WALK_Y)
    finally:
        pool.set_limit(size=limit)

    # Another pool's is met on the way: at the first allocation, or with some already made.
    for clouds in (0.01, 1.2, 1.9):
        pool = cupy.cuda.MemoryPool()
        pool.set_limit(size=int(clouds * 8 * n))
        with cupy.cuda.using_allocator(pool.malloc), pytest.raises(MemoryError, match="fewer particles"):
            pf.extend(WALK_Y)
        gc.collect()
        assert pool.used_bytes() == 0
        pool.free_all_blocks()
    assert_goes_on_alike(pf, twin)


@contextlib.contextmanager
def ctrl_c_after(seconds):
    handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)


@pytest.mark.parametrize("n", [1000, 50_000])
def test_the_filter_goes_on_after_an_interrupt(n):
    pf, twin = started_twins(n)
    y = np.tile(WALK_Y, 400_000)
    with pytest.raises(KeyboardInterrupt) as interrupt, ctrl_c_after(0.7):
        pf.extend(y, progress=False)
    running = [entry.frame.code.raw for entry in interrupt.traceback]
    assert CompiledFilter.run.__code__ in running, "it came before the first step"
    assert_goes_on_alike(pf, twin)
