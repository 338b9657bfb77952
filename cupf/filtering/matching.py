"""Traces a model for a series, and finds how the model sees one row of `y`."""

from dataclasses import replace
from typing import Any

from cupf.data.observations import Observations
from cupf.data.series import Series
from cupf.errors import ModelError, ObservationShapeError
from cupf.ir.program import Program
from cupf.layout import Layout, Shape
from cupf.tracer.signature import Signature
from cupf.tracer.trace import trace_filter


def trace_series(
    model: Any, series: Series, varied: tuple[tuple[str, Shape], ...] = (), moving: tuple = ()
) -> tuple[Program, Series]:
    """The program, and the series laid out as it was traced. A table's columns may be channels or a vector."""
    y = series.y
    assert y is not None

    def traced(layout: Layout) -> tuple[Program, Series]:
        program = trace_filter(model, Signature(layout, series.input_shapes, varied), moving)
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
