"""What crosses between the host and the GPU for a span: one block of bytes up, and one down."""

import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from cupf.engines.base import Settings, Span
from cupf.engines.cuda import arguments as job
from cupf.engines.cuda.kernel import offsets
from cupf.ir.program import Feed, Program

_DOUBLES, _FLOATS, _GIVEN_Y = range(3)  # `Feed::Kind` in job.cuh
_JOIN_ABOVE = 1 << 13
_FLOAT32, _FLOAT64, _INT64 = np.dtype(np.float32), np.dtype(np.float64), np.dtype(np.int64)


def pinned_bytes(size: int) -> np.ndarray:
    """Page-locked, from CuPy's pool: it copies at the bus's speed, and meets no page faults."""
    import cupy

    return np.frombuffer(cupy.cuda.alloc_pinned_memory(size), np.uint8, size)


def values_of(span: Span, constants: np.ndarray, log_likelihoods: np.ndarray) -> list[np.ndarray]:
    """What an Upload holds, in its order."""
    values = [span.substeps, constants, log_likelihoods]
    for arrays in span.feeds.values():
        values += (
            _joined(arrays) if len(arrays) > 1 and arrays[0] is not None and arrays[0].size > _JOIN_ABOVE else arrays
        )
    return values


def _joined(arrays: list[np.ndarray]) -> list[np.ndarray]:
    """Neighbours that are columns of one array become one (B, rows, columns) view, which copies much faster."""
    runs: list[list[np.ndarray]] = []
    for array in arrays:
        if runs and array is not None and (last := runs[-1][-1]) is not None and _follows(array, last):
            runs[-1].append(array)
        else:
            runs.append([array])
    return [
        as_strided(first, (*first.shape, 1 + len(rest)), (*first.strides, first.itemsize)) if rest else first
        for first, *rest in runs
    ]


def _follows(array: np.ndarray, last: np.ndarray) -> bool:
    alike = (array.shape, array.strides, array.dtype) == (last.shape, last.strides, last.dtype)
    return alike and array.base is last.base is not None and array.ctypes.data == last.ctypes.data + last.itemsize


class Upload:
    """Where a span's values lie in the block that goes up, after which comes the table of its feeds."""

    def __init__(self, program: Program, span: Span, values: list[np.ndarray], y: Any = None) -> None:
        """With `y`, the span's feeds of that kind are None, and the kernel reads them from `y` itself."""
        dtypes = [_INT64, _FLOAT64, _FLOAT64] + [_FLOAT32 if _is_single(each) else _FLOAT64 for each in values[3:]]
        shapes = [(0,) if each is None else each.shape for each in values]
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in zip(shapes, dtypes, strict=True)]
        n_feeds = sum(len(stage.feeds) for stage in program.stages.values())
        *self._starts, self._table_start, self.size = offsets([*sizes, 32 * n_feeds])
        self._parts = list(zip(shapes, dtypes, self._starts, strict=True))
        self._steps, self._constants_stride = len(span.substeps) - 1, _stride(values[1])

        columns = (
            (each, start, column)
            for each, start in zip(values[3:], self._starts[3:], strict=True)
            for column in range(1 if each is None else math.prod(each.shape[2:]))
        )
        tables = {name: [_feed(feed, *next(columns), y) for feed in program.stages[name].feeds] for name in span.feeds}
        unread = [(_DOUBLES, 0, 0, 0)]  # by a stage that does not run
        self._table = [
            row for name, stage in program.stages.items() for row in tables.get(name, unread * len(stage.feeds))
        ]

    def views(self, block: np.ndarray) -> list[np.ndarray]:
        """Writes the table into the block. Returns where the values go and, last, the table."""
        table = np.ndarray(4 * len(self._table), _INT64, block, self._table_start)
        table[...] = np.ravel(self._table)
        return [*(np.ndarray(shape, dtype, block, start) for shape, dtype, start in self._parts), table]

    def span(self, at: int, row_bytes: int) -> job.Span:
        """For the block at that address on the device."""
        substeps, constants, log_likelihoods = (at + start for start in self._starts[:3])
        table = at + self._table_start
        return job.Span(self._steps, at, table, substeps, constants, self._constants_stride, log_likelihoods, row_bytes)


def _is_single(values: np.ndarray | None) -> bool:
    return values is not None and values.dtype == _FLOAT32


def _feed(feed: Feed, values: np.ndarray | None, start: int, column: int, y: Any) -> tuple[int, int, int, int]:
    if values is None:
        return _GIVEN_Y, feed.position * y.itemsize, _stride(y), 0
    kind, size = (_FLOATS, 4) if _is_single(values) else (_DOUBLES, 8)
    return kind, start + column * size, _stride(values), math.prod(values.shape[2:])


def _stride(rows: Any) -> int:
    """From one filter's row to the next, once packed. A single row is shared."""
    return math.prod(rows.shape[1:]) if len(rows) > 1 else 0


class Download:
    """Where each result lies in the block that comes back."""

    def __init__(self, settings: Settings, n_features: int, steps: int) -> None:
        each, by_step = (settings.n_filters,), (settings.n_filters, steps)
        fields: dict[str, tuple[tuple[int, ...], Any]] = {
            "log_likelihood": (each, _FLOAT64),
            "running_log_likelihood": (each, _FLOAT64),
            "steps_done": (each, _INT64),
            "nan_at": (each, _INT64),
            "increments": (by_step, _FLOAT64),
            "ess": (by_step, settings.dtype),
            "resampled": (by_step, np.dtype(bool)),
        }
        if settings.drop_nan:
            fields["dropped"] = by_step, np.dtype(np.int32)
        if settings.moments > 0:
            fields["mean"] = (*by_step, n_features), settings.dtype
        if settings.moments > 1:
            fields["spread"] = by_step + (n_features,) * (settings.moments - 1), settings.dtype
        *starts, self.size = offsets(math.prod(shape) * dtype.itemsize for shape, dtype in fields.values())
        self._starts = dict(zip(fields, starts, strict=True))
        self._fields = [(name, *field, self._starts[name]) for name, field in fields.items()]

    def addresses(self, at: int) -> tuple[job.Results, int]:
        """For the block at that address on the device: the results, and `nan_at`."""
        addresses = {name: at + start for name, start in self._starts.items()}
        nan_at = addresses.pop("nan_at")
        return job.Results(**addresses), nan_at

    def views(self, block: np.ndarray) -> dict[str, np.ndarray]:
        return {name: np.ndarray(shape, dtype, block, start) for name, shape, dtype, start in self._fields}
