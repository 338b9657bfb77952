"""`cupf.loop`, whose body is traced once, however many rounds it takes."""

import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from cupf.errors import ModelError
from cupf.ir.arrays import is_wide
from cupf.ir.graph import BOOLEAN, PARTICLE, REAL, Node
from cupf.layout import Shape
from cupf.symbolic import messages
from cupf.symbolic.context import ACTIVE, active, refuse
from cupf.symbolic.symbols import BOOL, INT, Symbol, array_of, convert, is_traced, literal, operate, symbols_of, wrap
from cupf.symbolic.wide import pack_whole, unpack

MAX_ROUNDS = 2**24  # which float32 can still count to
_MOST_COMPARED = 4096  # a larger array of plain numbers is not copied to see whether the body changes it


def loop(n: int, body: Callable[[Any, Any], Any], carry: Any, *, until: Callable[[Any], Any] | None = None) -> Any:
    """Does `carry = body(k, carry)` for `k` from 0 to `n - 1`, and returns the last carry.

    In a model the body is traced once, so its code does not grow with `n`. It may draw, and `k` may index arrays.
    Outside a model this is an ordinary loop.

    Args:
        n: a plain integer.
        carry: a number, an array, or a tuple or dict of those. It keeps its shape.
        until: asked of the carry before each round. A particle for which it holds takes no more rounds. If some are
            still unfinished after `n`, the filter warns.
    """
    rounds = _count(n)
    if ACTIVE.get() is None:
        for k in range(rounds):
            if until is not None and until(carry):
                break
            carry = body(k, carry)
        return carry
    parts = _parts(carry, carry)
    shapes, first = [part.shape for part in parts], _packed(parts)
    first = first if until is None else [_condition(until, _rebuilt(carry, shapes, first)), *first]
    # An integer may become a float in the body, which must then see it as one from the start.
    while True:
        last = _record(rounds, body, until, first, carry, shapes)
        if all(after.rank <= before.rank for before, after in zip(first, last, strict=True)):
            break
        first = [_ranked(before, max(before.rank, after.rank)) for before, after in zip(first, last, strict=True)]
    if until is not None:
        _note_unfinished(operate("where", last.pop(0), 0, rounds))
    return _rebuilt(carry, shapes, last)


def _count(n: Any) -> int:
    if is_traced(n):
        refuse(messages.TRACED_ROUNDS)
    if isinstance(n, bool) or not hasattr(n, "__index__"):
        raise TypeError(f"The n of cupf.loop is {n!r}. Pass the number of rounds as an integer.")
    if not 0 <= (rounds := operator.index(n)) <= MAX_ROUNDS:
        raise ValueError(f"The n of cupf.loop is {rounds:,}. Pass from 0 to {MAX_ROUNDS:,} rounds, or nest two loops.")
    return rounds


def _record(rounds: int, body: Any, until: Any, first: list[Symbol], like: Any, shapes: list[Shape]) -> list[Symbol]:
    """The carried values after the loop. One that the body made a float, from an integer, has the new rank."""
    trace, outside = active(), [_held_by(function) for function in (body, until)]
    earlier, trace.unfinished = trace.unfinished, None

    def carried(value: Symbol) -> Symbol:
        node = Node("carried", (counter, value.index), PARTICLE, value.kind, len(held), value.node.size)
        return Symbol(trace, trace.append(node), value.rank)

    with trace.in_loop(rounds) as counter:
        held: list[Symbol] = []
        held.extend(carried(_ranked(value, value.rank)) for value in first)
        given = _rebuilt(like, shapes, held[until is not None :])
        following = _packed(_checked(_parts(body(Symbol(trace, counter, INT), given), like), shapes))
        del given
        if until is not None:
            following.insert(0, _condition(until, _rebuilt(like, shapes, following)))
        if trace.unfinished is not None:  # an inner loop's
            held.append(carried(literal(0)))
            following.append(operate("fmax", held[-1], Symbol(trace, trace.unfinished)))
        ranks = [max(before.rank, after.rank) for before, after in zip(held, following, strict=True)]
        ends = [convert(after, before.kind).index for before, after in zip(held, following, strict=True)]
        args = (counter, *(each.index for each in held), *ends)
        whole = trace.append(Node("loop", args, PARTICLE, REAL, until is not None))
    if outside != [_held_by(function) for function in (body, until)]:
        refuse(messages.OUTLIVES_LOOP)
    last = [
        Symbol(trace, trace.combine("result", (whole,), each.kind, place, each.node.size), rank)
        for place, (each, rank) in enumerate(zip(held, ranks, strict=True))
    ]
    trace.unfinished = earlier
    if len(last) > len(first):
        _note_unfinished(last.pop())
    return last


