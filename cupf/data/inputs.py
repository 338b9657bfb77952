"""Reads `inputs`, the covariates."""

from typing import Any, NamedTuple

import numpy as np

from cupf.data.channels import named_columns
from cupf.data.coerce import flat_rows
from cupf.data.interpolated import Interpolated, Knots
from cupf.data.labels import Reader
from cupf.data.wrappers import PerFilter, check_filters
from cupf.layout import Shape


class Input(NamedTuple):
    values: np.ndarray  # (B or 1, rows, values of a row)
    shape: Shape  # of a row
    knots: Knots | None = None  # the rows' own times; None if there is a row for each observation


def read_inputs(inputs: Any, times: Any, n_steps: int, reader: Reader) -> dict[Any, Input]:
    """Their rows, and those of `times`, must agree with each other and with any that `reader` has read."""
    found = {}
    if inputs is not None:
        columns = named_columns(inputs, "inputs", reader.single)
        found = {name: _read(value, f"inputs[{name!r}]", n_steps, reader) for name, value in columns.items()}
        if reader.single:
            reader.note_row(inputs)
        elif isinstance(inputs, list):
            reader.note_rows(inputs, "inputs")
    if times is not None and not reader.single:
        reader.note_rows(times, "times")
    elif reader.leads:
        reader.check_dates(of_y=False)
    return found


def _read(value: Any, name: str, n_steps: int, reader: Reader) -> Input:
    if isinstance(value, Interpolated):
        if value._per_filter:
            check_filters(len(value.values), name, reader.n_filters)
        array = reader.read_again(value.values if value._per_filter else value.values[None], value._labels, name)
        return _flattened(array, Knots(value.times, value._tolerances, value.kind))
    if isinstance(value, PerFilter) and isinstance(value.values, Interpolated):
        raise TypeError(f"{name} is PerFilter(Interpolated(...)). Write Interpolated(times, PerFilter(values)).")
    array = reader.read(value, name)
    if reader.single:
        return _flattened(array[:, None])
    if array.ndim == 1:
        return _flattened(np.broadcast_to(array[:, None], (len(array), n_steps)))
    if array.shape[1] != n_steps:
        raise ValueError(
            f"{name} has {array.shape[1]} rows, but there are {n_steps} steps. Pass a scalar, a row for each step, "
            "or cupf.Interpolated(times, values)."
        )
    return _flattened(array)


def _flattened(array: np.ndarray, knots: Knots | None = None) -> Input:
    return Input(flat_rows(array), array.shape[2:], knots)
