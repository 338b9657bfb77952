"""`simulate` and `forecast`: an engine that never weighs or resamples, whose history is the paths."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from cupf import seeds
from cupf.data.coerce import whole_number
from cupf.data.inputs import read_inputs
from cupf.data.series import Series, count_future_steps
from cupf.data.timeline import check_steps, read_timeline
from cupf.device.arrays import current_log_weights, device_name, placed
from cupf.device.cuda import array_module, choose, to_host
from cupf.device.memory import require_host_memory
from cupf.engines.base import Cloud
from cupf.engines.records import blank_records
from cupf.filtering.compiled import make_engine, met_nan, run_series
from cupf.filtering.diagnostics import nan_error
from cupf.filtering.options import FORECASTING, MAX_PARTICLES, SIMULATING, Options, read_options
from cupf.filtering.plans import require_same_state, value_names
from cupf.filtering.position import Position
from cupf.ir.program import Program
from cupf.ops.arguments import device_of
from cupf.results.filter import Paths
from cupf.tracer.attributes import snapshot
from cupf.tracer.signature import Signature
from cupf.tracer.trace import trace_simulation


def simulate(
    model: Any,
    n_steps: int | None = None,
    *,
    times: Any = None,
    inputs: Any = None,
    n_paths: int | None = None,
    t0: float | None = None,
    seed: int | None = None,
    dtype: Any = "float64",
    device: str = "auto",
    progress: bool | None = None,
) -> Paths:
    """Draws `.states` and `.observations` from a model: (n_paths, T, ...), or (T, ...) if `n_paths` is None.

    `times`, `inputs` and `t0` are the filter's.
    """
    model, index = snapshot(model), choose(device)
    options = read_options(model, _count_paths(1 if n_paths is None else n_paths), t0=t0, dtype=dtype)
    start = Position(seeds.checked_seed(seed), options.t0)
    key = seeds.key(start.seed, SIMULATING)
    flat, program, times = _draw(model, options, start, index, key, n_steps, times, inputs, progress)
    return _paths(flat[0, 0] if n_paths is None else flat[0], program, times, start.seed, device_name(device, index))


def forecast(
    model: Any,
    options: Options,
    position: Position,
    index: int | None,
    device: str,
    n_steps: Any,
    times: Any,
    inputs: Any,
    n_paths: Any,
    progress: bool | None,
) -> Paths:
    options = replace(options, settings=replace(options.settings, n_particles=_count_paths(n_paths)))
    key = seeds.key(position.seed, FORECASTING, position.steps)
    flat, program, times = _draw(model, options, position, index, key, n_steps, times, inputs, progress)
    return _paths(flat[0] if options.batch is None else flat, program, times, position.seed, device)


def _count_paths(n_paths: Any) -> int:
    return whole_number(n_paths, "n_paths", 1, MAX_PARTICLES)


def _draw(
    model: Any,
    options: Options,
    start: Position,
    index: int | None,
    key: int,
    n_steps: Any,
    times: Any,
    inputs: Any,
    progress: bool | None,
) -> tuple[np.ndarray, Program, np.ndarray]:
    """(B, n_paths, T, values of the state and then of the observation), with the program and the times."""
    settings = replace(options.settings, ess_threshold=0.0, moments=0, history=True, resampling="systematic")
    n_steps = count_future_steps(n_steps, times)
    check_steps(start.steps + n_steps)
    _require_room(options, n_steps, 2)
    timeline = read_timeline(times, n_steps, start.time, start.steps, start.gap_range)
    series = Series(None, timeline, read_inputs(inputs, n_steps, options.batch), start.steps)
    if start.plan is not None:
        start.plan.resume(series)
    program = trace_simulation(model, Signature(None, series.input_shapes, options.varied_shapes))
    if start.plan is not None:
        require_same_state(start.plan.program.layout, program.layout, "Give the inputs the shapes they had.")
    _require_room(options, n_steps, program.n_states)
    if not n_steps:
        return blank_records(settings, program, 0).particles.swapaxes(1, 2), program, series.times
    engine = make_engine(program, settings, index)
    cloud = None if start.cloud is None else _starting_points(start, settings.n_particles, program, key, index)
    _, records = run_series(
        engine, program, series, program.constants(options.varied), key, cloud,
        progress=progress, digest=lambda records: records._replace(log_weights=None, ancestors=None),
    )  # fmt: skip
    if met_nan(records):
        raise nan_error(model, options, program, series, records.nan_at)
    return records.particles.swapaxes(1, 2), program, series.times


def _require_room(options: Options, n_steps: int, values: int) -> None:
    settings = options.settings
    n_bytes = settings.n_filters * n_steps * (settings.n_particles * values * settings.dtype.itemsize + 32)
    what = f"{settings.n_filters * settings.n_particles:,} path(s) of {n_steps:,} steps"
    require_host_memory(n_bytes, what, "Ask for fewer paths or steps.")


def _starting_points(start: Position, n_paths: int, program: Program, key: int, index: int | None) -> Cloud:
    """Equally weighted, independent draws from each filter's particles, with room for an observation."""
    assert start.cloud is not None and start.plan is not None
    cloud, alive = start.cloud, start.cloud.failed_at < 0
    log_weights = to_host(current_log_weights(cloud, start.plan.engine.log_base))
    n_filters, n_particles, size = cloud.particles.shape
    chosen = np.zeros((n_filters, n_paths), np.int64)
    for which in np.flatnonzero(alive).tolist():
        weights = np.exp(log_weights[which], dtype=np.float64)
        generator = np.random.default_rng([key, which])
        chosen[which] = which * n_particles + generator.choice(n_particles, n_paths, p=weights / weights.sum())
    with device_of(cloud.particles):
        drawn = to_host(cloud.particles.reshape(-1, size)[array_module(cloud.particles).asarray(chosen)])
    particles = np.zeros((n_filters, n_paths, program.n_states), drawn.dtype)
    particles[..., :size] = drawn
    equal = np.where(alive, 0, -math.inf).astype(drawn.dtype)[:, None].repeat(n_paths, axis=1)
    return Cloud(placed(particles, index), placed(equal, index), cloud.log_likelihood, cloud.failed_at)


def _paths(flat: np.ndarray, program: Program, times: np.ndarray, seed: int, device: str) -> Paths:
    assert program.observed is not None
    size = program.layout.size
    states, observations = program.layout.split(flat[..., :size]), program.observed.split(flat[..., size:])
    axes = dict(zip(("filter", "path")[4 - flat.ndim :], flat.shape[:-2], strict=True))
    return Paths(states, observations, times, seed, device, value_names(program.layout), axes)
