"""Whatever is missing for a GPU, the CPU works, "auto" falls back, and "cuda" says what to do."""

import sys
from types import SimpleNamespace

import pytest
from support.checks import assert_same
from support.device.lockstep import emulated_gpu
from support.models import WALK_Y, Walk

import cupf
from cupf.device.cuda import Device, choose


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

        def set_up(cards=((9, 0),), driver=True, nvrtc=True, headers=True, package="whole"):
            found = [usual | {"major": major, "minor": minor} for major, minor in cards]
            patch.setattr(runtime, "getDeviceProperties", found.__getitem__)
            patch.setattr(runtime, "getDeviceCount", found.__len__ if driver else raising("InsufficientDriver"))
            if not nvrtc:
                patch.setattr(cupy.cuda.nvrtc, "getVersion", raising("libnvrtc.so.12"))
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
        ({"package": "absent"}, r"CuPy cannot be imported.*pip install '\.\[cuda12\]'"),
        ({"package": "broken"}, r"half of another build.*pip install"),
        ({"driver": False}, r"InsufficientDriver.*driver from version 525"),
        ({"cards": ()}, r"no GPU.*CUDA_VISIBLE_DEVICES"),
        ({"cards": ((7, 0), (6, 1))}, r"capability 7\.0.*7\.5"),
        ({"nvrtc": False}, r"NVRTC.*libnvrtc.*pip install"),
        ({"headers": False}, r"headers.*pip install.*CUDA_PATH"),
    ],
)
def test_what_is_missing_is_named_and_the_cpu_works(machine, lack, message):
    expected = cupf.ParticleFilter(Walk(), 100, seed=1, device="cpu").run(WALK_Y)
    machine(**lack)
    assert_same(cupf.ParticleFilter(Walk(), 100, seed=1).run(WALK_Y), expected)
    for device in ("cuda", "cuda:1"):
        with pytest.raises(RuntimeError, match=f"{message}.*device='cpu'"):
            cupf.ParticleFilter(Walk(), 100, device=device)


@pytest.mark.parametrize("capability", [(7, 5), (8, 0), (12, 0)])
def test_a_card_from_turing_on_is_used(machine, capability):
    machine(cards=[capability])
    assert [choose(device).index for device in ("auto", "cuda", "cuda:0", "cpu")] == [0, 0, 0, None]
    with pytest.raises(RuntimeError, match="no 'cuda:1'"):
        choose("cuda:1")


def test_an_old_card_does_not_bar_a_new_one_beside_it(machine):
    machine(cards=[(6, 1), (8, 6)])
    assert (choose("auto"), choose("cuda:1")) == (Device("cpu"), Device("cuda:1", 1))
    with pytest.raises(RuntimeError, match=r"cuda:0.*6\.1"):
        choose("cuda")
