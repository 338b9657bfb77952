"""What a user wraps data in, to say how the filter is to read it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cupf.data.coerce import as_floats, is_pandas

_EDGE_ROUNDING = 4  # units in the last place by which a computed time may pass the end of a table


@dataclass(frozen=True, eq=False)
class PerFilter:
    """Observations or an input that differ between the filters of a batch.

    `values` is (B, T, ...), a DataFrame whose columns are the filters, or a dict of those. In `step` it is (B, ...).
    """

    values: Any


def by_filter(value: Any, name: str, n_filters: int | None) -> np.ndarray:
    """`value` with a leading axis: of the filters if it is a PerFilter, else of length 1."""
    if not isinstance(value, PerFilter):
        return as_floats(value, name)[None]
    array = as_floats(value.values, name)
    array = array.T if is_pandas(value.values, "DataFrame") else array
    if not array.ndim:
        raise ValueError(f"PerFilter({name}) is one number. Give it a leading axis, with a row for each filter.")
    check_filters(len(array), name, n_filters)
    return array


def check_filters(count: int, name: str, n_filters: int | None) -> None:
    if count != n_filters:
        runs = "there is no batch" if n_filters is None else f"the batch has {n_filters}"
        raise ValueError(
            f"PerFilter({name}) holds {count} filters, but {runs}. Put the filters on its first axis (in a "
            "DataFrame, in its columns), and make the filter with that many as `batch`."
        )


class Interpolated:
    """An input known at its own increasing `times`, read linearly at `step.t`.

    `values` has a row for each time, and may be a PerFilter. Reading outside `times` is an error.
    """

    def __init__(self, times: Any, values: Any) -> None:
        self.times = np.array(as_floats(times, "Interpolated's times"), np.float64)
        if self.times.ndim != 1 or not self.times.size or not np.isfinite(self.times).all():
            raise ValueError("Interpolated's times must be a 1-D array of finite numbers, with at least one.")
        if (backward := np.flatnonzero(np.diff(self.times) <= 0)).size:
            earlier, later = self.times[backward[0] : backward[0] + 2]
            raise ValueError(f"Interpolated's times must increase, but {later} follows {earlier}. Sort the rows.")
        self._per_filter = isinstance(values, PerFilter)
        inner = values.values if self._per_filter else values
        array = np.array(as_floats(inner, "Interpolated's values"), np.float64)
        self.values = array.T if self._per_filter and is_pandas(inner, "DataFrame") else array
        if self.values.shape[self._per_filter :][:1] != self.times.shape:
            raise ValueError(
                f"Interpolated has {len(self.times)} times, but values of shape {self.values.shape}. Pass a row for "
                "each time, or PerFilter(values) with the filters first."
            )


def interpolate(knots: np.ndarray, values: np.ndarray, at: np.ndarray, name: Any) -> np.ndarray:
    """(B, K) `values`, known at `knots`, read at the times `at`, which do not decrease."""
    first, last = knots[0], knots[-1]
    slack = _EDGE_ROUNDING * np.spacing(max(abs(first), abs(last)))
    if at.size and (at[0] < first - slack or at[-1] > last + slack):
        raise ValueError(
            f"The input {name!r} is known from time {first} to {last}, but the model reads it at "
            f"{at[0] if at[0] < first - slack else at[-1]}. Extend its times and values to cover that."
        )
    # Only the knots that are needed, so that one step does not cost a pass over them all.
    near = slice(max(knots.searchsorted(at[0]) - 1, 0), knots.searchsorted(at[-1]) + 1) if at.size else slice(1)
    return np.array([np.interp(at, knots[near], row[near]) for row in values])
