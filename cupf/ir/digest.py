"""Tells whether a model still computes what it did. A pickle holds its class only by name, and a file not at all."""

import hashlib

from cupf.ir.graph import COMMUTATIVE, StageGraph
from cupf.ir.program import Program


def digest_of(program: Program) -> str:
    """Of what a Program computes, its constants included. It is the same in any process."""
    stages = [_outputs(graph) for graph in program.graphs.values()]
    max_dt = None if program.max_dt is None else float(program.max_dt)
    return _hashed(stages, hashlib.sha256(program.tables.tobytes()).hexdigest(), max_dt, program.angles)


def _outputs(graph: StageGraph) -> list:
    """Each node is named by its own content and its arguments' names, so their order and unused ones do not count."""
    names: list[str] = []
    for node in graph.nodes:
        args = [names[arg] for arg in node.args]
        names.append(_hashed(node.op, node.kind, node.detail, sorted(args) if node.op in COMMUTATIVE else args))
    writes = [(position, names[index]) for position, index in sorted(graph.writes.items())]
    return [writes, *(None if index is None else names[index] for index in (graph.weight, graph.observed))]


def _hashed(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
