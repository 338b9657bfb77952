"""Runs a scalar device function over the rows of an array, built with g++ or on the GPU."""

import ctypes
import functools

import numpy as np
import pytest

from cupf.device.sources import compile_kernel
from support.device.compilers import host_library

BUILDS = ["g++", pytest.param("gpu", marks=pytest.mark.gpu)]

# `code` defines: __device__ void element(long long index, double* row)
KERNEL = """
extern "C" __global__ void each(double* rows, long long count, long long width) {
  const long long index = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (index < count) element(index, rows + index * width);
}
"""
_LOOP = """
extern "C" void each(double* rows, long long count, long long width) {
  for (long long index = 0; index < count; ++index) element(index, rows + index * width);
}
"""


@functools.cache
def _library(code):
    return host_library(code + _LOOP)


def each_row(build, code, *columns):
    """The columns, broadcast and in float64, after `element` has changed each row in place."""
    rows = np.ascontiguousarray(np.stack(np.broadcast_arrays(*columns), axis=1), np.float64)
    if build == "g++":
        _library(code).each(ctypes.c_void_p(rows.ctypes.data), *map(ctypes.c_longlong, rows.shape))
        return rows.T
    import cupy

    on_device = cupy.asarray(rows)
    kernel = compile_kernel(code + KERNEL, "each", cupy.cuda.runtime.getDevice())
    kernel((-(-len(rows) // 128),), (128,), (on_device, *map(np.int64, rows.shape)))
    return on_device.get().T
