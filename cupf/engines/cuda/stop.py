"""Lets Ctrl-C end a launch whose model has loops, since even one step of those may take very long."""

import time
from typing import Any

import numpy as np

from cupf.engines.cuda.kernel import Arguments, FilterKernel

_BUSY_SECONDS = 0.002  # for which the host waits without sleeping
_ONE = np.ones(1, np.int32)


class Stop:
    """A word on the GPU that long loops look at. Once it is set they end, and the launch's results are void."""

    def __init__(self, arguments: Arguments, address: int) -> None:
        import cupy

        self._arguments, self._runtime = arguments, cupy.cuda.runtime
        self._stream = cupy.cuda.Stream(non_blocking=True)  # any other would wait for the kernel
        self._address = arguments.span.stop = address

    def launch_and_wait(self, kernel: FilterKernel, stream: Any) -> None:
        """The driver's own wait could not be interrupted."""
        runtime, start = self._runtime, time.perf_counter()
        runtime.memsetAsync(self._address, 0, _ONE.nbytes, stream.ptr)
        try:
            kernel.launch(self._arguments, stream)
            while not stream.done:
                if (waited := time.perf_counter() - start) > _BUSY_SECONDS:
                    time.sleep(min(waited / 64, 0.02))
        except BaseException:
            while not stream.done:  # the word may be set before the launch has cleared it
                runtime.memcpyAsync(self._address, _ONE.ctypes.data, 4, runtime.memcpyHostToDevice, self._stream.ptr)
                time.sleep(_BUSY_SECONDS)
            self._stream.synchronize()
            raise
