"""A small table that needs no pandas."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cupf.results.extras import require
from cupf.results.tables import html_table


class Summary(dict[str, dict[str, float]]):
    """`summary[row][column]` is a number, and it prints as a table."""

    @classmethod
    def of(cls, rows: Sequence[str], columns: dict[str, np.ndarray]) -> "Summary":
        return cls({row: {name: float(each[k]) for name, each in columns.items()} for k, row in enumerate(rows)})

    def to_pandas(self) -> Any:
        """The same table as a DataFrame."""
        return require("pandas", "to_pandas").DataFrame.from_dict(self, orient="index")

    def _cells(self) -> list[list[str]]:
        header = ["", *next(iter(self.values()), ())]
        return [header, *([row, *(f"{x:.6g}" for x in values.values())] for row, values in self.items())]

    def _repr_html_(self, caption: str = "") -> str:
        header, *rows = self._cells()
        return html_table(caption, rows, header)

    def __repr__(self) -> str:
        cells = self._cells()
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in cells)
