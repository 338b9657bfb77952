"""Whatever is missing for a GPU, the CPU works, "auto" falls back, and "cuda" says what to do."""

import os
import re
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
from support.checks import assert_same
from support.device.lockstep import emulated_gpu
from support.models import WALK_Y, Walk

import cupf
from cupf.__main__ import list_gpus
from cupf.device.cuda import Device, choose, missing

# What each NVRTC compiles for, from Turing on.
TARGETS = {(12, 0): (75, 80, 86, 87, 89, 90)}
TARGETS[12, 6] = TARGETS[12, 0]
TARGETS[12, 8] = (*TARGETS[12, 6], 100, 101, 120)
TARGETS[12, 9] = (*TARGETS[12, 8], 103, 121)
TARGETS[13, 0] = (*TARGETS[12, 6], 88, 100, 103, 110, 120, 121)


def raising(message):
    def function():
        raise RuntimeError(message)

    return function


@pytest.fixture
def machine(tmp_path):
    """Call it to set up the stand-in for CuPy: by default with all that a GPU needs."""
    with emulated_gpu() as cupy, pytest.MonkeyPatch.context() as patch:
        runtime = cupy.cuda.runtime
        usual = runtime.getDeviceProperties(0)

        def set_up(cards=((9, 0),), driver=True, nvrtc=(12, 9), headers=True, package="14.2.0", toolkit=None):
            """`headers` says whether NVIDIA's finder has any, and `toolkit` is where CuPy finds one."""
            found = [usual | {"major": major, "minor": minor} for major, minor in cards]
            patch.setattr(runtime, "getDeviceProperties", found.__getitem__)
            patch.setattr(runtime, "getDeviceCount", found.__len__ if driver else raising("InsufficientDriver"))
            patch.setattr(cupy.cuda.nvrtc, "getVersion", (lambda: nvrtc) if nvrtc else raising("libnvrtc.so.12"))
            patch.setattr(cupy.cuda.nvrtc, "getSupportedArchs", lambda: TARGETS[nvrtc])
            patch.setattr(runtime, "runtimeGetVersion", lambda: 13020 if nvrtc == (13, 0) else 12090)
            patch.setattr(cupy, "__version__", package)
            patch.delenv("CUPY_COMPILE_WITH_PTX", raising=False)
            patch.setattr(cupy.cuda, "get_cuda_path", lambda: toolkit, raising=False)
            finder = SimpleNamespace(find_nvidia_header_directory=lambda _: "include" if headers else None)
            patch.setitem(sys.modules, "cuda.pathfinder", finder)
            if package == "absent":
                patch.setitem(sys.modules, "cupy", None)
            if package == "broken":
                (tmp_path / "cupy.py").write_text("raise AttributeError('half of another build')")
                patch.delitem(sys.modules, "cupy")
                patch.syspath_prepend(tmp_path)

        yield set_up


