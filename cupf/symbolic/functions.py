"""NumPy's functions, other than the elementwise ones, on traced values. The table at the end lists them."""

import functools
import itertools
import math
from typing import Any

import numpy as np

from cupf.errors import ModelError
from cupf.ir.arrays import is_wide
from cupf.symbolic import casting, linalg, messages, products
from cupf.symbolic.arrays import numbers_or_symbols, size_of, symbols_of, traced, wrap
from cupf.symbolic.indexing.reading import bisect, count_passed, select, take
from cupf.symbolic.symbols import (
    FLOAT,
    HANDLERS,
    INT,
    Symbol,
    Traced,
    is_traced,
    literal,
    operate,
    rank_of,
    require_size,
)
from cupf.symbolic.ufuncs import where
from cupf.symbolic.wide import each

# NumPy's own code for these only moves elements about, or calls ufuncs.
_LEFT_TO_NUMPY = (
    "sum prod min max amin amax any all cumsum cumprod diff trace "
    "stack concatenate hstack vstack column_stack block append split array_split roll flip tile delete "
    "reshape ravel transpose swapaxes moveaxis squeeze expand_dims atleast_1d atleast_2d broadcast_to "
    "diag diagonal kron shape ndim size"
)


# How many elements these make, at least, which is checked before they do.
_SIZES: dict[Any, Any] = {
    np.tile: lambda A, reps: np.size(A) * math.prod(np.atleast_1d(reps).tolist()),
    np.diag: lambda v, k=0: (len(v) + abs(k)) ** 2 if np.ndim(v) == 1 else 0,
    **dict.fromkeys(
        (np.stack, np.concatenate, np.hstack, np.vstack, np.column_stack), lambda *parts, **_: size_of(parts[:1])
    ),
    **dict.fromkeys((np.block, np.append), lambda *parts, **named: size_of([*parts, *named.values()])),
}


def _left_to_numpy(function: Any, *args: Any, **kwargs: Any) -> Any:
    if function in _SIZES:
        require_size(_SIZES[function](*args, **kwargs))
    return wrap(np.empty(0).__array_function__(function, (np.ndarray,), _as_arrays(args), kwargs))


def _repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    values = symbols_of(a)
    require_size(int(np.mean(repeats) * values.size) if values.size else 0)
    return wrap(values.repeat(repeats, axis))


def _as_arrays(argument: Any) -> Any:
    if isinstance(argument, list | tuple):
        return type(argument)(map(_as_arrays, argument))
    if isinstance(argument, Traced):
        return argument.checked()
    return traced(argument) if isinstance(argument, Symbol) else argument


def _where(condition: Any, *arms: Any) -> Any:
    if len(arms) != 2:
        raise ModelError(messages.MASK)
    return each(where, condition, *arms)


def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        default = _where(condition, choice, default)
    return default


def _clip(a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, *, min: Any = None, max: Any = None) -> Any:
    for name, bound in (("maximum", a_min), ("maximum", min), ("minimum", a_max), ("minimum", max)):
        a = a if bound is None else HANDLERS[name](a, bound)
    return np.positive(wrap(traced(a)), out=out)


def _round(a: Any, decimals: int = 0) -> Any:
    scale, rank = 10 ** abs(decimals), max(rank_of(symbols_of(a).flat), INT)
    if decimals < 0:
        return each(lambda x: (operate("rint", x / scale) * scale).ranked(rank), a)
    return each(lambda x: (operate("rint", x * scale) / scale).ranked(rank), a)


