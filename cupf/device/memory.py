"""Refuses what would not fit in the memory of the host or a GPU, before any of it is taken."""

import os
import re
from pathlib import Path

from cupf.device.cuda import CPU, Device

# Below these, asking what is free would take longer than the job.
_FITS_HOST, _FITS_GPU = 1 << 26, 1 << 28
_CONTAINER = Path("/sys/fs/cgroup")


def require_memory(n_bytes: int, what: str, remedy: str, device: Device = CPU) -> None:
    if n_bytes > (_FITS_HOST if device.index is None else _FITS_GPU) and n_bytes > free_bytes(device):
        raise out_of_memory(n_bytes, what, remedy, device)


def out_of_memory(n_bytes: int, what: str, remedy: str, device: Device) -> MemoryError:
    memory, free = "memory" if device.index is None else "the GPU's memory", _in_units(free_bytes(device))
    return MemoryError(f"{what} would take at least {_in_units(n_bytes)} of {memory}, and {free} is free. {remedy}")


def free_bytes(device: Device) -> float:
    with device.current():
        return _free_host_bytes() if device.index is None else free_gpu_bytes()


def free_gpu_bytes() -> int:
    """Memory that an allocation on the current GPU can get, CuPy's idle blocks and its limit counted."""
    import cupy

    pool = cupy.get_default_memory_pool()
    free = cupy.cuda.runtime.memGetInfo()[0] + pool.free_bytes()
    return min(free, pool.get_limit() - pool.used_bytes()) if pool.get_limit() else free


def _free_host_bytes() -> float:
    """What Linux and the container's limit can give; elsewhere all the machine's memory, or infinity if unknown."""
    try:
        free = 1024 * _field(Path("/proc/meminfo"), "MemAvailable:")
    except (OSError, IndexError):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else float("inf")
    try:
        return min(free, int((_CONTAINER / "memory.max").read_text()) - _field(_CONTAINER / "memory.stat", "anon"))
    except (OSError, IndexError, ValueError):  # no container, or one with no limit
        return free


def _field(file: Path, name: str) -> int:
    return int(re.findall(rf"^{name}\s+(\d+)", file.read_text(), re.MULTILINE)[0])


def _in_units(n_bytes: float) -> str:
    size, unit = next(
        pair for pair in [(1e15, "PB"), (1e12, "TB"), (1e9, "GB"), (1e6, "MB")] if max(n_bytes, 1e6) >= pair[0]
    )
    return f"{n_bytes / size:,.1f} {unit}"
