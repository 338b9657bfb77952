"""`cupf.loop`, whose body is traced once, however many rounds it takes."""

import contextlib
import functools
import gc
import itertools
import operator
import sys
import types
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from cupf.errors import ModelError
from cupf.ir.arrays import is_wide
from cupf.ir.graph import BOOLEAN, PARTICLE, REAL, Node
from cupf.layout import Shape
from cupf.symbolic import messages
from cupf.symbolic.arrays import array_of, symbols_of, wrap
from cupf.symbolic.context import ACTIVE, active, refuse
from cupf.symbolic.symbols import BOOL, INT, Symbol, convert, is_traced, literal, operate
from cupf.symbolic.wide import pack_whole, unpack

MAX_ROUNDS = 2**24  # which float32 can still count to
_PLAIN = {bool, int, float, str, type(None)}
_WRAPPERS = (types.MethodType, types.BuiltinMethodType, functools.partial, staticmethod, classmethod, property)


def loop(n: int, body: Callable[[Any, Any], Any], carry: Any, *, until: Callable[[Any], Any] | None = None) -> Any:
    """Does `carry = body(k, carry)` for `k` from 0 to `n - 1`, and returns the last carry.

    In a model the body is traced once, so its code does not grow with `n`. It may draw, and `k` may index arrays.
    Outside a model this is an ordinary loop.

    Args:
        n: a plain integer.
        carry: a number, an array, or a tuple or dict of those. It keeps its shape. The body gets a copy, which it may
            assign to; it may change nothing else.
        until: asked of the carry before each round. A particle for which it holds takes no more rounds. If some are
            still unfinished after `n`, the filter warns.
    """
    rounds = _count(n)
    if ACTIVE.get() is None:
        carry = _copied(carry)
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
        last, inner = _record(rounds, body, until, first, carry, shapes)
        if all(after.rank <= before.rank for before, after in zip(first, last, strict=True)):
            break
        first = [_ranked(before, max(before.rank, after.rank)) for before, after in zip(first, last, strict=True)]
    if inner is not None:
        _note_unfinished(inner)
    if until is not None:
        _note_unfinished(operate("where", last.pop(0), 0, max(rounds, 1)))
    return _rebuilt(carry, shapes, last)


def _count(n: Any) -> int:
    if is_traced(n):
        refuse(messages.TRACED_ROUNDS)
    if isinstance(n, bool) or not hasattr(n, "__index__"):
        raise TypeError(f"The n of cupf.loop is {n!r}. Pass the number of rounds as an integer.")
    if not 0 <= (rounds := operator.index(n)) <= MAX_ROUNDS:
        raise ValueError(f"The n of cupf.loop is {rounds:,}. Pass from 0 to {MAX_ROUNDS:,} rounds, or nest two loops.")
    return rounds


def _copied(carry: Any) -> Any:
    """As in a model, what the body assigns to does not reach the caller's arrays."""
    if type(carry) is dict:
        return {name: _copied(part) for name, part in carry.items()}
    if isinstance(carry, tuple):
        return getattr(carry, "_make", tuple)(map(_copied, carry))
    return carry.copy() if isinstance(carry, np.ndarray) else carry


