"""Reads `y`, in any of the forms that users hold it in."""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from cupf.data.coerce import flat_rows, is_pandas
from cupf.data.wrappers import PerFilter, by_filter
from cupf.layout import Layout, Shape

_NUMBERS = frozenset({np.float64, np.float32, float, int})
_FEW, _MANY = 16, 1 << 16
_UNEVEN = 1.5  # the longest gap over the shortest; months and changes of the clock stay below it


class Observations(NamedTuple):
    parts: list[np.ndarray]  # (B or 1, T, values) each; side by side they are the flat rows
    layouts: tuple[Layout, ...]  # how a model may see one row, the likeliest first
    index: Any = None  # from pandas
    blank: bool = False  # y is empty or all None, and says nothing of a row's shape
    single: bool = False  # y was given with no time axis
    uneven: bool = False  # the index holds unevenly spaced dates, and no times were given
    unchecked: bool = False  # y is large, and whoever runs it must call `require_finite`

    def column(self, position: int, rows: slice | np.ndarray) -> np.ndarray:
        for part in self.parts:
            if position < part.shape[2]:
                break
            position -= part.shape[2]
        return part[:, rows, position]

    def require_finite(self) -> None:
        names = self.layouts[0].names
        for k, part in enumerate(self.parts):
            # NumPy's overhead would show in `step`.
            if any(map(math.isinf, part.ravel().tolist())) if part.size <= _FEW else np.isinf(part).any():
                name, row = "y" if names is None else f"y[{names[k]!r}]", np.argwhere(np.isinf(part))[0, 1]
                raise ValueError(
                    f"{name} is infinite in row {row}. Pass finite numbers, with NaN where one is missing."
                )

    def laid_out(self, layout: Layout) -> "Observations":
        """The same values, seen that way only."""
        parts = [np.full((1, self.parts[0].shape[1], layout.size), np.nan)] if self.blank else self.parts
        return self._replace(parts=parts, layouts=(layout,))


def count_steps(y: Any) -> int:
    """The length of a series, found without copying it; 0 if it has none."""
    axis = 0
    while isinstance(y, PerFilter | Mapping):
        axis, y = (1, y.values) if isinstance(y, PerFilter) else (axis, next(iter(y.values()), ()))
    if hasattr(y, "shape"):
        return (*y.shape, 0, 0)[0 if is_pandas(y, "DataFrame") else axis]
    if not isinstance(y, list | tuple | range):
        return 0
    return count_steps(y[0]) if axis and y else len(y)


def read_observations(y: Any, n_filters: int | None, single: bool = False, defer: bool = False) -> Observations:
    """`single` says that `y` is one observation, with no time axis. `defer` may leave a large one `unchecked`."""
    observations = _read(y, n_filters, single)
    if defer and observations.parts[0].size > _MANY:
        return observations._replace(unchecked=True)
    observations.require_finite()
    return observations


def _read(y: Any, n_filters: int | None, single: bool) -> Observations:
    plain = type(y) in _NUMBERS or (type(y) is np.ndarray and y.dtype.names is None)
    channels = None if plain else _channels_of(y, single)
    if channels is None:
        part, shape = _read_part(y, "y", n_filters, single)
        blank = not part.shape[1] or (not plain and _is_blank(y, single))
        return Observations([part], (unnamed(shape),), None if plain or single else _index([y]), blank, single)
    if not channels:
        raise ValueError("y has no columns. Pass one for each channel that the model observes.")
    parts, shapes = [], []
    for name, column in channels.items():
        part, shape = _read_part(column, f"y[{name!r}]", n_filters, single)
        parts.append(part)
        shapes.append(shape)
        if part.shape[1] != parts[0].shape[1]:
            lengths = {name: count_steps(column) for name, column in channels.items()}
            raise ValueError(f"The columns of y differ in length: {lengths}. Fill the gaps with NaN.")
    index = None if single else _index(list(channels.values()))
    return Observations(parts, _named(tuple(shapes), tuple(channels)), index, False, single)


def without_times(y: Observations) -> Observations:
    """Each row is then one step on, so the dates of a pandas index must all be there and never decrease."""
    index = y.index
    if not is_pandas(index, "DatetimeIndex", "PeriodIndex"):
        return y
    if index.hasnans:
        raise ValueError(
            f"y has no date in row {index.isna().argmax()}, and every row counts as a step. Drop a file's empty rows "
            "with y[y.index.notna()], or pass y.to_numpy() if they are meant."
        )
    if not index.is_monotonic_increasing:
        row = (index[1:] < index[:-1]).argmax() + 1
        raise ValueError(
            f"y's dates go back in row {row}, from {index[row - 1]} to {index[row]}, and rows are filtered in order. "
            "Check that day and month were read the right way round, then pass y.sort_index(), or y.to_numpy() if "
            "this order is meant."
        )
    gaps = np.diff(index.asi8)
    return y._replace(uneven=bool(gaps.size and gaps.max() > _UNEVEN * gaps.min()))


@functools.lru_cache(maxsize=64)
def unnamed(shape: Shape) -> Layout:
    return Layout((shape,))


@functools.lru_cache(maxsize=64)
def _named(shapes: tuple[Shape, ...], names: tuple[Any, ...]) -> tuple[Layout, Layout]:
    """Channels, and the same values as one vector."""
    layout = Layout(shapes, names)
    return layout, unnamed(() if layout.size == 1 else (layout.size,))


def _is_blank(y: Any, single: bool) -> bool:
    """Whether every row is None."""
    if isinstance(y, PerFilter):
        return isinstance(y.values, (list, tuple)) and all(_is_blank(each, single) for each in y.values)
    rows = [y] if single else y
    return isinstance(rows, (list, tuple)) and all(row is None or row is np.ma.masked for row in rows)


def _read_part(value: Any, name: str, n_filters: int | None, single: bool) -> tuple[np.ndarray, Shape]:
    array = by_filter(value, name, n_filters)
    if single:
        array = array[:, None]
    elif array.ndim < 2:
        raise ValueError(f"{name} has no time axis. Pass a series, with time first, or give one observation to step.")
    return flat_rows(array), array.shape[2:]


def _index(columns: list[Any]) -> Any:
    columns = [column.values if isinstance(column, PerFilter) else column for column in columns]
    indexes = [column.index for column in columns if is_pandas(column, "Series", "DataFrame")]
    if not all(index.equals(indexes[0]) for index in indexes[1:]):
        raise ValueError("The columns of y have different pandas indexes. Line them up with pandas.DataFrame(y).")
    return indexes[0] if indexes else None


def _channels_of(y: Any, single: bool) -> Mapping | None:
    """The columns by name, or None if they have none. Named channels are then never matched by position."""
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
        return _channels_of(values.T, False) if single else None
    return _channels_of(values, False)


def _of_items(items: list | tuple, single: bool, kind: str) -> Mapping | None:
    """Of rows or filters that each name their own values. None stands for one that is all missing."""
    names = _channels_of(next((item for item in items if item is not None), None), single)
    if names is None:
        return None
    columns: dict[Any, list] = {name: [] for name in names}
    for number, item in enumerate(items):
        named = dict.fromkeys(names) if item is None else _channels_of(item, single)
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
