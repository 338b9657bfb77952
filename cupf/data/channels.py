"""Finds the names of `y`'s columns wherever it has some, so that named channels are never matched by position."""

from collections.abc import Mapping
from typing import Any

from cupf.data.coerce import is_pandas
from cupf.data.wrappers import PerFilter


def channels_of(y: Any, single: bool) -> Mapping | None:
    """The columns by name, or None if they have none. `single` says that `y` has no time axis."""
    if isinstance(y, (dict, Mapping)):  # the first is quicker to test
        return y
    if isinstance(y, PerFilter):
        channels = _of_filters(y.values, single)
        return None if channels is None else {name: PerFilter(values) for name, values in channels.items()}
    if isinstance(y, (list, tuple)):
        if hasattr(y, "_asdict"):  # a named tuple, as from DataFrame.itertuples
            return y._asdict()
        return None if single else _of_items(y, True, "Row")
    if is_pandas(y, "Series" if single else "DataFrame"):
        channels = dict(y.items())
        return channels if len(channels) == y.shape[-1] else None  # names that repeat name nothing
    fields = getattr(getattr(y, "dtype", None), "names", None)
    return {name: y[name] for name in fields} if fields else None


def _of_filters(values: Any, single: bool) -> Mapping | None:
    if isinstance(values, (list, tuple)):
        return _of_items(values, single, "Filter")
    if is_pandas(values, "DataFrame"):  # its columns are the filters
        return channels_of(values.T, False) if single else None
    return channels_of(values, False)


def _of_items(items: list | tuple, single: bool, kind: str) -> Mapping | None:
    """Of rows or filters that each name their own values. None stands for one that is all missing."""
    names = channels_of(next((item for item in items if item is not None), None), single)
    if names is None:
        return None
    columns: dict[Any, list] = {name: [] for name in names}
    for number, item in enumerate(items):
        named = dict.fromkeys(names) if item is None else channels_of(item, single)
        if named is None or named.keys() != columns.keys():
            if len(columns) == 1:
                return None  # such as a table for each asset, named after it: one column has no order to mistake
            raise ValueError(
                f"{kind} {number} of y does not have the first's names, {list(names)}. Give each the same names, with "
                "NaN where a value is missing, or pass plain arrays."
            )
        for name, column in columns.items():
            column.append(named[name])
    return columns
