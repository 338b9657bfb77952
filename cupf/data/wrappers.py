"""What a user wraps data in, to say how the filter is to read it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cupf.data.coerce import as_floats
from cupf.data.names import name_nothing
from cupf.data.tables import axes_of, is_pandas, is_table
from cupf.errors import warn


@dataclass(frozen=True, eq=False)
class PerFilter:
    """Observations or an input that differ between the filters of a batch.

    `values` is (B, T, ...), a table whose columns are the filters, or a dict of those. In `step` it is (B, ...).
    """

    values: Any


def by_filter(value: Any, name: str, n_filters: int | None) -> np.ndarray:
    """`value` with a leading axis: of the filters if it is a PerFilter, else of length 1."""
    if not isinstance(value, PerFilter):
        return as_floats(value, name)[None]
    array = as_floats(value.values, name)
    table = array is not value.values and is_table(value.values)
    if table and not filters_first(value.values, n_filters):
        array = array.swapaxes(0, 1)
        if array.shape[0] == array.shape[1] > 1 and not is_pandas(value.values, "DataFrame"):
            warn(f"PerFilter({name}) is square, and is read with a column for each filter. Pass an array to be sure.")
    elif table:
        warn(
            f"PerFilter({name}) is read with a row for each filter. Give it a named column for each, or pass an array."
        )
    if not array.ndim:
        raise ValueError(f"PerFilter({name}) is one number. Give it a leading axis, with a row for each filter.")
    check_filters(len(array), name, n_filters)
    return array


def filters_first(values: Any, n_filters: int | None) -> bool:
    """A table's filters are its columns. Outside pandas it is an array, if only that fits or it has no names."""
    if not is_table(values):
        return True
    if is_pandas(values, "DataFrame") or values.shape[0] != n_filters:
        return False
    return values.shape[1] != n_filters or name_nothing(axes_of(values)[1])


def check_filters(count: int, name: str, n_filters: int | None) -> None:
    if count != n_filters:
        runs = "there is no batch" if n_filters is None else f"the batch has {n_filters}"
        raise ValueError(
            f"PerFilter({name}) holds {count} filters, but {runs}. Put the filters on its first axis (in a "
            "table, in its columns), and make the filter with that many as `batch`."
        )