@pytest.mark.parametrize(
    ("lack", "message"),
    [
        ({"package": "absent"}, r'CuPy cannot be imported.*pip install "\.\[cuda12\]".*"\.\[cuda13\]".*PyTorch 2\.11'),
        ({"package": "broken"}, r"half of another build.*pip install"),
        ({"driver": False}, r"InsufficientDriver.*driver from version 525"),
        ({"cards": ()}, r"no GPU.*CUDA_VISIBLE_DEVICES"),
        ({"cards": ((7, 0), (6, 1))}, r"capability 7\.0.*7\.5"),
        ({"nvrtc": False}, r"NVRTC.*libnvrtc.*pip install"),
        ({"headers": False}, r"headers.*pip install.*==12.*CUDA_PATH"),
        ({"headers": False, "nvrtc": (13, 0)}, r"headers.*pip install.*==13"),
        ({"headers": False, "toolkit": "/usr/local/cuda"}, "headers"),
        ({"headers": False, "package": "14.0.1"}, "headers"),
        (
            {"cards": [(12, 0)], "nvrtc": (12, 6)},
            r'12\.0.*NVRTC 12\.6.*--upgrade "cuda-toolkit\[nvrtc,cudart\]==12\.\*"',
        ),
        ({"cards": [(10, 0)], "nvrtc": (12, 0)}, r"10\.0.*NVRTC 12\.0.*--upgrade"),
        ({"cards": [(10, 3)], "nvrtc": (12, 8)}, r"10\.3.*NVRTC 12\.8.*--upgrade"),
        ({"cards": [(11, 0)], "nvrtc": (12, 9)}, r"11\.0.*NVRTC 12\.9.*later CUDA"),
        ({"cards": [(13, 0)], "nvrtc": (13, 0)}, r"13\.0.*NVRTC 13\.0.*==13"),
        ({"cards": [(6, 1), (12, 0)], "nvrtc": (12, 6)}, r"cuda:0.*Turing.*cuda:1.*--upgrade"),
    ],
)
def test_what_is_missing_is_named_and_the_cpu_works(machine, lack, message):
    expected = cupf.ParticleFilter(Walk(), 100, seed=1, device="cpu").run(WALK_Y)
    machine(**lack)
    assert_same(cupf.ParticleFilter(Walk(), 100, seed=1).run(WALK_Y), expected)
    for device in ("cuda", "cuda:1"):
        with pytest.raises(RuntimeError, match=f"{message}.*device='cpu'"):
            cupf.ParticleFilter(Walk(), 100, device=device)
    assert not re.search(r"pip install[^,]*'[.\w-]*\[", missing()), "cmd.exe passes single quotes on to pip"


@pytest.mark.parametrize("having", [{"toolkit": "/usr/local/cuda"}, {"nvrtc": (12, 0)}])
def test_cupy_14_0_needs_no_wheel_of_headers_beside_a_toolkit(machine, having):
    machine(package="14.0.1", headers=False, **having)
    assert choose("cuda").index == 0


def test_a_mac_is_not_told_to_install_anything(machine, monkeypatch):
    machine(package="absent")
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(RuntimeError, match="macOS.*device='cpu'"):
        choose("cuda")
    assert not re.search("install|CuPy", missing()) and choose("auto").index is None


@pytest.mark.parametrize(
    ("capability", "nvrtc"),
    [((7, 5), (13, 0)), ((8, 0), (12, 0)), ((9, 0), (12, 6)), ((12, 0), (12, 8)), ((12, 1), (12, 8))],
)
def test_a_card_from_turing_on_is_used(machine, capability, nvrtc):
    machine(cards=[capability], nvrtc=nvrtc)
    assert [choose(device).index for device in ("auto", "cuda", "cuda:0", "cpu")] == [0, 0, 0, None]
    with pytest.raises(RuntimeError, match="no 'cuda:1'"):
        choose("cuda:1")


def test_an_old_card_does_not_bar_a_new_one_beside_it(machine):
    machine(cards=[(6, 1), (8, 6)])
    assert (choose("auto"), choose("cuda:1")) == (Device("cpu"), Device("cuda:1", 1))
    with pytest.raises(RuntimeError, match=r"cuda:0.*6\.1"):
        choose("cuda")


def test_a_card_too_new_for_nvrtc_does_not_bar_one_beside_it(machine, capsys):
    machine(cards=[(8, 6), (12, 0)], nvrtc=(12, 6))
    assert choose("auto").index == 0 and list_gpus() == ["cuda:0"]
    assert re.search(r"cuda:1.*NVRTC 12\.6.*pip install", capsys.readouterr().out)
    with pytest.raises(RuntimeError, match=r"cuda:1.*NVRTC 12\.6.*pip install"):
        choose("cuda:1")


def test_a_card_too_new_for_nvrtc_is_used_where_cupy_is_set_to_make_ptx(machine):
    machine(cards=[(12, 0)], nvrtc=(12, 6))
    with mock.patch.dict(os.environ, CUPY_COMPILE_WITH_PTX="1"):
        assert choose("cuda").index == 0
