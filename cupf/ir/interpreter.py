"""Evaluates nodes with NumPy. The host uses it for hoisted values, and the NumPy engine for all."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cupf.ir import numpy_operations
from cupf.ir.arrays import from_positions
from cupf.ir.graph import BOOLEAN, Graph, Node, pruned
from cupf.ir.loops import last_uses
from cupf.ir.operations import MATRIX_OPERATIONS, OPERATIONS


def function_of(node: Node, tables: np.ndarray, dtype: Any) -> Callable[..., Any]:
    """The NumPy function of a node that is no leaf, sampler or loop. `dtype` is that of its result.

    A number has at most two axes: filters, and then particles or steps. A wide value has its own before both.
    """
    function = _function_of(node, tables, dtype)
    if node.size > 1 and node.op in ("fill", "where"):  # which may hand back a number
        return lambda *args: widened(function(*args), node.size)
    return function


def widened(value: Any, size: int) -> np.ndarray:
    return value if value.ndim == 3 else np.broadcast_to(value, (size, *np.broadcast_shapes((1, 1), value.shape)))


def _function_of(node: Node, tables: np.ndarray, dtype: Any) -> Callable[..., Any]:
    if node.op in ("convert", "fill"):
        return lambda value: value.astype(dtype, copy=False)
    if node.op in ("element", "result"):
        return lambda values: values[node.detail]
    if node.op in ("look_up", "take"):
        start, axes = node.detail
        start = from_positions(start)[:, None, None] if isinstance(start, bytes) else np.intp(start)
        given = (tables,) * (node.op == "look_up")
        return lambda *args: _look_up(start, axes, *given, *args).astype(dtype, copy=False)
    if node.op == "gather":
        positions = from_positions(node.detail)
        return lambda values: values[positions]
    if node.op in ("reduce", "scan"):
        op, length = node.detail
        return functools.partial(numpy_operations.fold, OPERATIONS[op].function, length, node.op == "scan")
    if node.op == "matmul":
        return functools.partial(numpy_operations.matmul, node.detail)
    if node.op == "join":
        return numpy_operations.join
    return (MATRIX_OPERATIONS.get(node.op) or OPERATIONS[node.op]).function


def _look_up(start: Any, axes: Any, source: np.ndarray, *indices: Any) -> Any:
    return numpy_operations.look_up(source, start, axes, indices)


def known_value(node: Node, tables: np.ndarray) -> Any:
    """In float64, of a "literal", a "number" or "numbers"; None for any other node."""
    if node.op == "numbers":
        return tables[node.detail : node.detail + node.size, None, None]
    return np.float64(node.detail) if node.op in ("literal", "number") else None


def as_leaf(rows: np.ndarray) -> np.ndarray:
    """A new float64 array, from one of (filters, steps) or of (filters, steps, values)."""
    return np.array(
        rows if rows.ndim == 2 else np.moveaxis(rows, 2, 0), np.float64, order="K" if rows.ndim == 2 else "C"
    )


def columns_of(table: np.ndarray, first: int, size: int) -> np.ndarray:
    """As a leaf, from a table with a row for each filter."""
    return as_leaf(table[:, first, None] if size == 1 else table[:, None, first : first + size])


@np.errstate(all="ignore")
def run_hoisted(
    nodes: Sequence[Node], outputs: Sequence[int], leaf: Callable[[Node], Any], tables: np.ndarray
) -> list[Any]:
    """The outputs of nodes that particles share, in float64."""
    values: list[Any] = []
    for node, freed in zip(nodes, last_uses(nodes, outputs), strict=True):
        if node.args:
            value = function_of(node, tables, bool if node.kind == BOOLEAN else np.float64)(
                *[values[arg] for arg in node.args]
            )
        elif (value := known_value(node, tables)) is None:
            value = leaf(node)
        if node.kind == BOOLEAN:
            value = value.astype(bool, copy=False)
            if value.all() or not value.any():  # mostly nothing is missing, and then nothing is done for each step
                value = value.all() if node.size == 1 else widened(value.all(), node.size)
        values.append(value)
        for index in freed:
            values[index] = None
    return [values[index] for index in outputs]


def value_of(graph: Graph, index: int, leaf: Callable[[Node], Any] = lambda node: np.float64(np.nan)) -> Any:
    """That of one hoisted node of a graph that is still being recorded. A number has no axes."""
    nodes, places = pruned(graph.nodes, [index])
    return np.squeeze(run_hoisted(nodes, [places[index]], leaf, graph.tables.joined())[0])
