"""Makes arrays of Symbols from whatever a model gives, and hands them back as it should see them."""

import gc
import itertools
import math
import operator
from typing import Any

import numpy as np

from cupf.ir import arrays
from cupf.symbolic.context import active
from cupf.symbolic.symbols import HANDLERS, RANKS, Element, Symbol, Traced, lift, rank_of, require_size

_PLAIN = {bool, int, float, np.bool_, np.int64, np.float32, np.float64}


def elements_of(whole: Symbol, size: int) -> list[Symbol]:
    """Those of a wide node; or a number, that many times."""
    if whole.node.size == 1:
        return [whole] * size
    graph, source, rank = map(itertools.repeat, (whole.graph, whole.index, whole.rank))
    collects = gc.isenabled()
    gc.disable()  # Elements form no cycles, and looking for some would take most of the time
    try:
        return list(map(Element, graph, source, range(size), rank))  # type: ignore[arg-type]
    finally:
        if collects:
            gc.enable()


def of_numbers(array: np.ndarray) -> Symbol:
    """One Symbol for a whole array of plain numbers."""
    return Symbol(active(), arrays.numbers(active(), array), RANKS[array.dtype.kind])


def symbols_of(value: Any) -> np.ndarray:
    """Anything array-like as a new, plain array of Symbols."""
    if isinstance(value, Symbol | float | int):
        return np.array(lift(value), object)
    # This comes before a Symbol is made for each element.
    require_size(len(value) if isinstance(value, range) else size_of(value))
    if isinstance(value, np.ma.MaskedArray):
        value = np.ma.filled(value.astype(float), np.nan)
    if isinstance(value, np.ndarray) and value.dtype.kind in RANKS and arrays.is_wide(*value.shape):
        array = np.empty_like(np.asarray(value), object)
        array[...] = array_of(elements_of(of_numbers(np.asarray(value)), value.size), value.shape)
        return array
    array = np.array(value.checked() if type(value) is Traced else value, object)
    require_size(array.size)
    values = array.ravel().tolist()
    symbols = _lifted_together(values) if arrays.is_wide(*array.shape) else list(map(lift, values))
    array[...] = array_of(promoted(symbols), array.shape)
    return array


def _lifted_together(values: list[Any]) -> list[Symbol]:
    """Many plain numbers share one node."""
    types, graph = set(map(type, values)), active()
    if types <= {Symbol, Element} and set(map(operator.attrgetter("graph"), values)) == {graph}:
        graph.used.update(map(operator.attrgetter("source"), values))
        return values
    plain = [k for k, value in enumerate(values) if type(value) in _PLAIN]
    if len(plain) >= arrays.WIDE and (numbers := np.array([values[k] for k in plain])).dtype != object:
        for k, symbol in zip(plain, elements_of(of_numbers(numbers), len(plain)), strict=True):
            values[k] = symbol
    return list(map(lift, values))


def numbers_or_symbols(value: Any) -> np.ndarray:
    """As `symbols_of`, but a wide array of plain numbers stays plain, so it may be of any size."""
    plain = isinstance(value, np.ndarray) and value.dtype.kind in RANKS and not isinstance(value, np.ma.MaskedArray)
    return np.asarray(value) if plain and arrays.is_wide(*value.shape) else symbols_of(value)


def size_of(parts: Any) -> int:
    """How many numbers there are in an array, or in lists of arrays."""
    if isinstance(parts, list | tuple):
        return sum(map(size_of, parts))
    return math.prod(parts.shape) if hasattr(parts, "__array__") and hasattr(parts, "shape") else 1


def promoted(symbols: list[Symbol]) -> list[Symbol]:
    ranks = set(map(operator.attrgetter("rank"), symbols))
    return symbols if len(ranks) < 2 else [symbol.ranked(max(ranks)) for symbol in symbols]


def array_of(symbols: list[Symbol], shape: tuple[int, ...]) -> Traced:
    return np.fromiter(symbols, object, len(symbols)).reshape(shape).view(Traced)


def typed(symbols: np.ndarray) -> Traced:
    """A view that knows its rank."""
    array = symbols.view(Traced)
    if array.highest[0] != (rank := rank_of(array.flat)):
        array.highest = [rank]
    return array


def traced(value: Any) -> Traced:
    return typed(symbols_of(value))


def wrap(result: Any) -> Any:
    """What NumPy made of arrays of Symbols, as a model should see it. A view stays a view."""
    if isinstance(result, list | tuple):
        return type(result)(map(wrap, result))
    if not isinstance(result, np.ndarray) or result.dtype != object:
        return result
    if result.ndim == 0:
        return lift(result.item())
    require_size(result.size)
    ranks = {element.rank if isinstance(element, Symbol) else None for element in result.flat}
    if None in ranks or len(ranks) > 1:
        if not result.flags.writeable:
            return traced(result)
        result.view(np.ndarray)[...] = symbols_of(result)
    return typed(result)


def _attribute(symbol: Symbol, name: str) -> Any:
    found = getattr(traced(symbol), name)
    return (lambda *args, **kwargs: wrap(found(*args, **kwargs))) if callable(found) else wrap(found)


HANDLERS[getattr] = _attribute
