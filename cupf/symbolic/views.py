"""`a[i]` is a view in NumPy. With a traced `i` it has elements of its own, which are kept in step with the array's."""

import contextlib
import copy
import operator
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from cupf.errors import ModelError
from cupf.symbolic import messages
from cupf.symbolic.context import ACTIVE, Trace, active, refuse
from cupf.symbolic.symbols import Traced

_MOST_COMPARED = 4096  # a larger table is not copied to see whether it changes
_ROWS: weakref.WeakKeyDictionary[Trace, list[weakref.ref]] = weakref.WeakKeyDictionary()


class _Row(np.ndarray):
    """Owns the elements, so that it lives as long as any view of them."""

    link: "_Link | _TableLink | None" = None

    def __del__(self) -> None:
        if self.link and (trace := ACTIVE.get()) and (fault := self.link.fault(self)):
            trace.refusal = ModelError(fault)


class _Link:
    """To a traced array. `read` gives the row from the array, and `write` puts it there."""

    def __init__(self, row: _Row, array: np.ndarray, read: Callable[[], Any], write: Callable[[Any], None]) -> None:
        self.array, self.read, self.write = array, read, write
        self.row_was, self.array_was = list(row.flat), list(array.flat)

    def fault(self, row: _Row) -> str | None:
        return None if _same(row, self.row_was) and _same(self.array, self.array_was) else messages.UNSEEN_WRITE

    def push(self, row: _Row) -> None:
        if not _same(row, self.row_was):
            if not self.array.flags.writeable:
                refuse("This array is read-only. Take a copy of it first.")
            self.write(row.view(np.ndarray))

    def pull(self, row: _Row) -> None:
        if not _same(self.array, self.array_was):
            row[...] = self.read()
        self.row_was, self.array_was = list(row.flat), list(self.array.flat)


class _TableLink:
    """To plain numbers, which cannot follow. Either may change only once the other is gone."""

    def __init__(self, row: _Row, table: Any) -> None:
        self.row_was = list(row.flat)
        while isinstance(getattr(table, "base", None), np.ndarray):
            table = table.base
        self.table = weakref.ref(table) if isinstance(table, np.ndarray) else lambda: table
        self.table_was = copy.deepcopy(table) if np.size(table) <= _MOST_COMPARED else None

    def fault(self, row: _Row) -> str | None:
        if (table := self.table()) is None:
            return None
        kept = self.table_was is None or np.asarray(table).tobytes() == np.asarray(self.table_was).tobytes()
        return None if kept and _same(row, self.row_was) else messages.ROW_OF_TABLE

    def push(self, row: _Row) -> None:
        if fault := self.fault(row):
            refuse(fault)

    def pull(self, row: _Row) -> None:
        pass


def _same(array: np.ndarray, elements: list[Any]) -> bool:
    return all(map(operator.is_, array.flat, elements))


def of_traced(values: Traced, array: np.ndarray, read: Callable[[], Any], write: Callable[[Any], None]) -> Traced:
    row = _new_row(values)
    row.link = _Link(row, array, read, write)
    return row.view(Traced)


def of_table(values: Traced, table: Any) -> Traced:
    row = _new_row(values)
    row.link = _TableLink(row, table)
    return row.view(Traced)


def _new_row(values: Traced) -> _Row:
    row = _Row(values.shape, object)
    row[...] = values
    _ROWS.setdefault(active(), []).append(weakref.ref(row))
    return row


def _in_use() -> list[Any]:
    """Oldest first, so a row comes after any that it was taken from."""
    references = _ROWS.get(active(), [])
    references[:] = [each for each in references if each() is not None]
    return [each() for each in references]


def check_tables() -> None:
    """The last chance to compare, as a table is dropped."""
    for row in _in_use() if (trace := ACTIVE.get()) else ():
        if trace and isinstance(row.link, _TableLink) and (fault := row.link.fault(row)):
            trace.refusal = ModelError(fault)


def require_current() -> None:
    """Refuses a change that went round `writing`."""
    for row in _in_use():
        if fault := row.link.fault(row):
            refuse(fault)


@contextlib.contextmanager
def writing(array: np.ndarray) -> Iterator[None]:
    """Round each change of a traced array."""
    require_current()
    active().note_change(array)
    yield
    rows = _in_use()
    for row in reversed(rows):
        row.link.push(row)
    for row in rows:
        row.link.pull(row)
