"""Rows always go by position. These are the checks that their labels, a pandas Index, do not say otherwise."""

import contextlib
import datetime
import re
import sys
from typing import Any, NamedTuple

import numpy as np

from cupf.data.tables import is_pandas

_UNEVEN = 1.5  # the longest gap over the shortest; months and changes of the clock stay below it
# The one way to write a date that cannot be misread.
_ISO_DATE = re.compile(r"\d{4}-\d\d(-\d\d([T ][\d:.]+(Z|[-+][\d:]+)?)?)?")


class Mismatch(NamedTuple):
    message: str
    moved: bool = False  # one has the other's label in another row


def dates_of(index: Any) -> np.ndarray | None:
    """As datetime64, in UTC if they have a zone; a period is its start. None if the labels are not dates."""
    if is_pandas(index, "DatetimeIndex"):
        return (index.tz_convert(None) if index.tz else index).to_numpy()
    if is_pandas(index, "PeriodIndex"):
        return index.asfreq("us", "start").asi8.view("M8[us]")
    if index.dtype.kind not in "OMU" or index.nlevels > 1:
        return None
    present = index.dropna()
    if not len(present) or date_of(present[0]) is None:
        return None
    dates = np.array([date_of(label) for label in index.tolist()], "M8[us]")
    return dates if np.isnat(dates).sum() == len(index) - len(present) else None


def date_of(label: Any) -> np.datetime64 | None:
    """The same for one label."""
    if isinstance(label, str):
        with contextlib.suppress(ValueError):
            if found := _ISO_DATE.fullmatch(label):
                return date_of(datetime.datetime.fromisoformat(label)) if found[3] else np.datetime64(label)
    if is_pandas(label, "Timestamp"):
        return label.to_datetime64()
    if is_pandas(label, "Period"):
        return np.datetime64(label.asfreq("us", "start").ordinal, "us")
    if isinstance(label, datetime.datetime) and label.tzinfo:
        label = label.astimezone(datetime.UTC).replace(tzinfo=None)
    dated = isinstance(label, datetime.date | np.datetime64) and label == label  # NaT is not
    return np.datetime64(label) if dated else None


def index_of(rows: Any) -> Any:
    """That of a list of pandas rows which have kept their dates; else None."""
    if not isinstance(rows, list | tuple) or not rows or not is_pandas(rows[0], "Series"):
        return None
    labels = [getattr(row, "name", None) for row in rows]
    return None if any(date_of(label) is None for label in labels) else sys.modules["pandas"].Index(labels)


def shown(date: np.datetime64) -> str:
    return str(np.datetime_as_string(date, "auto"))


def disorder(index: Any, name: str, timed: bool) -> str | None:
    """What is wrong with dates or durations that go back; or, unless the rows are `timed`, of which one is missing."""
    levels = (index.get_level_values(k) for k in range(index.nlevels))
    found = (each.to_numpy() if is_pandas(each, "TimedeltaIndex") else dates_of(each) for each in levels)
    if (dates := next((each for each in found if each is not None), None)) is None:
        return None
    if not timed and (missing := np.isnat(dates)).any():
        return (
            f"{name} has no date in row {missing.argmax()}, and every row counts as a step. Drop a file's empty rows "
            f"with {name}[{name}.index.notna()], or pass {name}.to_numpy() if they are meant."
        )
    if (back := dates[1:] < dates[:-1]).any():
        row = back.argmax() + 1
        return (
            f"{name}'s dates go back in row {row}, from {index[row - 1]} to {index[row]}, and rows are filtered in "
            f"order. Check that day and month were read the right way round, then pass {name}.sort_index(), or "
            f"{name}.to_numpy() if this order is meant."
        )
    return None


def look_transposed(along_time: Any, across: Any) -> bool:
    """Of the labels on two axes. With equal lengths, no shape would show it."""
    if not is_pandas(across, "DatetimeIndex", "PeriodIndex") or along_time is None:
        return False
    return len(along_time) == len(across) > 1 and dates_of(along_time) is None


def gap_range(dates: np.ndarray) -> tuple[float, float] | None:
    """The shortest and the longest, in seconds. None if there is no gap, or the dates go back."""
    gaps = np.diff(dates.astype("M8[us]") if np.datetime_data(dates.dtype)[0] == "M" else dates) / np.timedelta64(
        1, "s"
    )
    return (float(gaps.min()), float(gaps.max())) if gaps.size and gaps.min() >= 0 else None


def are_uneven(gaps: tuple[float, float] | None) -> bool:
    return gaps is not None and gaps[1] > _UNEVEN * gaps[0]


def mismatch(index: Any, name: str, lead: Any, lead_name: str) -> Mismatch | None:
    """What is wrong with the rows of `name`, beside those of `lead_name`."""
    if len(index) != len(lead) or (index.dtype == lead.dtype and index.equals(lead)):
        return None
    dates, lead_dates = dates_of(index), dates_of(lead)
    comparable = index.nlevels == lead.nlevels and (index.dtype == lead.dtype or dates is lead_dates)
    if comparable and index.equals(lead):
        return None
    if comparable and index.isin(lead).all() and lead.isin(index).all():
        return Mismatch(
            f"{name} has the labels of {lead_name}'s index in another order, and rows are matched by position. "
            f"Pass it through .reindex({lead_name}.index), or through .to_numpy() if its order is meant.",
            moved=True,
        )
    if dates is not None and lead_dates is not None:
        if is_pandas(index, "PeriodIndex") != is_pandas(lead, "PeriodIndex"):
            return Mismatch(
                f"One of {name} and {lead_name} is indexed by periods and the other by dates, so their rows cannot be "
                "compared, and go by position. Give both one kind of index, with .to_period() or .to_timestamp()."
            )
        word, (row, moved) = "dated", _other_date(index, dates, lead, lead_dates)
    else:
        word, row, moved = "labelled", _other_label(index, lead), False
    if row is None:
        return None
    return Mismatch(
        f"{name} is {word} {index[row]} in row {row}, where {lead_name} is {word} {lead[row]}, and rows are matched by "
        f"position. Pass it through .reindex({lead_name}.index), or through .to_numpy() if that is meant.",
        moved,
    )


def _other_date(index: Any, dates: np.ndarray, lead: Any, lead_dates: np.ndarray) -> tuple[int | None, bool]:
    """A row in which they differ, and whether `lead` has that date in another."""
    differ = (dates != lead_dates) & ~(np.isnat(dates) & np.isnat(lead_dates))
    zoned = [getattr(each, "tz", None) is not None for each in (index, lead)]
    if zoned[0] != zoned[1]:  # dates with no zone may be in UTC, or in the other's local time
        local, plain = (index, lead_dates) if zoned[0] else (lead, dates)
        differ &= (local.tz_localize(None).to_numpy() != plain).any()
    alike = zoned[0] == zoned[1] and type(index) is type(lead) and is_pandas(index, "DatetimeIndex", "PeriodIndex")
    if alike and (moved := differ & np.isin(dates, lead_dates)).any():
        return int(moved.argmax()), True
    return int(differ.argmax()) if differ.any() else None, False


def _other_label(index: Any, lead: Any) -> int | None:
    if is_numbered(index) or is_numbered(lead):
        return None
    return next((row for row, (own, other) in enumerate(zip(index, lead, strict=True)) if str(own) != str(other)), None)


def is_numbered(index: Any) -> bool:
    return index.dtype.kind in "iu" and np.array_equal(index, np.arange(len(index)))
