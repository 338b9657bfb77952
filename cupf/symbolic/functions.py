"""NumPy's functions, other than the elementwise ones, on traced values. The table at the end lists them."""

import functools
import itertools
import math
from typing import Any

import numpy as np

from cupf.errors import ModelError
from cupf.ir.graph import BOOLEAN
from cupf.symbolic import linalg, messages
from cupf.symbolic.indexing import select, take
from cupf.symbolic.symbols import HANDLERS, Symbol, each, is_traced, literal, operate, symbols_of, traced, wrap
from cupf.symbolic.ufuncs import where

# NumPy's own code for these only moves elements about, or calls ufuncs.
_LEFT_TO_NUMPY = (
    "sum prod min max amin amax any all cumsum cumprod diff trace "
    "stack concatenate hstack vstack column_stack block append split array_split roll flip tile repeat delete "
    "reshape ravel transpose swapaxes moveaxis squeeze expand_dims atleast_1d atleast_2d broadcast_to "
    "diag diagonal kron shape ndim size"
)


def _left_to_numpy(function: Any, *args: Any, **kwargs: Any) -> Any:
    return wrap(np.empty(0).__array_function__(function, (np.ndarray,), _as_arrays(args), kwargs))


def _as_arrays(argument: Any) -> Any:
    if isinstance(argument, list | tuple):
        return type(argument)(map(_as_arrays, argument))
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
    if out is None:
        return wrap(traced(a))
    return np.positive(a, out=out)


def _round(a: Any, decimals: int = 0) -> Any:
    scale = 10 ** abs(decimals)
    if decimals < 0:
        return each(lambda x: operate("rint", x / scale) * scale, a)
    return each(lambda x: operate("rint", x * scale) / scale, a)


def _full_like(a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Any:
    like = symbols_of(a)
    filled = traced(np.broadcast_to(symbols_of(fill_value), like.shape if shape is None else shape))
    if dtype is None and like.size and all(element.node.kind == BOOLEAN for element in like.flat):
        dtype = bool
    return wrap(filled if dtype is None else filled.astype(dtype))


def _filled_with(value: float) -> Any:
    return lambda a, dtype=None, *, shape=None: _full_like(a, literal(value), dtype, shape=shape)


def _mean(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    total = np.sum(traced(a), axis, keepdims=keepdims)
    return total / (np.size(a) // np.size(total))


def _var(a: Any, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
    total = np.sum((traced(a) - _mean(a, axis, keepdims=True)) ** 2, axis, keepdims=keepdims)
    return total / (np.size(a) // np.size(total) - ddof)


def _position_of(extreme: Any, a: Any, axis: Any = None) -> Any:
    """The first position of the largest or smallest element. NaN if there is a NaN."""
    values = np.moveaxis(traced(a), axis, 0) if axis is not None else traced(a).ravel()
    best = extreme(values, 0)
    position: Any = literal(math.nan)
    for k in reversed(range(len(values))):
        position = np.where(values[k] == best, k, position)
    return position


def _searchsorted(a: Any, v: Any, side: str = "left") -> Any:
    passed = {"left": np.less, "right": np.less_equal}[side].outer(traced(a), traced(v))
    return np.where(np.isnan(traced(v)), math.nan, np.sum(passed, axis=0))


def _digitize(x: Any, bins: Any, right: bool = False) -> Any:
    edges = traced(bins)
    passed = _searchsorted(edges, x, "left" if right else "right")
    return np.where(edges[0] > edges[-1], len(edges) - passed, passed)


def _interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    """By bisection, so that a long table costs little."""
    knots, values = (traced(part) if is_traced(part) else np.asarray(part, float) for part in (xp, fp))
    if knots.ndim != 1 or knots.shape != values.shape or not knots.size:
        raise ModelError(f"np.interp needs xp and fp of one length, but has shapes {knots.shape} and {values.shape}.")
    last = len(knots) - 1

    def at(point: Symbol) -> Symbol:
        low = literal(0)
        for bit in reversed(range(last.bit_length())):
            further = np.minimum(low + 2**bit, last)
            low = where(take(knots, further) <= point, further, low)
        high = np.minimum(low + 1, last)
        fraction = (point - take(knots, low)) / (take(knots, high) - take(knots, low))
        inside = take(values, low) + fraction * (take(values, high) - take(values, low))
        inside = where(point >= knots[-1], values[-1], inside)
        inside = inside if right is None else where(point > knots[-1], right, inside)
        return where(point < knots[0], values[0] if left is None else left, inside)

    return each(at, x)


def _polyval(p: Any, x: Any) -> Any:
    points = wrap(traced(x))
    return functools.reduce(lambda value, term: value * points + term, traced(p), np.zeros_like(points))


def _nan_to_num(x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    """An infinity stays unless told, since the largest number depends on the filter's dtype."""
    for found, new in ((np.isnan(x), nan), (x == math.inf, posinf), (x == -math.inf, neginf)):
        x = x if new is None else np.where(found, new, x)
    return x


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
    return result


def _matrix_power(a: Any, n: int) -> Any:
    factor = linalg.inv(a) if n < 0 else linalg.square(a)
    return functools.reduce(linalg.matmul, itertools.repeat(factor, abs(n)), traced(np.eye(len(factor))))


HANDLERS.update(
    {getattr(np, name): functools.partial(_left_to_numpy, getattr(np, name)) for name in _LEFT_TO_NUMPY.split()}
)
HANDLERS.update(
    {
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
        np.dot: linalg.dot,
        np.inner: lambda a, b: linalg.dot(a, np.transpose(b)),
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
