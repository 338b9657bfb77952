"""The particle filter in NumPy (Gordon, Salmond and Smith 1993), and the reference for the kernels."""

import math
from typing import Any

import numpy as np

from cupf.device.memory import require_host_memory
from cupf.engines.base import Cloud, Feeds, Records, Settings, Span
from cupf.engines.numpy import evaluate, resampling
from cupf.engines.numpy.random import Generators, new_streams
from cupf.engines.numpy.weights import Weights
from cupf.engines.records import blank_records
from cupf.ir.program import Program

_GROUP_PARTICLES = 1 << 15  # small filters run together, as many as stay in the cache
_GROUP_FILTERS = 256
_SPAN_MOVES = 1 << 24  # values of the state moved in one span: a second's work or less
_HISTORY_SPAN_MOVES = 1 << 20  # so that a span's history is still in the cache when its quantiles are taken
_SPAN_SUBSTEPS = 1 << 11

State = list[np.ndarray]


class CpuEngine:
    log_base = math.e

    def __init__(self, program: Program, settings: Settings) -> None:
        self.program, self.settings = program, settings
        n_filters, n_particles = settings.n_filters, settings.n_particles
        self._group = min(max(_GROUP_PARTICLES // n_particles, 1), _GROUP_FILTERS, n_filters)
        each = (program.n_states + 1) * settings.dtype.itemsize
        require_host_memory(
            n_particles * (2 * n_filters * each + self._group * (2 * each + 48)) + 100 * n_filters,
            f"{n_filters:,} filter(s) of {n_particles:,} particles",
            "Use fewer particles, a smaller batch, or dtype='float32'.",
        )
        self._generators = Generators(self._group)

    def longest_span(self, substeps: int) -> int:
        values = self.settings.n_filters * self.settings.n_particles * self.program.n_states
        moves = _HISTORY_SPAN_MOVES if self.settings.history else _SPAN_MOVES
        return max(min(moves // values, _SPAN_SUBSTEPS) // substeps, 1)

    @np.errstate(all="ignore")
    def filter(
        self, cloud: Cloud | None, span: Span, constants: np.ndarray, key: int, reuse: bool = False
    ) -> tuple[Cloud, Records]:
        if span.meanwhile:
            span.meanwhile()
        settings, starting = self.settings, cloud is None or span.restart
        cloud = self._own(cloud, reuse)
        if cloud.streams is None:
            cloud = cloud._replace(streams=new_streams(key, span.first_step, settings))
        assert cloud.streams is not None
        records = blank_records(settings, self.program, len(span.substeps) - 1)
        rows = self._prepare(span.feeds, constants)
        for filters in self._groups():
            group = _Group(self, rows, filters, cloud.particles, cloud.streams)
            group.filter(_select(cloud, filters), span, starting, _select(records, filters))
            cloud.streams[filters] = self._generators.streams(len(group.generators))
        return cloud, records

    @np.errstate(all="ignore")
    def advance(
        self, particles: Any, log_weights: Any, y: Any, noise: Any, uniforms: Any,
        span: Span, constants: np.ndarray, key: int,
    ) -> tuple[Any, Any]:  # fmt: skip
        rows = self._prepare(self._with_observation(span, y), constants)
        streams = new_streams(key, span.first_step, self.settings)
        moved, equal = np.empty_like(particles), np.empty_like(log_weights)
        for filters in self._groups():
            group = _Group(self, rows, filters, particles, streams)
            normals = None if noise is None else _columns(noise[filters])
            weights, lost = group.move_and_weigh(log_weights[filters], span, 0, False, normals)
            sound = weights.alive & (self.settings.drop_nan | (lost == 0))
            group.resample(weights, sound, None if uniforms is None else uniforms[filters])
            np.stack(group.state, axis=-1, out=moved[filters])
            equal[filters] = np.where(sound, -math.log(self.settings.n_particles), np.nan)[:, None]
        return moved, equal

    def _own(self, cloud: Cloud | None, reuse: bool) -> Cloud:
        """A cloud that may be overwritten."""
        if cloud is not None:
            return cloud if reuse else Cloud._make(None if array is None else array.copy() for array in cloud)
        shape, dtype = (self.settings.n_filters, self.settings.n_particles), self.settings.dtype
        particles = np.zeros((*shape, self.program.n_states), dtype)
        return Cloud(particles, np.zeros(shape, dtype), np.zeros(shape[0]), np.full(shape[0], -1, np.int64))

    def _groups(self) -> list[slice]:
        return [slice(start, start + self._group) for start in range(0, self.settings.n_filters, self._group)]

    def _prepare(self, feeds: Feeds, constants: np.ndarray) -> dict[str, evaluate.Rows]:
        dtype = self.settings.dtype
        return {name: evaluate.prepare(self.program, name, constants, each, dtype) for name, each in feeds.items()}

    def _with_observation(self, span: Span, y: np.ndarray) -> Feeds:
        feeds = {}
        for name, arrays in span.feeds.items():
            rows = span.substeps[-1] if name == "transition" else 1
            feeds[name] = [
                y[:, feed.position, None].repeat(rows, axis=1) if feed.kind == "y" else array
                for feed, array in zip(self.program.stages[name].feeds, arrays, strict=True)
            ]
        return feeds


class _Group:
    """Some of the filters, on their way through a span."""

    def __init__(
        self, engine: CpuEngine, rows: dict[str, evaluate.Rows], filters: slice, particles: Any, streams: np.ndarray
    ) -> None:
        self.program, self.settings = engine.program, engine.settings
        self.rows = {name: each.select(filters) for name, each in rows.items()}
        self.generators = engine._generators.at(streams[filters])
        self.state = _columns(particles[filters])

    def filter(self, cloud: Cloud, span: Span, starting: bool, records: Records) -> None:
        """Fills `records`, and overwrites `cloud` with the last step's."""
        count = self.settings.n_particles
        weights = Weights(cloud.log_weights)
        for step in range(len(span.substeps) - 1):
            due = self._is_due(weights) & (span.first_step + step > 0)
            ancestors = self.resample(weights, due)
            weights.logs[due], weights.total[due] = 0, count
            before = weights
            weights, lost = self.move_and_weigh(before.logs, span, step, starting and step == 0)
            if records.dropped is not None:
                records.dropped[:, step] = lost
            elif (broken := before.alive & (lost > 0)).any():
                records.nan_at[broken] = span.first_step + step
                return
            cloud.failed_at[before.alive & ~weights.alive] = span.first_step + step
            increments = self._increments(before, weights, lost, step)
            for total in (cloud.log_likelihood, records.log_likelihood):
                total[:] = np.where(weights.alive, total + increments, -np.inf)
            records.increments[:, step] = increments
            self._record(records, step, weights, ancestors, ~before.alive)
        np.stack(self.state, axis=-1, out=cloud.particles)
        cloud.log_weights[:] = weights.logs

    def resample(self, weights: Weights, due: np.ndarray, uniforms: np.ndarray | None = None) -> np.ndarray:
        """Replaces the particles of the filters that are `due`, and returns every particle's ancestor."""
        scheme, (n_filters, count) = self.settings.resampling, weights.values.shape
        if due.all():
            ancestors = resampling.ancestors(weights.values, scheme, self.generators, uniforms)
        elif due.any():
            ancestors = np.tile(np.arange(count), (n_filters, 1))
            generators = [self.generators[k] for k in np.flatnonzero(due)]
            given = None if uniforms is None else uniforms[due]
            ancestors[due] = resampling.ancestors(weights.values[due], scheme, generators, given)
        else:
            return np.arange(count if self.settings.history else 0)
        flat = ancestors if n_filters == 1 else ancestors + np.arange(0, n_filters * count, count)[:, None]
        self.state = [x.take(flat) for x in self.state]
        return ancestors

    def move_and_weigh(
        self, log_weights: np.ndarray, span: Span, step: int, starting: bool, noise: State | None = None
    ) -> tuple[Weights, np.ndarray]:
        """The new weights, and how many particles of each filter met a NaN: with `drop_nan`, living ones only."""
        logs = self._apply("initial", 0, log_weights) if starting else log_weights
        logs = self._apply("renew", step, logs)
        for row in range(span.substeps[step], span.substeps[step + 1]):
            logs = self._apply("transition", row, logs, noise)
        logs = self._apply("observation", step, logs)
        if logs.max() < np.inf and not any(math.isnan(x.max()) for x in self.state):
            return Weights(logs), np.zeros(len(logs), np.int64)
        broken = ~(logs < np.inf)
        for x in self.state:
            broken |= np.isnan(x)
        lost = broken & (log_weights != -np.inf) if self.settings.drop_nan else broken
        return Weights(np.where(broken, -np.inf, logs)), lost.sum(axis=1)

    def _apply(self, stage: str, row: int, logs: np.ndarray, noise: State | None = None) -> np.ndarray:
        state, added = evaluate.apply(self.program, stage, self.rows[stage], row, self.state, self.generators, noise)
        # NumPy may round differently on other strides, and the strides must not depend on where a span began.
        self.state = [np.ascontiguousarray(x) for x in state]
        return logs if added is None else np.add(logs, added, dtype=logs.dtype)

    def _is_due(self, weights: Weights) -> np.ndarray:
        return weights.alive & (weights.ess <= self.settings.ess_threshold * self.settings.n_particles)

    def _increments(self, before: Weights, after: Weights, lost: np.ndarray, step: int) -> np.ndarray:
        weighed = self.rows["observation"].observed[:, step] | (lost > 0) | ~after.alive
        return np.where(weighed, after.peak + np.log(after.total / before.total), 0.0)

    def _record(self, records: Records, step: int, weights: Weights, ancestors: np.ndarray, over: np.ndarray) -> None:
        """`over` marks the filters that failed at an earlier step."""
        records.ess[:, step] = np.where(over, np.nan, weights.ess)
        records.resampled[:, step] = self._is_due(weights)
        if records.mean is not None:
            spread = None if records.spread is None else records.spread[:, step]
            weights.moments(evaluate.features(self.program, self.state), records.mean[:, step], spread)
        if records.particles is not None:
            np.stack(self.state, axis=-1, out=records.particles[:, step])
            records.log_weights[:, step] = weights.normalised_logs()
            records.ancestors[:, step] = ancestors
            if not weights.alive.all():
                failed = (~weights.alive, step)
                records.particles[failed] = records.log_weights[failed] = np.nan
                records.ancestors[failed] = np.arange(self.settings.n_particles)


def _columns(array: np.ndarray) -> State:
    return [np.ascontiguousarray(array[..., k]) for k in range(array.shape[-1])]


def _select(arrays: Any, filters: slice) -> Any:
    """A Cloud or Records of views."""
    return arrays._make(None if array is None else array[filters] for array in arrays)
