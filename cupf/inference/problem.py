"""What `pmmh` and `if2` are both given: a model, its data and the filter's keywords."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from cupf import seeds
from cupf.data.coerce import finite_number
from cupf.data.series import Series, read_series
from cupf.data.wrappers import PerFilter
from cupf.engines.base import Settings
from cupf.inference.transforms import Space

# Purposes for `seeds.key`, clear of the filter's.
SCATTER, STARTING, SAMPLING, CLIMBING, JUDGING = range(16, 21)


@dataclass(frozen=True, eq=False)
class Problem:
    """What stays the same throughout a fit."""

    model: Any
    series: Series
    settings: Settings  # of the whole batch
    space: Space
    device: str  # as it was asked for: each worker chooses for itself
    seed: int

    def key(self, *purpose: int) -> int:
        return seeds.key(self.seed, *purpose)


def read_data(y: Any, times: Any, inputs: Any, t0: Any) -> Series:
    """A copy, since the fit keeps it to resume with."""
    given = [y, *(part for whole in (y, inputs) if isinstance(whole, Mapping) for part in whole.values())]
    if any(isinstance(part, PerFilter) for part in given):
        raise TypeError("A fit cannot take PerFilter: all its chains or starts see the same data. Fit each series.")
    series = read_series(y, times, inputs, previous_time=None if t0 is None else finite_number(t0, "t0"))
    if not len(series):
        raise ValueError("y is empty, so there is nothing to fit. Pass one observation or more.")
    return copy.deepcopy(series)


def check_other_keywords(keywords: dict[str, Any], function: str, runs: str) -> None:
    """The rest of the filter's keywords pass only if they ask for nothing. `runs` is "chains" or "starts"."""
    summaries = "a fit keeps no summaries of the state. For those, run a ParticleFilter with the fitted values"
    reasons = {
        "record": summaries,
        "quantiles": summaries,
        "batch": f"its {runs} are the batch. Pass {runs}=",
        "vary": "all its chains draw from one posterior. Pass init for their starts, or make a fit for each value",
    }
    for name, value in keywords.items():
        if name not in reasons:
            raise TypeError(f"{function}() got an unexpected keyword argument {name!r}")
        if value is not None and not (isinstance(value, list | tuple | dict) and not value):
            raise ValueError(f"{function} has no use for {name}: {reasons[name]}.")
