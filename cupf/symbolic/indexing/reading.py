"""Reads an array at traced indices."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cupf.ir import arrays
from cupf.ir.graph import BOOLEAN, REAL
from cupf.symbolic import ufuncs
from cupf.symbolic.arrays import array_of, symbols_of, wrap
from cupf.symbolic.context import active
from cupf.symbolic.indexing.keys import coordinates_of
from cupf.symbolic.symbols import RANKS, Symbol, convert, literal, rank_of
from cupf.symbolic.wide import goes_wide, pack, pack_whole, places_of, sources_of, unpack


def take(array: np.ndarray, key: Any) -> Any:
    """`array[key]`, where the key holds traced values. The array is of numbers, or of Symbols."""
    coordinates, indices = coordinates_of(array.shape, key)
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
        return unpack(source.look_up(starts, axes, list(map(pack, chosen))), shape)
    found = [source.look_up(start, axes, own) for start, *own in zip(starts, *chosen, strict=True)]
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

    def look_up(self, starts: Any, axes: arrays.Axes, indices: list[Symbol], kind: str = REAL) -> Symbol:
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
        start = int(positions.flat[0])  # a view needs no copy
        steps = [int(np.diff(positions, axis=axis).flat[:1].sum()) for axis in range(array.ndim)]
        if (positions == start + np.tensordot(steps, np.indices(array.shape), 1)).all():
            return source._replace(start=start, strides=steps)
    whole = pack_whole(array if array.size > 1 else np.tile(array, 2))  # a node of one value is no array
    return _Source(convert(whole, REAL).index, 0, strides, rank, whole.kind == BOOLEAN or whole.index in graph.flags)


def bisect(most: int, holds: Callable[[Symbol], Any]) -> Symbol:
    """The last count, from 0 to `most`, for which a test holds. It holds for all before that one."""
    count = literal(0)
    for bit in reversed(range(most.bit_length())):
        further = np.minimum(count + 2**bit, most)
        count = ufuncs.where(holds(further), further, count)
    return count


def count_passed(edges: np.ndarray, passes: Callable[[Symbol], Any], kind: str = REAL) -> Symbol:
    """How many of the edges pass a test that holds for the first few and no others."""
    source = _source_of(edges)
    axes = ((len(edges), source.strides[0]),)
    return bisect(len(edges), lambda count: passes(source.look_up(source.start, axes, [count - 1], kind)))


def _select_nested(options: np.ndarray, indices: list[Symbol]) -> Symbol:
    inner = options if options.ndim == 1 else [_select_nested(option, indices[1:]) for option in options]
    return select(list(inner), indices[0])


def select(options: Sequence[Symbol], index: Symbol) -> Symbol:
    """`options[index]`."""
    nodes = [option.node for option in options]
    looked_up = all(node.op == "look_up" and isinstance(node.detail[0], int) for node in nodes)
    if looked_up and len(nodes) > 1:  # table[i][j] is table[i, j]
        (start, axes), stride = nodes[0].detail, nodes[1].detail[0] - nodes[0].detail[0]
        if all(node == nodes[0]._replace(detail=(start + k * stride, axes)) for k, node in enumerate(nodes)):
            flags = options[0].index in active().flags
            row = _Source(None, start, [stride], rank_of(options), flags, axes, nodes[0].args)
            return row.look_up(start, ((len(nodes), stride),), [index])
    chosen = literal(math.nan)
    for position, option in enumerate(options):
        chosen = ufuncs.where(index == position, option, chosen)
        if chosen.node.op == "where" and chosen.index != option.index:
            active().selections.add(chosen.index)
    return chosen.ranked(rank_of(options))
