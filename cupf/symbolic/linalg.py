"""Norms, factors and inverses of traced matrices. An entry that is exactly 0 or 1 costs nothing."""

import math
from typing import Any

import numpy as np

from cupf.errors import ModelError
from cupf.symbolic import messages
from cupf.symbolic.arrays import array_of, symbols_of, wrap
from cupf.symbolic.context import active
from cupf.symbolic.products import is_unrolled, matmul, zeros_in
from cupf.symbolic.symbols import Symbol, is_traced, operate
from cupf.symbolic.wide import each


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
    if not is_traced(a) and np.ndim(a) == 2 and not is_unrolled(*np.shape(a)):
        return matmul(np.linalg.inv(a), b)
    return matmul(inv(a), b)


def square(a: Any) -> np.ndarray:
    matrix = symbols_of(a)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise ModelError(f"One square matrix is needed here, but this has shape {matrix.shape}.")
    return matrix


def is_wide_diagonal(matrix: np.ndarray) -> bool:
    """Of a square one, of numbers or of Symbols."""
    return not is_unrolled(*matrix.shape) and bool((zeros_in(matrix) | np.eye(len(matrix), dtype=bool)).all())


def _by_blocks(op: str, matrix: np.ndarray) -> np.ndarray:
    def of_one(entry: Symbol) -> Symbol:
        return operate("sqrt", entry) if op == "cholesky" else 1 / entry

    graph, result = active(), np.full(matrix.shape, symbols_of(0))
    if is_wide_diagonal(matrix):
        result[np.diag_indices(len(matrix))] = each(of_one, np.diagonal(matrix))
        return result
    for block in _blocks(matrix):
        part = np.ix_(block, block)
        if len(block) == 1:
            entries = [of_one(matrix[part].item())]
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
