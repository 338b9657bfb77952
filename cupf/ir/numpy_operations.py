"""The operations that are no single function of NumPy's or SciPy's. `cuda/math/operations.cuh` holds their twins.

All is elementwise, so that a filter's bits do not depend on its batch. A matrix comes as its entries, row by row, and
goes back along the first axis. A bad one gives NaN, not an exception.
"""

import math
from typing import Any

import numpy as np
from scipy import special

# How far off a covariance's entries may be, by their bytes: terms may have cancelled, or digits been lost in a file.
_GIVEN_ROUNDING = {4: 2.0**-8, 8: 2.0**-16}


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

    A pivot that is zero but for rounding gives a column of zeros. Its rounding comes from all the variances that were
    subtracted from its own, and `sizes` adds those up (Higham 1990).
    """
    matrix = _square(entries)
    size, eps = len(matrix), np.finfo(matrix.dtype).eps
    variances = matrix[range(size), range(size)]
    sizes, largest = variances.copy(), variances.max(axis=0)
    for j in range(size):
        slacks = _GIVEN_ROUNDING[matrix.itemsize] * np.minimum(sizes[j:], largest) + 16 * eps * sizes[j:]
        pivot, below = matrix[j, j].copy(), matrix[j + 1 :, j].copy()
        semidefinite = (pivot >= -slacks[0]) & (below * below <= slacks[0] * (variances[j + 1 :] + slacks[1:])).all(0)
        positive = pivot > np.maximum(eps**0.75 * variances[j], 4 * eps * sizes[j])
        root = np.where(positive, np.sqrt(pivot), np.where(semidefinite, 0 * pivot, np.nan))
        matrix[j + 1 :, j] = column = np.where(root == 0, 0, below / root)
        matrix[j, j], matrix[j, j + 1 :] = root, 0
        matrix[j + 1 :, j + 1 :] -= column[:, None] * column[None, :]
        sizes[j + 1 :] += column * column * np.where(positive, sizes[j] / pivot, 0)
    return matrix.reshape(size * size, *matrix.shape[2:])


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
