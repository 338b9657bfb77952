"""Options of pytest that make the GPU at hand stand in for other users' cards and compilers.

They patch CuPy, in the tests' own processes and in the workers that those spawn. CuPy's own kernels, the emulator and
scripts that a test runs are left as they are.
"""

import hashlib
import json
import os
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

from cupf.device.cuda import device_info, missing
from cupf.device.sources import OPTIONS, compile_kernel, template
from support.device.compilers import compile_with, cupys_nvrtc

ROOT = Path(__file__).parents[3]
_VARIABLE = "CUPF_TEST_MACHINE"
_KERNELS = ROOT / ".pytest_cache/kernels"
_T4 = {"major": 7, "minor": 5, "multiProcessorCount": 40, "sharedMemPerBlockOptin": 1 << 16, "l2CacheSize": 1 << 22}
_T4_KILOHERTZ, _T4_FLOAT64_RATIO, _T4_THREADS = 1_590_000, 32, 1024
# A template that includes a header of CuPy's, and is launched cooperatively, asks the most of a compiler.
PROBE = """
#include <cupy/complex.cuh>
template <int FIRST>
__global__ void probe(int* found) {
  found[FIRST] = __CUDA_ARCH__, found[1] = __CUDACC_VER_MAJOR__, found[2] = __CUDACC_VER_MINOR__;
}
"""


class Machine(NamedTuple):
    t4_limits: bool = False
    ptx: int | None = None
    nvrtc: str | None = None


def pytest_addoption(parser):
    parser.addoption("--t4-limits", action="store_true", help="give the GPU the limits of a T4")
    parser.addoption("--ptx", type=int, metavar="75", help="compile the kernels to the PTX of that architecture")
    parser.addoption("--nvrtc", metavar="PATH", help="compile the kernels with that libnvrtc.so")


def pytest_configure(config):
    library = config.getoption("--nvrtc")
    if library and not os.path.isfile(library):
        raise pytest.UsageError(f"--nvrtc: there is no file {library}. Pass the path of a libnvrtc.so.")
    machine = asked_of(config)
    if any(machine):
        imitate(machine)
        path = [Path(__file__).with_name("workers"), ROOT, ROOT / "tests", *filter(None, [os.getenv("PYTHONPATH")])]
        os.environ.update({_VARIABLE: json.dumps(machine), "PYTHONPATH": os.pathsep.join(map(str, path))})


def pytest_terminal_summary(terminalreporter, config):
    if any(asked_of(config)):
        terminalreporter.write_line(f"In force: {missing() or in_force()}")


def asked_of(config):
    library = config.getoption("--nvrtc")
    return Machine(config.getoption("--t4-limits"), config.getoption("--ptx"), library and os.path.abspath(library))


def inherited():
    return Machine(*json.loads(os.environ[_VARIABLE]))


def in_force():
    """What a kernel says of how it was compiled, and what cupf knows of the card."""
    import cupy

    index, found = cupy.cuda.runtime.getDevice(), cupy.zeros(3, "int32")
    kernel = compile_kernel(PROBE, template("probe", 0), index, device_info(index).cooperative)
    kernel((1,), (1,), (found,))
    architecture, *version = found.tolist()
    return {
        "__CUDA_ARCH__": architecture,
        "NVRTC": tuple(version),
        "cooperative": bool(kernel.enable_cooperative_groups),
        "card": device_info(index),
    }


def imitate(machine):
    import cupy

    if machine.t4_limits:
        _limit_to_a_t4(cupy.cuda.runtime, cupy.cuda.driver)
    if machine.ptx or machine.nvrtc:
        cupy.RawModule = _compiling_for(machine, cupy.RawModule)


def _limit_to_a_t4(runtime, driver):
    properties, attribute = runtime.getDeviceProperties, runtime.deviceGetAttribute
    occupancy = driver.occupancyMaxActiveBlocksPerMultiprocessor
    rates = {
        runtime.cudaDevAttrClockRate: _T4_KILOHERTZ,
        runtime.cudaDevAttrSingleToDoublePrecisionPerfRatio: _T4_FLOAT64_RATIO,
    }

    def fewer_blocks(kernel, threads, shared_bytes):
        most = _T4_THREADS // threads, _T4["sharedMemPerBlockOptin"] // max(shared_bytes, 1)
        return min(occupancy(kernel, threads, shared_bytes), *most)

    runtime.getDeviceProperties = lambda index: properties(index) | _T4
    runtime.deviceGetAttribute = lambda which, index: rates.get(which) or attribute(which, index)
    driver.occupancyMaxActiveBlocksPerMultiprocessor = fewer_blocks


def _compiling_for(machine, raw_module):
    """Stands in for `cupy.RawModule`: it compiles cupf's kernels itself, and has CuPy load them from a file."""
    import cupy

    class Module:
        def __init__(self, code, options, name_expressions, enable_cooperative_groups):
            own = cupys_nvrtc()  # CuPy must load its own first, or it would take the other for it
            target = f"compute_{machine.ptx}" if machine.ptx else f"sm_{cupy.cuda.Device().compute_capability}"
            file, self.names = _compiled(machine.nvrtc or own, code, target, name_expressions or [])
            self.module = raw_module(path=str(file), enable_cooperative_groups=enable_cooperative_groups)

        def get_function(self, name):
            return self.module.get_function(self.names.get(name, name))

    return lambda *given, **named: (Module if named.get("options") is OPTIONS else raw_module)(*given, **named)


def _compiled(library, code, target, templates):
    """A file that CuPy can load, and the templates' names in it. All processes share these files."""
    key = repr((library, os.path.getmtime(library), OPTIONS, code, target, templates))
    file = _KERNELS / (hashlib.sha256(key.encode()).hexdigest() + (".cubin" if target.startswith("sm") else ".ptx"))
    names = file.with_suffix(".json")
    if not names.exists():
        made = compile_with(library, code, target, templates)
        _KERNELS.mkdir(parents=True, exist_ok=True)
        for path, content in ((file, made.binary), (names, json.dumps(made.names).encode())):
            with tempfile.NamedTemporaryFile(dir=_KERNELS, delete=False) as partial:
                partial.write(content)
            os.replace(partial.name, path)
    return file, json.loads(names.read_text())
