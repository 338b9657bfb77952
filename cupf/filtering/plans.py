"""A model traced for one shape of data, with its constants and its engine."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from cupf.data.inputs import Input
from cupf.data.series import Series
from cupf.engines.base import Engine
from cupf.engines.records import require_room
from cupf.filtering.compiled import make_engine
from cupf.filtering.matching import trace_series
from cupf.filtering.options import Options
from cupf.ir.program import Program
from cupf.layout import Layout, Shape
from cupf.results.labels import labels_of
from cupf.tracer.signature import Signature


@dataclass(frozen=True, eq=False)
class Plan:
    signature: Signature
    program: Program
    constants: np.ndarray
    engine: Engine
    state_names: tuple[str, ...]
    starting_inputs: dict[Any, Shape]  # those that only `initial` needs

    def resume(self, series: Series) -> None:
        """Fills in what a later series need not repeat: the shape of a missing row, and the starting inputs."""
        if series.y is not None and series.y.blank and self.signature.observed is not None:
            series.y = series.y.laid_out(self.signature.observed)._replace(blank=False)
        for name, shape in self.starting_inputs.items():
            if name not in series.inputs:
                series.inputs[name] = Input(np.empty((1, 0, math.prod(shape))), shape)


class Planner:
    """Traces once for each shape of data."""

    def __init__(self, model: Any, options: Options, device_index: int | None) -> None:
        self.model, self.options, self.device_index = model, options, device_index
        self._plans: dict[tuple, Plan] = {}

    def plan(self, series: Series) -> Plan:
        """Also lays out a blank `y` as the model sees it, and refuses results that would not fit."""
        assert series.y is not None
        shapes = (series.y.layouts, series.y.blank, series.input_shapes)
        plan = self._plans.get(shapes)
        if plan is None:
            if series.y.unchecked:  # before compiling, and before the plan is kept
                series.y.require_finite()
                series.y = series.y._replace(unchecked=False)
            program, matched = trace_series(self.model, series, self.options.varied_shapes)
            self.require_room(len(series), program)
            if series.first_step and matched.observed != series.observed:
                self._require_same_order(series.y.layouts[0].names or ())
            signature = Signature(matched.observed, series.input_shapes, self.options.varied_shapes)
            plan = self._plans[shapes] = self.plan_for(signature, program)
        elif len(series) > 1 or self.options.settings.history:
            self.require_room(len(series), plan.program)
            series.warn_of_unused_dates(plan.program)
        if series.y.blank:
            series.y = series.y.laid_out(plan.signature.observed)  # type: ignore[arg-type]
        return plan

    def plan_for(self, signature: Signature, program: Program) -> Plan:
        later = {feed.name for name, stage in program.stages.items() if name != "initial" for feed in stage.feeds}
        return Plan(
            signature,
            program,
            program.constants(self.options.varied),
            make_engine(program, self.options.settings, self.device_index),
            value_names(program.layout),
            {name: shape for name, shape in signature.inputs if name in program.inputs_read - later},
        )

    def _require_same_order(self, names: tuple) -> None:
        """Of named columns that the model reads by position."""
        for (given, *_), _, _ in self._plans:
            if given.names and given.names != names and set(given.names) == set(names):
                raise ValueError(
                    f"y has the columns {list(names)}, but they came as {list(given.names)} before, and this model "
                    "reads them by position. Keep one order, or have `observation` return a dict."
                )

    def require_room(self, n_steps: int, program: Program | None = None) -> None:
        options = self.options
        n_quantiles = 0 if options.quantiles is None else len(options.quantiles)
        require_room(options.settings, program, n_steps, "history" in options.record, n_quantiles)


def value_names(layout: Layout) -> tuple[str, ...]:
    """A label for each value of a flat state: "x", "x[0]", "S", "position[1]"."""
    parts = zip(layout.names or ("x",), layout.shapes, strict=True)
    return tuple(label for name, shape in parts for label in labels_of(name, shape))


def require_same_state(before: Layout, now: Layout, remedy: str) -> None:
    if before != now:
        raise ValueError(
            f"The filter's particles hold {', '.join(value_names(before))}, but this model's state is "
            f"{', '.join(value_names(now))}. {remedy}"
        )
