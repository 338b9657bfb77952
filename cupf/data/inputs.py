"""Reads `inputs`, the covariates."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from cupf.data.coerce import flat_rows, is_pandas
from cupf.data.wrappers import Interpolated, PerFilter, by_filter, check_filters
from cupf.layout import Shape


class Input(NamedTuple):
    values: np.ndarray  # (B or 1, rows, values of a row)
    shape: Shape  # of a row
    knots: np.ndarray | None = None  # the rows' own times; None if there is a row for each observation


def read_inputs(inputs: Any, n_steps: int, n_filters: int | None, single: bool = False) -> dict[Any, Input]:
    """`single` says that each input is one row, with no time axis."""
    if inputs is None:
        return {}
    if not isinstance(inputs, (dict, Mapping)) and not is_pandas(inputs, "Series" if single else "DataFrame"):
        raise TypeError(f"inputs is a {type(inputs).__name__}. Pass a dict from names to values, or a DataFrame.")
    return {name: _read(value, f"inputs[{name!r}]", n_steps, n_filters, single) for name, value in inputs.items()}


def require_same_order(inputs: Any, index: Any) -> None:
    """Rows are matched by position, so an input must not shuffle y's pandas `index`, nor shift its dates."""
    for name, value in inputs.items():
        value = value.values if isinstance(value, PerFilter) else value
        if not is_pandas(value, "Series", "DataFrame") or len(value) != len(index) or value.index.equals(index):
            continue
        shared = value.index.isin(index)
        if shared.all() and index.isin(value.index).all():
            raise ValueError(
                f"inputs[{name!r}] has the labels of y's index in another order, and rows are matched by position. "
                "Pass it through .reindex(y.index), or through .to_numpy() if its order is meant."
            )
        dated = all(is_pandas(each, "DatetimeIndex", "PeriodIndex") for each in (value.index, index))
        if dated and (moved := shared & (value.index != index)).any():
            row = moved.argmax()
            raise ValueError(
                f"inputs[{name!r}] is dated {value.index[row]} in row {row}, where y is dated {index[row]}, and rows "
                "are matched by position. Pass it through .reindex(y.index), or through .to_numpy() if a lag is meant."
            )


def _read(value: Any, name: str, n_steps: int, n_filters: int | None, single: bool) -> Input:
    if isinstance(value, Interpolated):
        if value._per_filter:
            check_filters(len(value.values), name, n_filters)
        return _flattened(value.values if value._per_filter else value.values[None], value.times)
    if isinstance(value, PerFilter) and isinstance(value.values, Interpolated):
        raise TypeError(f"{name} is PerFilter(Interpolated(...)). Write Interpolated(times, PerFilter(values)).")
    array = by_filter(value, name, n_filters)
    if single:
        return _flattened(array[:, None])
    if array.ndim == 1:
        return _flattened(np.broadcast_to(array[:, None], (len(array), n_steps)))
    if array.shape[1] != n_steps:
        raise ValueError(
            f"{name} has {array.shape[1]} rows, but there are {n_steps} steps. Pass a scalar, a row for each step, "
            "or cupf.Interpolated(times, values)."
        )
    return _flattened(array)


def _flattened(array: np.ndarray, knots: np.ndarray | None = None) -> Input:
    return Input(flat_rows(array), array.shape[2:], knots)