def _record(
    rounds: int, body: Any, until: Any, first: list[Symbol], like: Any, shapes: list[Shape]
) -> tuple[list[Symbol], Symbol | None]:
    """The carried values after the loop, each with its highest rank, and what any inner loops left unfinished."""
    trace, before = active(), _reached_by(body, until)

    def carried(value: Symbol) -> Symbol:
        index = trace.append(Node("carried", (counter, value.index), PARTICLE, value.kind, len(held), value.node.size))
        trace.flags.update([index] * (value.index in trace.flags))
        return Symbol(trace, index, value.rank)

    with trace.in_loop(rounds) as counter:
        held: list[Symbol] = []
        for value in first:
            held.append(carried(_ranked(value, value.rank)))
        given = _rebuilt(like, shapes, held[until is not None :])
        following = _packed(_checked(_parts(body(Symbol(trace, counter, INT), given), like), shapes))
        del given
        if until is not None:
            following.insert(0, _condition(until, _rebuilt(like, shapes, following)))
        if trace.unfinished is not None:
            held.append(carried(literal(0)))
            following.append(operate("fmax", held[-1], Symbol(trace, trace.unfinished)))
        ends = [convert(after, each.kind).index for each, after in zip(held, following, strict=True)]
        args = (counter, *(each.index for each in held), *ends)
        whole = trace.append(Node("loop", args, PARTICLE, REAL, until is not None))
    if not all(itertools.starmap(_is_same, itertools.zip_longest(before, _reached_by(body, until)))):
        refuse(messages.OUTLIVES_LOOP)
    last = []
    for place, (each, after) in enumerate(zip(held, following, strict=True)):
        index = trace.combine("result", (whole,), each.kind, place, each.node.size)
        trace.flags.update([index] * (each.index in trace.flags))
        last.append(Symbol(trace, index, max(each.rank, after.rank)))
    return last[: len(first)], last[-1] if len(last) > len(first) else None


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


def _reached_by(*functions: Any) -> list[Any]:
    """All that they can get at through closures, globals and attributes. The list changes if any of that does."""
    package = str(getattr(functions[0], "__module__", "")).partition(".")[0]
    found, seen = list(functions), set()
    for value in found:
        if type(value) not in _PLAIN and id(value) not in seen:
            seen.add(id(value))
            inside = _inside(value, package)
            found += [len(inside), *inside]
    return found


def _is_same(before: Any, after: Any) -> bool:
    return before is after or (type(before) is type(after) and type(before) in _PLAIN and before == after)


def _inside(value: Any, package: str) -> list[Any]:
    """A library's own objects are not looked into, since what changes there is a cache or a log."""
    kind = type(value)
    if issubclass(kind, np.ndarray):
        if value.dtype == object:
            return value.view(np.ndarray).ravel().tolist()
        return [zlib.crc32(np.asarray(value).ravel("K").view(np.uint8).data)] if value.flags.writeable else []
    if issubclass(kind, dict):
        return [*value, *dict.values(value)]
    if issubclass(kind, list | tuple | set | deque | bytearray):
        return list(value)
    if kind is types.FunctionType:
        return _variables_of(value) if _is_users(value.__globals__.get("__name__", ""), package) else []
    if issubclass(kind, type):
        classes = [each for each in value.__mro__ if _is_users(each.__module__, package)]
        return [each for cls in classes for name, each in vars(cls).items() if callable(each) or name[:2] != "__"]
    if issubclass(kind, _WRAPPERS):
        return gc.get_referents(value)
    if issubclass(kind, Iterator) and kind.__module__ in ("builtins", "itertools"):
        return [repr(value), operator.length_hint(value), *gc.get_referents(value)]
    if kind is not types.SimpleNamespace and not _is_users(kind.__module__, package):
        return []
    if not kind.__dictoffset__:
        return gc.get_referents(value)
    cached = {name for name in vars(value) if isinstance(getattr(kind, name, None), functools.cached_property)}
    return [kind, *(each for name, each in vars(value).items() if name not in cached)]


def _variables_of(function: types.FunctionType) -> list[Any]:
    codes, found = [function.__code__], [function.__defaults__, function.__kwdefaults__, vars(function)]
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
        found += [function.__globals__.get(name) for name in code.co_names]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # it has no value yet
            found.append(cell.cell_contents)
    return found


def _is_users(module: Any, package: str) -> bool:
    """The body's own package is the user's, even if it is installed."""
    top, file = str(module).partition(".")[0], getattr(sys.modules.get(module), "__file__", None) or ""
    if top == "cupf" or top in sys.stdlib_module_names:
        return False
    return top == package or "-packages" not in file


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
