"""The stand-alone kernels compile, with no GPU, for the oldest and the newest cards."""

import re
from pathlib import Path

import pytest
from support.device.compilers import ARCHITECTURES, nvrtc

from cupf.device.sources import source

# Between them these take every branch of the templates, and the most shared memory.
INSTANCES = {
    "ops/max_argmax.cu": [
        "max_along_rows<Half, true>",
        "max_along_rows<float, false>",
        "max_down_columns<double, false, 2>",
        "max_down_columns<unsigned char, true, 4>",
    ],
    "ops/cross_covariance.cu": [
        "cross_covariance<float, int, float, 3, false>",
        "cross_covariance<double, long long, float, 8, true>",
    ],
    "ops/complex_mac.cu": [
        "complex_mac<thrust::complex<float>, true, 8, 4, 1, 1>",
        "complex_mac<thrust::complex<double>, false, 4, 4, 2, 2>",
        "complex_mac<float, false, 1, 1, 4, 3>",
    ],
    "ops/sample_field.cu": [
        "condition_rows<float>",
        "sample_field<float, float, int, true>",
        "sample_field<float, double, long long, false>",
    ],
    "ops/track.cu": ["track<float, 8>", "track<double, 1>"],
}


SHARING = ("ops/max_argmax.cu", "ops/cross_covariance.cu", "ops/track.cu")  # their kernels use shared memory
MOST_SHARED_BYTES = 16 * 1024  # so that four blocks fit the 64 KB of the oldest card


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("file", INSTANCES)
def test_kernels_compile_and_fit_the_smallest_shared_memory(file, architecture):
    log, _ = nvrtc(source(file), architecture, INSTANCES[file])
    assert log.count("Compiling entry function") == len(INSTANCES[file])
    sizes = [int(size) for size in re.findall(r"(\d+) bytes smem", log)]
    assert len(sizes) == len(INSTANCES[file]) * (file in SHARING)
    assert max(sizes, default=0) <= MOST_SHARED_BYTES


def test_every_source_is_ascii():
    """CuPy writes a source to a file in the locale's encoding, which on Windows may have no other characters."""
    files = [file for file in (Path(__file__).parents[2] / "cuda").rglob("*") if file.is_file()]
    assert len(files) > 20 and [file.name for file in files if not file.read_bytes().isascii()] == []
