"""Lets a kernel report bad data without a pass or a copy of its own."""

import contextlib
import threading
from typing import Any

import numpy as np

_WORDS = 2
_ZEROS = np.zeros(_WORDS, np.int64).data
_MOST_POLLS = 1000  # after that long, a wait for the whole stream costs little more
_of_thread = threading.local()


class Faults:
    """Integers in pinned host memory, which a kernel on any GPU can set."""

    def __init__(self) -> None:
        import cupy

        memory = cupy.cuda.alloc_pinned_memory(8 * _WORDS)
        self._words = np.frombuffer(memory, np.int64, _WORDS).data
        self._current_stream: Any = cupy.cuda.get_current_stream
        self.address: int = memory.ptr
        self.stream: Any = None  # whose kernel may still write to the words

    def clear(self) -> None:
        if self.stream is not None:  # the last call was interrupted
            self.stream, interrupted = None, self.stream
            with contextlib.suppress(RuntimeError):  # a stream that is broken writes nothing
                interrupted.synchronize()
        self._words[:] = _ZEROS
        self.stream = self._current_stream()

    def wait(self) -> list[int]:
        """The words, once the stream has done its work."""
        self.stream.synchronize()
        self.stream = None
        return self._words.tolist()

    def status(self) -> int:
        """The first word, as soon as it is set, for a kernel that always sets it once. The kernel may run on."""
        words, stream = self._words, self.stream
        for _ in range(_MOST_POLLS):
            if words[0]:
                self.stream = None
                return words[0]
            if stream.done:  # asking also lets other threads run
                break
        return self.wait()[0]


class _FaultsOnGpu(Faults):
    """For one call, when there is no pinned memory left, as may happen under WSL. They must be copied to be read."""

    def __init__(self) -> None:
        import cupy

        self._on_gpu = cupy.zeros(_WORDS, np.int64)
        self.address, self.stream = self._on_gpu.data.ptr, cupy.cuda.get_current_stream()

    def wait(self) -> list[int]:
        return self._on_gpu.get().tolist()

    def status(self) -> int:
        return self.wait()[0]


def cleared_faults() -> Faults:
    """This thread's Faults, all zero, for kernels on the current stream. The caller must wait for them."""
    if (faults := getattr(_of_thread, "faults", None)) is None:
        try:
            faults = _of_thread.faults = Faults()
        except RuntimeError:  # CuPy's error for memory that cannot be pinned
            return _FaultsOnGpu()
    faults.clear()
    return faults
