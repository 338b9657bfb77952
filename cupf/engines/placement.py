"""Decides which wide nodes compiled code keeps in an array. Any other is worked out inside the one loop that reads it.

So no value is worked out twice, which would waste time, and would make a draw anew.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from cupf.ir.arrays import from_positions
from cupf.ir.graph import OUTSIDE, Node
from cupf.ir.loops import loop_at, scopes_of

# These are arrays already.
ARRAYS = ("state", "step_input", "step_value", "constant", "numbers", "carried", "result")
_DEEPEST = 64  # nodes that wait on each other in one loop, since it is written by recursion


class _Reader(NamedTuple):
    """A loop of the generated code, and how it gets to a node's values."""

    loop: Hashable
    scope: int
    overwrites: frozenset[int] = frozenset()  # the arrays that are assigned to, by this loop or those beside it
    path: tuple[int, ...] = ()  # the nodes on the way that move values about
    once: bool = True  # whether it reads no value twice

    def through(self, index: int, once: bool = True) -> "_Reader":
        return self._replace(path=(*self.path, index), once=self.once and once)


def stored_nodes(nodes: Sequence[Node], outputs: Sequence[int]) -> set[int]:
    """The outputs are assigned at the end, by one loop for each size, over the state if there is one."""
    stored = {index for index, node in enumerate(nodes) if node.op in ("join", "scan")}
    addressed = (node.args[0] for node in nodes if node.op in ("take", "element"))
    stored |= {index for index in addressed if nodes[index].size > 1 and nodes[index].op not in ARRAYS}
    while more := _place(nodes, outputs, stored) or _too_deep(nodes, stored):
        stored |= more
    return stored


def _too_deep(nodes: Sequence[Node], stored: set[int]) -> set[int]:
    """The nodes at which to cut long chains, such as a Python loop makes."""
    depths, cuts = [0] * len(nodes), set()
    for index, node in enumerate(nodes):
        if node.size > 1 and index not in stored and node.op not in ARRAYS:
            depths[index] = 1 + max((depths[arg] for arg in node.args), default=0)
        if depths[index] == _DEEPEST:
            depths[index] = 0
            cuts.add(index)
    return cuts


def _place(nodes: Sequence[Node], outputs: Sequence[int], stored: set[int]) -> set[int]:
    """Adds to `stored`. Returns the nodes that would read an array out of order while it is being overwritten."""
    scopes, readers, early = scopes_of(nodes), defaultdict[int, set[_Reader]](set), set()
    state = frozenset(index for index, node in enumerate(nodes) if node.op == "state")
    for index in outputs:
        readers[index].add(_Reader(("assign", nodes[index].size), OUTSIDE, state))
    for index in reversed(range(len(nodes))):
        node, own = nodes[index], readers.pop(index, set())
        if node.op == "loop":
            loop = loop_at(nodes, index)
            for carried, first, following in zip(loop.carried, loop.first, loop.following, strict=True):
                readers[first].add(_Reader(carried, scopes[index]))
                readers[following].add(_Reader(("assign", nodes[carried].size), loop.counter, frozenset(loop.carried)))
            continue
        if node.op in ARRAYS:
            early |= {reader.path[0] for reader in own if reader.path and index in reader.overwrites}
            continue
        repeated = len(own) > 1 or any(not reader.once or reader.scope != scopes[index] for reader in own)
        if node.size > 1 and repeated and node.op not in ("gather", "fill"):
            stored.add(index)
        if node.size == 1 or index in stored:
            own = {_Reader(index, scopes[index])}
        for place, arg in enumerate(node.args):
            if nodes[arg].size > 1:
                readers[arg] |= {_passed_on(reader, index, node, place) for reader in own}
    return early


def _passed_on(reader: _Reader, index: int, node: Node, place: int) -> _Reader:
    """To the node's argument at that place."""
    if node.op == "gather":
        return reader.through(index, np.bincount(from_positions(node.detail)).max() == 1)
    if node.op == "matmul":
        _, n, _, p = node.detail
        return reader.through(index, (p, n)[place] == 1)._replace(loop=(reader.loop, place))
    if node.op == "join":
        return reader._replace(loop=(index, place))
    return reader.through(index) if node.op == "reduce" or (node.op, place) == ("take", 0) else reader
