"""Reads `y`, in any of the forms that users hold it in."""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from cupf.data import rows
from cupf.data.channels import Form, channels_of
from cupf.data.coerce import as_floats, flat_rows
from cupf.data.labels import Reader
from cupf.data.tables import axes_of, is_pandas, is_table
from cupf.data.wrappers import PerFilter
from cupf.errors import warn
from cupf.layout import Layout, Shape
from cupf.tracer.returned import MAX_OBSERVED

_NUMBERS = frozenset({np.float64, np.float32, float, int})
_FEW, _MANY = 16, 1 << 16


class Observations(NamedTuple):
    parts: list[np.ndarray]  # (B or 1, T, values) each; side by side they are the flat rows
    layout: Layout  # of one row
    index: Any = None  # from pandas
    blank: bool = False  # y is empty or all None, and says nothing of a row's shape
    single: bool = False  # y was given with no time axis
    form: Form = Form.TABLE
    uneven: bool = False  # the rows have unevenly spaced dates, and no times were given
    unchecked: bool = False  # y is large, and whoever runs it must call `require_finite`

    def columns(self, position: int, size: int, rows: slice | np.ndarray) -> np.ndarray:
        """One column, (B or 1, rows), or several neighbours, (B or 1, rows, size)."""
        found = []
        for part in self.parts:
            if position < part.shape[2] and size == 1:
                return part[:, rows, position]
            if -size < position < part.shape[2]:
                found.append(part[:, rows, max(position, 0) : position + size])
            position -= part.shape[2]
        n_filters = max(map(len, found))
        if len(found) == 1:
            return found[0]
        return np.concatenate([np.broadcast_to(each, (n_filters, *each.shape[1:])) for each in found], axis=2)

    def require_finite(self) -> None:
        names = self.layout.names
        for k, part in enumerate(self.parts):
            # NumPy's overhead would show in `step`.
            if any(map(math.isinf, part.ravel().tolist())) if part.size <= _FEW else np.isinf(part).any():
                name, row = "y" if names is None else f"y[{names[k]!r}]", np.argwhere(np.isinf(part))[0, 1]
                raise ValueError(
                    f"{name} is infinite in row {row}. Pass finite numbers, with NaN where one is missing."
                )

    def filled(self, layout: Layout) -> "Observations | None":
        """The same values in that layout, matched by name, with NaN for what is missing. None if they do not fit."""
        if self.blank:
            return self._replace(parts=[self._missing(layout.size)], layout=layout, blank=False)
        if layout.names is None or self.layout.names is None:
            return None
        given, parts = dict(zip(map(str, self.layout.names), self.parts, strict=True)), []
        shapes = dict(zip(map(str, self.layout.names), self.layout.shapes, strict=True))
        for name, shape in zip(layout.names, layout.shapes, strict=True):
            part, size = given.pop(str(name), None), math.prod(shape)
            if part is not None and part.shape[2] == size and (len(shape) < 2 or shapes[str(name)] == shape):
                parts.append(part)
            elif self.form >= Form.ROWS if part is None else part.shape[2] == 1 and np.isnan(part).all():
                parts.append(self._missing(size))
            else:
                return None
        return None if given else self._replace(parts=parts, layout=layout, form=min(self.form, Form.ROWS))

    def _missing(self, size: int) -> np.ndarray:
        return np.full((1, self.parts[0].shape[1], size), np.nan)


def count_steps(y: Any) -> int:
    """The length of a series, found without copying it; 0 if it has none."""
    axis = 0
    while isinstance(y, PerFilter | Mapping):
        axis, y = (1, y.values) if isinstance(y, PerFilter) else (axis, next(iter(y.values()), ()))
    if hasattr(y, "shape"):
        return (*y.shape, 0, 0)[0 if is_table(y) else axis]
    if isinstance(y, str) or not hasattr(y, "__len__"):
        return 0
    return count_steps(y[0]) if axis and isinstance(y, list | tuple) and y else len(y)


def read_observations(y: Any, reader: Reader, defer: bool = False) -> Observations:
    """`defer` may leave a large `y` `unchecked`."""
    # A search of y would show in `step`, where a copy is only of one row, and the tracer has the same limit.
    size = (y.size if type(y) is np.ndarray else 1) if reader.single else _row_size(y, 1)
    if size > MAX_OBSERVED:
        remedy = "Give a series to extend" if reader.single else "Time comes first: pass y.T if it is last"
        raise ValueError(
            f"Each step of y has {size:,} values, but may have {MAX_OBSERVED:,}. {remedy}, and if y holds the data "
            "of each filter, wrap it in cupf.PerFilter."
        )
    observations = _read(y, reader)
    if defer and observations.parts[0].size > _MANY:
        return observations._replace(unchecked=True)
    observations.require_finite()
    return observations


