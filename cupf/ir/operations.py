"""The one table of operations: each one's NumPy function and its C spelling.

The C functions that are not in <math.h> are in `cuda/math/operations.cuh`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from cupf.ir import numpy_operations as matrices
from cupf.ir import numpy_samplers as samplers


class Operation(NamedTuple):
    function: Callable[..., Any]
    spelling: str  # a format for the arguments; a bare name is a call
    gives_boolean: bool = False
    takes_booleans: bool = False


def _where(condition: Any, chosen: Any, otherwise: Any) -> Any:
    if condition.shape[-1:] in ((), (1,)) and condition.all() == condition.any():  # as for a value that is missing
        return chosen if condition.any() else otherwise
    return np.where(condition, chosen, otherwise)


def _power(base: Any, exponent: Any) -> Any:
    """NumPy takes these short cuts for a lone exponent only, which would make a filter's bits depend on its batch."""
    result = np.power(base, exponent)
    for value, function in ((0.5, np.sqrt), (2, np.square), (-1, np.reciprocal), (1, np.positive)):
        if (exponent == value).any():
            result = np.where(exponent == value, function(base), result)
    return result


def _log_rising(start: Any, count: Any) -> Any:
    """log Gamma(start + count) - log Gamma(start), by Stirling's series where those two would cancel."""
    stop = start + count
    series = (start - 0.5) * np.log1p(count / start) + count * (np.log(stop) - 1) + (1 / stop - 1 / start) / 12
    return np.where(start > 1e4, series, special.gammaln(stop) - special.gammaln(start))


def look_up(tables: np.ndarray, start: int, axes: tuple[tuple[int, int], ...], indices: tuple[Any, ...]) -> Any:
    """An element of `tables`, or NaN if an index is not one. `axes` holds the size and the stride of each."""
    position: Any = np.intp(start)
    valid: Any = np.True_
    for (size, stride), index in zip(axes, indices, strict=True):
        fits = (index >= 0) & (index < np.float64(size)) & (index == np.floor(index))
        position, valid = position + np.where(fits, index, 0).astype(np.intp) * stride, valid & fits
    return np.where(valid, tables[position], np.nan)


_SAME_NAME_IN_C = (
    "sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh hypot floor ceil trunc rint fmod copysign"
)

OPERATIONS: dict[str, Operation] = {
    "add": Operation(np.add, "{} + {}"),
    "subtract": Operation(np.subtract, "{} - {}"),
    "multiply": Operation(np.multiply, "{} * {}"),
    "divide": Operation(np.divide, "{} / {}"),
    "negative": Operation(np.negative, "-{}"),
    "power": Operation(_power, "operations::power"),
    "absolute": Operation(np.absolute, "fabs"),
    "fmin": Operation(np.fmin, "fmin"),
    "fmax": Operation(np.fmax, "fmax"),
    "arctan2": Operation(np.arctan2, "atan2"),
    **{name: Operation(getattr(np, name), name) for name in _SAME_NAME_IN_C.split()},
    **{
        f"arc{name}": Operation(getattr(np, f"arc{name}"), f"a{name}")
        for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")
    },
    **{
        name: Operation(getattr(np, name), f"operations::{name}")
        for name in ("minimum", "maximum", "sign", "remainder", "floor_divide", "logaddexp")
    },
    "erf": Operation(special.erf, "erf"),
    "erfc": Operation(special.erfc, "erfc"),
    **{
        name: Operation(getattr(special, name), f"operations::{name}")
        for name in ("gammaln", "expit", "logit", "ndtr", "log_ndtr", "i0e")
    },
    "log_rising": Operation(_log_rising, "operations::log_rising"),
    "less": Operation(np.less, "{} < {}", True),
    "less_equal": Operation(np.less_equal, "{} <= {}", True),
    "equal": Operation(np.equal, "{} == {}", True),
    "not_equal": Operation(np.not_equal, "{} != {}", True),
    "isnan": Operation(np.isnan, "{0} != {0}", True),
    "logical_and": Operation(np.logical_and, "{} && {}", True, True),
    "logical_or": Operation(np.logical_or, "{} || {}", True, True),
    "logical_xor": Operation(np.logical_xor, "{} != {}", True, True),
    "logical_not": Operation(np.logical_not, "!{}", True, True),
    "where": Operation(_where, "{} ? {} : {}"),
    "convert": Operation(np.asarray, "{}"),  # to the kind of the node
}

# These take a square matrix, row by row, and give another, of which "element" nodes read the entries.
MATRIX_OPERATIONS: dict[str, Operation] = {
    "cholesky": Operation(matrices.cholesky, "operations::cholesky"),
    "inverse": Operation(matrices.inverse, "operations::invert"),
}

# These take a generator first.
SAMPLERS: dict[str, Operation] = {
    name: Operation(getattr(samplers, name), f"sample_{name}")
    for name in ("binomial", "poisson", "log_gamma", "von_mises")
}
