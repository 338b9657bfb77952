"""Reads each array of a call, and holds its labels against those that came before it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from cupf.data import rows
from cupf.data.coerce import as_floats
from cupf.data.names import Names, as_names, is_numbering, listed, name_nothing, order_of, require_same_columns
from cupf.data.tables import axes_of, is_data_array, is_pandas, label_of
from cupf.data.wrappers import PerFilter, by_filter, filters_first
from cupf.errors import warn
from cupf.layout import Layout

PLAIN = frozenset({np.ndarray, float, int, np.float64, np.float32, type(None)})


class Labels(NamedTuple):
    """What a filter remembers of the labels on its data."""

    filters: Names | None = None
    columns: Mapping[str, Names] = {}  # of each table that the model reads as a vector, such as "inputs['wind']"
    channels: Layout | None = None  # of the last y that had names
    by_position: bool = False  # the model read those channels as one vector
    last_date: np.datetime64 | None = None
    date_gaps: tuple[float, float] | None = None  # the shortest and the longest so far, in seconds


NO_LABELS = Labels()


class Reader:
    """For one call. The first array to label an axis leads, and `labels` grows by what is read."""

    _filters_of: str | None = None  # the first array of this call to name the filters
    _date: np.datetime64 | None = None  # of a single y
    _warned = False
    _all_pandas = True  # of the arrays whose rows have labels

    def __init__(self, labels: Labels = NO_LABELS, n_filters: int | None = None, single: bool = False) -> None:
        """`single` says that nothing has a time axis."""
        self.labels, self.n_filters, self.single = labels, n_filters, single
        self.leads: dict[int | None, tuple[str, Any]] = {}  # the first name and index of rows: shared, or a filter's

    def read(self, value: Any, name: str) -> np.ndarray:
        """`value` with a leading axis, of length 1 or of the filters, which it puts in their order."""
        if type(value) in PLAIN:
            return as_floats(value, name)[None]
        array = by_filter(value, name, self.n_filters)
        if not isinstance(value, PerFilter):
            self._all_pandas &= not is_data_array(value)
            self._note(value, axes_of(value), name, not self.single)
            return array
        if type(values := value.values) is np.ndarray:
            return array
        if isinstance(values, list | tuple) and not hasattr(values, "_fields"):
            return self._read_listed(array, values, name)
        axes = axes_of(values) or [None]
        filters, *others = axes if filters_first(values, self.n_filters) else axes[::-1]
        if others and not self.single:
            self.check_axes(others[0], filters, name)
        self._note(None, others, name, not self.single)
        return self.in_order(array, filters, name)

    def _read_listed(self, array: np.ndarray, items: list | tuple, name: str) -> np.ndarray:
        """Of a list with an item for each filter. Series whose names all differ name the filters."""
        if not axes_of(next((item for item in items if item is not None), None)):
            return array
        own = [None] if self.single else [label_of(item) for item in items]
        order = self._order(own, name) if None not in own and len(set(own)) == len(own) else None
        for which, place in enumerate(order or range(len(items))):
            self._note(items[place], axes_of(items[place]), name, not self.single, which)
        return array if order is None else array[order]

    def read_again(self, array: np.ndarray, labels: Labels, name: str) -> np.ndarray:
        """Of what another Reader has read, and found those labels on."""
        for names in labels.columns.values():
            self._note_columns(names, name)
        return self.in_order(array, labels.filters, name)

    def in_order(self, array: np.ndarray, filters: Any, name: str) -> np.ndarray:
        """Of an array with a row for each filter. `filters` are the rows' labels, if any."""
        order = None if filters is None else self._order(filters, name)
        return array if order is None else array[order]

    def note_rows(self, value: Any, name: str) -> None:
        """Of an array or a list of rows that is read elsewhere."""
        self._note(None, [rows.index_of(value)] if isinstance(value, list | tuple) else axes_of(value)[:1], name, True)

    def check_dates(self, of_y: bool, timed: bool = False, index: Any = None) -> None:
        """Rows are filtered in order, so their dates must not go back. Unless they are `timed`, none may be missing.

        It checks those of y, whose own pandas `index` that is, or else those of the inputs where y has none.
        """
        for name, lead in self.leads.values():
            if (name == "y") == of_y and (message := rows.disorder(lead, name, timed)):
                if not timed and is_pandas(index, "DatetimeIndex", "PeriodIndex"):
                    raise ValueError(message)
                self._warn_once(message)

    def note_dates(self, y: Any, later: bool) -> bool:
        """Those of `y` must follow the ones already filtered. `later` says that its times do.

        Returns whether they are unevenly spaced, or make the dates so far more so.
        """
        if self.single:
            self._date = _date_of_row(y)
            dates = None if self._date is None else np.array([self._date])
        else:
            name, lead = next(iter(self.leads.values()))
            dates = rows.dates_of(lead) if name == "y" else None
        if dates is None or not (dates := dates[~np.isnat(dates)]).size:
            return False
        first, seen, before = dates.min(), self.labels.last_date, self.labels.date_gaps
        if repeated := seen is not None and (first < seen or (first == seen and not later)):
            warn(
                f"y starts at {rows.shown(first)}, but the filter has already seen the dates up to "
                f"{rows.shown(seen)}, and takes these rows for new ones. Pass only later rows, start again with run, "
                "or pass a plain array if they are new."
            )
        own = rows.gap_range(dates if seen is None or repeated else np.append(seen, dates))
        gaps = (min(own[0], before[0]), max(own[1], before[1])) if own and before else own or before
        self.labels = self.labels._replace(last_date=dates.max(), date_gaps=gaps)
        return rows.are_uneven(own) or (gaps != before and rows.are_uneven(gaps))

    def note_row(self, inputs: Any) -> None:
        """The inputs of a single step may have kept their date, as its y may."""
        if self._date is not None and (date := _date_of_row(inputs)) is not None and date != self._date:
            warn(
                f"inputs is dated {rows.shown(date)}, where y is dated {rows.shown(self._date)}. Pass the same row of "
                "each, or dict(inputs) if a lag is meant."
            )

    def check_axes(self, along_time: Any, across: Any, name: str) -> None:
        if rows.look_transposed(along_time, across):
            warn(f"{name} has dates, but not on the axis that is read as time. Transpose it, or pass a plain array.")

    def _order(self, labels: Any, name: str) -> list[int] | None:
        names, wanted, lead = as_names(labels), self.labels.filters, self._filters_of
        if wanted is not None and len(names) != len(wanted):
            return None  # the caller refuses it
        other = f"those of {lead}" if lead else "those of vary or of an earlier call"
        order = None if wanted is None else order_of(names, wanted, f"The filters of {name}", other)
        if order and not lead and name.startswith("y"):
            raise ValueError(
                f"The filters of {name} are {listed(names)}, but {other} are {listed(wanted or ())}, and results "
                "come in that order, without names. Put y's filters in the same order."
            )
        if lead is None and (wanted is None or not is_numbering(names)):
            self.labels = self.labels._replace(filters=wanted if order else names)
            self._filters_of = None if is_numbering(names) else name
        return order

    def _note(self, value: Any, axes: list[Any], name: str, timed: bool, which: int | None = None) -> None:
        """The labels on one filter's array: of its rows, if it is `timed`, and of its columns."""
        if timed and axes and axes[0] is not None and is_pandas(axes[0], "Index"):
            self._note_index(axes[0], name, which)
        if len(axes) > timed and axes[-1] is not None:
            self._note_columns(axes[-1], name)
        elif timed and isinstance(value, list | tuple) and value and axes_of(value[0]):
            for row in value:
                self._note(None, axes_of(row), name, False)

    def _note_columns(self, labels: Any, name: str) -> None:
        names, before = as_names(labels), self.labels.columns.get(name)
        if before is not None:
            require_same_columns(names, before, name)
        if names != before and (before is None or not name_nothing(names)):
            self.labels = self.labels._replace(columns={**self.labels.columns, name: names})

    def _note_index(self, index: Any, name: str, which: int | None) -> None:
        """Filters that each bring their own series may differ in their rows."""
        beside = list(self.leads) if which is None else [key for key in (None, which) if key in self.leads]
        for key in beside:
            lead_name, lead = self.leads[key]
            if found := rows.mismatch(index, name, lead, lead_name):
                of_input = name.startswith("inputs[") and lead_name == "y" and key is which is None
                if found.moved and of_input and self._all_pandas:
                    raise ValueError(found.message)
                self._warn_once(found.message)
        if which not in self.leads or (rows.is_numbered(self.leads[which][1]) and not rows.is_numbered(index)):
            self.leads[which] = ("y" if name.startswith("y") else name), index

    def _warn_once(self, message: str) -> None:
        """Every column of a table would say the same of its rows."""
        if not self._warned:
            self._warned = True
            warn(message)


def _date_of_row(row: Any) -> np.datetime64 | None:
    label = None if type(row) in (dict, list) else label_of(row.values if isinstance(row, PerFilter) else row)
    return None if label is None else rows.date_of(label)
