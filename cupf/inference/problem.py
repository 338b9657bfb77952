"""What every fit is given: a model, its data and the filter's keywords."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from cupf import seeds
from cupf.data.series import Series, read_series
from cupf.data.wrappers import PerFilter
from cupf.filtering.options import Options
from cupf.inference.transforms import Parameters


@dataclass(frozen=True, eq=False)
class Problem:
    """What stays the same throughout a fit."""

    options: Options  # of the whole batch, with the model
    series: Series
    parameters: Parameters
    device: str  # as it was asked for: each worker chooses for itself
    seed: int

    @property
    def n_filters(self) -> int:
        return self.options.settings.n_filters

    def key(self, *purpose: int) -> int:
        return seeds.key(self.seed, *purpose)

    def step_and_time(self, step: Any) -> str:
        return f"step {step} (time {self.series.times[step]:.15g})"


def read_problem(options: Options, parameters: Parameters, y: Any, times: Any, inputs: Any, device: str) -> Problem:
    """The series is a copy, since the fit keeps it to resume with."""
    given = [y, *(part for whole in (y, inputs) if isinstance(whole, Mapping) for part in whole.values())]
    if any(isinstance(part, PerFilter) for part in given):
        raise TypeError("A fit cannot take PerFilter: all its chains or starts see the same data. Fit each series.")
    series = read_series(y, times, inputs, previous_time=options.t0)
    if not len(series):
        raise ValueError("y is empty, so there is nothing to fit. Pass one observation or more.")
    return Problem(options, copy.deepcopy(series), parameters, device, seeds.checked_seed(options.seed))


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
