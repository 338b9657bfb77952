"""Finds the labels on what users hold data in: pandas, polars, Arrow, xarray, structured arrays and named tuples.

None of those packages is imported: whoever holds one of their objects has done so.
"""

import sys
from typing import Any


def is_pandas(value: Any, *kinds: str) -> bool:
    """Whether `value` is of one of those pandas classes."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, tuple([getattr(pandas, kind) for kind in kinds]))


def is_data_array(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("xarray"), "DataArray", ()))


def is_table(value: Any) -> bool:
    """A DataFrame of any library, or an Arrow Table or RecordBatch."""
    return hasattr(type(value), "shape") and hasattr(type(value), "columns")


def columns_of(table: Any) -> list[tuple[Any, Any]]:
    """Each column with its label, which another may share."""
    if is_pandas(table, "DataFrame"):
        return list(table.items())
    if hasattr(table, "column_names"):  # Arrow
        return list(zip(table.column_names, table.columns, strict=True))
    return [(name, table[name]) for name in table.columns]


def axes_of(value: Any) -> list[Any]:
    """The labels along each axis, or None for an axis that has none. Empty for what cannot have labels."""
    if is_pandas(value, "Series", "DataFrame"):
        return value.axes
    if is_data_array(value):
        return [value.indexes.get(dimension) for dimension in value.dims]
    if is_table(value):
        return [None, getattr(value, "column_names", value.columns)]
    return [value._fields] if isinstance(value, tuple) and hasattr(value, "_fields") else []


def named_parts(value: Any, ndim: int) -> list[tuple[Any, Any]] | None:
    """The fields of `value`; or, if it has `ndim` axes and labels on the last, the parts along that one."""
    if is_pandas(value, "Series", "DataFrame"):
        return list(value.items()) if value.ndim == ndim else None
    if is_table(value):
        return columns_of(value) if ndim == 2 else None
    if is_data_array(value):
        labels = axes_of(value)[-1] if value.ndim == ndim else None
        return None if labels is None else [(label, value[..., k]) for k, label in enumerate(labels)]
    dtype = getattr(value, "dtype", None)
    if fields := getattr(dtype, "names", None):
        return [(name, value[name]) for name in fields]
    return columns_of(value.struct.unnest()) if getattr(dtype, "fields", None) else None  # a polars struct


def label_of(value: Any) -> Any:
    """That of one row or column, taken out of its table; None if it has not kept one."""
    if is_table(value):
        labels = axes_of(value)[1]
        return labels[0] if len(labels) == 1 else None
    if hasattr(type(value), "coords"):  # of xarray
        left = [each.values[()] for each in value.coords.values() if not each.ndim]
        return left[0] if len(left) == 1 else None
    return getattr(value, "name", None)
