"""Tells whether an array is NumPy's or CuPy's, without importing CuPy."""

import contextlib
import sys
from types import ModuleType
from typing import Any

import numpy as np

Array = Any  # of NumPy or of CuPy, which may not be installed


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


def device_of(array: Array) -> contextlib.AbstractContextManager:
    """A context in which new arrays and launches go to the device of `array`."""
    return array.device if on_gpu(array) else contextlib.nullcontext()
