"""The operations that are no single function of NumPy's or SciPy's. `cuda/math/operations.cuh` holds their twins.

All is elementwise, so that a filter's bits do not depend on its batch. A matrix comes as its entries, row by row, and
goes back along the first axis. A bad one gives NaN, not an exception.
"""

import math
from typing import Any

import numpy as np
from scipy import special

# How far off a covariance's entries may be, by their bytes: terms may have cancelled, or digits been lost in a file.
_MOST_JITTER = {4: 2.0**-9, 8: 2.0**-16}


def where(condition: Any, chosen: Any, otherwise: Any) -> Any:
    if condition.shape[-1:] in ((), (1,)) and condition.all() == condition.any():  # as for a value that is missing
        return chosen if condition.any() else otherwise
    return np.where(condition, chosen, otherwise)


def power(base: Any, exponent: Any) -> Any:
    """NumPy takes these short cuts for a lone exponent only, which would make a filter's bits depend on its batch."""
    result = np.power(base, exponent)
    for value, function in ((0.5, np.sqrt), (2, np.square), (-1, np.reciprocal), (1, np.positive)):
        if (exponent == value).any():
            result = np.where(exponent == value, function(base), result)
    return result


def log_rising(start: Any, count: Any) -> Any:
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


def cholesky(*entries: Any) -> np.ndarray:
    """The lower factor of a positive semidefinite matrix, whose lower half is read.

    Rounding may have left a singular one indefinite. Its variances are then raised, by the least factor that will do.
    """
    matrix = _square(entries)
    size, jitter, factor = len(matrix), np.finfo(matrix.dtype).eps, _factored(matrix.copy())
    finite = np.isfinite(matrix).all(axis=(0, 1))
    while jitter <= _MOST_JITTER[matrix.itemsize] and (failed := np.isnan(factor[-1, -1]) & finite).any():
        raised = matrix.copy()
        raised[range(size), range(size)] *= 1 + jitter
        factor, jitter = np.where(failed, _factored(raised), factor), 4 * jitter
    return factor.reshape(size * size, *factor.shape[2:])


def _factored(matrix: np.ndarray) -> np.ndarray:
    """In place. A pivot that is zero but for rounding gives a column of zeros (Higham 1990)."""
    size, eps = len(matrix), np.finfo(matrix.dtype).eps
    variances = matrix[range(size), range(size)]
    for j in range(size):
        pivot, below = matrix[j, j], matrix[j + 1 :, j]
        slack = np.sqrt(eps) * variances[j]
        semidefinite = (pivot >= -slack) & (below * below <= slack * variances[j + 1 :]).all(axis=0)
        root = np.where(pivot > eps**0.75 * variances[j], np.sqrt(pivot), np.where(semidefinite, 0 * pivot, np.nan))
        matrix[j + 1 :, j] = column = np.where(root == 0, 0, below / root)
        matrix[j, j], matrix[j, j + 1 :] = root, 0
        matrix[j + 1 :, j + 1 :] -= column[:, None] * column[None, :]
    return matrix


def inverse(*entries: Any) -> np.ndarray:
    """Gauss-Jordan elimination with partial pivoting."""
    matrix = _square(entries)
    size = len(matrix)
    both = np.concatenate([matrix, np.zeros_like(matrix)], axis=1)
    both[range(size), range(size, 2 * size)] = 1
    for j in range(size):
        for i in range(j + 1, size):
            larger = np.abs(both[i, j]) > np.abs(both[j, j])
            both[[j, i]] = np.where(larger, both[[i, j]], both[[j, i]])
        row = both[j] / np.where(both[j, j] == 0, np.nan, both[j, j])
        both -= both[:, j, None] * row
        both[j] = row
    return both[:, size:].reshape(size * size, *matrix.shape[2:])


def _square(entries: tuple[Any, ...]) -> np.ndarray:
    shape = np.broadcast_shapes(*{np.shape(entry) for entry in entries})
    stacked = np.empty((len(entries), *shape), entries[0].dtype)
    for position, entry in enumerate(entries):
        stacked[position] = entry
    size = math.isqrt(len(entries))
    return stacked.reshape(size, size, *shape)
