"""Works out which elements a key with traced values in it stands for."""

from typing import Any

import numpy as np

from cupf.errors import ModelError
from cupf.ir.graph import BOOLEAN
from cupf.symbolic import messages
from cupf.symbolic.arrays import symbols_of
from cupf.symbolic.context import active
from cupf.symbolic.symbols import BOOL, is_traced, rank_of, require_size
from cupf.symbolic.wide import sources_of


def coordinates_of(shape: tuple[int, ...], key: Any) -> tuple[list[np.ndarray], dict[int, np.ndarray]]:
    """For each element of the result, its place along each axis; on a traced axis, which of that axis's indices.

    NumPy finds them, by indexing a grid with the traced indices replaced by their own positions.
    """
    parts = list(key) if isinstance(key, tuple) else [key]
    named = sum(map(_axes_taken, parts))
    if named > len(shape):
        raise ModelError(f"An array of shape {shape} cannot take {named} indices.")
    sizes, indices, axis = list(shape), {}, 0
    for place, part in enumerate(parts):
        if is_traced(part):
            symbols = symbols_of(part)
            if _may_be_mask(symbols, shape[axis:]):
                raise ModelError(messages.MASK)
            if not shape[axis]:
                raise ModelError(f"An array of shape {shape} has nothing to index.")
            indices[axis], sizes[axis] = symbols.ravel(), symbols.size
            parts[place] = np.arange(symbols.size).reshape(symbols.shape)
        axis += len(shape) - named if part is Ellipsis else _axes_taken(part)
    require_size(*np.empty(sizes, [])[tuple(parts)].shape)  # elements of no bytes
    grid = np.indices(sizes, sparse=True)
    return [np.asarray(np.broadcast_to(line, sizes)[tuple(parts)]) for line in grid], indices


def _axes_taken(part: Any) -> int:
    if part is None or part is Ellipsis:
        return 0
    return np.ndim(part) if not is_traced(part) and np.asarray(part).dtype == bool else 1


def _may_be_mask(index: np.ndarray, shape: tuple[int, ...]) -> bool:
    """Booleans in the state, an input or a varied attribute are held as numbers, and would pass for positions."""
    graph, sources = active(), sources_of(index)
    held = all(graph.nodes[each].op in ("step_input", "varied") or each in graph.flags for each in sources)
    fits = index.ndim > 0 and index.shape == shape[: index.ndim]
    held = held or rank_of(index.flat) == BOOL
    return (held and fits) or any(graph.nodes[each].kind == BOOLEAN for each in sources)
