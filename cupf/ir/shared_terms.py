"""Takes the terms that all particles share out of a log-weight.

They do not change the particles' relative weights, but a large one would round those away. So an engine adds them
to the likelihood's increment alone, in float64.
"""

import functools
import math
from collections import Counter
from typing import NamedTuple

import numpy as np

from cupf.ir import arrays
from cupf.ir.graph import BOOLEAN, PARTICLE, REAL, Graph, Node, Tables, needed
from cupf.ir.operations import OPERATIONS


class _Term(NamedTuple):
    """How a node enters the log-weight."""

    factor: int  # a hoisted node
    in_product: bool = False
    size: int = 1  # how many values of it are added up


def split_shared(nodes: list[Node], weight: int | None, tables: np.ndarray) -> tuple[list[Node], int, int]:
    """A longer list of nodes, and in it the two that add up to `weight`: the shared one, and the particle's own.

    A shared term that is not finite stays with the particles, so that they fail or show the NaN.
    """
    graph = Graph(Tables())
    graph.nodes = list(nodes)
    shared = zero = graph.literal(0)

    def take_out(index: int, term: _Term) -> int:
        nonlocal shared
        if graph.is_literal(index, 0):
            return index
        value = graph.apply("multiply", term.factor, index)
        finite = graph.apply("less", graph.apply("absolute", value), graph.literal(math.inf))
        value = graph.apply("where", finite, value, zero)
        shared = graph.apply("add", shared, value if term.size == 1 else arrays.fold(graph, "add", value, 1, term.size))
        return graph.apply("where", finite, zero, index)

    if weight is None or nodes[weight].level != PARTICLE:
        own = zero if weight is None else take_out(weight, _Term(graph.literal(1)))
        return graph.nodes, shared, own

    live = needed(nodes, [weight])
    uses = Counter(arg for index in live for arg in nodes[index].args)
    terms, arguments = {weight: _Term(graph.literal(1))}, {}
    masks, mixed = _shared_values(nodes, live, tables), {}
    for index in reversed(live):
        if index in terms:
            args = arguments[index] = list(nodes[index].args)
            for place, term in _inner_terms(graph, nodes[index], terms[index]).items():
                if nodes[index].op == "reduce" and args[place] in masks:  # only some of its values are shared
                    mask = _as_node(graph, masks[args[place]])
                    within, term = _arms(graph, mask, term)
                    mixed[index] = mask, take_out(_hoisted_copy(graph, args[place], masks), within)
                if nodes[args[place]].level != PARTICLE:
                    args[place] = take_out(args[place], term)
                # One that is used elsewhere too would be worked out twice, and a number cannot take a wide factor.
                elif uses[args[place]] == 1 and nodes[args[place]].size == term.size:
                    terms[args[place]] = term
    rebuilt: dict[int, int] = {}
    for index in sorted(arguments):
        new = tuple(rebuilt.get(arg, arg) for arg in arguments[index])
        if index in mixed:
            new = (graph.apply("where", *mixed[index], *new),)
        if new != nodes[index].args and nodes[index].op == "reduce":
            rebuilt[index] = arrays.fold(graph, "add", new[0], 1, nodes[index].detail[1])
        elif new != nodes[index].args:
            rebuilt[index] = graph.apply(nodes[index].op, *new)
    return graph.nodes, shared, rebuilt.get(weight, weight)


def _inner_terms(graph: Graph, node: Node, term: _Term) -> dict[int, _Term]:
    """The places of the arguments in which a node is linear, and how each enters the log-weight."""
    hoisted = [graph.nodes[arg].level != PARTICLE for arg in node.args]

    def times(op: str, *others: int) -> _Term:
        return _Term(graph.apply(op, term.factor, *others), term.in_product or bool(others), term.size)

    if node.op == "add":
        return {0: term, 1: term}
    if node.op == "reduce" and node.detail[0] == "add" and node.size == 1:
        return {0: term._replace(size=node.detail[1])}
    if node.op == "negative":
        return {0: times("negative")}
    if node.op == "subtract" and not term.in_product:  # in rate * (y - x), the difference is small and y is not
        return {0: term, 1: times("negative")}
    if node.op in ("multiply", "divide") and hoisted[1]:
        return {0: times(node.op, node.args[1])}
    if node.op == "multiply" and hoisted[0]:
        return {1: times(node.op, node.args[0])}
    if node.op == "where" and hoisted[0]:
        return dict(enumerate(_arms(graph, node.args[0], term), 1))
    if node.op == "where":  # an arm that is -inf or NaN stays so, whatever is added to it
        return {place: term for place in (1, 2) if not math.isfinite(graph.value(node.args[3 - place]) or 0)}
    return {}


