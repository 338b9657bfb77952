"""Estimates a step's time and memory on a card, and so how many steps one launch should take."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cupf.device.cuda import DeviceInfo
from cupf.device.launch import ceil_div
from cupf.engines import base
from cupf.engines.base import Settings
from cupf.engines.cuda.tuning import choose_config, step_table_bytes
from cupf.ir.graph import BOOLEAN, DOUBLE, Node
from cupf.ir.lowering import Stage
from cupf.ir.operations import MATRIX_OPERATIONS, OPERATIONS, SAMPLERS
from cupf.ir.program import Program

# Ctrl-C and the progress bar wait for a launch, and Windows resets a card whose launch takes two seconds.
_SPAN_SECONDS = 0.2
_SPAN_SUBSTEPS = 50_000  # however few its particles, a step takes some microseconds
_SPAN_BYTES = 5 << 27  # of step values and results
_BUSY = 0.7  # the share of a multiprocessor's float32 lanes that a filter keeps at work

# Rough counts of instructions. An operator takes one, and any other function takes `_FUNCTION`.
_FUNCTION, _NORMAL, _WEIGHING = 30, 30, 150
_INSTRUCTIONS = {
    **dict.fromkeys(("absolute", "floor", "ceil", "trunc", "rint", "copysign", "fmin", "fmax"), 1),
    **dict.fromkeys(("minimum", "maximum", "sign"), 3),
    **dict.fromkeys(("divide", "sqrt"), 10),
    **dict.fromkeys(("power", "logaddexp", "logit", "erfc", "ndtr", "i0e"), 80),
    **dict.fromkeys(("gammaln", "log_ndtr"), 150),
    **dict.fromkeys(("log_rising", *SAMPLERS), 300),
}


class Cost(NamedTuple):
    """Of taking all the filters through a step, or through a substep."""

    seconds: float
    n_bytes: int


class StepCosts(NamedTuple):
    step: Cost  # without its substeps
    substep: Cost

    def longest_span(self, substeps: int) -> int:
        (seconds, n_bytes), (substep_seconds, substep_bytes) = self
        by_time = int(_SPAN_SECONDS / (seconds + substeps * substep_seconds))
        by_size = _SPAN_BYTES // (n_bytes + substeps * substep_bytes)
        return min(by_time, by_size, _SPAN_SUBSTEPS // (substeps or 1)) or 1


def step_costs(program: Program, settings: Settings, card: DeviceInfo) -> StepCosts:
    """The time is that of the busiest multiprocessor."""
    config, stages = choose_config(program, settings, card.shared_bytes), program.stages
    filters, double = ceil_div(settings.n_filters, card.multiprocessors), settings.dtype == np.float64
    # Only a cooperative launch can share a filter's tiles among multiprocessors, and a resident filter has just one.
    tiles = blocks = ceil_div(settings.n_filters * config.tiles, card.multiprocessors)
    if not card.cooperative:
        tiles, blocks = filters * config.tiles, filters
    particles = tiles * config.threads * config.items
    busy_lanes = min(_BUSY * card.lanes, blocks * config.threads / 4)  # a thread waits four cycles for each result

    def seconds(particle_work: np.ndarray, *run: Stage) -> float:
        """The float64 instructions have lanes of their own, so the slower of the two kinds sets the time."""
        particle_work = particle_work + sum(_particle_work(stage, double) for stage in run)
        instructions, in_float64 = particles * particle_work + filters * sum(_work(stage.setup, True) for stage in run)
        return float(max(instructions / busy_lanes, in_float64 * card.float64_ratio / card.lanes) / card.hertz)

    def n_bytes(stage: Stage, steps: int, substeps: int) -> int:
        table = step_table_bytes(program, settings, steps, substeps) - step_table_bytes(program, settings, 0, 0)
        return settings.n_filters * (table + 8 * len(stage.step_inputs))

    observation, transition = stages["observation"], stages["transition"]
    weighing = np.array([_WEIGHING, double * (_FUNCTION + 2 * config.n_moments)])
    results = base.result_specs(settings, program.n_features, 1) | base.history_specs(settings, program.n_states, 1)
    step_bytes = n_bytes(observation, 1, 0) + base.count_bytes(results)
    return StepCosts(
        Cost(seconds(weighing, stages["begin_step"], observation), step_bytes),
        Cost(seconds(np.zeros(2), transition), n_bytes(transition, 0, 1)),
    )


def _particle_work(stage: Stage, double: bool) -> np.ndarray:
    return _work(stage.body, double) + _NORMAL * stage.n_normals * np.array([1, double], float)


def _work(nodes: Sequence[Node], double: bool) -> np.ndarray:
    """All the instructions, and those in float64. `double` says whether the nodes' real values are float64."""
    instructions = in_float64 = 0
    for node in nodes:
        count, kinds = _instructions(node), {nodes[arg].kind for arg in node.args} - {BOOLEAN}
        instructions += count
        if node.op in ("add", "subtract") and any(nodes[arg].op == "multiply" for arg in node.args):
            continue  # it is fused with the product
        if DOUBLE in kinds or (double and kinds):
            in_float64 += count
        elif node.kind == DOUBLE:  # such as a gamma draw, whose last logarithm alone is in float64
            in_float64 += min(count, _FUNCTION)
    return np.array([instructions, in_float64], float)


def _instructions(node: Node) -> int:
    if node.op in MATRIX_OPERATIONS:
        return int(len(node.args) ** 1.5)
    is_function = node.op in OPERATIONS and "{" not in OPERATIONS[node.op].spelling
    return _INSTRUCTIONS.get(node.op, _FUNCTION if is_function else bool(node.args))