def _row_size(y: Any, n_axes: int) -> int:
    """How many values follow the first `n_axes` axes, found without copying. A list is judged by its first item."""
    if isinstance(y, Mapping):
        return sum(_row_size(part, n_axes) for part in y.values())
    if isinstance(y, PerFilter):
        return 1 if is_table(y.values) else _row_size(y.values, n_axes + 1)
    if not isinstance(y, list | tuple):
        return math.prod(getattr(y, "shape", ())[n_axes:])
    if hasattr(y, "_asdict"):
        return _row_size(y._asdict(), n_axes)
    first = next((item for item in y if item is not None), None)
    return _row_size(first, n_axes - 1) if n_axes else len(y) * _row_size(first, 0)


def _read(y: Any, reader: Reader) -> Observations:
    single = reader.single
    plain = type(y) in _NUMBERS or (type(y) is np.ndarray and y.dtype.names is None)
    if plain and single and (row := as_floats(y, "y")).size:  # the commonest call of `step`
        return Observations([row.reshape(1, 1, -1)], unnamed(row.shape), None, False, True)
    plain = plain or (type(y) is PerFilter and type(y.values) is np.ndarray and y.values.dtype.names is None)
    channels = None if plain else channels_of(y, "y", single)
    if channels is not None and channels.repeated:
        warn("y has several columns of one name, so they all go by position. Rename them, or pass a plain array.")
        channels = None
    if channels is None:
        part, shape = _read_part(y, "y", reader)
        blank = not part.shape[1] or (not plain and _is_blank(y, single))
        if not part.shape[2] and not blank:
            raise _no_values()
        return Observations([part], unnamed(shape), None if plain or single else _index([y]), blank, single)
    columns, form, _ = channels
    if not columns:
        if form < Form.ROWS:
            raise ValueError("y has no columns. Pass one for each channel that the model observes.")
        return _read(None if single else [None] * count_steps(y), reader)
    index = None if single else _index(list(columns.values()))
    if not single and len(axes := axes_of(y)) == 2:
        reader.check_axes(axes[0], axes[1], "y")
    if not single and isinstance(y, list | tuple):
        reader.note_rows(y, "y")
    parts, shapes = [], []
    for name, column in columns.items():
        part, shape = _read_part(column, f"y[{name!r}]", reader)
        parts.append(part)
        shapes.append(shape)
        if part.shape[1] != parts[0].shape[1]:
            lengths = {next(iter(columns)): parts[0].shape[1], name: part.shape[1]}
            raise ValueError(f"The columns of y differ in length: {lengths}. Fill the gaps with NaN.")
    return Observations(parts, _named(tuple(shapes), tuple(columns)), index, False, single, form)


def _no_values() -> ValueError:
    return ValueError("A row of y holds no values. Pass those that the model observes, or None if all are missing.")


@functools.lru_cache(maxsize=64)
def unnamed(shape: Shape) -> Layout:
    return Layout((shape,))


@functools.lru_cache(maxsize=64)
def _named(shapes: tuple[Shape, ...], names: tuple[Any, ...]) -> Layout:
    layout = Layout(shapes, names)
    if not layout.size:
        raise _no_values()
    return layout


def _is_blank(y: Any, single: bool) -> bool:
    """Whether every row is None."""
    if isinstance(y, PerFilter):
        return isinstance(y.values, (list, tuple)) and all(_is_blank(each, single) for each in y.values)
    rows = [y] if single else y
    return isinstance(rows, (list, tuple)) and all(row is None or row is np.ma.masked for row in rows)


def _read_part(value: Any, name: str, reader: Reader) -> tuple[np.ndarray, Shape]:
    array = reader.read(value, name)
    if reader.single:
        array = array[:, None]
    elif array.ndim < 2:
        raise ValueError(f"{name} has no time axis. Pass a series, with time first, or give one observation to step.")
    return flat_rows(array), array.shape[2:]


def _index(columns: list[Any]) -> Any:
    columns = [column.values if isinstance(column, PerFilter) else column for column in columns]
    indexes = [column.index for column in columns if is_pandas(column, "Series", "DataFrame")]
    if any(rows.mismatch(index, "", indexes[0], "") for index in indexes[1:]):
        raise ValueError("The columns of y have different pandas indexes. Line them up with pandas.DataFrame(y).")
    return indexes[0] if indexes else None
