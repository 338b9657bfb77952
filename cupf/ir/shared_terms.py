"""Takes the terms that all particles share out of a log-weight.

They do not change the particles' relative weights, but a large one would round those away. So an engine adds them
to the likelihood's increment alone, in float64.
"""

import math
from collections import Counter
from typing import NamedTuple

from cupf.ir import arrays
from cupf.ir.graph import PARTICLE, Graph, Node, Tables, needed


class _Term(NamedTuple):
    """How a node enters the log-weight."""

    factor: int  # a hoisted node
    in_product: bool = False
    size: int = 1  # how many values of it are added up


def split_shared(nodes: list[Node], weight: int | None) -> tuple[list[Node], int, int]:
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
    for index in reversed(live):
        if index in terms:
            args = arguments[index] = list(nodes[index].args)
            for place, term in _inner_terms(graph, nodes[index], terms[index]).items():
                if nodes[args[place]].level != PARTICLE:
                    args[place] = take_out(args[place], term)
                # One that is used elsewhere too would be worked out twice, and a number cannot take a wide factor.
                elif uses[args[place]] == 1 and nodes[args[place]].size == term.size:
                    terms[args[place]] = term
    rebuilt: dict[int, int] = {}
    for index in sorted(arguments):
        new = tuple(rebuilt.get(arg, arg) for arg in arguments[index])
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
        arms = {1: (term.factor, graph.literal(0)), 2: (graph.literal(0), term.factor)}
        return {place: term._replace(factor=graph.apply("where", node.args[0], *each)) for place, each in arms.items()}
    if node.op == "where":  # an arm that is -inf or NaN stays so, whatever is added to it
        return {place: term for place in (1, 2) if not math.isfinite(graph.value(node.args[3 - place]) or 0)}
    return {}
