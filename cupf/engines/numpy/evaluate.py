"""Runs a Program with NumPy, over whole (B, P) arrays: B filters of P particles.

All is elementwise, and each filter draws from its own generator, so its bits do not depend on its batch.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cupf.ir.graph import BOOLEAN, DOUBLE, Node
from cupf.ir.interpreter import function_of, last_uses, run_hoisted
from cupf.ir.lowering import Stage
from cupf.ir.operations import MATRIX_OPERATIONS, OPERATIONS, SAMPLERS
from cupf.ir.program import Program


@dataclass(frozen=True)
class StepValues:
    """What the particles of a stage share. There is a row for each step or substep."""

    values: dict[int, Any]  # for each such leaf of the body: a number, or (B or 1, rows or 1)
    dtype: np.dtype
    observed: Any = None  # (B or 1, rows): whether any of y is present; only "observation" has this and the next
    shared_log_weight: Any = None


def _dtype_of(node: Node, dtype: np.dtype) -> np.dtype:
    return np.dtype({BOOLEAN: bool, DOUBLE: np.float64}.get(node.kind, dtype))


@np.errstate(all="ignore")
def prepare(
    program: Program, name: str, constants: np.ndarray, step_inputs: Sequence[np.ndarray], dtype: Any
) -> StepValues:
    """Of a stage, for all rows at once. Each of its `step_inputs` is (B or 1, rows)."""
    stage = program.stages[name]

    def leaf(node: Node) -> Any:
        return np.array(
            step_inputs[node.detail] if node.op == "step_input" else constants[:, node.detail, None], np.float64
        )

    found = run_hoisted(stage.setup, [index for index, _ in stage.step_values], leaf, program.tables)
    values = {}
    for index, node in enumerate(stage.body):
        if node.op in ("literal", "constant", "step_value"):
            value = (
                found[node.detail] if node.op == "step_value" else leaf(node) if node.op == "constant" else node.detail
            )
            value = np.asarray(value).astype(_dtype_of(node, dtype))
            values[index] = value.reshape(()) if value.size == 1 else value
    shape = np.broadcast_shapes(*{each.shape for each in step_inputs})
    by_row = [np.broadcast_to(each, np.broadcast_shapes(shape, each.shape)) for each in found[: 2 * stage.observes]]
    return StepValues(values, np.dtype(dtype), *by_row)


class _Instruction(NamedTuple):
    result: int
    function: Callable[..., Any]
    args: tuple[int, ...]
    freed: list[int]
    spare: int | None  # an argument whose array may take the result
    draws: bool


_INSTRUCTIONS: weakref.WeakKeyDictionary[Stage, dict[np.dtype, list[_Instruction]]] = weakref.WeakKeyDictionary()


def _instructions(stage: Stage, tables: np.ndarray, dtype: np.dtype) -> list[_Instruction]:
    body = stage.body
    # A ufunc's result is a new array. Any other function may hand back one of its arguments.
    fresh = [node.op in OPERATIONS and isinstance(OPERATIONS[node.op].function, np.ufunc) for node in body]
    shared = {arg for node, is_ufunc in zip(body, fresh, strict=True) if not is_ufunc for arg in node.args}
    instructions = []
    for index, (node, freed) in enumerate(zip(body, last_uses(body, stage.outputs), strict=True)):
        if node.args:
            spares = [arg for arg in freed if fresh[arg] and arg not in shared and body[arg].kind == node.kind]
            spare, draws = spares[0] if spares and fresh[index] else None, node.op in SAMPLERS
            function = SAMPLERS[node.op].function if draws else function_of(node, tables, _dtype_of(node, dtype))
            instructions.append(_Instruction(index, function, node.args, freed, spare, draws))
    return instructions


@np.errstate(all="ignore")
def apply(
    program: Program,
    name: str,
    step_values: StepValues,
    row: int,
    state: Sequence[np.ndarray],
    generators: Sequence[np.random.Generator],
    noise: Sequence[np.ndarray] | None = None,
) -> tuple[list[np.ndarray], Any]:
    """The new state, and the log-weight to add, which broadcasts to (B, P) or is None. `state` is left as it was."""
    stage, shape = program.stages[name], state[0].shape
    by_dtype = _INSTRUCTIONS.setdefault(stage, {})
    if step_values.dtype not in by_dtype:
        by_dtype[step_values.dtype] = _instructions(stage, program.tables, step_values.dtype)
    values = _leaves(stage, step_values, row, state, generators, noise)
    for result, function, args, freed, spare, draws in by_dtype[step_values.dtype]:
        arguments = [values[arg] for arg in args]
        if draws:
            values[result] = _sample(function, generators, [np.broadcast_to(each, shape) for each in arguments])
        elif spare is not None and values[spare].shape == shape:
            values[result] = function(*arguments, out=values[spare])
        else:
            values[result] = function(*arguments)
        for index in freed:
            values[index] = None
    moved = list(state)
    for position, index in stage.writes:
        moved[position] = values[index] if values[index].shape == shape else np.broadcast_to(values[index], shape)
    return moved, None if stage.weight is None else values[stage.weight]


def _leaves(stage: Stage, step_values: StepValues, row: int, state: Any, generators: Any, noise: Any) -> list[Any]:
    """A list with a place for each node's value, in which those of the leaves are filled in."""
    drawn = {"state": state, "normal": noise}
    if stage.n_normals and noise is None:
        drawn["normal"] = _fill(np.random.Generator.standard_normal, generators, stage.n_normals, state[0])
    if stage.n_uniforms:
        uniforms = _fill(np.random.Generator.random, generators, stage.n_uniforms, state[0])
        drawn["uniform"] = np.maximum(uniforms, np.finfo(step_values.dtype).eps / 4, out=uniforms)  # never 0
    values = [drawn[node.op][node.detail] if node.op in drawn else None for node in stage.body]
    for index, value in step_values.values.items():
        values[index] = value[:, row, None] if value.ndim and value.shape[1] > 1 else value
    return values


def peak_arrays(nodes: Sequence[Node], kept: Sequence[int], own: bool = False) -> int:
    """The most arrays that evaluating the nodes holds at once. With `own`, the leaves' are not counted."""
    # A matrix's entries are views of it, so it is counted as held to the end. Working it out takes a few copies.
    sizes = [int(node.op != "element" and bool(node.args or not own)) for node in nodes]
    held = peak = 0
    for node, size, freed in zip(nodes, sizes, last_uses(nodes, kept), strict=True):
        entries = len(node.args) * (node.op in MATRIX_OPERATIONS)
        held += size + entries
        peak = max(peak, held + 3 * entries)
        held -= sum(sizes[index] for index in freed)
    return peak


def _fill(draw: Callable[..., Any], generators: Any, count: int, like: np.ndarray) -> np.ndarray:
    drawn = np.empty((len(like), count, like.shape[1]), like.dtype)
    for generator, part in zip(generators, drawn, strict=True):
        draw(generator, dtype=like.dtype, out=part)
    return drawn.swapaxes(0, 1)


def _sample(sampler: Callable[..., Any], generators: Any, arguments: list[np.ndarray]) -> np.ndarray:
    drawn = [sampler(generator, *each) for generator, *each in zip(generators, *arguments, strict=True)]
    return drawn[0][None] if len(drawn) == 1 else np.stack(drawn)


@np.errstate(all="ignore")
def features(program: Program, state: Sequence[np.ndarray]) -> list[np.ndarray]:
    return [state[at] if op is None else OPERATIONS[op].function(state[at]) for op, at in program.features]
