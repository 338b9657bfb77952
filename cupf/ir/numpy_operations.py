"""Factors and inverses of many small matrices at once. `cuda/math/operations.cuh` holds their twins.

Each takes the entries row by row, as arrays that broadcast, and returns them along its first axis. All is
elementwise, so that a filter's bits do not depend on its batch, and a bad matrix gives NaN, not an exception.
"""

import math
from typing import Any

import numpy as np


def cholesky(*entries: Any) -> np.ndarray:
    """The lower factor of a positive semidefinite matrix, whose lower half is read.

    A pivot that is zero but for rounding gives a column of zeros (Higham 1990).
    """
    matrix = _square(entries)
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
