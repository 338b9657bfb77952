"""The graph to which symbols are adding their operations, and what a model may not do to it."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NoReturn

from cupf.errors import ModelError
from cupf.ir.graph import Graph, Line, Node, Tables
from cupf.symbolic import messages

MAX_OPERATIONS = 200_000


class Trace(Graph):
    """A graph that is being recorded. If `expected` is given, from an earlier trace, the nodes must be those again."""

    def __init__(self, tables: Tables, expected: list[Node] | None = None) -> None:
        super().__init__(tables)
        self.used: set[int] = set()  # by the model, even if to no effect
        self.flags: set[int] = set()  # numbers that were booleans before they were stored
        self.refusal: ModelError | None = None  # of something that plain numbers would have taken
        self.lines: dict[int, Line] = {}
        self.made_at: dict[int, Line | None] = {}  # of each distribution, by its id
        self.returned_line: Line | None = None  # of the distribution at work, once its method has returned
        self._expected = expected

    def append(self, node: Node) -> int:
        index = len(self.nodes)
        if index == MAX_OPERATIONS:
            raise ModelError(messages.TOO_LONG.format(limit=MAX_OPERATIONS))
        if self._expected is not None:
            expected = self._expected[index] if index < len(self._expected) else None
            if node != expected and repr(node) != repr(expected):  # NaN equals itself only as text
                raise ModelError(messages.NOT_REPEATABLE)
        elif node.args and (line := users_line() or self.returned_line):
            self.lines[index] = line
        return super().append(node)


def users_line() -> Line | None:
    """The line that a model's method, or a function that it called, is running. None outside a method."""
    frame = inspect.currentframe()
    while frame is not None and _is_passed_through(frame.f_globals.get("__name__", "")):
        frame = frame.f_back
    if frame is None or frame.f_globals.get("__name__", "").startswith("cupf.tracer"):
        return None
    return frame.f_code.co_filename, frame.f_lineno


@functools.cache
def _is_passed_through(module: str) -> bool:
    return f"{module}.".startswith(("cupf.symbolic.", "cupf.distributions.", "cupf.ir.", "numpy.", "scipy."))


ACTIVE: ContextVar[Trace | None] = ContextVar("trace", default=None)


@contextlib.contextmanager
def recording(trace: Trace) -> Iterator[Trace]:
    """Within it, symbols belong to `trace`."""
    token = ACTIVE.set(trace)
    try:
        yield trace
    finally:
        ACTIVE.reset(token)


def active() -> Trace:
    trace = ACTIVE.get()
    if trace is None:
        raise ModelError(messages.STALE)
    return trace


def refuse(message: str) -> NoReturn:
    """Raises an error that the model cannot make good by catching it."""
    trace = active()
    trace.refusal = ModelError(message)
    raise trace.refusal