def _full_like(a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Any:
    like = symbols_of(a)
    require_size(*(() if shape is None else np.atleast_1d(shape)))
    filled, rank = np.empty_like(like, shape=shape), rank_of(like.flat)
    filled[...] = symbols_of(fill_value)
    return casting.astype(filled, casting.DTYPES[rank] if dtype is None else dtype)


def _filled_with(value: float) -> Any:
    return lambda a, dtype=None, *, shape=None: _full_like(a, literal(value), dtype, shape=shape)


def _mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    total = np.sum(traced(a), axis, dtype, keepdims=keepdims)
    mean = total / (np.size(a) // np.size(total))
    return mean if dtype is None else casting.astype(mean, dtype)


def _var(a: Any, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
    total = np.sum((traced(a) - _mean(a, axis, keepdims=True)) ** 2, axis, keepdims=keepdims)
    return total / max(np.size(a) // np.size(total) - ddof, 0)


def _as_positions(values: Any) -> Any:
    return each(lambda value: value.ranked(INT), values)


def _position_of(extreme: Any, a: Any, axis: Any = None) -> Any:
    """The first position of the largest or smallest element. NaN if there is a NaN."""
    values = np.moveaxis(traced(a), axis, 0) if axis is not None else traced(a).ravel()
    best = extreme(values, 0)
    position: Any = literal(math.nan)
    if is_wide(len(values)):
        positions = np.arange(len(values)).reshape(-1, *(1,) * (values.ndim - 1))
        return _as_positions(np.fmin.reduce(np.where(values == best, positions, position), 0))
    for k in reversed(range(len(values))):
        position = np.where(values[k] == best, k, position)
    return _as_positions(position)


def _searchsorted(a: Any, v: Any, side: str = "left") -> Any:
    edges, test = _edges(a), {"left": np.less, "right": np.less_equal}[side]
    if edges.ndim == 1 and is_wide(len(edges)):
        passed = each(lambda point: count_passed(edges, lambda edge: test(edge, point)), v)
    else:
        passed = np.sum(test.outer(traced(edges), traced(v)), axis=0)
    return _as_positions(np.where(np.isnan(traced(v)), math.nan, passed))


def _edges(a: Any) -> np.ndarray:
    return numbers_or_symbols(a if is_traced(a) or isinstance(a, np.ndarray) else np.asarray(a))


def _digitize(x: Any, bins: Any, right: bool = False) -> Any:
    edges = wrap(_edges(bins))
    falling = edges[0] > edges[-1]
    rising = np.where(falling, edges[::-1], edges) if is_wide(len(edges)) else edges  # counting needs no order
    passed = _searchsorted(rising, x, "left" if right else "right")
    return np.where(falling, len(edges) - passed, passed)


def _interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    """By bisection, so that a long table costs little."""
    knots, values = (traced(part) if is_traced(part) else np.asarray(part, float) for part in (xp, fp))
    if knots.ndim != 1 or knots.shape != values.shape or not knots.size:
        raise ModelError(f"np.interp needs xp and fp of one length, but has shapes {knots.shape} and {values.shape}.")
    last = len(knots) - 1

    def at(point: Symbol) -> Symbol:
        low = bisect(last, lambda count: take(knots, count) <= point)
        high = np.minimum(low + 1, last)
        fraction = (point - take(knots, low)) / (take(knots, high) - take(knots, low))
        inside = take(values, low) + fraction * (take(values, high) - take(values, low))
        inside = where(point >= knots[-1], values[-1], inside)
        inside = inside if right is None else where(point > knots[-1], right, inside)
        return where(point < knots[0], values[0] if left is None else left, inside).ranked(FLOAT)

    return each(at, x)


def _polyval(p: Any, x: Any) -> Any:
    points = wrap(traced(x))
    return functools.reduce(lambda value, term: value * points + term, traced(p), np.zeros_like(points))


def _nan_to_num(x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    """An infinity stays unless told, since the largest number depends on the filter's dtype."""
    x, rank = wrap(traced(x)), rank_of(symbols_of(x).flat)
    for found, new in ((np.isnan(x), nan), (x == math.inf, posinf), (x == -math.inf, neginf)):
        x = x if new is None else np.where(found, new, x)
    return each(lambda value: value.ranked(rank), x)


def _cross(a: Any, b: Any) -> Any:
    left, right = traced(a), traced(b)
    if left.shape[-1:] != (3,) or right.shape[-1:] != (3,):
        raise ModelError(f"np.cross takes vectors of 3 values, but these have shapes {left.shape} and {right.shape}.")
    return np.roll(left * np.roll(right, -1, -1) - np.roll(left, -1, -1) * right, -1, -1)


def _det(a: Any) -> Any:
    """Gaussian elimination with partial pivoting."""
    rows, result = list(wrap(linalg.square(a))), literal(1)
    for j in range(len(rows)):
        for i in range(j + 1, len(rows)):
            larger = abs(rows[i][j]) > abs(rows[j][j])  # a swap that negates one row keeps the determinant
            rows[j], rows[i] = np.where(larger, rows[i], rows[j]), np.where(larger, -rows[j], rows[i])
        pivot = rows[j][j]
        rows[j + 1 :] = [row - where(pivot == 0, 0, row[j] / pivot) * rows[j] for row in rows[j + 1 :]]
        result = result * pivot
    return result.ranked(FLOAT)


def _matrix_power(a: Any, n: int) -> Any:
    factor = linalg.inv(a) if n < 0 else linalg.square(a)
    return functools.reduce(products.matmul, itertools.repeat(factor, abs(n)), traced(np.eye(len(factor), dtype=int)))


HANDLERS.update(
    {getattr(np, name): functools.partial(_left_to_numpy, getattr(np, name)) for name in _LEFT_TO_NUMPY.split()}
)
HANDLERS.update(
    {
        np.repeat: _repeat,
        np.where: _where,
        np.select: _select,
        np.clip: _clip,
        np.round: _round,
        np.around: _round,
        np.copy: lambda a: wrap(traced(a)),
        np.zeros_like: _filled_with(0),
        np.empty_like: _filled_with(np.nan),
        np.ones_like: _filled_with(1),
        np.full_like: _full_like,
        np.outer: lambda a, b: np.multiply.outer(traced(a).ravel(), traced(b).ravel()),
        np.dot: products.dot,
        np.inner: lambda a, b: products.dot(a, np.transpose(b)),
        np.linalg.norm: linalg.norm,
        np.linalg.cholesky: linalg.cholesky,
        np.linalg.solve: linalg.solve,
        np.linalg.inv: linalg.inv,
        np.mean: _mean,
        np.var: _var,
        np.std: lambda *args, **kwargs: np.sqrt(_var(*args, **kwargs)),
        np.argmax: functools.partial(_position_of, np.max),
        np.argmin: functools.partial(_position_of, np.min),
        np.count_nonzero: lambda a, axis=None: np.sum(traced(a) != 0, axis),
        np.choose: lambda a, choices: each(lambda index, *options: select(options, index), a, *choices),
        np.searchsorted: _searchsorted,
        np.digitize: _digitize,
        np.interp: _interp,
        np.polyval: _polyval,
        np.sinc: lambda x: np.where(x == 0, 1, np.sin(np.pi * x) / (np.pi * x)),
        np.nan_to_num: _nan_to_num,
        np.cross: _cross,
        np.linalg.det: _det,
        np.linalg.matrix_power: _matrix_power,
    }
)
