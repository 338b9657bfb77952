"""Finds the CompiledFilter for a series: how the model sees one row of `y`, and whether it was traced so before."""

from dataclasses import replace
from typing import Any

from cupf.data.observations import Observations
from cupf.data.series import Series
from cupf.device.cuda import Device
from cupf.errors import ModelError, ObservationShapeError
from cupf.filtering.compiled import CompiledFilter
from cupf.filtering.options import Options, varied_of
from cupf.ir.program import Program, Signature, Varied
from cupf.layout import Layout
from cupf.tracer import trace_filter


class FilterCache:
    """Traces and compiles once for each shape of data."""

    def __init__(self, options: Options, device: Device) -> None:
        self.options, self.device = options, device
        self._compiled: dict[tuple, CompiledFilter] = {}

    def compiled_for(self, series: Series) -> CompiledFilter:
        """Also lays out a blank `y` as the model sees it, and refuses results that would not fit."""
        assert series.y is not None
        options, shapes = self.options, (series.y.layouts, series.y.blank, series.input_shapes)
        compiled = self._compiled.get(shapes)
        if compiled is None:
            if series.y.unchecked:  # before compiling, and before anything is kept
                series.y.require_finite()
                series.y = series.y._replace(unchecked=False)
            program, matched = trace_series(options.model, series, varied_of(options.varied))
            options.require_room(len(series), program)
            if series.first_step and matched.observed != series.observed:
                self._require_same_order(series.y.layouts[0].names or ())
            compiled = self._compiled[shapes] = CompiledFilter(options, program, self.device)
        elif len(series) > 1 or options.settings.history:
            options.require_room(len(series), compiled.program)
            series.warn_of_unused_dates(compiled.program)
        if series.y.blank:
            series.y = series.y.laid_out(compiled.program.signature.observed)  # type: ignore[arg-type]
        return compiled

    def _require_same_order(self, names: tuple) -> None:
        """Of named columns that the model reads by position."""
        for (given, *_), _, _ in self._compiled:
            if given.names and given.names != names and set(given.names) == set(names):
                raise ValueError(
                    f"y has the columns {list(names)}, but they came as {list(given.names)} before, and this model "
                    "reads them by position. Keep one order, or have `observation` return a dict."
                )


def trace_series(model: Any, series: Series, varied: tuple[Varied, ...]) -> tuple[Program, Series]:
    """The program, and the series laid out as it was traced. A table's columns may be channels or a vector."""
    y = series.y
    assert y is not None

    def traced(layout: Layout) -> tuple[Program, Series]:
        program = trace_filter(model, Signature(layout, series.input_shapes, varied))
        series.warn_of_unused_dates(program)
        return program, replace(series, y=y.laid_out(layout))

    errors: list[Exception] = []
    for layout in y.layouts:
        try:
            return traced(layout)
        except ObservationShapeError as error:
            if y.blank:
                return traced(error.expected)
            errors.append(_with_hint(error, y))
            if layout.names is not None and error.expected.names is not None:
                break  # wrong names are never matched by position instead
        except ModelError as error:
            if y.blank and "log_density" in str(error):
                error.add_note("y is empty or None, so a row was taken for a number. Pass NaN in the shape of a row.")
            errors.append(error)
    raise errors[0]


def _with_hint(error: ObservationShapeError, y: Observations) -> Exception:
    """The error, with the likeliest remedy."""
    given, size = y.layouts[0], error.expected.size
    n_filters, n_steps = y.parts[0].shape[:2]
    table = given.names is None and len(given.shapes[0]) == 1 and n_filters == 1
    if y.single and given.size > size:
        hint = "step takes one observation, and extend a series; cupf.PerFilter gives each filter its own."
    elif y.single:
        return error
    elif table and n_steps == size != given.size:
        return ObservationShapeError(
            f"y has shape {(n_steps, given.size)}, but the model observes {size} value(s) a step. Time comes first: "
            f"pass y.T, of shape {(given.size, n_steps)}.",
            error.expected,
        )
    elif given.size > size:
        hint = "Pass only what is observed; if y holds a series for each filter, wrap it in cupf.PerFilter."
    else:
        return error
    return ObservationShapeError(f"{error} {hint}", error.expected)
