"""Reads the files of `cuda/`, and compiles them."""

import functools
import re
from pathlib import Path
from typing import Any

import numpy as np

OPTIONS = ("--std=c++17",)

_C_TYPES = {
    np.dtype(name): spelling
    for name, spelling in {
        "bool": "unsigned char",
        "int8": "signed char",
        "int16": "short",
        "int32": "int",
        "int64": "long long",
        "uint8": "unsigned char",
        "uint16": "unsigned short",
        "uint32": "unsigned int",
        "uint64": "unsigned long long",
        "float16": "Half",
        "float32": "float",
        "float64": "double",
        "complex64": "thrust::complex<float>",
        "complex128": "thrust::complex<double>",
    }.items()
}

_PACKAGE = Path(__file__).resolve().parents[1]
_FOLDER = _PACKAGE / "_cuda" if (_PACKAGE / "_cuda").is_dir() else _PACKAGE.parent / "cuda"
_INCLUDE = re.compile(r'^#include "([^"]+)".*$', re.MULTILINE)


def source(name: str, generated: dict[str, str] | None = None) -> str:
    """The file `name` with its quoted includes written out, each once. `generated` holds includes that are no files.

    CuPy's disk cache does not see included files, so it would return stale kernels for them.
    """
    seen = set()

    def expand(file: str) -> str:
        if file in seen:
            return ""
        seen.add(file)
        text = generated[file] if generated and file in generated else (_FOLDER / file).read_text(encoding="utf-8")
        return _INCLUDE.sub(lambda include: expand(include[1]), text.replace("#pragma once\n", ""))

    return expand(name)


@functools.lru_cache(maxsize=256)
def compile_kernel(code: str, name: str, device: int, cooperative: bool = False) -> Any:
    """The kernel `name` of `code`, such as `track<float, 8>`, for the current GPU, whose index is `device`."""
    import cupy

    templates = [name] if "<" in name else None
    module = cupy.RawModule(
        code=code, options=OPTIONS, name_expressions=templates, enable_cooperative_groups=cooperative
    )
    return module.get_function(name)


@functools.cache
def kernel(file: str, name: str, device: int) -> Any:
    """The kernel `name` of a file that needs nothing generated."""
    return compile_kernel(source(file), name, device)


def template(name: str, *parameters: np.dtype | bool | int) -> str:
    """The name of one instance of a kernel template."""
    spelt = (_C_TYPES[value] if isinstance(value, np.dtype) else str(value).lower() for value in parameters)
    return f"{name}<{', '.join(spelt)}>"
