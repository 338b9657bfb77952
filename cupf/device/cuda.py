"""Finds a GPU, and says what is missing when there is none."""

import contextlib
import functools
import re
import sys
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

_OLDEST = (7, 5)  # compute capability
_INSTALL = "From cupf's source folder, run pip install '.[cuda12]' (or '.[cuda13]' for CUDA 13)"
_DRIVER = "It needs an NVIDIA card, and a driver from version 525 for CuPy's CUDA 12 build or 580 for its CUDA 13 build"


@dataclass(frozen=True)
class DeviceInfo:
    """What a GPU offers to a kernel."""

    name: str
    multiprocessors: int
    shared_bytes: int  # the most that one block can ask for
    cache_bytes: int  # L2
    capability: tuple[int, int] = _OLDEST


@dataclass(frozen=True)
class Device:
    """Where a filter keeps its arrays: the host, or one GPU."""

    name: str  # as results give it: "cpu", "cuda" or "cuda:1"
    index: int | None = None  # of the GPU

    @property
    def array_module(self) -> ModuleType:
        return np if self.index is None else sys.modules["cupy"]

    def current(self) -> contextlib.AbstractContextManager:
        """A context in which new arrays and launches go to this device."""
        return contextlib.nullcontext() if self.index is None else self.array_module.cuda.Device(self.index)

    def put(self, array: np.ndarray) -> Any:
        with self.current():
            return self.array_module.asarray(np.ascontiguousarray(array))


CPU = Device("cpu")


@functools.cache
def missing() -> str | None:
    """What keeps this process from using any GPU, with the remedy; None if nothing does."""
    try:
        import cupy
    except Exception as error:  # two builds of CuPy laid over each other fail in many ways
        return f"CuPy cannot be imported ({error}). {_INSTALL}."
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except Exception as error:
        return f"CUDA finds no usable GPU ({error}). {_DRIVER}. Check nvidia-smi and CUDA_VISIBLE_DEVICES."
    if not count:
        return "CUDA finds no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES."
    if all(too_old(index) for index in range(count)):
        return too_old(0)
    try:
        cupy.cuda.nvrtc.getVersion()
    except Exception as error:
        return f"NVRTC, which compiles the kernels, cannot be loaded ({error}). {_INSTALL}."
    if _lacks_headers():
        return f"the CUDA headers, which CuPy needs to compile anything, cannot be found. {_INSTALL}, or set CUDA_PATH."
    return None


def too_old(index: int) -> str | None:
    """Why that GPU cannot run the kernels; None if it can."""
    found = device_info(index)
    if found.capability >= _OLDEST:
        return None
    has, needs = (f"{major}.{minor}" for major, minor in (found.capability, _OLDEST))
    return f"cuda:{index}, {found.name}, has compute capability {has}. Use a card of {needs} (Turing) or later."


def _lacks_headers() -> bool:
    try:
        from cuda.pathfinder import find_nvidia_header_directory  # where CuPy looks
    except ImportError:
        return False
    return find_nvidia_header_directory("cudart") is None


def choose(device: str) -> Device:
    """The device that a user's `device=` asks for."""
    if not isinstance(device, str) or not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", device):
        raise ValueError(f"device is {device!r}. Pass 'auto', 'cpu', 'cuda', or 'cuda:1' for a GPU by its number.")
    if device == "cpu":
        return CPU
    if not (fault := missing() or too_old(index := _index(device))):
        return Device(f"cuda:{index}" if index or ":" in device else "cuda", index)
    if device != "auto":
        raise RuntimeError(f"device={device!r} needs a GPU, but {fault} Or pass device='cpu'.")
    return CPU


def _index(device: str) -> int:
    import cupy

    if ":" not in device:
        return cupy.cuda.runtime.getDevice()
    index, count = int(device.partition(":")[2]), cupy.cuda.runtime.getDeviceCount()
    if index >= count:
        raise RuntimeError(f"There is no {device!r}: CUDA sees {count} GPU(s). Pass 'cuda:0' to 'cuda:{count - 1}'.")
    return index


@functools.cache
def device_info(index: int) -> DeviceInfo:
    import cupy

    found = cupy.cuda.runtime.getDeviceProperties(index)
    sizes = found["multiProcessorCount"], found["sharedMemPerBlockOptin"], found["l2CacheSize"]
    return DeviceInfo(found["name"].decode(), *sizes, (found["major"], found["minor"]))
