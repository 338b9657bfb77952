"""Launches of the fused kernel, laid out once so that they are cheap to repeat. Their GPU must be current."""

from typing import Any, NamedTuple

import numpy as np

from cupf.engines.base import Cloud, Records, Settings, Span
from cupf.engines.cuda import arguments as job
from cupf.engines.cuda.buffers import Download, Upload, pinned_bytes, values_of
from cupf.engines.cuda.kernel import FilterKernel, offsets
from cupf.engines.cuda.memory import Memory
from cupf.engines.cuda.outcome import outcome
from cupf.engines.cuda.overlap import Mirror, cut_batch, launch_pieces
from cupf.ir.program import Program

_COPIED_BYTES = 1 << 16  # larger results stay in the page-locked block that they arrive in
_DIRECT_BYTES = 1 << 12  # of one step's results, which the kernel writes to the host sooner than a copy would start
_BRIEF_BYTES = 1 << 20  # of a cloud whose single step costs less than the host's share of it


class Compiled(NamedTuple):
    program: Program
    settings: Settings
    memory: Memory
    kernel: FilterKernel
    sizes: job.Sizes


class SpanLaunch:
    """Runs any span whose values have the shapes and dtypes of those that it was made from."""

    def __init__(self, compiled: Compiled, span: Span, values: list[np.ndarray]) -> None:
        import cupy

        program, settings, self._memory, self._kernel, sizes = compiled
        self._cuda, self._steps = cupy.cuda, len(span.substeps) - 1
        upload, self._download = Upload(program, span, values), Download(settings, program.n_features, self._steps)
        row_bytes = self._kernel.row_bytes(self._steps, int(span.substeps[-1]))
        *starts, self.size = offsets(
            (upload.size, self._download.size, sizes.filters * row_bytes, self._kernel.scratch_bytes)
        )
        self._block = self._memory.scratch(self.size)
        upload_at, self._download_at, rows_at, scratch_at = (self._block.ptr + start for start in starts)
        self._rows_at, going_up = rows_at, pinned_bytes(upload.size)
        self._going_up = Mirror(going_up, upload_at, upload.views(going_up))
        self._copy_up = (upload_at, going_up.ctypes.data, upload.size)
        self._pieces = cut_batch(self._kernel, sizes.filters, upload.size + self._download.size)
        self._landing = self._new_landing() if self._download.size <= _COPIED_BYTES else None
        self._brief = self._steps == 1 and not settings.history and self._memory.cloud_bytes <= _BRIEF_BYTES
        self._ready: list[Any] = []  # a brief launch takes the next one's cloud while it waits
        # Counting dropped particles across the bus would be slow.
        direct = self._brief and self._download.size <= _DIRECT_BYTES and not (settings.drop_nan or self._pieces)
        self._results_at = self._landing[0].ctypes.data if self._landing and direct else self._download_at
        results, self._nan_at = self._download.addresses(self._results_at)
        self._job = job.Job(sizes, upload.span(upload_at, row_bytes), results, self._kernel.scratch(scratch_at))

    def _new_landing(self) -> tuple[np.ndarray, tuple[int, int, int]]:
        block = pinned_bytes(self._download.size)
        return block, (block.ctypes.data, self._download_at, self._download.size)

    def run(
        self, cloud: Cloud | None, span: Span, values: list[np.ndarray], key: int, reuse: bool
    ) -> tuple[Cloud, Records]:
        written, history = ([self._ready.pop()], ()) if self._ready else self._to_write(cloud if reuse else None)
        even, odd = written[0], written[-1]
        read = (0, 0) if cloud is None else (cloud.particles.data.ptr, cloud.log_weights.data.ptr)
        self._job.aim(
            key, span.first_step, cloud is None or span.restart, *read,
            even[0].data.ptr, odd[0].data.ptr, even[1].data.ptr, odd[1].data.ptr, self._rows_at, self._nan_at,
            0, 0, 0,
            *([array.data.ptr for array in history] if history else (0, 0, 0)),
        )  # fmt: skip
        results = self._in_pieces(span, values) if self._pieces else self._at_once(span, values)
        return outcome(cloud, span, even if self._steps % 2 else odd, results, history)

    def _to_write(self, given_up: Cloud | None) -> tuple[list[Any], tuple[Any, ...]]:
        """The tiled kernel writes to two clouds in turn, and the resident one may write over the one that it read."""
        resident = self._kernel.plan.resident
        n_written = 1 if resident or self._steps == 1 else 2
        spare = [given_up] if given_up is not None and (resident or n_written == 2) else []
        written, history = self._memory.for_span(n_written - len(spare), self._steps)
        return written + spare, history

    def _at_once(self, span: Span, values: list[np.ndarray]) -> dict[str, np.ndarray]:
        for view, value in zip(self._going_up.views, values):  # noqa: B905  (the keyword costs as much as a copy)
            view[...] = value
        runtime, stream = self._cuda.runtime, self._cuda.get_current_stream().ptr
        try:
            runtime.memcpyAsync(*self._copy_up, runtime.memcpyHostToDevice, stream)
            self._kernel.launch(self._job, stream)
            block, copy_down = self._landing or self._new_landing()
            if self._results_at == self._download_at:
                runtime.memcpyAsync(*copy_down, runtime.memcpyDeviceToHost, stream)
            kept = np.empty_like(block) if self._landing else block
            results = self._download.views(kept)
            if self._brief:
                self._ready = [self._memory.cloud()]
            if span.meanwhile:
                span.meanwhile()
        finally:
            runtime.streamSynchronize(stream)  # even on Ctrl-C: the host's blocks must outlive the copies
        if self._landing:
            kept[...] = block
        return results

    def _in_pieces(self, span: Span, values: list[np.ndarray]) -> dict[str, np.ndarray]:
        block = pinned_bytes(self._download.size)
        results = self._download.views(block)
        coming_down = Mirror(block, self._download_at, list(results.values()))
        launch_pieces(self._kernel, self._job, self._pieces, values, self._going_up, coming_down, span.meanwhile)
        return results


