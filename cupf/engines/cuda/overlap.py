"""Launches a large batch in pieces, each on its own stream, so that packing and copying go on behind the kernel."""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from cupf.device.cuda import card
from cupf.engines.cuda.arguments import Job
from cupf.engines.cuda.kernel import FilterKernel

_MOST_PIECES = 8  # a GPU runs no more streams side by side
_PIECE_BYTES = 1 << 20  # less crosses the bus in the time that it takes to ask
_SPLIT_BYTES = 1 << 16


class Mirror(NamedTuple):
    """A page-locked block, the address of its twin on the GPU, and the views that its contents have."""

    block: np.ndarray
    at: int
    views: list[np.ndarray]

    def copy(self, views: Iterable[np.ndarray], up: bool, stream: int) -> None:
        """Of contiguous parts of the block."""
        import cupy

        runtime, shift = cupy.cuda.runtime, self.at - self.block.ctypes.data
        for view in views:
            host = view.ctypes.data
            if up:
                runtime.memcpyAsync(host + shift, host, view.nbytes, runtime.memcpyHostToDevice, stream)
            else:
                runtime.memcpyAsync(host, host + shift, view.nbytes, runtime.memcpyDeviceToHost, stream)


def cut_batch(kernel: FilterKernel, n_filters: int, n_bytes: int) -> list[slice]:
    """The filters of each piece, given the bytes that go up and down; none if one launch does as well."""
    count = min(_MOST_PIECES, n_filters // (2 * card(kernel.device).multiprocessors), n_bytes // _PIECE_BYTES)
    if count < 2 or not kernel.plan.resident:  # the tiled kernel's launches would share their scratch
        return []
    return [slice(*ends) for ends in itertools.pairwise(n_filters * k // count for k in range(count + 1))]


@functools.cache
def _streams(device: int) -> list[Any]:
    import cupy

    return [cupy.cuda.Stream(non_blocking=True) for _ in range(_MOST_PIECES)]


def launch_pieces(
    kernel: FilterKernel, job: Job, pieces: list[slice], values: list[np.ndarray], going_up: Mirror,
    coming_down: Mirror, meanwhile: Callable[[], None] | None,
) -> None:  # fmt: skip
    """Packs `values` as an Upload lays them out, runs the job, and brings down its results."""
    import cupy

    current, streams = cupy.cuda.get_current_stream(), _streams(kernel.device)[: len(pieces)]
    substeps, *by_filter, table = going_up.views
    substeps[...] = values[0]
    split, whole = [], [substeps, table]
    for view, value in zip(by_filter, values[1:], strict=True):
        if len(view) > 1 and view.nbytes > _SPLIT_BYTES:
            split.append((view, value))
        else:
            view[...] = value
            whole.append(view)
    addresses = [stream.ptr for stream in (current, *streams)]
    try:
        going_up.copy(whole, True, current.ptr)
        current.synchronize()  # the pool also gave out the GPU's memory in this stream's order
        for filters, stream in zip(pieces, streams, strict=True):
            for view, value in split:
                view[filters] = value[filters]
            going_up.copy([view[filters] for view, _ in split], True, stream.ptr)
            kernel.launch_piece(job, filters, stream)
            coming_down.copy([view[filters] for view in coming_down.views], False, stream.ptr)
        if meanwhile:
            meanwhile()
    finally:
        list(map(cupy.cuda.runtime.streamSynchronize, addresses))  # unlike a loop, Ctrl-C cannot cut this short
