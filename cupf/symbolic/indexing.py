"""Indexing by traced values. An index that is fractional, negative or past the end gives NaN."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cupf.errors import ModelError
from cupf.ir import arrays
from cupf.ir.graph import BOOLEAN, REAL
from cupf.symbolic import casting, messages, ufuncs, views
from cupf.symbolic.context import active
from cupf.symbolic.symbols import (
    BOOL,
    HANDLERS,
    INT,
    RANKS,
    Symbol,
    Traced,
    array_of,
    call,
    convert,
    is_traced,
    literal,
    rank_of,
    require_size,
    symbols_of,
    traced,
    wrap,
)
from cupf.symbolic.wide import each, goes_wide, pack, pack_whole, places_of, sources_of, unpack


class Table(np.ndarray):
    """An array attribute as the model sees it: an ordinary array, except that traced values can index it."""

    def __getitem__(self, key: Any) -> Any:
        return _index(self, key) if is_traced(key) else super().__getitem__(key)

    def __del__(self) -> None:
        views.check_tables()

    def take(self, indices: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        return (_along if is_traced(indices) else np.ndarray.take)(self, indices, *args, **kwargs)

    def searchsorted(self, v: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        return (np.searchsorted if is_traced(v) else np.ndarray.searchsorted)(self, v, *args, **kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if is_traced(inputs):
            return ufuncs.dispatch(ufunc, method, *inputs, **options)
        options = {name: _plain(option) for name, option in options.items()}
        return _as_table(getattr(ufunc, method)(*_plain(inputs), **options))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in HANDLERS and is_traced(args):
            return call(function, *args, **kwargs)
        return _as_table(super().__array_function__(function, types, args, kwargs))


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
        return views.of_traced(result, plain, lambda: take(plain, key), lambda new: _put(plain, key, new))
    return views.of_table(result, array)


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    return value.view(np.ndarray) if isinstance(value, Table) else value


def _as_table(result: Any) -> Any:
    return result.view(Table) if type(result) is np.ndarray and result.dtype.kind in "biuf" else result


def take(array: np.ndarray, key: Any, kind: str = REAL) -> Any:
    """`array[key]`, where the key holds traced values. The array is of numbers, or of Symbols."""
    coordinates, indices = _coordinates(array.shape, key)
    plain, shape = array.view(np.ndarray), coordinates[0].shape
    chosen = [indices[axis][coordinates[axis].ravel()] for axis in indices]
    wide = goes_wide(shape, chosen)
    if plain.dtype == object:
        plain = symbols_of(plain)
    if plain.dtype == object and not wide and not _is_packed(plain):
        elements = []
        for k, position in enumerate(zip(*(coordinate.flat for coordinate in coordinates), strict=True)):
            rest = tuple(slice(None) if axis in indices else at for axis, at in enumerate(position))
            elements.append(_select_nested(plain[rest], [index[k] for index in chosen]))
        return wrap(array_of(elements, shape))
    source = _source_of(plain)
    fixed = [line * source.strides[axis] for axis, line in enumerate(coordinates) if axis not in indices]
    starts = np.ravel(sum(fixed, np.full(shape, source.start)))
    axes = tuple((plain.shape[axis], source.strides[axis]) for axis in indices)
    if wide:
        return unpack(source.look_up(starts, axes, list(map(pack, chosen)), kind), shape)
    found = [source.look_up(start, axes, own, kind) for start, *own in zip(starts, *chosen, strict=True)]
    return wrap(array_of(found, shape))


class _Source(NamedTuple):
    """Where an array's elements lie: in a wide node, or else in the tables."""

    node: int | None
    start: int
    strides: list[int]
    rank: int
    flags: bool  # whether they are booleans, held as numbers
    axes: arrays.Axes = ()  # if it is a row of a table, those that chose it, and their indices
    indices: tuple[int, ...] = ()

    def look_up(self, starts: Any, axes: arrays.Axes, indices: list[Symbol], kind: str) -> Symbol:
        every = [*self.indices, *(index.index for index in indices)]
        index = arrays.look_up(active(), self.node, np.asarray(starts), self.axes + axes, every, kind)
        if self.flags:
            active().flags.add(index)
        return Symbol(active(), index, self.rank)


