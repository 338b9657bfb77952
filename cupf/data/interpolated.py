"""An input that is known at its own times, the knots, and how it is read between them."""

from typing import Any, NamedTuple

import numpy as np

from cupf.checks import one_of
from cupf.data.coerce import as_floats
from cupf.data.labels import Reader
from cupf.data.tables import is_table
from cupf.data.wrappers import PerFilter, filters_first

_ROUNDING = 4  # units in the last place by which one computed time may miss a knot
# Sums of many steps drift further. That is allowed for while it is small beside both the time and the knots' gap.
_DRIFT_OF_TIME, _DRIFT_OF_GAP = 1e-12, 1e-8


class Knots(NamedTuple):
    times: np.ndarray
    tolerances: np.ndarray  # a time this near to a knot is that knot
    kind: str


class Interpolated:
    """An input known at its own increasing `times`, and read at `step.t`.

    `values` has a row for each time, and may be a PerFilter. `kind` is "linear", or "previous", which holds each value
    until the next time. A time within rounding of one of `times` is that time. Reading outside them is an error.
    """

    def __init__(self, times: Any, values: Any, kind: str = "linear") -> None:
        self.kind = one_of(kind, "Interpolated's kind", ("linear", "previous"))
        given = as_floats(times, "Interpolated's times")
        self.times = np.array(given, np.float64)
        if self.times.ndim != 1 or not self.times.size or not np.isfinite(self.times).all():
            raise ValueError("Interpolated's times must be a 1-D array of finite numbers, with at least one.")
        if (backward := np.flatnonzero(np.diff(self.times) <= 0)).size:
            earlier, later = self.times[backward[0] : backward[0] + 2]
            raise ValueError(f"Interpolated's times must increase, but {later} follows {earlier}. Sort the rows.")
        self._tolerances = _tolerances(given)
        self._per_filter = isinstance(values, PerFilter)
        reader = Reader(n_filters=_count_filters(values.values, len(given)) if self._per_filter else None)
        reader.note_rows(times, "times")
        array = np.array(reader.read(values, "Interpolated's values"), np.float64)
        self.values, self._labels = array if self._per_filter else array[0], reader.labels
        if array.shape[1:2] != self.times.shape:
            raise ValueError(
                f"Interpolated has {len(self.times)} times, but values of shape {self.values.shape}. Pass a row for "
                "each time, or PerFilter(values) with the filters first."
            )


def _count_filters(values: Any, n_times: int) -> int:
    if not is_table(values):
        return len(np.atleast_1d(as_floats(values, "Interpolated's values")))
    n_rows, n_columns = values.shape
    return n_rows if n_rows != n_times and filters_first(values, n_rows) else n_columns


def _tolerances(times: np.ndarray) -> np.ndarray:
    exact = times.astype(np.float64)
    if len(times) == 1:
        return _ROUNDING * np.spacing(np.abs(exact))
    gaps = np.diff(exact)
    gap = np.minimum(np.r_[gaps[0], gaps], np.r_[gaps, gaps[-1]])  # to the nearer neighbour
    size = np.maximum(np.abs(exact), gap)
    stored = np.minimum(np.spacing(np.abs(times)) / 2, gap / 100)  # matters for knots that came in float32
    drift = np.minimum(_DRIFT_OF_TIME * size, _DRIFT_OF_GAP * gap)
    return np.minimum(np.max([_ROUNDING * np.spacing(size), stored, drift], axis=0), gap / 4)


class Interpolator:
    """Reads inputs at the times `at`, which do not decrease. Those from one table share the search of its knots."""

    def __init__(self, at: np.ndarray) -> None:
        self.at = at
        self._knots: Knots | None = None

    def read(self, knots: Knots, values: np.ndarray, name: Any) -> np.ndarray:
        """Of (B, K) `values`, known at `knots`."""
        if not self.at.size:
            return np.empty((len(values), 0))
        last, self._knots = self._knots, knots
        if last is not knots and (last is None or not all(map(np.array_equal, knots[:2], last[:2]))):
            self._place = _locate(knots, self.at, name)
        near, previous, snapped = self._place
        if knots.kind == "previous":
            return values[:, near].take(previous, axis=1)
        rows = [np.interp(snapped, knots.times[near], row) for row in values[:, near]]
        return rows[0][None] if len(rows) == 1 else np.array(rows)


def _locate(knots: Knots, at: np.ndarray, name: Any) -> tuple[slice, np.ndarray, np.ndarray]:
    """The knots that are needed; among those the one before each time; and the times, moved onto any that are near."""
    first, last = knots.times[0], knots.times[-1]
    slack = _ROUNDING * np.spacing(max(abs(first), abs(last)))
    early = at[0] < first - max(slack, knots.tolerances[0])
    if early or at[-1] > last + max(slack, knots.tolerances[-1]):
        raise ValueError(
            f"The input {name!r} is known from time {first} to {last}, but the model reads it at "
            f"{at[0] if early else at[-1]}. Extend its times and values to cover that."
        )
    # Only the knots that are needed, so that one step does not cost a pass over them all.
    near = slice(max(knots.times.searchsorted(at[0]) - 1, 0), knots.times.searchsorted(at[-1]) + 1)
    times, tolerances = knots.times[near], knots.tolerances[near]
    # Counting the knots up to each time is quicker than a search for each, as there are mostly more times than knots.
    passed = np.bincount(at.searchsorted(times[1:] - tolerances[1:]), minlength=len(at) + 1)
    previous = passed[:-1].cumsum()
    return near, previous, np.where(at <= (times + tolerances).take(previous), times.take(previous), at)
