"""Assigns to an array of Symbols, at plain or traced indices."""

import itertools
import math
from typing import Any

import numpy as np

from cupf.errors import ModelError
from cupf.ir import arrays
from cupf.ir.graph import BOOLEAN
from cupf.symbolic import casting, ufuncs, views
from cupf.symbolic.arrays import of_numbers, symbols_of, traced
from cupf.symbolic.context import active
from cupf.symbolic.indexing.keys import coordinates_of
from cupf.symbolic.indexing.reading import take
from cupf.symbolic.products import MAX_PRODUCTS
from cupf.symbolic.symbols import Symbol, Traced, is_traced, literal, rank_of
from cupf.symbolic.wide import each, fold, goes_wide, pack, unpack


def assign(array: Traced, key: Any, value: Any) -> None:
    """`array[key] = value`, for any key."""
    plain, values = array.view(np.ndarray), casting.for_array(array, value)
    mask = symbols_of(key) if is_traced(key) and not isinstance(key, tuple) else None
    with views.writing(plain):
        if not is_traced(key):
            if values.ndim and not isinstance(plain[key], np.ndarray):
                raise ModelError(f"One element cannot hold an array of shape {values.shape}. Assign to a slice.")
            plain[key] = values if values.ndim else values.item()
        elif mask is None or not all(symbol.kind == BOOLEAN for symbol in mask.flat):
            put(plain, key, values)
        elif mask.shape == array.shape and not values.ndim:
            plain[...] = each(ufuncs.where, mask, values, array)
        else:
            raise ModelError(
                "A traced mask of the array's shape can be assigned one number. Write np.where(mask, new, old)."
            )


def put(array: np.ndarray, key: Any, values: np.ndarray) -> None:
    """At traced positions. If one is no position, the whole array becomes NaN."""
    coordinates, indices = coordinates_of(array.shape, key)
    spread, rank = np.empty(coordinates[0].shape, object), rank_of(array.flat)
    spread[...] = values
    active().note_change(array)
    if arrays.is_wide(max(map(len, indices.values()))) and array.size * spread.size <= MAX_PRODUCTS:
        return _scatter(array, key, spread)
    if goes_wide(array.shape, [symbols_of(array)]):
        return _put_wide(array, coordinates, indices, spread)
    for *position, value in zip(*(line.flat for line in coordinates), spread.flat, strict=True):
        options = [range(size) if axis in indices else [position[axis]] for axis, size in enumerate(array.shape)]
        for place in itertools.product(*options):
            hit = np.all(traced([indices[axis][position[axis]] == place[axis] for axis in indices]))
            array[place] = ufuncs.where(hit, value, array[place])
    inside = [np.any(index == np.arange(array.shape[axis])) for axis in indices for index in indices[axis]]
    array[...] = _spoilt_unless(np.all(traced(inside)), array, rank)


def _scatter(array: np.ndarray, key: Any, values: np.ndarray) -> None:
    """At many traced indices. Each element finds the last of the values that are meant for it, if any is."""
    graph, rank, places = active(), rank_of(array.flat), np.arange(array.size)
    targets = symbols_of(take(places.reshape(array.shape), key))
    element, value = np.indices((array.size, values.size), np.int32)

    def spread(whole: Symbol, positions: np.ndarray) -> Symbol:
        return Symbol(graph, arrays.gather(graph, whole.index, positions))

    hit = spread(pack(targets), value) == spread(of_numbers(places), element)
    writer = ufuncs.where(hit, spread(of_numbers(np.arange(values.size)), value), -1)
    last = unpack(fold("maximum", writer, array.size, values.size), array.shape)
    changed = each(ufuncs.where, last >= 0, take(values.ravel(), last), array)
    array[...] = _spoilt_unless(~np.any(np.isnan(traced(targets))), changed, rank)


def _spoilt_unless(valid: Any, values: np.ndarray, rank: int) -> Any:
    return each(lambda valid, value: ufuncs.where(valid, value, literal(math.nan)).ranked(rank), valid, values)


def _put_wide(array: np.ndarray, coordinates: list[np.ndarray], indices: dict[int, np.ndarray], values: Any) -> None:
    """One pass over the array for each place that the traced indices choose."""
    rank, grid = rank_of(array.flat), np.indices(array.shape, sparse=True)
    choices = np.stack([coordinates[axis].ravel() for axis in indices], axis=1)
    for choice in dict.fromkeys(map(tuple, choices.tolist())):
        own = (choices == choice).all(axis=1)
        # The new values, where they would go if every traced index were 0.
        shape = [1 if axis in indices else size for axis, size in enumerate(array.shape)]
        at = tuple(line.ravel()[own] * (axis not in indices) for axis, line in enumerate(coordinates))
        new, hit = np.full(shape, values.ravel()[own][:1], object), np.zeros(shape, bool)
        new[at], hit[at] = values.ravel()[own], True
        chosen = {axis: indices[axis][k] for axis, k in zip(indices, choice, strict=True)}
        for axis, index in chosen.items():
            hit = hit & (grid[axis] == index)
        valid = [
            (index >= 0) & (index < array.shape[axis]) & (index == np.floor(index)) for axis, index in chosen.items()
        ]
        array[...] = _spoilt_unless(np.all(traced(valid)), each(ufuncs.where, hit, new, array), rank)


def put_flat(array: Traced, indices: Any, values: Any, mode: str = "raise") -> None:
    """`array.put`."""
    with views.writing(array):
        array.view(np.ndarray).put(indices, casting.for_array(array, values), mode)  # type: ignore[arg-type]