def _arms(graph: Graph, condition: int, term: _Term) -> list[_Term]:
    """How the two arms of a `where` enter."""
    factors = (term.factor, graph.literal(0)), (graph.literal(0), term.factor)
    return [term._replace(factor=graph.apply("where", condition, *each)) for each in factors]


def _shared_values(nodes: list[Node], live: list[int], tables: np.ndarray) -> dict[int, np.ndarray]:
    """For the particle's nodes that have any, which values are the same for all particles, as in `[1, 0] * x`."""
    masks: dict[int, np.ndarray] = {}
    zeros: dict[int, np.ndarray] = {}  # which values of a hoisted node are known to be 0

    def spread(found: dict[int, np.ndarray], index: int, otherwise: bool) -> np.ndarray:
        return found[index] if index in found else np.broadcast_to(otherwise, nodes[index].size)

    for index in live if any(nodes[index].op == "reduce" for index in live) else ():
        node = nodes[index]
        if node.op == "numbers":
            zeros[index] = tables[node.detail : node.detail + node.size] == 0
        elif node.op == "literal":
            zeros[index] = np.array([node.detail == 0])
        elif node.level != PARTICLE and node.op in (*arrays.MOVES, "convert"):
            zeros[index] = _holds_of_all(node, [spread(zeros, arg, False) for arg in node.args])
        elif node.level == PARTICLE and (node.op in OPERATIONS or node.op in (*arrays.MOVES, "reduce")):
            mask = _holds_of_all(node, [spread(masks, arg, nodes[arg].level != PARTICLE) for arg in node.args])
            if node.op == "multiply_nonzero":
                mask = mask | spread(zeros, node.args[0], False)
            for factor, other in (node.args, node.args[::-1]) if node.op == "multiply" else ():
                if arrays.origin_of(nodes, other).op == "state":  # a NaN there shows anyway
                    mask = mask | spread(zeros, factor, False)
            if mask.any():
                masks[index] = mask
    return masks


def _holds_of_all(node: Node, given: list[np.ndarray]) -> np.ndarray:
    """For each of the node's values, whether something holds of all that it is made of."""
    if node.op == "join":
        return np.concatenate(given)
    if node.op == "gather":
        return given[0][arrays.from_positions(node.detail)]
    if node.op == "element":
        return given[0][node.detail : node.detail + 1] if len(given[0]) > 1 else given[0]
    if node.op == "reduce":
        return np.asarray(given[0].reshape(node.size, -1).all(axis=1))
    return functools.reduce(np.logical_and, given, np.ones(node.size, bool))


def _hoisted_copy(graph: Graph, index: int, masks: dict[int, np.ndarray]) -> int:
    """A hoisted node that equals this one where its mask holds. It takes 0 for what differs between particles."""
    copies: dict[int, int] = {}
    for own in needed(graph.nodes, [index]):
        node = graph.nodes[own]
        kind = BOOLEAN if node.kind == BOOLEAN else REAL
        if own in masks:
            copies[own] = graph.combine(node.op, tuple(copies[arg] for arg in node.args), kind, node.detail, node.size)
        else:
            copies[own] = arrays.fill(graph, graph.literal(0, kind), node.size) if node.level == PARTICLE else own
    return copies[index]


def _as_node(graph: Graph, mask: np.ndarray) -> int:
    """The tables are complete by now, so it chooses between two literals."""
    return arrays.gather(graph, arrays.join(graph, [graph.literal(each, BOOLEAN) for each in (0, 1)]), mask.astype(int))
