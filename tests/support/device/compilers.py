"""Builds CUDA sources with no GPU: whole kernels with NVRTC, scalar device code with g++."""

import ctypes
import subprocess
import tempfile
from pathlib import Path

import pytest

from cupf.device.sources import OPTIONS

ARCHITECTURES = ("sm_75", "sm_90")


def nvrtc(code, architecture, templates=()):
    """Compiles as CuPy would. Returns the log, which gives registers and spills, and the machine code."""
    cupy = pytest.importorskip("cupy")
    from cuda.pathfinder import find_nvidia_header_directory

    include = Path(cupy.__file__).parent / "_core/include"
    folders = [include / "cupy/_cccl" / name for name in ("cub", "thrust", "libcudacxx")]
    folders += [include, find_nvidia_header_directory("cudart")]
    options = [*OPTIONS, "-ftz=true", "-default-device", f"-arch={architecture}", "--ptxas-options=-v"]
    compiler = cupy.cuda.nvrtc
    program = compiler.createProgram(code, "kernel.cu", (), ())
    try:
        for template in templates:
            compiler.addNameExpression(program, template)
        compiler.compileProgram(program, [f"-I{folder}" for folder in folders] + options)
        return compiler.getProgramLog(program), compiler.getCUBIN(program)
    except compiler.NVRTCError:
        raise AssertionError(compiler.getProgramLog(program)) from None
    finally:
        compiler.destroyProgram(program)


def host_library(code):
    """Scalar device code as a shared library for ctypes."""
    shims = Path(__file__).with_name("host.h")
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder) / "host.so"
        command = ["g++", "-std=c++17", "-O1", "-ffp-contract=off", "-shared", "-fPIC", "-include", shims]
        built = subprocess.run([*command, "-x", "c++", "-", "-o", library], input=code, capture_output=True, text=True)
        assert built.returncode == 0, built.stderr
        return ctypes.CDLL(str(library))