def _note_unfinished(rounds: Symbol) -> None:
    trace = active()
    earlier = None if trace.unfinished is None else Symbol(trace, trace.unfinished)
    trace.unfinished = (rounds if earlier is None else operate("fmax", earlier, rounds)).index


def _ranked(value: Symbol, rank: int) -> Symbol:
    return convert(value, BOOLEAN if rank == BOOL else REAL).ranked(rank)


def _condition(until: Any, carry: Any) -> Symbol:
    answer = symbols_of(until(carry))
    if answer.size != 1:
        raise ModelError(f"The `until` of cupf.loop gave shape {answer.shape}. Return one boolean, as np.all does.")
    return _ranked(answer.item(), BOOL)


def _held_by(function: Any) -> list[Any]:
    """Changes if the function assigns to a variable that it closes over, or changes a list or plain array there."""

    def contents(value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.dtype != object and value.size <= _MOST_COMPARED:
            return value.tobytes()
        return len(value) if isinstance(value, list) else None

    cells = [cell for cell in getattr(function, "__closure__", None) or () if "empty" not in repr(cell)]
    return [(id(cell.cell_contents), contents(cell.cell_contents)) for cell in cells]


def _parts(carry: Any, like: Any) -> list[np.ndarray]:
    """Its numbers and arrays, in the order of those of `like`."""
    if carry is None:
        raise ModelError("The carry of cupf.loop is None. Give it a value to start from, and return one from the body.")
    if _outline(carry) != _outline(like):
        raise ModelError(messages.CARRY.format(before=_outline(like), after=_outline(carry)))
    if isinstance(like, Mapping):
        return [part for name in like for part in _parts(carry[name], like[name])]
    if isinstance(like, tuple):
        return [part for pair in zip(carry, like, strict=True) for part in _parts(*pair)]
    return [symbols_of(carry)]


def _outline(carry: Any) -> str:
    if isinstance(carry, Mapping):
        return f"a dict of {', '.join(sorted(map(repr, carry)))}"
    return f"a tuple of {len(carry)}" if isinstance(carry, tuple) else "a number or an array"


def _checked(parts: list[np.ndarray], shapes: list[Shape]) -> list[np.ndarray]:
    for part, shape in zip(parts, shapes, strict=True):
        if part.shape != shape:
            raise ModelError(messages.CARRY.format(before=f"shape {shape}", after=f"shape {part.shape}"))
    return parts


def _packed(parts: list[np.ndarray]) -> list[Symbol]:
    """A Symbol for each wide part, and for each element of the others."""
    return [value for part in parts for value in ([pack_whole(part)] if is_wide(*part.shape) else part.flat)]


def _rebuilt(like: Any, shapes: list[Shape], values: list[Symbol]) -> Any:
    """A carry in the form of `like`, from what `_packed` gives."""

    def build(like: Any, shapes: Iterator[Shape], values: Iterator[Symbol]) -> Any:
        if isinstance(like, Mapping):
            return {name: build(part, shapes, values) for name, part in like.items()}
        if isinstance(like, tuple):
            return getattr(like, "_make", tuple)([build(part, shapes, values) for part in like])
        if is_wide(*(shape := next(shapes))):
            return unpack(next(values), shape)
        return wrap(array_of([next(values) for _ in np.ndindex(shape)], shape))

    return build(like, iter(shapes), iter(values))
