"""Refuses what would not fit in the host's memory, before any of it is taken."""

import os
import re
from pathlib import Path

_ALWAYS_FITS = 1 << 26  # below this, asking the system would cost more than the job
_CONTAINER = Path("/sys/fs/cgroup")


def require_host_memory(n_bytes: int, what: str, remedy: str) -> None:
    if n_bytes > _ALWAYS_FITS and n_bytes > (free := free_host_bytes()):
        raise MemoryError(
            f"{what} would take at least {_in_units(n_bytes)} of memory, and {_in_units(free)} is free. {remedy}"
        )


def free_host_bytes() -> float:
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
