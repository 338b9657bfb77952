"""Loops, in a flat list of nodes. A node lies in the innermost loop whose round it depends on.

- "counter": the round's number. Its detail is the number of rounds, and its argument any enclosing loop's counter.
- "carried": a value at the start of a round. Its arguments are the counter and the value before the loop.
- "loop": its arguments are the counter, the carried nodes, and what each becomes. If its detail is True, the first of
  them is a boolean that ends the loop for a particle.
- "result": a carried value after the loop. Its detail says which.
"""

from collections.abc import Sequence
from typing import NamedTuple

from cupf.ir.graph import OUTSIDE, Node, scope_of


class Loop(NamedTuple):
    counter: int
    rounds: int
    carried: tuple[int, ...]
    first: tuple[int, ...]  # their values before the loop
    following: tuple[int, ...]  # and after a round
    stops: bool


def loop_at(nodes: Sequence[Node], index: int) -> Loop:
    counter, *rest = nodes[index].args
    carried, following = tuple(rest[: len(rest) // 2]), tuple(rest[len(rest) // 2 :])
    first = tuple(nodes[each].args[1] for each in carried)
    return Loop(counter, nodes[counter].detail, carried, first, following, nodes[index].detail)


def scopes_of(nodes: Sequence[Node]) -> list[int]:
    """For each node, the counter of the loop that it lies in, or OUTSIDE."""
    scopes: list[int] = []
    for node in nodes:
        scopes.append(scope_of(node, nodes, scopes))
    return scopes


def bodies_of(nodes: Sequence[Node]) -> dict[int, list[int]]:
    """What to work out in each scope, in order. A loop sets its own counter and carried values."""
    bodies: dict[int, list[int]] = {OUTSIDE: []}
    for index, scope in enumerate(scopes_of(nodes)):
        bodies.setdefault(scope, []).extend(() if nodes[index].op in ("counter", "carried") else (index,))
    return bodies


def read_by_loop(nodes: Sequence[Node], index: int) -> list[int]:
    """The nodes outside a loop that its rounds need."""
    scopes, loop = scopes_of(nodes[: index + 1]), loop_at(nodes, index)
    inside = (nodes[each] for each in range(loop.counter + 1, index) if scopes[each] >= loop.counter)
    read = {arg for node in inside for arg in node.args}.union(loop.following)
    return sorted(arg for arg in read if scopes[arg] < loop.counter)


def repeats_of(nodes: Sequence[Node]) -> list[int]:
    """The most times that each node is worked out."""
    repeats: list[int] = []
    for node, scope in zip(nodes, scopes_of(nodes), strict=True):
        if node.op == "counter":
            repeats.append(node.detail * (repeats[node.args[0]] if node.args else 1))
        else:
            repeats.append(1 if scope == OUTSIDE else repeats[scope])
    return repeats


def last_uses(nodes: Sequence[Node], kept: Sequence[int]) -> list[list[int]]:
    """For each node, those whose values are not needed after it. What a loop reads from outside lasts to its end."""
    loops = {node.args[0]: index for index, node in enumerate(nodes) if node.op == "loop"}
    last = {arg: index for index, node in enumerate(nodes) for arg in node.args}
    scopes = scopes_of(nodes) if loops else []
    for index, node in enumerate(nodes if loops else ()):
        for arg in node.args:
            user = index
            while scopes[user] > scopes[arg]:
                user = loops[scopes[user]]
            last[arg] = max(last[arg], user)
    for index in kept:
        last.pop(index, None)
    freed: list[list[int]] = [[] for _ in nodes]
    for arg, index in last.items():
        freed[index].append(arg)
    return freed
