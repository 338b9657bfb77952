"""Where a filter has got to."""

from typing import NamedTuple

import numpy as np

from cupf.data.timeline import NO_GAPS, GapRange
from cupf.engines.base import Cloud
from cupf.filtering.plans import Plan


class Position(NamedTuple):
    """Never changed: a call that succeeds replaces it whole, so any exception leaves the filter as it was."""

    seed: int
    time: float | None  # of the last observation, or t0; None if there is neither
    steps: int = 0
    gap_range: GapRange = NO_GAPS
    cloud: Cloud | None = None  # None before the first observation
    plan: Plan | None = None  # that made the cloud
    on_workers: np.ndarray | None = None  # (B,) log-likelihoods, after a run that left no cloud here
