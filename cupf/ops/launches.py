"""Remembers the launch for arrays of a kind, which then skip the checks: a small call is nearly all overhead."""

import sys
from collections.abc import Hashable, Sequence
from typing import Any

from cupf.device.arrays import Array

_MOST_LAUNCHES = 256


def launch_kind(arrays: Sequence[Array], options: Hashable) -> tuple | None:
    """All that checks and launches depend on, as a key; None unless `arrays` are CuPy's, or None after the first."""
    cupy = sys.modules.get("cupy")
    if cupy is None or type(arrays[0]) is not (gpu_array := cupy.ndarray):
        return None
    kind = [options, cupy.cuda.runtime.getDevice()]
    for array in arrays:
        if type(array) is gpu_array:
            memory = array.data
            kind += array.shape, array.strides, array.dtype, memory.device_id, memory.ptr % 16
        elif array is None:
            kind.append(None)
        else:
            return None
    return tuple(kind)


class Launches(dict[tuple | None, Any]):
    """Launches by their `launch_kind`."""

    def keep(self, arrays: Sequence[Array], options: Hashable, launch: Any) -> None:
        """The arrays have passed all checks, need no conversion, and are on the current GPU."""
        if len(self) >= _MOST_LAUNCHES:
            self.clear()
        if kind := launch_kind(arrays, options):
            self[kind] = launch
