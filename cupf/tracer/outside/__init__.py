"""Keeps the values that the variables outside a model had when it was copied, and traces it with those.

A variable that still has its value is left alone. One that has changed gets a copy of the old value while the model
is traced, and then gets the new one back.
"""

import contextlib
import copy
import pickle
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from cupf.errors import ModelError
from cupf.tracer.outside.contents import Contents, contents
from cupf.tracer.outside.reach import ABSENT, HOOKS, SETTINGS, Path, Reach, Variable

_T = TypeVar("_T")
_ATTEMPTS = 20
_TURN = threading.Condition()
_TRACING: list[tuple[int, bool]] = []  # each trace's thread, and whether it has put old values in place


class Outside:
    """The values by their paths. `copies` is the memo of `copy.deepcopy`, with any arrays that are copied already."""

    def __init__(self, model: Any, attributes: dict[str, Any], copies: dict[int, Any]) -> None:
        self._values: dict[Path, Any] = {}
        self._contents: dict[Path, Contents] = {}
        with _TURN:
            _TURN.wait_for(lambda: not any(_other_traces()))
            self._compare(model, attributes, copies)

    def run(self, model: Any, attributes: dict[str, Any], work: Callable[[Reach], _T]) -> _T:
        """`work`, with the kept values in place. It is done again if another thread assigns to one meanwhile."""
        for _ in range(_ATTEMPTS):
            with self._in_place(model, attributes) as reach:
                before = [(each, each.get()) for each in reach.variables if each.name not in reach.assigned]
                before += reach.methods  # cloudpickle replaces these whenever another thread receives the class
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
                reach, old = self._compare(model, attributes, {})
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
        reach, old = self._compare(model, attributes, {})
        return replaced(old, reach.assigned)

    def _compare(self, model: Any, attributes: dict[str, Any], copies: dict[int, Any]) -> tuple[Reach, list[Any]]:
        """Keeps each value that is met for the first time. Returns the variables that differ, with the kept values."""
        old = []

        def visit(path: Path, variable: Variable) -> list[Any]:
            value = variable.get()
            now = contents(None if value is ABSENT else value)
            if path not in self._values:
                if value is not ABSENT:
                    self._values[path], self._contents[path] = _copied(value, now, copies), now
                return now.shared
            if path not in self._contents:
                self._contents[path] = contents(self._values[path])
            then = self._contents[path]
            same = now.checksum == then.checksum and list(map(id, now.shared)) == list(map(id, then.shared))
            if value is not self._values[path] and (value is ABSENT or not same):
                old.append((variable, _copied(self._values[path], then, copies)))
            return then.shared

        return Reach(model, attributes, HOOKS + SETTINGS, visit), old

    def __deepcopy__(self, _: Any) -> "Outside":
        return self

    def __getstate__(self) -> dict[str, Any]:
        """A value that cannot be sent, such as a lock or a module, is left to the other process."""
        return {"values": {path: _sendable(value) for path, value in self._values.items()}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._values, self._contents = {}, {}
        for path, (form, value) in state["values"].items():
            with contextlib.suppress(ImportError, AttributeError):
                if form:
                    self._values[path] = pickle.loads(value) if form == "bytes" else value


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


def _copied(value: Any, held: Contents, copies: dict[int, Any]) -> Any:
    copies.update({id(each): each for each in held.shared})
    try:
        return copy.deepcopy(value, copies)
    except Exception:  # an object may refuse in any way, and then stays shared
        copies.pop(id(value), None)
        return value


def _sendable(value: Any) -> tuple[str | None, Any]:
    """As it is if pickle takes it, or else as cloudpickle's bytes, which a lambda or a redefined function needs."""
    if isinstance(value, types.ModuleType):
        return None, None
    with contextlib.suppress(Exception):
        pickle.dumps(value, protocol=5, buffer_callback=lambda _: False)
        return "value", value
    with contextlib.suppress(Exception):
        import cloudpickle

        return "bytes", cloudpickle.dumps(value)
    return None, None
