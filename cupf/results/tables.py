"""Short descriptions and small tables, as text and as a notebook's HTML. They need no pandas."""

import html
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from cupf.checks import import_extra

MOST_ROWS = 30
MOST_IN_FULL = 256  # rows, columns or panels; of more than this, only the first few are shown
_MOST_NAMES = 6


class Described:
    """Gives a class its `repr` and its notebook table, from `_facts`. Those that are None are left out."""

    def _facts(self) -> dict[str, Any]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={fact}' for name, fact in self._known_facts())})"

    def _repr_html_(self) -> str:
        return html_table(type(self).__name__, self._known_facts())

    def _known_facts(self) -> list[tuple[str, Any]]:
        return [(name, fact) for name, fact in self._facts().items() if fact is not None]


def html_table(caption: str, rows: Sequence[Sequence[Any]], header: Sequence[Any] = ()) -> str:
    """Each row starts with its name. All text is escaped."""
    body = [_cells("th", row[:1]) + _cells("td", row[1:]) for row in rows[:MOST_ROWS]]
    if len(rows) > MOST_ROWS:
        body.append(_cells("th", [f"and {len(rows) - MOST_ROWS:,} more"]))
    head = f"<thead><tr>{_cells('th', header)}</tr></thead>" if header else ""
    lines = "".join(f"<tr>{row}</tr>" for row in body)
    return f"<table><caption>{html.escape(caption)}</caption>{head}<tbody>{lines}</tbody></table>"


def _cells(tag: str, values: Iterable[Any]) -> str:
    return "".join(f"<{tag}>{html.escape(str(value))}</{tag}>" for value in values)


def extent(values: Any, form: str = ".2f") -> str:
    """One number, or the least and the greatest of many."""
    return " to ".join(text for text, _ in itertools.groupby(format(f(values), form) for f in (np.min, np.max)))


def listing(names: Sequence[str], most: int = _MOST_NAMES) -> str:
    more = [f"... {len(names):,} in all"] if len(names) > most else []
    return f"[{', '.join([*names[:most], *more])}]"


def failure(failed_at: Any) -> str | None:
    """Where no particle fitted, if anywhere."""
    failed = np.asarray(failed_at) >= 0
    if not failed.any():
        return None
    return f"{failed.sum():,} of {failed.size:,} filters" if failed.ndim else f"at step {failed_at}"


class Summary(dict[str, dict[str, float]]):
    """`summary[row][column]` is a number, and it prints as a table."""

    @classmethod
    def of(cls, rows: Sequence[str], columns: dict[str, np.ndarray]) -> "Summary":
        return cls({row: {name: float(each[k]) for name, each in columns.items()} for k, row in enumerate(rows)})

    def to_pandas(self) -> Any:
        """The same table as a DataFrame."""
        return import_extra("pandas", "to_pandas").DataFrame.from_dict(self, orient="index")

    def _cells(self) -> list[list[str]]:
        columns, more = list(next(iter(self.values()), ())), []
        if len(columns) > MOST_IN_FULL:
            columns, more = columns[:_MOST_NAMES], [f"and {len(columns) - _MOST_NAMES:,} more"]
        rows = ([row, *(f"{each[name]:.6g}" for name in columns), *["..."] * len(more)] for row, each in self.items())
        return [["", *columns, *more], *rows]

    def _repr_html_(self, caption: str = "") -> str:
        header, *rows = self._cells()
        return html_table(caption, rows, header)

    def __repr__(self) -> str:
        cells, more = self._cells(), ""
        if len(self) > MOST_IN_FULL:
            cells, more = cells[: 1 + MOST_ROWS], f"\nand {len(self) - MOST_ROWS:,} more"
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in cells)
        return "\n".join(lines) + more
