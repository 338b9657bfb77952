"""Takes a table, a dict or a list of rows apart into its named columns."""

import enum
from collections.abc import Mapping
from typing import Any, NamedTuple

from cupf.data.names import listed, name_nothing
from cupf.data.tables import is_pandas, is_table, named_parts
from cupf.data.wrappers import PerFilter
from cupf.errors import warn


class Form(enum.IntEnum):
    """What the columns came in, which decides what happens if their names are not the model's."""

    TABLE = 0  # an error
    ARRAY = 1  # they go by position: it has no names of its own, or NumPy reads it as a plain array
    ROWS = 2  # a name that is left out is missing
    SCATTERED = 3  # likewise, and no row has every name, so the columns have no order


class Channels(NamedTuple):
    columns: Mapping
    form: Form
    repeated: bool = False  # some share a name, and `columns` has the last of those


def named_columns(value: Any, name: str, single: bool = False) -> Mapping:
    """Of `inputs`, `vary` or `init`, which must have names."""
    if type(value) is dict:
        return value
    channels = channels_of(value, name, single)
    if channels is None:
        raise TypeError(f"{name} is a {type(value).__name__}. Pass a dict from names to values, or a table.")
    if channels.repeated:
        warn(f"{name} has several columns of one name, and only the last is read. Rename or drop the others.")
    return channels.columns


def channels_of(value: Any, name: str, single: bool) -> Channels | None:
    """None if the columns have no labels. `single` says that `value` is one row."""
    if isinstance(value, (dict, Mapping)):  # the first is quicker to test
        return Channels(value, Form.ROWS if single else Form.TABLE)
    if isinstance(value, PerFilter):
        found = _of_filters(value.values, name, single)
        return found and found._replace(columns={key: PerFilter(each) for key, each in found.columns.items()})
    if isinstance(value, (list, tuple)):
        if hasattr(value, "_asdict"):  # a named tuple, as from DataFrame.itertuples
            return Channels(value._asdict(), Form.TABLE)
        return None if single else _of_items(value, name, True, "Row")
    return _of_parts(value, named_parts(value, 1 if single else 2))


def _of_parts(value: Any, parts: list[tuple[Any, Any]] | None) -> Channels | None:
    if parts is None:
        return None
    columns = dict(parts)
    strict = is_pandas(value, "Series", "DataFrame") or getattr(getattr(value, "dtype", None), "names", None)
    return Channels(
        columns, Form.TABLE if strict and not name_nothing(columns) else Form.ARRAY, len(columns) < len(parts)
    )


def _of_filters(values: Any, name: str, single: bool) -> Channels | None:
    if isinstance(values, (list, tuple)):
        return _of_items(values, name, single, "Filter")
    if isinstance(values, Mapping):
        return channels_of(values, name, single)
    if is_table(values):  # its columns are the filters, and only pandas labels the other axis
        return channels_of(values.T, name, False) if single and is_pandas(values, "DataFrame") else None
    return _of_parts(values, named_parts(values, 2 if single else 3))


def _of_items(items: list | tuple, name: str, single: bool, kind: str) -> Channels | None:
    """Of rows or filters that each name their own values. None stands for one that is all missing."""
    first = next((item for item in items if item is not None), None)
    if first is None or channels_of(first, name, single) is None:
        return None
    found = {k: channels_of(item, name, single) for k, item in enumerate(items) if item is not None}
    named = {k: each for k, each in found.items() if each is not None}
    if repeated := next((each for each in named.values() if each.repeated), None):
        return repeated
    fullest = max(named.values(), key=lambda each: len(each.columns))
    names, form = dict.fromkeys(fullest.columns), max(each.form for each in named.values())
    for number, each in found.items():
        if each is not None and each.form >= Form.ROWS:
            names |= dict.fromkeys(each.columns)
        elif each is None or each.columns.keys() != fullest.columns.keys():
            if len(names) == 1:
                return None  # such as a table for each asset, named after it: one column has no order to mistake
            if each is not None and form == Form.ARRAY:
                warn(f"{kind} {number} of {name} does not have the names {listed(names)}, so the columns go by "
                     "position. Give each the same names, or pass plain arrays.")  # fmt: skip
                return None
            raise ValueError(
                f"{kind} {number} of {name} does not have the names of the others, {listed(names)}. Give each the "
                "same names, with NaN where a value is missing, or pass plain arrays."
            )
    columns = {key: [named[k].columns.get(key) if k in named else None for k in range(len(items))] for key in names}
    return Channels(columns, Form.SCATTERED if len(names) > len(fullest.columns) else form)
