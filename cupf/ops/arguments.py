"""Turns what a user passes into arrays of one device, of the dtypes that the kernels take."""

import numbers
import reprlib
import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import numpy as np

from cupf.device.arrays import Array, on_gpu


def on_one_device(**arguments: Any) -> tuple[ModuleType, Iterable[Array]]:
    """NumPy or CuPy, and the arguments as its arrays. Lists go where the arrays are, and None stays None."""
    cupy = sys.modules.get("cupy")
    if cupy is not None and _ready_for_launch(arguments.values(), cupy.ndarray):
        return cupy, arguments.values()
    for leader, array in arguments.items():
        if on_gpu(array):
            return sys.modules["cupy"], [_beside(array, leader, value, name) for name, value in arguments.items()]
    return np, [None if value is None else _host_array(value, name) for name, value in arguments.items()]


def _ready_for_launch(values: Iterable[Any], gpu_array: type[Array]) -> bool:
    """The usual case, aligned arrays on one GPU, told in one loop: small calls are all overhead."""
    device = None
    for value in values:
        if type(value) is gpu_array:
            memory = value.data
            if memory.ptr % value.itemsize or device not in (None, memory.device_id):
                return False
            device = memory.device_id
        elif value is not None:
            return False
    return device is not None


def _beside(array: Array, leader: str, value: Any, name: str) -> Array:
    """`value` on the GPU of `array`."""
    if value is None:
        return None
    if on_gpu(value) and value.data.device_id == array.data.device_id:
        if value.data.ptr % value.itemsize:
            raise ValueError(f"{name} starts at an address that is no multiple of its item size. View a copy instead.")
        return value
    if isinstance(value, list | tuple | range):
        with array.device:
            return sys.modules["cupy"].asarray(_host_array(value, name))
    found = f"is on GPU {value.data.device_id}" if on_gpu(value) else f"is a {type(value).__name__}, not a CuPy array"
    raise ValueError(
        f"{leader} is on GPU {array.data.device_id}, but {name} {found}. "
        "Put all arrays on one device, with cupy.asarray or cupy.asnumpy."
    )


def _host_array(value: Any, name: str) -> np.ndarray:
    if any(map(np.ma.is_masked, value if isinstance(value, list | tuple) else [value])):
        raise ValueError(f"{name} has masked entries, which would be read as data. Replace them, as with .filled(0).")
    try:
        array = np.asarray(value)
        if array.dtype == object:  # as a DataFrame of nullable columns gives, even if it holds only numbers
            array = np.array(array.tolist())
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array ({error})") from None
    for entry in array.flat if array.dtype == object else ():
        if not isinstance(entry, numbers.Number):
            raise TypeError(f"{name} holds {reprlib.repr(entry)}. Pass an array of numbers, with any gaps filled.")
    return array


def require_array(**arguments: Any) -> None:
    for name, value in arguments.items():
        if value is None:
            raise TypeError(f"{name} is None. Pass an array.")


def float_dtype(dtype: np.dtype, name: str) -> np.dtype:
    """float32 or float64: the one in which values of `dtype` are computed."""
    if dtype.kind not in "biuf" or dtype.itemsize > 8:
        raise TypeError(f"{name} has dtype {dtype}. Pass real numbers: float32 or float64.")
    return np.dtype(np.float32 if dtype.kind == "f" and dtype.itemsize <= 4 else np.float64)


def as_dtype(array: Array, dtype: np.dtype) -> Array:
    return array if array.dtype == dtype else array.astype(dtype)


def as_float(array: Array, name: str) -> Array:
    return as_dtype(array, float_dtype(array.dtype, name))


def as_indices(array: Array, name: str) -> Array:
    """The array as int32 or int64."""
    dtype = array.dtype
    if dtype == np.int32 or dtype == np.int64:
        return array
    if dtype.kind not in "iu" and array.size:
        raise TypeError(f"{name} has dtype {dtype}, but indices are integers. Fill any gaps, then use .astype(int).")
    if dtype.kind == "u" and dtype.itemsize == 8:
        array = array.clip(None, np.uint64(2**63 - 1))  # 2^64 - 1 must not turn into -1, which means none
    return array.astype(np.int64)


def refuse_entries(bad: Array, array: Array, name: str, remedy: str) -> None:
    """Raises an error that shows the first entry, or row, of `array` at which `bad` is true."""
    if bad.any():
        at = tuple(int(index) for index in np.unravel_index(int(bad.argmax()), bad.shape))
        raise ValueError(f"{name}[{', '.join(map(str, at))}] is {array[at].tolist()}. {remedy}")
