"""The options that imitate other machines are in force when they are given, and only then."""

import ctypes
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
from support.device.compilers import compile_with, cupys_nvrtc
from support.device.other_machines import PROBE, asked_of, in_force


def version_of(library):
    major, minor = ctypes.c_int(), ctypes.c_int()
    assert ctypes.CDLL(library).nvrtcVersion(ctypes.byref(major), ctypes.byref(minor)) == 0
    return major.value, minor.value


@pytest.mark.gpu
def test_kernels_and_limits_are_those_asked_for_here_and_in_a_worker(pytestconfig):
    cupy, machine, found = pytest.importorskip("cupy"), asked_of(pytestconfig), in_force()
    card, real = found["card"], cupy.cuda.Device().compute_capability
    assert found["__CUDA_ARCH__"] == 10 * (machine.ptx or int(real))
    assert found["NVRTC"] == version_of(machine.nvrtc or cupys_nvrtc())
    assert found["cooperative"] == card.cooperative
    assert 1e8 < card.hertz < 1e10
    if machine.t4_limits:
        assert (card.shared_bytes, card.multiprocessors, card.cache_bytes, card.float64_ratio) == (2**16, 40, 2**22, 32)
    else:
        assert card.capability == divmod(int(real), 10)
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(in_force).result() == found


def test_ptx_is_text_for_that_architecture_and_names_its_templates(pytestconfig):
    made = compile_with(asked_of(pytestconfig).nvrtc or cupys_nvrtc(), PROBE, "compute_75", ["probe<0>"])
    assert b".target sm_75" in made.binary and b"\0" not in made.binary
    assert f".entry {made.names['probe<0>']}(".encode() in made.binary
