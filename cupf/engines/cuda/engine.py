"""The engine that runs a span as one launch of the fused kernel."""

import functools
import math
from typing import Any

import numpy as np

from cupf.device.cuda import card
from cupf.engines.base import Cloud, Records, Settings, Span
from cupf.engines.cuda import arguments as job
from cupf.engines.cuda.buffers import Download, values_of
from cupf.engines.cuda.kernel import FilterKernel
from cupf.engines.cuda.launch import AdvanceLaunch, Compiled, SpanLaunch
from cupf.engines.cuda.memory import Memory
from cupf.engines.cuda.tuning import Options
from cupf.ir.program import Program

# A launch takes about a fifth of a second, or holds half a gigabyte of rows and results.
_SPAN_OPERATIONS, _SPAN_SUBSTEPS, _SPAN_BYTES = 3 * 10**10, 50_000, 1 << 29
_DOUBLE_SLOWDOWN = 87  # cudaDevAttrSingleToDoublePrecisionPerfRatio: 2 on an H100, 64 on a GeForce
_KEPT_BYTES = 1 << 24  # a launch that holds no more is kept for the next call


class GpuEngine:
    log_base = 2.0

    def __init__(self, program: Program, settings: Settings, device_index: int) -> None:
        import cupy

        self._program, self._settings, self._index = program, settings, device_index
        self._cuda, self._memory = cupy.cuda, Memory(settings, program.n_states)
        # A kept launch is taken out while it runs, so that no other thread can use it.
        self._kept: dict[tuple, SpanLaunch] = {}
        self._kept_advance: dict[int, AdvanceLaunch] = {}
        with self._cuda.Device(device_index):
            self._memory.require(self._memory.cloud_bytes + program.tables.nbytes)
            self._tables = cupy.asarray(program.tables)
            self._cuda.get_current_stream().synchronize()  # later calls may come on other streams

    def longest_span(self, substeps: int) -> int:
        work, size, substep_work, substep_size = self._step_costs
        by_work, by_size = (
            _SPAN_OPERATIONS // (work + substeps * substep_work),
            _SPAN_BYTES // (size + substeps * substep_size),
        )
        return min(by_work, by_size, _SPAN_SUBSTEPS // (substeps or 1)) or 1

    def filter(
        self, cloud: Cloud | None, span: Span, constants: np.ndarray, key: int, reuse: bool = False
    ) -> tuple[Cloud, Records]:
        if self._cuda.runtime.getDevice() != self._index:
            with self._cuda.Device(self._index):
                return self.filter(cloud, span, constants, key, reuse)
        values = values_of(
            span, constants, np.zeros(self._settings.n_filters) if cloud is None else cloud.log_likelihood
        )
        form = (len(span.feeds), span.substeps.item(-1), *[(each.shape, each.dtype) for each in values])
        launch = self._kept.pop(form, None) or SpanLaunch(self._filtering, span, values)
        result = launch.run(cloud, span, values, key, reuse)
        if launch.size <= _KEPT_BYTES:
            self._kept = {form: launch}
        return result

    def advance(
        self, particles: Any, log_weights: Any, y: Any, noise: Any, uniforms: Any,
        span: Span, constants: np.ndarray, key: int,
    ) -> tuple[Any, Any]:  # fmt: skip
        if self._cuda.runtime.getDevice() != self._index:
            with self._cuda.Device(self._index):
                return self.advance(particles, log_weights, y, noise, uniforms, span, constants, key)
        stream = self._cuda.get_current_stream().ptr
        launch = self._kept_advance.pop(stream, None)
        if not (launch and launch.feeds is span.feeds and launch.constants is constants):
            launch = AdvanceLaunch(self._advancing, span, constants, y, stream)
        advanced = launch.run(particles, log_weights, y, noise, uniforms, span.first_step, key)
        if launch.size <= _KEPT_BYTES:
            self._kept_advance = {stream: launch}
        return advanced

    @functools.cached_property
    def _filtering(self) -> Compiled:
        given = self._settings
        return self._compile(Options(given.dtype, given.resampling, given.moments, given.history, given.drop_nan))

    @functools.cached_property
    def _advancing(self) -> Compiled:
        given = self._settings
        return self._compile(Options(given.dtype, given.resampling, 0, False, given.drop_nan, advance=True))

    def _compile(self, options: Options) -> Compiled:
        settings, particles = self._settings, self._settings.n_particles
        with self._cuda.Device(self._index):
            kernel = FilterKernel(self._program, options, settings.n_filters, particles, self._index)
        counts_per_weight = 2.0 ** (61 - (particles - 1).bit_length())
        sizes = job.Sizes(
            settings.n_filters,
            particles,
            settings.first_filter,
            spacing=-(-(2**63) // particles),
            resample_at=job.real(settings.ess_threshold * particles, options.dtype),
            per_particle=job.real(1 / particles, options.dtype),
            equal_log_weight=job.real(-math.log(particles), options.dtype),
            tiles=kernel.plan.tiles,
            segment_tiles=kernel.plan.segment_tiles,
            segments=kernel.plan.segments,
            team_blocks=kernel.team_blocks,
            counts_per_weight=job.real(counts_per_weight, options.dtype),
            weight_per_count=job.real(1 / counts_per_weight, options.dtype),
            tables=self._tables.data.ptr,
        )
        return Compiled(self._program, settings, self._memory, kernel, sizes)

    @functools.cached_property
    def _step_costs(self) -> tuple[int, int, int, int]:
        """Rough instructions for a multiprocessor, and bytes: of a step, and then of each substep in it."""
        filters, stages, kernel = self._settings.n_filters, self._program.stages, self._filtering.kernel
        particles = -(-filters * self._settings.n_particles // card(self._index).multiprocessors)
        if self._settings.dtype == np.float64:
            particles *= self._cuda.runtime.deviceGetAttribute(_DOUBLE_SLOWDOWN, self._index) // 2 or 1
        work = {name: stage.size + 30 * stage.n_normals + 600 * stage.has_samplers for name, stage in stages.items()}
        results = Download(self._settings, self._program.n_features, 1).size + 8 * filters * len(
            stages["observation"].feeds
        )
        none = kernel.row_bytes(0, 0)
        return (
            particles * (150 + work["renew"] + work["observation"]),
            filters * (kernel.row_bytes(1, 0) - none) + results + self._memory.history_bytes,
            particles * work["transition"],
            filters * (kernel.row_bytes(0, 1) - none) + 8 * len(stages["transition"].feeds),
        )
