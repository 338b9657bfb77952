"""Products, factors and inverses of traced matrices. An entry that is exactly 0 or 1 costs nothing."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from cupf.errors import ModelError
from cupf.ir.graph import BOOLEAN
from cupf.symbolic import messages
from cupf.symbolic.context import active
from cupf.symbolic.symbols import INT, Symbol, array_of, literal, operate, rank_of, require_size, symbols_of, wrap


def inner(left: Iterable[Symbol], right: Iterable[Symbol], start: Symbol | None = None) -> Symbol:
    """`start` plus the sum of products. What particles share is added up first."""
    pairs = [(a, b) for a, b in zip(left, right, strict=True) if not (a.is_literal(0) or b.is_literal(0))]
    if len(pairs) > 1 and all(a.node.kind == b.node.kind == BOOLEAN for a, b in pairs):
        raise ModelError(messages.BOOLEAN_ARITHMETIC)
    terms = [literal(0) if start is None else start, *(operate("multiply", a, b) for a, b in pairs)]
    return functools.reduce(functools.partial(operate, "add"), sorted(terms, key=lambda term: term.node.level))


def matmul(a: Any, b: Any) -> Any:
    left, right = symbols_of(a), symbols_of(b)
    if not left.ndim or not right.ndim or left.shape[-1] != right.shape[-min(2, right.ndim)]:
        raise ModelError(f"Shapes {left.shape} and {right.shape} do not fit a matrix product. For a number, write *.")
    rows = np.atleast_2d(left)[..., :, None, :]
    columns = (right[None] if right.ndim == 1 else right.swapaxes(-1, -2))[..., None, :, :]
    rows, columns = np.broadcast_arrays(rows, columns)
    shape = rows.shape[:-1]
    require_size(*shape)
    rank = max(rank_of(left.flat), rank_of(right.flat), INT)
    entries = [inner(rows[index], columns[index]).ranked(rank) for index in np.ndindex(shape)]
    return wrap(array_of(entries, shape[:-2] + shape[-2:-1] * (left.ndim > 1) + shape[-1:] * (right.ndim > 1)))


def dot(a: Any, b: Any) -> Any:
    left, right = symbols_of(a), symbols_of(b)
    if right.ndim > 2:
        raise ModelError(messages.UNSUPPORTED.format(name="np.dot of more than two axes"))
    return matmul(left, right) if left.ndim and right.ndim else wrap(left) * wrap(right)


def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    values = symbols_of(x)
    along = {"axis": axis, "keepdims": keepdims}
    if ord not in (None, "fro") and (values.ndim > 1 if axis is None else np.ndim(axis)):
        raise ModelError(messages.UNSUPPORTED.format(name=f"The matrix norm of order {ord}"))
    if ord in (None, "fro", 2):
        return np.sqrt(np.sum(np.square(wrap(values)), **along))
    sizes = abs(wrap(values))
    if math.isinf(ord):
        return (np.max if ord > 0 else np.min)(sizes, **along)
    return np.sum(sizes**ord, **along) ** (1 / ord) if ord else np.sum(sizes != 0, **along)


def cholesky(a: Any, *, upper: bool = False) -> Any:
    matrix = square(a)
    lower = np.tri(len(matrix), dtype=bool)
    factor = _by_blocks("cholesky", np.where(lower, matrix.T if upper else matrix, symbols_of(0)))
    factor = np.where(lower, factor, symbols_of(0))
    return wrap(factor.T if upper else factor)


def inv(a: Any) -> Any:
    return wrap(_by_blocks("inverse", square(a)))


def solve(a: Any, b: Any) -> Any:
    """By the inverse, which is mostly the same for all particles."""
    return matmul(inv(a), b)


def square(a: Any) -> np.ndarray:
    matrix = symbols_of(a)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise ModelError(f"One square matrix is needed here, but this has shape {matrix.shape}.")
    return matrix


def _by_blocks(op: str, matrix: np.ndarray) -> np.ndarray:
    graph, result = active(), np.full(matrix.shape, symbols_of(0))
    for block in _blocks(matrix):
        part = np.ix_(block, block)
        if len(block) == 1:
            (entry,) = matrix[part].flat
            entries = [operate("sqrt", entry) if op == "cholesky" else 1 / entry]
        else:
            indices = graph.apply_to_matrix(op, [entry.index for entry in matrix[part].flat])
            entries = [Symbol(graph, index) for index in indices]
        result[part] = array_of(entries, (len(block), len(block)))
    return result


def _blocks(matrix: np.ndarray) -> list[np.ndarray]:
    """The groups of indices between which all entries are 0."""
    labels = np.arange(len(matrix))
    for (row, column), entry in np.ndenumerate(matrix):
        if labels[row] != labels[column] and not entry.is_literal(0):
            labels[labels == labels[row]] = labels[column]
    return [np.flatnonzero(labels == label) for label in np.unique(labels)]
