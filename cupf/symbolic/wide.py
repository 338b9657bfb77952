"""Records an operation on a wide array once, and not once for each element.

The array itself stays a NumPy array of Symbols, so NumPy still does its views, slices and assignments. Before an
operation it is packed into one wide node, and afterwards the result is unpacked into Elements.
"""

import contextlib
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from cupf.ir import arrays
from cupf.ir.graph import BOOLEAN, FILTER, PARTICLE, REAL
from cupf.layout import Shape
from cupf.symbolic.arrays import array_of, elements_of, promoted, symbols_of, typed
from cupf.symbolic.context import active
from cupf.symbolic.symbols import BOOL, FLOAT, Symbol, Traced, convert, lift, rank_of, require_size

_SOURCE, _POSITION = operator.attrgetter("source"), operator.attrgetter("position")


def places_of(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each of the Symbols, the node that holds it, and its position there."""
    flat = values.view(np.ndarray).ravel()
    sources, positions = (np.fromiter(map(read, flat), np.intp, flat.size) for read in (_SOURCE, _POSITION))
    return sources.reshape(values.shape), positions.reshape(values.shape)


def sources_of(values: np.ndarray) -> set[int]:
    return set(map(_SOURCE, values.flat))


def goes_wide(shape: Shape, operands: Iterable[np.ndarray]) -> bool:
    """Whether to record one operation of that shape. An array that was built number by number stays so, if short."""
    if not arrays.is_wide(*shape) or active().width > 1:
        return False
    if math.prod(shape) > arrays.WIDE**2:
        return True
    nodes, scattered = active().nodes, False
    for operand in operands:
        sources = sources_of(operand)
        if arrays.is_wide(*operand.shape) and 2 * len(sources) > operand.size:
            scattered = True
        elif any(nodes[source].size > 1 and nodes[source].level != FILTER for source in sources):
            return True
    return not scattered


def pack(values: np.ndarray, shape: Shape | None = None) -> Symbol:
    """One Symbol for an array of them, flat, and broadcast to any `shape`. It is a number if they are all the same."""
    graph, (sources, positions) = active(), map(np.ravel, places_of(values))
    order, runs = np.arange(values.size), np.flatnonzero(np.diff(sources)) + 1
    if len(runs) > 2 * len(set(sources[[0, *runs]].tolist())):  # the sources take turns, as in a stack on the last axis
        order = np.argsort(sources, kind="stable")
        runs = np.flatnonzero(np.diff(sources[order])) + 1
    parts = [(arrays.gather(graph, int(sources[run[0]]), positions[run]), len(run)) for run in np.split(order, runs)]
    index = parts[0][0] if len(parts) == 1 else arrays.join(graph, [arrays.fill(graph, *part) for part in parts])
    places = np.broadcast_to(np.argsort(order).reshape(values.shape), values.shape if shape is None else shape)
    return Symbol(graph, arrays.gather(graph, index, places), rank_of(values.flat))


def pack_whole(values: np.ndarray) -> Symbol:
    """As `pack`, but always of the array's size."""
    packed = pack(values)
    return Symbol(packed.graph, arrays.fill(packed.graph, packed.index, values.size), packed.rank)


def unpack(whole: Symbol, shape: Shape) -> Traced:
    return typed(array_of(elements_of(whole, math.prod(shape)), shape))


@contextlib.contextmanager
def packed(shape: Shape, operands: Iterable[np.ndarray]) -> Iterator[list[Symbol]]:
    """One Symbol for each operand. Within it, a draw is one for each element of the shape."""
    symbols, trace = [pack(operand, shape) for operand in operands], active()
    trace.width = math.prod(shape)
    try:
        yield symbols
    finally:
        trace.width = 1


def _partly_shared(shape: Shape, operands: list[np.ndarray]) -> np.ndarray | None:
    """Which results all particles share, if only some. One node for all would round those to the filter's dtype.

    A border of zeros or ones has no digits to lose, and is not worth a second operation.
    """
    nodes, sources = active().nodes, list(map(sources_of, operands))
    hoisted = [[source for source in own if nodes[source].level != PARTICLE] for own in sources]
    mixed = [source for some, own in zip(hoisted, sources, strict=True) if len(some) < len(own) for source in some]
    if not all(hoisted) or all(nodes[source].op == "literal" and nodes[source].detail in (0, 1) for source in mixed):
        return None
    shared = np.ones(shape, bool)
    for operand, some in zip(operands, hoisted, strict=True):
        shared &= np.isin(places_of(operand)[0], some)
    return shared if shared.any() else None


def each(function: Callable[..., Symbol], *operands: Any) -> Any:
    """`function` of the elements of the broadcast operands, in order: a Symbol, or a Traced array."""
    if all(isinstance(operand, Symbol | float | int) for operand in operands):
        return function(*map(lift, operands))
    given = [symbols_of(operand) for operand in operands]
    together = np.broadcast(*given)
    require_size(together.size)
    if not goes_wide(together.shape, given):
        results = promoted([function(*elements) for elements in together])
    elif (shared := _partly_shared(together.shape, given)) is not None:
        found = np.empty(together.shape, object)
        for some in (shared, ~shared):
            found[some] = each(function, *(array[some] for array in np.broadcast_arrays(*given)))
        results = promoted(found.ravel().tolist())
    else:
        with packed(together.shape, given) as symbols:
            results = elements_of(function(*symbols), together.size)
    if together.ndim > 1 and results and not all(array.flags.c_contiguous for array in given):
        # The order in memory is NumPy's own, since it decides whether `ravel` and `reshape` give a view.
        laid_out = np.nditer([*given, None], ["refs_ok"], op_dtypes=[object] * (len(given) + 1)).operands[-1]
        laid_out[...] = array_of(results, together.shape)
        return typed(laid_out)
    return typed(array_of(results, together.shape)) if together.shape else results[0]


def fold(op: str, whole: Symbol, rows: int, length: int, running: bool = False) -> Symbol:
    """Reduces or scans the rows of a packed array, with one of IDENTITIES."""
    logical = op.startswith("logical")
    index = arrays.fold(whole.graph, op, convert(whole, BOOLEAN if logical else REAL).index, rows, length, running)
    rank = BOOL if logical else FLOAT if op == "logaddexp" else whole.rank
    return convert(Symbol(whole.graph, index), BOOLEAN if rank == BOOL else REAL).ranked(rank)