def _is_packed(values: np.ndarray) -> bool:
    """Whether to index them in memory. A few numbers are quicker to choose among."""
    many = arrays.is_wide(*values.shape) and (
        values.size > arrays.WIDE**2 or 2 * len(sources_of(values)) <= values.size
    )
    return many and all(value.graph.nodes[value.source].size == 1 for value in values.flat if type(value) is Symbol)


def _source_of(array: np.ndarray) -> _Source:
    graph, strides = active(), [math.prod(array.shape[axis + 1 :]) for axis in range(array.ndim)]
    if array.dtype != object:
        return _Source(None, graph.tables.start_of(array), strides, RANKS[array.dtype.kind], array.dtype == bool)
    (sources, positions), rank = places_of(array), rank_of(array.flat)
    node, flags = graph.nodes[first := int(sources.flat[0])], first in graph.flags
    source = _Source(first, 0, strides, rank, flags or node.kind == BOOLEAN)
    if (sources == first).all() and node.size > 1 and (node.kind != BOOLEAN or node.op == "numbers"):
        if node.op == "numbers":
            source, positions = source._replace(node=None), positions + node.detail
        elif node.op == "look_up" and all(graph.nodes[arg].size == 1 for arg in node.args):  # table[i][j]
            source = source._replace(node=None, axes=node.detail[1], indices=node.args)
            positions = arrays.from_positions(node.detail[0])[positions]
        # A view needs no copy.
        start, steps = (
            int(positions.flat[0]),
            [int(np.diff(positions, axis=k).flat[:1].sum()) for k in range(array.ndim)],
        )
        if (positions == start + np.tensordot(steps, np.indices(array.shape), 1)).all():
            return source._replace(start=start, strides=steps)
    whole = pack_whole(array)
    return _Source(convert(whole, REAL).index, 0, strides, rank, whole.kind == BOOLEAN or whole.index in graph.flags)


def count_passed(edges: np.ndarray, passes: Callable[[Symbol], Any], kind: str = REAL) -> Symbol:
    """How many of the edges pass a test that holds for the first few and no others. By bisection."""
    source, count = _source_of(edges), literal(0)
    axes = ((len(edges), source.strides[0]),)
    for bit in reversed(range(len(edges).bit_length())):
        further = np.minimum(count + 2**bit, len(edges))
        count = ufuncs.where(passes(source.look_up(source.start, axes, [further - 1], kind)), further, count)
    return count


def _coordinates(shape: tuple[int, ...], key: Any) -> tuple[list[np.ndarray], dict[int, np.ndarray]]:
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


def _look_up(start: int, axes: tuple[tuple[int, int], ...], indices: tuple[int, ...]) -> Symbol:
    return Symbol(active(), active().combine("look_up", indices, REAL, (start, axes)))


def _select_nested(options: np.ndarray, indices: list[Symbol]) -> Symbol:
    inner = options if options.ndim == 1 else [_select_nested(option, indices[1:]) for option in options]
    return select(list(inner), indices[0])


def select(options: Sequence[Symbol], index: Symbol) -> Symbol:
    """`options[index]`."""
    nodes = [option.node for option in options]
    if len(nodes) > 1 and all(
        node.op == "look_up" and isinstance(node.detail[0], int) for node in nodes
    ):  # table[i][j] is table[i, j]
        (start, axes), stride = nodes[0].detail, nodes[1].detail[0] - nodes[0].detail[0]
        if all(node == nodes[0]._replace(detail=(start + k * stride, axes)) for k, node in enumerate(nodes)):
            element = _look_up(start, (*axes, (len(nodes), stride)), (*nodes[0].args, index.index))
            if options[0].index in active().flags:
                active().flags.add(element.index)
            return element.ranked(rank_of(options))
    chosen = literal(math.nan)
    for position, option in enumerate(options):
        chosen = ufuncs.where(index == position, option, chosen)
        if chosen.node.op == "where" and chosen.index != option.index:
            active().selections.add(chosen.index)
    return chosen.ranked(rank_of(options))


