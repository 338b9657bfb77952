"""Finds a GPU, says what is missing when there is none, and tells whose an array is."""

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
class Card:
    """What a GPU offers to a kernel."""

    name: str
    multiprocessors: int
    shared_bytes: int  # the most that one block can ask for
    cache_bytes: int  # L2
    capability: tuple[int, int] = _OLDEST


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
    found = card(index)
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


def choose(device: str) -> int | None:
    """The index of the GPU that `device` names, or None for the CPU."""
    if not isinstance(device, str) or not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", device):
        raise ValueError(f"device is {device!r}. Pass 'auto', 'cpu', 'cuda', or 'cuda:1' for a GPU by its number.")
    if device == "cpu":
        return None
    fault = missing() or too_old(_index(device))
    if fault and device != "auto":
        raise RuntimeError(f"device={device!r} needs a GPU, but {fault} Or pass device='cpu'.")
    return None if fault else _index(device)


def _index(device: str) -> int:
    import cupy

    if ":" not in device:
        return cupy.cuda.runtime.getDevice()
    index, count = int(device.partition(":")[2]), cupy.cuda.runtime.getDeviceCount()
    if index >= count:
        raise RuntimeError(f"There is no {device!r}: CUDA sees {count} GPU(s). Pass 'cuda:0' to 'cuda:{count - 1}'.")
    return index


@functools.cache
def card(index: int) -> Card:
    import cupy

    found = cupy.cuda.runtime.getDeviceProperties(index)
    sizes = found["multiProcessorCount"], found["sharedMemPerBlockOptin"], found["l2CacheSize"]
    return Card(found["name"].decode(), *sizes, (found["major"], found["minor"]))


def free_bytes() -> int:
    """Memory that an allocation on the current GPU can get, CuPy's idle blocks and its limit counted."""
    import cupy

    pool = cupy.get_default_memory_pool()
    free = cupy.cuda.runtime.memGetInfo()[0] + pool.free_bytes()
    return min(free, pool.get_limit() - pool.used_bytes()) if pool.get_limit() else free


def on_gpu(array: Any) -> bool:
    """Whether this is a CuPy array. Never imports CuPy: whoever holds one has done so."""
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(array, cupy.ndarray)


def array_module(array: Any) -> ModuleType:
    """`cupy` for a CuPy array, else `numpy`."""
    return sys.modules["cupy"] if on_gpu(array) else np


def to_host(array: Any) -> Any:
    """A CuPy array as a NumPy array; anything else as it is."""
    return array.get() if on_gpu(array) else array
