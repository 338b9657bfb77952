"""The times of a series, the gaps between them, and the substeps of each gap."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from cupf.data.coerce import as_floats, finite_number

MAX_STEPS = 2**32 - 1
MAX_SUBSTEPS = 10**6
_TOLERANCE = 1e-5  # relative: gaps that close are the same gap

GapRange = tuple[float, float]
NO_GAPS: GapRange = (math.inf, 0.0)


class Timeline(NamedTuple):
    edges: np.ndarray  # (T + 1,) the time before the first observation, then each observation's
    gap_range: GapRange  # the least and greatest gap since the filter's start, a first one of zero aside
    same_gap: float | None  # the one gap of these steps, if they have one

    def gaps(self, start: int, stop: int) -> np.ndarray:
        if self.same_gap is not None:
            return np.array((self.same_gap,)).repeat(stop - start)
        return self.edges[start + 1 : stop + 1] - self.edges[start:stop]

    def substeps(self, start: int, stop: int, max_dt: float | None) -> np.ndarray:
        """The running count of substeps, from 0."""
        if self.same_gap:
            return _even_substeps(self.same_gap, max_dt, stop - start)
        gaps = self.gaps(start, stop)
        counts = gaps > 0 if max_dt is None else np.maximum(np.ceil(_in_substeps(gaps, max_dt)), gaps > 0)
        return np.concatenate(([0], np.cumsum(counts.astype(np.int64))))

    def lengths(self, stage: str, steps: slice, counts: np.ndarray | None) -> np.ndarray:
        """`step.dt` at each of a stage's rows. `counts` are the steps' substeps, or None for one row a step."""
        if stage == "initial":
            return np.zeros(1)
        gaps = self.gaps(steps.start, steps.stop)
        return gaps if counts is None else gaps.repeat(counts) / counts.repeat(counts)

    def starts(self, stage: str, steps: slice, counts: np.ndarray | None) -> np.ndarray:
        """`step.t`, likewise."""
        edges = self.edges[1:][steps] if stage == "observation" else self.edges[steps]
        if counts is None:
            return edges
        done = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
        return edges.repeat(counts) + done * self.lengths(stage, steps, counts)

    def check_even(self) -> None:
        least, greatest = self.gap_range
        if greatest - least > _TOLERANCE * greatest:
            raise ValueError(
                f"The gaps between times, from t0 on, range from {least:.9g} to {greatest:.9g}, but the model would "
                "treat them all alike. Use step.dt in its transition, set max_dt, or pass equally spaced times, "
                "with NaN in y where nothing was observed."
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
    times = finite_number(times, "time") if single else _checked_times(times, n_steps)
    if previous_time is None:
        raise ValueError(
            "With times, t0 must be given: it is the time of the initial state. Pass t0=times[0] if the first "
            "observation is of that state, or an earlier time if a transition comes before it."
        )
    if single:
        edges = np.array((previous_time, times))
        least = greatest = times - previous_time
    elif n_steps:
        edges = np.concatenate(([previous_time], times))
        gaps = np.diff(edges)
        least, greatest = float(gaps.min()), float(gaps.max())
    else:
        return _counted(previous_time, 0, earlier)
    if least < 0:
        raise _decreasing(edges, first_step)
    same_gap = least if least == greatest else None
    if first_step == 0 and edges[0] == edges[1]:
        least = float(np.diff(edges[1:]).min(initial=math.inf))
    return Timeline(edges, (min(earlier[0], least), max(earlier[1], greatest)), same_gap)


def _counted(previous_time: float, n_steps: int, earlier: GapRange) -> Timeline:
    """Each time is the one before plus 1, so that it rounds alike wherever the series is cut."""
    if n_steps == 1:
        edges = np.array((previous_time, previous_time + 1.0))
    else:
        edges = np.ones(n_steps + 1)
        edges[0] = previous_time
        np.cumsum(edges, out=edges)
    known = earlier == (1.0, 1.0) or not n_steps
    return Timeline(edges, earlier if known else (min(earlier[0], 1.0), max(earlier[1], 1.0)), 1.0)


def _checked_times(times: Any, n_steps: int) -> np.ndarray:
    times = as_floats(times, "times")
    if times.shape not in ((n_steps,), (n_steps, 1)):
        raise ValueError(f"times has shape {times.shape}, but there are {n_steps} steps. Pass one time for each.")
    if not np.isfinite(times).all():
        row = np.argmin(np.isfinite(times))
        raise ValueError(f"times is {times.flat[row]} in row {row}. Every observation needs a finite time.")
    return times.reshape(n_steps).astype(np.float64, copy=False)


def _decreasing(edges: np.ndarray, first_step: int) -> ValueError:
    row = int(np.argmax(np.diff(edges) < 0))
    if row:
        cause = f"{edges[row + 1]} in row {row} follows {edges[row]}. Sort the rows by time"
    elif first_step:
        cause = f"{edges[1]} is before the filter's time, {edges[0]}. Pass later times, or start again with run"
    else:
        cause = f"the first, {edges[1]}, is before t0={edges[0]}. Pass a t0 no later than that"
    return ValueError(f"times must not decrease, but {cause}.")
