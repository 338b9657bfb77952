"""A traced model: flat lists of scalar operations, which NumPy evaluates or which are written as C.

A Program does not depend on the dtype. In each list, a node's arguments are the indices of earlier nodes.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cupf.ir.graph import BOOLEAN, Node
from cupf.ir.operations import MATRIX_OPERATIONS, OPERATIONS, look_up
from cupf.layout import Layout


class Feed(NamedTuple):
    """One float64 that a stage reads anew at each step or substep."""

    kind: str  # "t", "dt", "y", "input", or "first": 1 at the filter's first step, else 0
    name: Any = None  # of the input
    position: int = 0  # in the flat row of the input, or of the observation as `Signature.observed` lays it out


@dataclass(frozen=True, eq=False)
class Stage:
    """Maps a particle's state to its new state, and to a log-weight to add.

    `setup` runs once a step, in float64, on "feed" and "slot" leaves; a slot is one of the Program's constants.
    `body` runs for each particle. Its leaves are "state", "normal", "uniform", "slot" and "row".
    """

    feeds: tuple[Feed, ...]
    setup: tuple[Node, ...]
    row: tuple[tuple[int, str], ...]  # nodes of `setup` that particles read, and as what kind
    body: tuple[Node, ...]
    writes: tuple[tuple[int, int], ...]  # positions in the state, and the nodes of `body` that they take
    weight: int | None  # a node of `body`
    observes: bool  # whether `row` starts with: is any of y present?
    n_normals: int
    n_uniforms: int
    has_samplers: bool

    @property
    def size(self) -> int:
        """Operations for each particle."""
        return sum(len(node.args) if node.op in MATRIX_OPERATIONS else bool(node.args) for node in self.body)


@dataclass(frozen=True, eq=False)
class Program:
    layout: Layout  # of the model's state
    n_states: int  # all values that a particle holds: the model's, then any appended
    observed: Layout | None
    stages: dict[str, Stage]  # "initial", "renew", "transition", "observation"
    recipe: tuple[Node, ...]  # all that depends on attributes alone; its leaves are "constant" and "varied"
    slots: tuple[int, ...]  # the nodes of `recipe` that the stages read
    n_narrow: int  # how many of those, at the front, particles read in the filter's dtype
    tables: np.ndarray  # the arrays that traced values index, end to end
    summarised: range  # the positions in the state that are features
    angles: tuple[int, ...]
    max_dt: float | None
    reads_dt: bool
    inputs_read: frozenset[Any]

    @functools.cached_property
    def features(self) -> tuple[tuple[str | None, int], ...]:
        """A function, if any, and a position: the values in order, angles as cosines, and then the angles' sines."""
        values = [("cos" if position in self.angles else None, position) for position in self.summarised]
        return (*values, *(("sin", position) for position in self.angles))

    @property
    def n_features(self) -> int:
        return len(self.features)

    def constants(self, varied: dict[str, np.ndarray]) -> np.ndarray:
        """(B, N) float64, or (1, N) with nothing varied. `varied[name]` is (B, *shape)."""
        flat = {name: np.reshape(values, (len(values), -1)) for name, values in varied.items()}

        def leaf(node: Node) -> Any:
            name, position = node.detail
            return np.array(flat[name][:, position], np.float64)

        constants = np.empty((max(map(len, flat.values()), default=1), len(self.slots)))
        for slot, value in enumerate(run_hoisted(self.recipe, self.slots, leaf, self.tables)):
            constants[:, slot] = value
        return constants


def function_of(node: Node, tables: np.ndarray, dtype: Any) -> Callable[..., Any]:
    """The NumPy function of a node that is no leaf and no sampler. `dtype` is that of its result."""
    if node.op == "convert":
        return lambda value: value.astype(dtype, copy=False)
    if node.op == "element":
        return lambda matrix: matrix[node.detail]
    if node.op == "look_up":
        start, axes = node.detail
        return lambda *indices: look_up(tables, start, axes, indices).astype(dtype, copy=False)
    return (MATRIX_OPERATIONS.get(node.op) or OPERATIONS[node.op]).function


def last_uses(nodes: Sequence[Node], kept: Sequence[int]) -> list[list[int]]:
    """For each node, those whose values are not needed after it."""
    last = {arg: index for index, node in enumerate(nodes) for arg in node.args}
    for index in kept:
        last.pop(index, None)
    freed: list[list[int]] = [[] for _ in nodes]
    for arg, index in last.items():
        freed[index].append(arg)
    return freed


@np.errstate(all="ignore")
def run_hoisted(
    nodes: Sequence[Node], outputs: Sequence[int], leaf: Callable[[Node], Any], tables: np.ndarray
) -> list[Any]:
    """The outputs of nodes that particles share, in float64."""
    values: list[Any] = []
    for node, freed in zip(nodes, last_uses(nodes, outputs), strict=True):
        if node.args:
            value = function_of(node, tables, np.float64)(*[values[arg] for arg in node.args])
        else:
            value = np.float64(node.detail) if node.op in ("literal", "constant") else leaf(node)
        if node.kind == BOOLEAN:
            value = value.astype(bool, copy=False)
            if value.all() or not value.any():  # mostly nothing is missing, and then nothing is done for each step
                value = value.all()
        values.append(value)
        for index in freed:
            values[index] = None
    return [values[index] for index in outputs]
