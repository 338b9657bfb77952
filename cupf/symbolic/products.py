"""Matrix products. An entry that is exactly 0 drops its term, so a sparse matrix costs only its other entries."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from cupf.errors import ModelError
from cupf.ir import arrays
from cupf.ir.graph import BOOLEAN, REAL
from cupf.symbolic import messages
from cupf.symbolic.arrays import array_of, numbers_or_symbols, of_numbers, symbols_of, wrap
from cupf.symbolic.context import active
from cupf.symbolic.symbols import INT, RANKS, Symbol, convert, literal, operate, rank_of, require_size
from cupf.symbolic.wide import fold, pack, places_of, unpack

MAX_PRODUCTS = 2**24


def is_unrolled(n: int, m: int, p: int = 1) -> bool:
    """Whether a product of an n by m and an m by p matrix is written out. A GPU holds such a one in registers."""
    small = max(n, m, p) <= 2 * arrays.WIDE and n * m * p <= (2 * arrays.WIDE) ** 2
    return small or max(n, m, p) < arrays.WIDE or not n * m * p


def inner(left: Iterable[Symbol], right: Iterable[Symbol], start: Symbol | None = None) -> Symbol:
    """`start` plus the sum of products. What particles share is added up first."""
    pairs = [(a, b) for a, b in zip(left, right, strict=True) if not (a.is_literal(0) or b.is_literal(0))]
    if len(pairs) > 1 and all(a.kind == b.kind == BOOLEAN for a, b in pairs):
        raise ModelError(messages.BOOLEAN_ARITHMETIC)
    terms = [literal(0) if start is None else start, *(operate("multiply", a, b) for a, b in pairs)]
    return functools.reduce(functools.partial(operate, "add"), sorted(terms, key=lambda term: term.node.level))


def matmul(a: Any, b: Any) -> Any:
    left, right = numbers_or_symbols(a), numbers_or_symbols(b)
    if not left.ndim or not right.ndim or left.shape[-1] != right.shape[-min(2, right.ndim)]:
        raise ModelError(f"Shapes {left.shape} and {right.shape} do not fit a matrix product. For a number, write *.")
    rows, columns = np.atleast_2d(left), right[None] if right.ndim == 1 else right.swapaxes(-1, -2)
    stack, (n, m), p = np.broadcast_shapes(rows.shape[:-2], columns.shape[:-2]), rows.shape[-2:], columns.shape[-2]
    require_size(*stack, n, p)
    shape = stack + (n,) * (left.ndim > 1) + (p,) * (right.ndim > 1)
    if not is_unrolled(math.prod(stack) * n, m, p):
        return wrap(unpack(_wide_product(rows, columns, stack), shape))
    rows, columns = symbols_of(rows), symbols_of(columns)
    rank = max(rank_of(rows.flat), rank_of(columns.flat), INT)
    rows, columns = np.broadcast_arrays(rows[..., :, None, :], columns[..., None, :, :])
    return wrap(array_of([inner(rows[at], columns[at]).ranked(rank) for at in np.ndindex(rows.shape[:-1])], shape))


def dot(a: Any, b: Any) -> Any:
    left, right = numbers_or_symbols(a), numbers_or_symbols(b)
    if right.ndim > 2:
        raise ModelError(messages.UNSUPPORTED.format(name="np.dot of more than two axes"))
    return matmul(left, right) if left.ndim and right.ndim else wrap(symbols_of(left)) * wrap(symbols_of(right))


def zeros_in(matrix: np.ndarray) -> np.ndarray:
    """Where an array of numbers or of Symbols is known to be 0."""
    if matrix.dtype != object:
        return matrix == 0
    graph, (sources, positions), zeros = active(), places_of(matrix), np.zeros(matrix.shape, bool)
    for source in set(sources.ravel().tolist()):
        node = graph.nodes[source]
        if node.op == "numbers":
            zeros[sources == source] = graph.tables.read(node.detail, node.size)[positions[sources == source]] == 0
        elif graph.is_literal(source, 0):
            zeros[sources == source] = True
    return zeros


def _wide_product(rows: np.ndarray, columns: np.ndarray, stack: tuple[int, ...]) -> Symbol:
    """Of the left matrix's rows and the right one's columns, each along the last axis."""
    graph, (n, m), p, count = active(), rows.shape[-2:], columns.shape[-2], math.prod(stack)
    if (products := count * n * m * p) > MAX_PRODUCTS:
        raise ModelError(messages.TOO_MANY_PRODUCTS.format(size=products, limit=MAX_PRODUCTS))
    left, right = (pack(each) if each.dtype == object else each for each in (rows, columns))
    kinds = [
        each.kind if isinstance(each, Symbol) else BOOLEAN if each.dtype == bool else REAL for each in (left, right)
    ]
    if m > 1 and kinds == [BOOLEAN, BOOLEAN]:
        raise ModelError(messages.BOOLEAN_ARITHMETIC)
    rank = max(INT, *(each.rank if isinstance(each, Symbol) else RANKS[each.dtype.kind] for each in (left, right)))
    # Where each of a result's terms finds its factors: (stack, n, 1, m) and (stack, 1, p, m).
    at_left = _stacked(rows.shape, stack).reshape(count, n, 1, m)
    at_right = _stacked(columns.shape, stack).reshape(count, 1, p, m)
    left_zeros, right_zeros = zeros_in(rows).ravel(), zeros_in(columns).ravel()
    if left_zeros.any() and left_zeros.mean() >= right_zeros.mean():
        return _sparse_product(left, at_left, left_zeros, right, at_right).ranked(rank)
    if right_zeros.any():
        return _sparse_product(right, at_right, right_zeros, left, at_left).ranked(rank)
    factors = (left, np.moveaxis(at_left, 3, 1)), (right, np.moveaxis(at_right, 3, 1))
    args = tuple(arrays.fill(graph, _gathered(*factor).index, factor[1].size) for factor in factors)
    return Symbol(graph, graph.combine("matmul", args, REAL, (count, n, m, p), size=count * n * p), rank)


def _sparse_product(sparse: Any, at: np.ndarray, zeros: np.ndarray, other: Any, at_other: np.ndarray) -> Symbol:
    """Each result takes as many terms as the fullest of its group needs, and any zeros among them drop out."""
    counts = np.maximum((~zeros[at]).sum(axis=-1), 1)
    length = int(counts.max())
    fuller = counts > length // 8
    if fuller.mean() < 1 / 4:  # as in a Leslie matrix: a few rows would set the cost of all
        at, at_other = np.broadcast_arrays(at, at_other)
        fuller, graph = np.broadcast_to(fuller, at.shape[:-1]), active()
        parts = [
            arrays.fill(graph, _sparse_product(sparse, at[some], zeros, other, at_other[some]).index, int(some.sum()))
            for some in (~fuller, fuller)
        ]
        order = np.argsort(fuller.ravel(), kind="stable")
        return Symbol(graph, arrays.gather(graph, arrays.join(graph, parts), np.argsort(order)))
    if 2 * length < at.shape[-1]:
        terms = np.argsort(zeros[at], axis=-1, kind="stable")[..., :length]
        at, at_other = (np.take_along_axis(each, terms, axis=-1) for each in (at, at_other))
    op, (at, at_other) = "multiply_nonzero" if zeros[at].any() else "multiply", np.broadcast_arrays(at, at_other)
    products = operate(op, _gathered(sparse, at), _gathered(other, at_other))
    return fold("add", products, at.size // at.shape[-1], at.shape[-1])


def _stacked(shape: tuple[int, ...], stack: tuple[int, ...]) -> np.ndarray:
    return np.broadcast_to(np.arange(math.prod(shape), dtype=np.int32).reshape(shape), stack + shape[-2:])


def _gathered(factor: Symbol | np.ndarray, positions: np.ndarray) -> Symbol:
    """Plain numbers are put in order now, so that particles need no table of positions for them."""
    if isinstance(factor, Symbol):
        return Symbol(factor.graph, arrays.gather(factor.graph, convert(factor, REAL).index, positions))
    return of_numbers(factor.ravel()[positions].astype(np.float64, copy=False))
