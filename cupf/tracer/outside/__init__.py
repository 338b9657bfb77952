"""Keeps the values that the variables outside a model had when it was first traced, and traces it with those.

A variable that still has its value is left alone. One that has changed gets a copy of the old value while the model
is traced, and then gets the new one back.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from cupf.errors import ModelError
from cupf.tracer.outside.contents import Contents, contents
from cupf.tracer.outside.copies import copy_of, filled, packed, unpacked
from cupf.tracer.outside.reach import ABSENT, HOOKS, SETTINGS, Path, Reach, Variable

_T = TypeVar("_T")
_ATTEMPTS = 20
_TURN = threading.Condition()
_TRACING: list[tuple[int, bool]] = []  # each trace's thread, and whether it has put old values in place


class Outside:
    """The values by their paths. There are none until the first `run`."""

    def __init__(self) -> None:
        self._values: dict[Path, Any] = {}
        self._contents: dict[Path, Contents] = {}

    def run(self, model: Any, attributes: dict[str, Any], work: Callable[[Reach], _T]) -> _T:
        """`work`, with the kept values in place. It is done again if another thread assigns to one meanwhile."""
        for _ in range(_ATTEMPTS):
            with self._in_place(model, attributes) as reach:
                before = [(each, each.get()) for each in reach.variables if each.name not in reach.assigned]
                try:
                    result = work(reach)
                except ModelError:
                    if not (moved := _reassigned(before)):
                        raise
                else:
                    if not (moved := _reassigned(before)):
                        return result
        raise ModelError(f"{moved[0]!r} keeps changing while {type(model).__name__} is traced. Make it an attribute.")

    @contextlib.contextmanager
    def _in_place(self, model: Any, attributes: dict[str, Any]) -> Iterator[Reach]:
        """Traces may overlap, unless one of them needs old values."""
        with _TURN:
            while True:
                _TURN.wait_for(lambda: not any(_other_traces()))
                reach, old = self._compare(model, attributes)
                if not (old and _other_traces()):
                    break
                _TURN.wait()
            _TRACING.append(entry := (threading.get_ident(), bool(old)))
        try:
            with replaced(old, reach.assigned):
                yield reach
        finally:
            with _TURN:
                _TRACING.remove(entry)
                _TURN.notify_all()

    def restored(self, model: Any, attributes: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
        """For use within `run`: the kept values again, in place of what the methods have made of them."""
        reach, old = self._compare(model, attributes)
        return replaced(old, reach.assigned)

    def _compare(self, model: Any, attributes: dict[str, Any]) -> tuple[Reach, list[Any]]:
        """Keeps each value that is met for the first time. Returns the variables that differ, with the kept values."""
        changed: list[tuple[Variable, Path]] = []
        copies: dict[int, Any] = {}
        unchanged: dict[int, Any] = {}  # old values refer to these themselves, so that `options["mode"] is FAST` holds

        def visit(path: Path, variable: Variable) -> list[Any]:
            value = variable.get()
            now = contents(None if value is ABSENT else value)
            if path not in self._values:
                if value is not ABSENT:
                    self._values[path], self._contents[path] = copy_of(value, now.shared, copies), now
                return now.shared
            if path not in self._contents:
                self._values[path] = filled(self._values[path], now.shared)
                self._contents[path] = contents(self._values[path])
            then = self._contents[path]
            same = now.checksum == then.checksum and list(map(id, now.shared)) == list(map(id, then.shared))
            if value is self._values[path] or (same and value is not ABSENT):
                unchanged[id(self._values[path])] = value
            else:
                changed.append((variable, path))
            return then.shared

        reach = Reach(model, attributes, HOOKS + SETTINGS, visit)
        return reach, [(each, copy_of(self._values[at], self._contents[at].shared, unchanged)) for each, at in changed]

    def __deepcopy__(self, _: Any) -> "Outside":
        return self if self._values else Outside()

    def __getstate__(self) -> dict[str, Any]:
        return {"values": packed(self._values)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._values, self._contents = unpacked(state["values"]), {}


@contextlib.contextmanager
def replaced(values: list[tuple[Variable, Any]], assigned: set[str]) -> Iterator[None]:
    """Within it the variables have these values. The model may assign to `assigned`; what others assign stays."""
    before = [variable.get() for variable, _ in values]
    try:
        for variable, value in values:
            variable.set(value)
        yield
    finally:
        for (variable, value), was in zip(values, before, strict=True):
            if variable.get() is value or variable.name in assigned:
                variable.set(was)


def _other_traces() -> list[bool]:
    return [replacing for thread, replacing in _TRACING if thread != threading.get_ident()]


def _reassigned(before: list[tuple[Variable, Any]]) -> list[str]:
    return [variable.name for variable, value in before if variable.get() is not value]
