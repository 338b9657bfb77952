"""Finds where a NaN comes from, by taking one filter's step again on the host and keeping the value of every node."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from cupf.engines.base import Span
from cupf.ir.graph import BOOLEAN, DOUBLE, PARTICLE, Line, Node, StageGraph, needed
from cupf.ir.interpreter import function_of
from cupf.ir.operations import SAMPLERS
from cupf.ir.program import Program

# The draws differ from the engine's, so a rare NaN takes many tries. These bound the values held, and the work.
_HELD, _WORK = 1 << 22, 1 << 28
_CALL = 500  # the work of a call of NumPy, in values


class Origin(NamedTuple):
    stage: str
    state: np.ndarray  # of the particle, as that stage was given it
    line: Line | None


class Replay:
    """`span` is of one step, and it and `varied` are of one filter."""

    def __init__(self, program: Program, span: Span, varied: dict[Any, np.ndarray], dtype: np.dtype) -> None:
        self._program, self._span, self._varied, self._dtype = program, span, varied, dtype
        self._generator = np.random.default_rng(0)
        self._live = {name: needed(graph.nodes, _outputs(graph)) for name, graph in program.graphs.items()}

    @np.errstate(all="ignore")
    def origin(self, living: np.ndarray) -> Origin | None:
        """Of a NaN that one of the (n, D) particles meets. None if none does."""
        nodes = sum(len(self._live[name]) + 1 for name, _ in self._stages())
        count = min(max(min(_HELD // max(map(len, self._live.values())), _WORK // nodes), 1), 1 << 16)
        for start in range(0, max(_WORK // (nodes * (count + _CALL)), 1) * count, count):
            if found := self._step(list(living.take(np.arange(start, start + count), axis=0, mode="wrap").T)):
                return found
        return None

    def _stages(self) -> Iterator[tuple[str, int]]:
        """Each stage's name and row, in the order of a step."""
        for name in self._span.step_inputs:
            yield from ((name, row) for row in range(self._span.substeps[1] if name == "transition" else 1))

    def _step(self, state: list[np.ndarray]) -> Origin | None:
        """A NaN counts only if it lasts to the end of the step, in a particle that had weight."""
        log_weights, broken, origins = np.zeros(len(state[0])), np.zeros(len(state[0]), bool), {}
        for name, row in self._stages():
            graph, before, lived = self._program.graphs[name], list(state), log_weights != -np.inf
            values = self._evaluate(name, row, state)
            for position, index in graph.writes.items():
                state[position] = np.broadcast_to(values[index], broken.shape).astype(self._dtype)
            log_weights = log_weights + (0 if graph.weight is None else values[graph.weight])
            was, broken = broken, lived & (np.isnan(state).any(axis=0) | ~(log_weights < np.inf))
            for particle in np.flatnonzero(broken & ~was)[:8].tolist():
                line = _line_of_fault(graph, values, particle)
                origins[particle] = Origin(name, np.array([x[particle] for x in before]), line)
        return next((origin for particle, origin in origins.items() if broken[particle]), None)

    def _evaluate(self, name: str, row: int, state: list[np.ndarray]) -> dict[int, Any]:
        nodes, shape, values = self._program.graphs[name].nodes, state[0].shape, dict[int, Any]()
        inputs = dict(zip(self._program.stages[name].step_inputs, self._span.step_inputs[name], strict=True))
        for index in self._live[name]:
            node, arguments = nodes[index], [values[arg] for arg in nodes[index].args]
            double = node.level != PARTICLE or any(nodes[arg].kind == DOUBLE for arg in node.args)
            arguments = [x if x.dtype == bool else x.astype(np.float64 if double else self._dtype) for x in arguments]
            if node.op == "state":
                value = state[node.detail]
            elif node.op == "step_input":
                value = inputs[node.detail][0, row]
            elif node.op in SAMPLERS:
                value = SAMPLERS[node.op].function(self._generator, *(np.broadcast_to(x, shape) for x in arguments))
            elif node.args:
                value = function_of(node, self._program.tables, self._dtype_of(node))(*arguments)
            else:
                value = self._leaf(node, shape)
            values[index] = np.asarray(value, self._dtype_of(node))
        return values

    def _leaf(self, node: Node, shape: tuple[int, ...]) -> Any:
        if node.op == "varied":
            return self._varied[node.detail[0]].flat[node.detail[1]]
        if node.op == "uniform":
            return np.maximum(self._generator.random(shape, self._dtype), np.finfo(self._dtype).eps / 4)
        return self._generator.standard_normal(shape) if node.op == "normal" else node.detail

    def _dtype_of(self, node: Node) -> Any:
        if node.kind == BOOLEAN:
            return bool
        return self._dtype if node.level == PARTICLE and node.kind != DOUBLE else np.float64


def _outputs(graph: StageGraph) -> list[int]:
    return [*graph.writes.values(), *([] if graph.weight is None else [graph.weight])]


def _line_of_fault(graph: StageGraph, values: dict[int, Any], particle: int) -> Line | None:
    """Follows a NaN, or else an infinite log-weight, back through the arguments that hold one too."""

    def value(index: int) -> Any:
        return (
            values[index][..., particle]
            if graph.nodes[index].level == PARTICLE and values[index].ndim
            else values[index]
        )

    is_fault: Any = np.isnan if any(np.isnan(value(index)) for index in _outputs(graph)) else np.isinf
    line, candidates = None, _outputs(graph)[::-1]
    while faulty := [index for index in candidates if is_fault(value(index)).any()]:
        node = graph.nodes[faulty[0]]
        line = (graph.lines.get(faulty[0]) if node.args else None) or line
        candidates = [node.args[1 if value(node.args[0]) else 2]] if node.op == "where" else list(node.args)
    return line
