"""Turns numbers, as users hold them, into floating NumPy arrays with NaN where one is missing."""

import datetime
import math
import numbers
import re
import sys
from typing import Any

import numpy as np

from cupf.data.tables import columns_of, is_pandas, is_table
from cupf.device.arrays import on_gpu

_KEPT = (np.dtype(np.float64), np.dtype(np.float32))
_NUMBERS = frozenset({float, int, np.float64})
_DATES = (datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64)
_NUMERAL = re.compile(r"\s*[-+]?\d+(\.\d*)?([eE][-+]?\d+)?\s*")


def finite_number(value: Any, name: str) -> float:
    number = value if type(value) is float else as_floats(value, name)
    if getattr(number, "ndim", 0) or not math.isfinite(number):
        raise ValueError(f"{name} is {value!r}. Pass one finite number.")
    return float(number)


def as_floats(value: Any, name: str) -> np.ndarray:
    """A float32 or float64 array, which is `value` itself if it is one already."""
    if type(value) in _NUMBERS:
        return np.array(float(value))
    if type(value) is not np.ndarray:
        value = _as_array(value, name)
    if value.dtype in _KEPT:
        return value
    kind = value.dtype.kind
    if kind in "biuf" or not value.size:
        return np.asarray(value, np.float64)
    return np.array([_as_float(item, name, value) for item in value.flat]).reshape(value.shape)


def flat_rows(array: np.ndarray) -> np.ndarray:
    """(B, T, ...) as (B, T, values)."""
    if array.ndim < 4:
        return array if array.ndim == 3 else array[..., None]
    return array.reshape(*array.shape[:2], math.prod(array.shape[2:]))


def _as_array(value: Any, name: str) -> np.ndarray:
    if on_gpu(value):
        return value.get()
    if isinstance(value, np.ma.MaskedArray):
        present = ~np.ma.getmaskarray(value)
        filled = np.full(value.shape, np.nan)
        filled[present] = as_floats(np.asarray(value)[present], name)
        return filled
    if is_table(value) and not is_pandas(value, "DataFrame") and value.shape[1]:
        # Converted whole, its dates would become numbers.
        return np.stack([as_floats(column, f"{name}[{label!r}]") for label, column in columns_of(value)], axis=1)
    if not isinstance(value, list | tuple):
        return np.asarray(value)
    if _holds_masks(value) or (value and is_table(value[0])):
        return _from_rows(value, name)  # NumPy would drop the masks, or the columns' types
    try:
        array = np.asarray(value)
    except (ValueError, TypeError):
        return _from_rows(value, name)
    # One word among numbers makes text of them all, and the error should show that word.
    return np.asarray(value, object) if array.dtype.kind in "SU" else array


def _holds_masks(items: list | tuple) -> bool:
    """At any depth."""
    kinds = set(map(type, items))
    if any(issubclass(kind, np.ma.MaskedArray) for kind in kinds):
        return True
    nested = any(issubclass(kind, list | tuple) for kind in kinds)
    return nested and _holds_masks([item for row in items if isinstance(row, (list, tuple)) for item in row])


def _from_rows(items: list | tuple, name: str) -> np.ndarray:
    """Rows of one shape, among which None, NaN or `masked` stands for a whole missing row."""
    rows = {k: as_floats(item, name) for k, item in enumerate(items) if item is not None and item is not np.ma.masked}
    # Rows of None have fewer axes than they stand for.
    fullest = max((row.shape for row in rows.values()), key=len, default=())
    short = {fullest[:n] for n in range(len(fullest))}
    rows = {k: row for k, row in rows.items() if row.shape not in short or not np.isnan(row).all()}
    shapes = sorted({row.shape for row in rows.values()}) or [()]
    if len(shapes) > 1:
        raise ValueError(
            f"{name} has rows of shapes {shapes[0]} and {shapes[-1]}. Give every row the same shape, with NaN "
            "for each missing value."
        )
    array = np.full((len(items), *shapes[0]), np.nan)
    for k, row in rows.items():
        array[k] = row
    return array


def _as_float(item: Any, name: str, array: np.ndarray) -> float:
    if item is None or item is np.ma.masked or item is getattr(sys.modules.get("pandas"), "NA", None):
        return math.nan
    if isinstance(item, str | bytes):
        # pandas makes text of a whole column for one cell that is no number, so show that cell.
        odd = (cell for cell in array.flat if isinstance(cell, str) and not _NUMERAL.fullmatch(cell))
        raise TypeError(
            f"{name} holds text, such as {str(next(odd, item))!r}. Pass only numbers, with NaN or None where one is "
            "missing. For a CSV, give pandas.read_csv the file's sep, decimal, thousands, na_values and skiprows; "
            "pandas.to_datetime reads dates."
        )
    if isinstance(item, _DATES) or is_pandas(item, "Period"):
        raise TypeError(
            f"{name} holds dates or durations, such as {item}. Make numbers of them in the model's unit of time: "
            "for days, (dates - dates[0]) / np.timedelta64(1, 'D')."
        )
    if isinstance(item, numbers.Number | np.bool_) and not isinstance(item, complex | np.complexfloating):
        return float(item)  # type: ignore[arg-type]
    raise TypeError(f"{name} holds a {type(item).__name__}. Pass real numbers, in an array or a list.")
