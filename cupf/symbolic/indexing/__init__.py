"""Indexing by traced values. An index that is fractional, negative or past the end gives NaN."""

import operator
from typing import Any

import numpy as np

from cupf.symbolic import casting, views
from cupf.symbolic.arrays import traced, wrap
from cupf.symbolic.indexing.reading import take
from cupf.symbolic.indexing.writing import assign, put, put_flat
from cupf.symbolic.symbols import HANDLERS, INT, Symbol, Traced, is_traced


def _along(a: Any, indices: Any, axis: Any = None, out: Any = None, mode: str = "raise") -> Any:
    """`np.take`, which always gives a copy."""
    a = traced(a) if isinstance(a, Symbol) else a
    a, axis = (a.ravel(), 0) if axis is None else (a, range(a.ndim)[axis])
    indices = wrap(traced(indices)) if is_traced(indices) else np.asarray(indices).astype(int)
    if mode != "raise":
        size = a.shape[axis]
        indices = {"wrap": lambda: indices % size, "clip": lambda: np.clip(indices, 0, size - 1)}[mode]()
    key = (slice(None),) * axis + (indices,)
    result = take(a, key) if is_traced(indices) else wrap(traced(a[key]))
    return casting.in_order(result, "C") if out is None else np.positive(result, out=out)


def _index(array: Any, key: Any) -> Any:
    """`array[key]`. Where NumPy would give a view, the result and the array follow each other's changes."""
    result = take(array if isinstance(array, np.ndarray) else np.array(array), key)
    if isinstance(result, Symbol) and not isinstance(array, np.ndarray):  # Python's booleans add up as integers
        return result.ranked(max(result.rank, INT))
    parts = key if isinstance(key, tuple) else (key,)
    if isinstance(array, np.ndarray) and any(part is Ellipsis for part in parts):
        result = traced(result)  # with no axes, it is still a view
    if not isinstance(result, Traced) or any(isinstance(part, list | tuple | np.ndarray) for part in parts):
        return result
    if isinstance(array, Traced):
        plain = array.view(np.ndarray)
        return views.of_traced(result, plain, lambda: take(plain, key), lambda new: put(plain, key, new))
    return views.of_table(result, array)


HANDLERS[np.take] = _along
HANDLERS[operator.getitem] = _index
HANDLERS[operator.setitem] = assign
HANDLERS["put"] = put_flat
