"""Evaluates nodes with NumPy. The host uses it for hoisted values, and the NumPy engine for all."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cupf.ir.graph import BOOLEAN, Node
from cupf.ir.numpy_operations import look_up
from cupf.ir.operations import MATRIX_OPERATIONS, OPERATIONS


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
            value = np.float64(node.detail) if node.op in ("literal", "number") else leaf(node)
        if node.kind == BOOLEAN:
            value = value.astype(bool, copy=False)
            if value.all() or not value.any():  # mostly nothing is missing, and then nothing is done for each step
                value = value.all()
        values.append(value)
        for index in freed:
            values[index] = None
    return [values[index] for index in outputs]