def _assign(array: Traced, key: Any, value: Any) -> None:
    """`array[key] = value`, for any key."""
    plain, values = array.view(np.ndarray), casting.for_array(array, value)
    mask = symbols_of(key) if is_traced(key) and not isinstance(key, tuple) else None
    with views.writing(plain):
        if not is_traced(key):
            if values.ndim and not isinstance(plain[key], np.ndarray):
                raise ModelError(f"One element cannot hold an array of shape {values.shape}. Assign to a slice.")
            plain[key] = values if values.ndim else values.item()
        elif mask is None or not all(symbol.kind == BOOLEAN for symbol in mask.flat):
            _put(plain, key, values)
        elif mask.shape == array.shape and not values.ndim:
            plain[...] = each(ufuncs.where, mask, values, array)
        else:
            raise ModelError(
                "A traced mask of the array's shape can be assigned one number. Write np.where(mask, new, old)."
            )


def _put(array: np.ndarray, key: Any, values: np.ndarray) -> None:
    """At traced positions. If one is no position, the whole array becomes NaN."""
    coordinates, indices = _coordinates(array.shape, key)
    spread, rank = np.empty(coordinates[0].shape, object), rank_of(array.flat)
    spread[...] = values
    active().note_change(array)
    if goes_wide(array.shape, [symbols_of(array)]):
        return _put_wide(array, coordinates, indices, spread)
    for *position, value in zip(*(line.flat for line in coordinates), spread.flat, strict=True):
        options = [range(size) if axis in indices else [position[axis]] for axis, size in enumerate(array.shape)]
        for place in itertools.product(*options):
            hit = np.all(traced([indices[axis][position[axis]] == place[axis] for axis in indices]))
            array[place] = ufuncs.where(hit, value, array[place])
    inside = [np.any(index == np.arange(array.shape[axis])) for axis in indices for index in indices[axis]]
    valid = np.all(traced(inside))
    array[...] = each(lambda element: ufuncs.where(valid, element, literal(math.nan)).ranked(rank), array)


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
        changed = each(ufuncs.where, np.all(traced(valid)), each(ufuncs.where, hit, new, array), literal(math.nan))
        array[...] = each(lambda element: element.ranked(rank), changed)


def _put_flat(array: Traced, indices: Any, values: Any, mode: str = "raise") -> None:
    """`array.put`."""
    with views.writing(array):
        array.view(np.ndarray).put(indices, casting.for_array(array, values), mode)  # type: ignore[arg-type]


HANDLERS[np.take] = _along
HANDLERS[operator.getitem] = _index
HANDLERS[operator.setitem] = _assign
HANDLERS["put"] = _put_flat


class _Sequence:
    """A list or a tuple of numbers as the model sees it: traced values can index it, or be its elements."""

    def __getitem__(self, key: Any) -> Any:
        return _index(self, key) if is_traced(key) else super().__getitem__(key)  # type: ignore[misc]

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return self.__array_function__(getattr(ufunc, method), (), inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return function(*_for_numpy(args), **{name: _for_numpy(value) for name, value in kwargs.items()})


SEQUENCES = {base: type(base.__name__, (_Sequence, base), {}) for base in (list, tuple)}


def _for_numpy(value: Any) -> Any:
    if isinstance(value, _Sequence) and is_traced(value):
        return traced(value)
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_for_numpy, value))
    return value


def like(old: Any, new: Any) -> Any:
    """The array `new`, as a list or a tuple if `old` is one, since + and * mean other things for those."""
    if type(old) in SEQUENCES or isinstance(old, _Sequence):
        return type(old)(map(like, old, new))
    return new.item() if isinstance(new, np.generic) else new
