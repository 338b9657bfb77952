"""NumPy's functions, other than the elementwise ones, that take traced values."""

import functools
from typing import Any

import numpy as np

from cupf.errors import ModelError
from cupf.ir.graph import BOOLEAN
from cupf.symbolic import linalg, messages, ufuncs
from cupf.symbolic.symbols import HANDLERS, Symbol, each, literal, operate, symbols_of, traced, wrap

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
    return each(ufuncs.where, condition, *arms)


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
    }
)
