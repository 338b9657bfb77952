"""One compiled filter kernel, with the shape of its launch and the scratch that it needs."""

import itertools
from collections.abc import Iterable
from typing import Any

from cupf.device.cuda import card
from cupf.device.sources import compile_kernel
from cupf.engines.codegen import model_source
from cupf.engines.cuda.arguments import Job, Scratch
from cupf.engines.cuda.tuning import Options, filter_source, plan_filter, plan_teams
from cupf.ir.program import Program

_HEAD_BYTES = 16  # of a step's rows, in rows.cuh
_COUNTER_BYTES = 128  # of a team's counter in team.cuh


def offsets(sizes: Iterable[int]) -> list[int]:
    """Where blocks of these sizes start when laid in a row, each on a cache line; and last, where they end."""
    return list(itertools.accumulate((-(-size // 128) * 128 for size in sizes), initial=0))


class FilterKernel:
    """Made and launched with its GPU current."""

    def __init__(self, program: Program, options: Options, n_filters: int, n_particles: int, device: int) -> None:
        import cupy

        self._cuda, self.device = cupy.cuda, device
        self.plan = plan = plan_filter(program, options, n_particles, card(device).shared_bytes)
        self._row_bytes = model_source(program, options.dtype).row_bytes
        code = filter_source(program, options, plan)
        self._function = compile_kernel(code, "filter", device, not plan.resident)
        self._function.max_dynamic_shared_size_bytes = plan.shared_bytes
        self.teams, self.team_blocks = n_filters, 1
        self._scratch = [0]
        if not plan.resident:
            each = self._cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor(
                self._function.kernel.ptr, plan.threads, plan.shared_bytes
            )
            multiprocessors = card(device).multiprocessors
            self.teams, self.team_blocks = plan_teams(n_filters, plan.segments, each * multiprocessors, multiprocessors)
            self._scratch = offsets(self._scratch_sizes(options))
        self.scratch_bytes = self._scratch[-1]
        self._grid, self._block = (self.teams * self.team_blocks,), (plan.threads,)

    def _scratch_sizes(self, options: Options) -> list[int]:
        """In the order of `Scratch`. Where a segment is one tile, the segments' arrays are the tiles'."""
        plan, value = self.plan, options.dtype.itemsize
        sets = self.teams * (4 if options.resampling == "residual" else 2)
        tiles, segments = sets * plan.tiles, sets * plan.segments * (plan.segment_tiles > 1)
        cdf = self.teams * 2 * plan.tiles * plan.threads * plan.items * value
        masses, moments = 4 * value, plan.columns * value
        ends = 8 * tiles if segments else 0
        arrivals = self.teams * _COUNTER_BYTES
        return [arrivals, cdf, tiles * masses, segments * masses, tiles * moments, segments * moments, ends]

    def row_bytes(self, steps: int, substeps: int) -> int:
        """Of one filter's `Rows`."""
        each = self._row_bytes
        per_step = _HEAD_BYTES + each["observation"] + each["renew"]
        return each["initial"] + steps * per_step + substeps * each["transition"]

    def scratch(self, at: int) -> Scratch:
        """Laid out in the `scratch_bytes` that begin at that address."""
        if self.plan.resident:
            return Scratch()
        scratch = Scratch(*[at + offset for offset in self._scratch[:-1]])
        if self.plan.segment_tiles > 1:
            return scratch
        return scratch._replace(segment_masses=scratch.tile_masses, segment_moments=scratch.tile_moments)

    def launch(self, job: Job, stream: int) -> None:
        """`stream` must be the current one."""
        if self.team_blocks > 1:
            self._cuda.runtime.memsetAsync(job.scratch.arrivals, 0, self.teams * _COUNTER_BYTES, stream)
        self._function(self._grid, self._block, (job.argument,), shared_mem=self.plan.shared_bytes)

    def launch_piece(self, job: Job, filters: slice, stream: Any) -> None:
        """Of the resident kernel. A `with stream` would lose a stream that the user had chosen with `use`."""
        job.start_at(filters.start)
        grid = (filters.stop - filters.start,)
        self._function(grid, self._block, (job.argument,), shared_mem=self.plan.shared_bytes, stream=stream)
