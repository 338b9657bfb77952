"""The times of a series, the gaps between them, and the substeps of each gap."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from cupf.data.coerce import as_floats, finite_number
from cupf.errors import warn

MAX_STEPS = 2**32 - 1
MAX_SUBSTEPS = 10**6
_TOLERANCE = 1e-5  # relative: gaps that close are the same gap
# Rounding may also have moved a gap by this fraction of its times, for those given in float64 and in float32.
_ROUNDING, _COARSE_ROUNDING = 2.0**-51, 2.0**-23
_ULP = 2.0**-52
_MOST_ROUNDING = 0.125  # of a gap or a substep, so that a row left out of very coarse times still shows

GapRange = tuple[float, float]
NO_GAPS: GapRange = (math.inf, 0.0)


class Timeline(NamedTuple):
    edges: np.ndarray  # (T + 1,) the time before the first observation, then each observation's
    # The least and greatest gap since the filter's start, a first one of zero aside. Each gap counts as nearer to the
    # others by its rounding.
    gap_range: GapRange
    same_gap: float | None  # the one gap of these steps, if they have one
    rounding: float = 0.0  # of a gap, as a fraction of its times

    def gaps(self, start: int, stop: int) -> np.ndarray:
        if self.same_gap is not None:
            return np.array((self.same_gap,)).repeat(stop - start)
        return self.edges[start + 1 : stop + 1] - self.edges[start:stop]

    def substeps(self, start: int, stop: int, max_dt: float | None) -> np.ndarray:
        """The running count of substeps, from 0."""
        if self.same_gap and not (self.rounding and max_dt):
            return _even_substeps(self.same_gap, max_dt, stop - start)
        gaps = self.gaps(start, stop)
        counts = gaps > 0
        if max_dt is not None:
            slack = np.minimum(_rounding_of(self.edges[start : stop + 1], self.rounding) / max_dt, _MOST_ROUNDING)
            counts = np.maximum(np.ceil(_in_substeps(gaps, max_dt) - slack), counts)
        return np.concatenate(([0], np.cumsum(counts.astype(np.int64))))

    def substep_range(self, max_dt: float | None) -> tuple[float, float]:
        """The shortest and the longest of these transitions or substeps, each nearer to the others by its rounding."""
        counts, gaps = np.diff(self.substeps(0, len(self.edges) - 1, max_dt)), np.diff(self.edges)
        lengths, slacks = (each[counts > 0] / counts[counts > 0] for each in (gaps, _slack(self.edges, self.rounding)))
        return (lengths + slacks).min(initial=math.inf), (lengths - slacks).max(initial=0)

    def lengths(self, stage: str, steps: slice, counts: np.ndarray | None) -> np.ndarray:
        """`step.dt` at each of a stage's rows. `counts` are the steps' substeps, or None for one row a step."""
        if stage == "initial":
            return np.zeros(1)
        gaps = self.gaps(steps.start, steps.stop)
        return gaps if counts is None else (gaps / np.maximum(counts, 1)).repeat(counts)

    def starts(self, stage: str, steps: slice, counts: np.ndarray | None) -> np.ndarray:
        """`step.t`, likewise."""
        edges = self.edges[1:][steps] if stage == "observation" else self.edges[steps]
        if counts is None:
            return edges
        done = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
        return edges.repeat(counts) + done * self.lengths(stage, steps, counts)

    def is_uneven(self) -> bool:
        least, greatest = self.gap_range
        return greatest - least > _TOLERANCE * greatest

    def check_even(self) -> None:
        if self.is_uneven():
            least, greatest = self.gap_range
            raise ValueError(
                f"The gaps between times, from t0 on, range from {least:.9g} to {greatest:.9g}, but the model would "
                "treat them all alike. Use step.dt in its transition, set max_dt, or pass equally spaced times, "
                "with NaN in y where nothing was observed. If the times should be even, round them."
            )


@functools.lru_cache(maxsize=8)
def _even_substeps(gap: float, max_dt: float | None, n_steps: int) -> np.ndarray:
    running = np.arange(n_steps + 1) * count_substeps(gap, max_dt)
    running.flags.writeable = False  # spans share it
    return running


def count_substeps(gap: float, max_dt: float | None) -> int:
    if max_dt is None or not gap:
        return int(gap > 0)
    count = _in_substeps(gap, max_dt)
    if count > MAX_SUBSTEPS:
        raise ValueError(
            f"A gap of {gap:.9g} needs {count:.3g} substeps of max_dt={max_dt:.9g}, and the limit is "
            f"{MAX_SUBSTEPS:,}. Check t0, and that times and max_dt are in the same unit."
        )
    return max(math.ceil(count), 1)


def _rounding_of(edges: np.ndarray, rounding: float) -> np.ndarray:
    """How far rounding may have moved each gap."""
    return rounding * np.maximum(np.abs(edges[:-1]), np.abs(edges[1:]))


def _slack(edges: np.ndarray, rounding: float) -> np.ndarray:
    return np.minimum(_rounding_of(edges, rounding), _MOST_ROUNDING * np.diff(edges))


def _in_substeps(gap: Any, max_dt: float) -> Any:
    return gap / max_dt * (1 - _TOLERANCE)


def check_steps(total: int) -> None:
    if total > MAX_STEPS:
        raise ValueError(f"That makes {total:,} steps, and the limit is {MAX_STEPS:,}. Filter a shorter series.")


def read_timeline(
    times: Any, n_steps: int, previous_time: float | None, first_step: int, earlier: GapRange, single: bool = False
) -> Timeline:
    """`previous_time` is None where no t0 was given. `single` says that `times` is one number."""
    check_steps(first_step + n_steps)
    if times is None:
        return _counted(previous_time or 0.0, n_steps, earlier)
    if not single:
        times = _checked_times(times, n_steps)
    rounding = _COARSE_ROUNDING if getattr(times, "dtype", None) == np.float32 else _ROUNDING
    if single:
        times = finite_number(times, "time")
    if previous_time is None:
        raise ValueError(
            "With times, t0 must be given: it is the time of the initial state. Pass t0=times[0] if the first "
            "observation is of that state, or an earlier time if a transition comes before it."
        )
    if not n_steps:
        return _counted(previous_time, 0, earlier)
    edges = np.array((previous_time, times)) if single else np.concatenate(([previous_time], times), dtype=np.float64)
    if rounding == _ROUNDING and (not single or 0 < abs(times - previous_time) <= _ULP * abs(times)):
        edges = _snapped(edges)
        times = edges.item(1) if single else times
    exempt = first_step == 0 and edges[0] == edges[1]
    if single:  # NumPy's overhead would show in `step`
        shortest = longest = times - previous_time
        slack = min(rounding * max(abs(times), abs(previous_time)), _MOST_ROUNDING * longest)
        least, greatest = math.inf if exempt else shortest + slack, longest - slack
    else:
        gaps, slacks = np.diff(edges), _slack(edges, rounding)
        shortest, longest = float(gaps.min()), float(gaps.max())
        least, greatest = float((gaps + slacks)[int(exempt) :].min(initial=math.inf)), float((gaps - slacks).max())
    if shortest < 0:
        raise _decreasing(edges, first_step)
    gap_range = min(earlier[0], least), max(earlier[1], greatest)
    return Timeline(edges, gap_range, shortest if shortest == longest else None, rounding)


def _snapped(edges: np.ndarray) -> np.ndarray:
    """A time that differs from the one before it only in its last bit, as 0.1 + 0.2 does from 0.3, is that time."""
    same = np.abs(np.diff(edges)) <= _ULP * np.abs(edges[1:])
    if not same.any():
        return edges
    return edges[np.maximum.accumulate(np.where(np.r_[False, same], 0, np.arange(len(edges))))]


def _counted(previous_time: float, n_steps: int, earlier: GapRange) -> Timeline:
    """Each time is the one before plus 1, so that it rounds alike wherever the series is cut."""
    if n_steps == 1:
        edges = np.array((previous_time, previous_time + 1.0))
    else:
        edges = np.ones(n_steps + 1)
        edges[0] = previous_time
        np.cumsum(edges, out=edges)
    known = earlier == (1.0, 1.0) or not n_steps
    if not known and (earlier[0] < 1 - _TOLERANCE or earlier[1] > 1 + _TOLERANCE):
        gap = earlier[1] if abs(earlier[1] - 1) > _TOLERANCE else earlier[0]
        warn(
            f"Without times, each step is 1 unit of time, but the filter has had gaps of {gap:.6g}. "
            f"Pass the times that follow {previous_time:.15g}."
        )
    return Timeline(edges, earlier if known else (min(earlier[0], 1.0), max(earlier[1], 1.0)), 1.0)


def _checked_times(times: Any, n_steps: int) -> np.ndarray:
    times = as_floats(times, "times")
    if times.shape not in ((n_steps,), (n_steps, 1)):
        raise ValueError(f"times has shape {times.shape}, but there are {n_steps} steps. Pass one time for each.")
    if not np.isfinite(times).all():
        row = np.argmin(np.isfinite(times))
        raise ValueError(f"times is {times.flat[row]} in row {row}. Every observation needs a finite time.")
    return times.reshape(n_steps)


def _decreasing(edges: np.ndarray, first_step: int) -> ValueError:
    row = int(np.argmax(np.diff(edges) < 0))
    if row:
        cause = f"{edges[row + 1]} in row {row} follows {edges[row]}. Sort the rows by time"
    elif first_step:
        cause = f"{edges[1]} is before the filter's time, {edges[0]}. Pass later times, or start again with run"
    else:
        cause = f"the first, {edges[1]}, is before t0={edges[0]}. Pass a t0 no later than that"
    return ValueError(f"times must not decrease, but {cause}.")