class AdvanceLaunch:
    """Runs `advance` with one span's feeds and constants, on one stream."""

    def __init__(self, compiled: Compiled, span: Span, constants: np.ndarray, y: Any, stream: int) -> None:
        import cupy

        program, _, self._memory, kernel, sizes = compiled
        self.feeds, self.constants, self._stream, self._kernel = span.feeds, constants, stream, kernel
        values = values_of(span, constants, np.zeros(0))
        upload, row_bytes = Upload(program, span, values, y), kernel.row_bytes(1, int(span.substeps[-1]))
        moved = 0 if kernel.plan.resident else self._memory.cloud_bytes
        *starts, self.size = offsets(
            (upload.size, 8 * sizes.filters, sizes.filters * row_bytes, kernel.scratch_bytes, moved)
        )
        self._block = self._memory.scratch(self.size)
        upload_at, self._nan_at, self._rows, scratch_at, moved_at = (self._block.ptr + start for start in starts)
        self._moved = moved_at if moved else 0
        self._job = job.Job(sizes, upload.span(upload_at, row_bytes), job.Results(), kernel.scratch(scratch_at))

        going_up = np.empty(upload.size, np.uint8)  # not page-locked, so the copy has left it by the time it returns
        for view, value in zip(upload.views(going_up), values, strict=False):
            if value is not None:
                view[...] = value
        runtime = cupy.cuda.runtime
        runtime.memcpyAsync(upload_at, going_up.ctypes.data, upload.size, runtime.memcpyHostToDevice, stream)

    def run(self, particles: Any, log_weights: Any, y: Any, noise: Any, uniforms: Any, calls: int, key: int) -> Any:
        if particles.data.ptr % 16:  # the kernel loads 16 bytes at a time
            particles = particles.copy()
        advanced = self._memory.cloud()
        new = advanced[0].data.ptr
        # The tiled kernel moves the particles to its even cloud, and resamples them to its odd one.
        self._job.aim(
            key, calls, False, particles.data.ptr, log_weights.data.ptr,
            self._moved or new, new, advanced[1].data.ptr, 0, self._rows, self._nan_at,
            y.data.ptr, 0 if noise is None else noise.data.ptr, 0 if uniforms is None else uniforms.data.ptr,
            0, 0, 0,
        )  # fmt: skip
        self._kernel.launch(self._job, self._stream)
        return advanced
