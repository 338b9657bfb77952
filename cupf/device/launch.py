"""What a launch is given: the sizes of its grid, and structs whose fields are set by name."""

import ctypes
import functools
import re
from typing import Any

import numpy as np

from cupf.device.sources import source

_SCALARS: dict[str, Any] = {
    "int": ctypes.c_int32,
    "u32": ctypes.c_uint32,
    "i64": ctypes.c_int64,
    "u64": ctypes.c_uint64,
    "float": ctypes.c_float,
    "double": ctypes.c_double,
}
_DECLARATION = re.compile(r"\s*(?:const |volatile )?(\w+)(?:<\w+>)?([^;]+);")
_DECLARATOR = re.compile(r"(\*?)\s*(\w+)(?:\[(\w+)\])?")


def ceil_div(items: int, per_block: int) -> int:
    return -(-items // per_block)


def power_of_two(at_least: int, at_most: int = 2**62) -> int:
    """The first power of two from `at_least` on, or `at_most` if that is smaller."""
    return min(1 << max(at_least - 1, 0).bit_length(), at_most)


@functools.cache
def struct_type(file: str, name: str, **defined: Any) -> Any:
    """The ctypes class of a struct in `cuda/`. It is read from the source, so the two cannot disagree.

    The struct lists its fields before any function. A field is a scalar, a pointer, another struct, or an array of
    those. A pointer is set as an address, and what is not set is 0 or null. `defined` gives the names that the file
    leaves open, as in `real="float"` or `AXES=2`.
    """
    code = re.sub(r"//.*", "", source(file, {"model.cuh": ""}))
    (body,) = re.findall(rf"\bstruct {name} {{([^(}}]*;)", code)
    members = []
    for kind, declarators in _DECLARATION.findall(body):
        kind = defined.get(kind, kind)
        for pointer, member, count in _DECLARATOR.findall(declarators):
            c_type: Any = ctypes.c_void_p if pointer else _SCALARS.get(kind) or struct_type(file, kind, **defined)
            members.append((member, c_type * int(defined.get(count, count)) if count else c_type))
    return type(name, (ctypes.Structure,), {"_fields_": members, "__slots__": ()})  # a misspelt field is then an error


def set_fields(struct: Any, **values: Any) -> None:
    for name, value in values.items():
        setattr(struct, name, value)


def by_value(struct: Any) -> Any:
    """A struct as a kernel's argument. Each launch reads its fields anew."""
    import cupy

    element = np.frombuffer(struct, [("bytes", np.uint8, (ctypes.sizeof(struct),))])
    # CuPy would otherwise wrap it at every launch, which takes as long as the launch.
    return getattr(cupy.cuda.function, "CNumpyArray", np.asarray)(element)
