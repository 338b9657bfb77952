"""The graph to which symbols are adding their operations, and what a model may not do to it."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NoReturn

from cupf.errors import ModelError
from cupf.ir.graph import Graph, Node, Tables
from cupf.symbolic import messages

MAX_OPERATIONS = 200_000


class Trace(Graph):
    """A graph that is being recorded. If `expected` is given, from an earlier trace, the nodes must be those again."""

    def __init__(self, tables: Tables, expected: list[Node] | None = None) -> None:
        super().__init__(tables)
        self.used: set[int] = set()  # by the model, even if to no effect
        self.flags: set[int] = set()  # numbers that were booleans before they were stored
        self.refusal: ModelError | None = None  # of something that plain numbers would have taken
        self._expected = expected

    def append(self, node: Node) -> int:
        index = len(self.nodes)
        if index == MAX_OPERATIONS:
            raise ModelError(messages.TOO_LONG.format(limit=MAX_OPERATIONS))
        if self._expected is not None:
            expected = self._expected[index] if index < len(self._expected) else None
            if node != expected and repr(node) != repr(expected):  # NaN equals itself only as text
                raise ModelError(messages.NOT_REPEATABLE)
        return super().append(node)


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
