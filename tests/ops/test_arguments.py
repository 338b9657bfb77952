from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import cupf
from cupf.ops.faults import Faults


def test_lists_and_pandas_give_what_arrays_give():
    table = pd.DataFrame({"x": [1, 7, 2], "y": [4.5, 0.5, 6.0]})
    for given in (table, table.convert_dtypes(), table.to_numpy().tolist(), table.to_numpy().astype(">f8")):
        assert cupf.max_argmax(given, 0, packed=True).tolist() == [[7, 1], [6, 2]]
        assert cupf.cross_covariance(given, given, pd.Series([-1, 0, -1])).tolist() == [[7, 31.5], [0.5, 2.25]]


@pytest.mark.parametrize(
    ("x", "error", "words"),
    [
        (np.ma.masked_array([1, 9], [False, True]), ValueError, "x has masked entries"),
        ([[1, 2], [3]], ValueError, "x is not a rectangular array"),
        ([np.ma.masked_array([1, 9], [False, True])] * 2, ValueError, "x has masked entries"),
        ([1, None], TypeError, "x holds None"),
        (pd.DataFrame({"a": [1, None], "b": [0.5, 2]}).convert_dtypes(), TypeError, "x holds <NA>.*gaps"),
        (["1", "2"], TypeError, "dtype <U1"),
    ],
)
def test_what_is_no_array_of_numbers_is_refused(x, error, words):
    with pytest.raises(error, match=words):
        cupf.max_argmax(x)


@pytest.mark.gpu
def test_arrays_on_different_devices_are_refused():
    import cupy

    host, gpu = np.zeros((3, 3)), cupy.zeros((3, 3))
    for call, name in [
        (lambda: cupf.complex_mac(gpu, host), "h"),
        (lambda: cupf.complex_mac(host, host, out=gpu), "x"),
        (lambda: cupf.cross_covariance(gpu, gpu, np.arange(3)), "correspondences"),
        (lambda: cupf.icp(host, gpu, 1), "source"),
        (lambda: cupf.sample_field(gpu[None, None], np.zeros((1, 3), int)), "voxels"),
        (lambda: cupf.track(gpu[None, None], host, gpu, gpu, step_size=1), "directions"),
    ]:
        with pytest.raises(ValueError, match=f"but {name} is .* one device"):
            call()


@pytest.mark.gpu
def test_threads_on_their_own_streams_do_not_share_sums_or_faults():
    import cupy

    def work(thread):
        with cupy.cuda.Stream(non_blocking=True):
            cloud, partners = cupy.full((50_000, 3), float(thread)), cupy.zeros(50_000, np.int64)
            for _ in range(20):
                assert cupf.cross_covariance(cloud, cloud, partners).tolist() == [[50_000 * thread**2] * 3] * 3
                with pytest.raises(ValueError, match="out of range"):
                    cupf.cross_covariance(cloud, cloud, partners - 2)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


@pytest.mark.gpu
def test_one_thread_may_go_from_stream_to_stream_without_waiting():
    import cupy

    streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(2)]
    clouds, partners = [cupy.full((10**6, 3), value) for value in (1.0, 2.0)], cupy.zeros(10**6, np.int64)
    cupy.cuda.runtime.deviceSynchronize()
    results = []
    for turn in [0, 0, 1, 0, 1, 1] * 10:
        with streams[turn]:
            results.append((turn, cupf.cross_covariance(clouds[turn], clouds[turn], partners)))
    cupy.cuda.runtime.deviceSynchronize()
    assert all(result.tolist() == [[10**6 * 4**turn] * 3] * 3 for turn, result in results)


@pytest.mark.gpu
def test_an_interrupted_call_does_not_answer_for_the_next(monkeypatch):
    import cupy

    def interrupt(_):
        raise KeyboardInterrupt

    cloud, good = cupy.ones((10**7, 3)), cupy.zeros(10**7, np.int64)
    bad = good - 2
    with monkeypatch.context() as patch:
        patch.setattr(Faults, "status", interrupt)
        with pytest.raises(KeyboardInterrupt):
            cupf.cross_covariance(cloud, cloud, good)
    with pytest.raises(ValueError, match="out of range"):
        cupf.cross_covariance(cloud, cloud, bad)


@pytest.mark.gpu
def test_faults_are_reported_with_no_pinned_memory(monkeypatch):
    cupy = pytest.importorskip("cupy")

    def exhausted(size):
        raise cupy.cuda.runtime.CUDARuntimeError(2)

    monkeypatch.setattr(cupy.cuda, "alloc_pinned_memory", exhausted)
    monkeypatch.setattr("cupf.ops.faults._of_thread", type("Fresh", (), {})())
    cloud, good = cupy.ones((10, 3)), cupy.zeros(10, np.int64)
    expected = cupf.cross_covariance(cloud.get(), cloud.get(), good.get())
    for _ in range(2):
        assert np.array_equal(cupf.cross_covariance(cloud, cloud, good).get(), expected)
        with pytest.raises(ValueError, match="out of range"):
            cupf.cross_covariance(cloud, cloud, good - 2)
