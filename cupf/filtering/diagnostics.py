"""What the user is told when a filter meets a NaN, or no particle fits."""

import reprlib
import warnings
from typing import Any

import numpy as np

from cupf.data.series import Series
from cupf.errors import ModelError
from cupf.filtering.options import Options
from cupf.ir.program import Program
from cupf.tracer.attributes import public_attributes


def any_step(steps: np.ndarray) -> bool:
    """Whether any filter has a step, rather than -1, in `nan_at` or `failed_at`."""
    return (steps.item() if len(steps) == 1 else steps.max()) >= 0


def nan_error(options: Options, program: Program, series: Series, nan_at: np.ndarray) -> ModelError:
    step = int(nan_at[nan_at >= 0].min())
    own = int(np.argmax(nan_at == step))
    which, model = options.settings.first_filter + own, options.model
    values = public_attributes(model) | {name: each[own] for name, each in options.varied.items()}
    listed = ", ".join(f"{name}={_brief(value)}" for name, value in values.items())
    causes = "".join(f"\n  - {cause}" for cause in _likely_causes(options, program, series.select(np.array([own]))))
    error = ModelError(
        f"A NaN reached a state or a weight at {series.step_and_time(step)} in filter {which}, with "
        f"{type(model).__name__}({listed}). Likely causes:{causes}\n"
        "Mend the model, or make the filter with on_nan='drop' to give such particles zero weight."
    )
    error._nan_at = step, which
    return error


def warn_of_failures(options: Options, series: Series, failed_at: np.ndarray, stacklevel: int) -> None:
    """One warning for all the filters that failed in this series."""
    failed = np.flatnonzero(failed_at >= series.first_step)
    if not failed.size:
        return
    which = failed[failed_at[failed].argmin()]
    where = f"at {series.step_and_time(failed_at[which])}"
    if options.batch is not None:
        where = f"in {failed.size} of {options.batch} filters, first in filter {which} {where}"
    warnings.warn(
        f"No particle fits the observation {where}: the log-likelihood is -inf, and later summaries are NaN (see "
        "result.failed_at). Check that observation (a count is whole and not negative; a missing value is NaN) and "
        "the parameters, or use more particles.",
        RuntimeWarning,
        stacklevel=stacklevel + 1,
    )


def _likely_causes(options: Options, program: Program, series: Series) -> list[str]:
    causes = [
        f"the input {name!r}, which holds NaN: fill its gaps, or pass the known rows as cupf.Interpolated"
        for name, each in series.inputs.items()
        if name in program.inputs_read and np.isnan(each.values).any()
    ]
    causes += [
        "an argument outside a distribution's domain, such as a negative scale or mean, a probability above 1 or a "
        "covariance that is not positive definite",
        "the log or square root of a negative number, 0 / 0, inf - inf, or an infinite density",
    ]
    if program.has_samplers:
        causes.append("a fractional or negative size in a binomial or multinomial draw: round counts with np.rint")
        if options.settings.dtype == np.float32:
            causes.append("a count above 2^24 (16,777,216), which float32 cannot hold exactly: use dtype='float64'")
    if program.tables.size:
        causes.append("a fractional or out-of-range index into an array attribute")
    return causes


def _brief(value: Any) -> str:
    if isinstance(value, np.ndarray | np.generic):
        return str(value.tolist()) if value.size <= 16 else f"array of shape {value.shape}"
    return reprlib.repr(value)
