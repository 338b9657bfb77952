"""Weights of (B, P) particles in NumPy, and the moments that they give.

Every sum is float64 and pairwise along one contiguous row, so a filter's bits do not depend on its neighbours.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

_PIECE_VALUES = 1 << 16


class Weights:
    """Made from log-weights with no NaN or +inf. A row of -inf, a failed filter's, has a total and an `ess` of 0."""

    def __init__(self, log_weights: np.ndarray) -> None:
        self.peak = log_weights.max(axis=1)
        self.alive = self.peak > -np.inf
        self.logs = log_weights - np.where(self.alive, self.peak, 0)[:, None]
        self.values = np.exp(self.logs).astype(np.float64, copy=False)
        self._scratch = np.empty_like(self.values)
        self.total = self.values.sum(axis=1)
        squares = np.square(self.values, out=self._scratch).sum(axis=1)
        self.ess = np.minimum(self.total**2 / np.maximum(squares, 1.0), log_weights.shape[1])

    def normalised_logs(self) -> np.ndarray:
        return self.logs - np.log(np.maximum(self.total, 1.0))[:, None]

    def moments(self, features: list[np.ndarray], mean: np.ndarray, variance: np.ndarray | None) -> None:
        """Fills `mean`, (B, F), and `variance`, which is (B, F) for variances or (B, F, F) for covariances.

        Each of `features` is (B, P), or several such along a first axis.
        """
        weightless = None if self.values.min() > 0 else self.values == 0
        centred: list[tuple[Any, np.ndarray]] = []
        for at, feature in self._in_pieces(features):
            # Zero times a NaN or infinite state is not zero.
            x = feature if weightless is None else np.where(weightless, 0, feature)
            scratch = self._scratch if x.ndim == 2 else None
            centre = self._average(np.multiply(self.values, x, out=scratch))
            mean[:, at] = centre.T
            if variance is None:
                continue
            deviation = x - centre[..., None]
            weighted = np.multiply(self.values, deviation, out=scratch)
            if variance.ndim == 2:
                variance[:, at] = self._average(np.multiply(weighted, deviation, out=weighted)).T
                continue
            centred.append((at, deviation))
            for i, row in [(at, weighted)] if x.ndim == 2 else enumerate(weighted, at.start):
                for others, other in centred:
                    variance[:, i, others] = variance[:, others, i] = self._average(row * other).T  # row i comes last

    def _in_pieces(self, features: list[np.ndarray]) -> Iterator[tuple[Any, np.ndarray]]:
        """Each with its place among all the features. A wide one is cut so that a piece stays in the cache."""
        first, most = 0, max(_PIECE_VALUES // self.values.size, 1)
        for feature in features:
            if feature.ndim == 2:
                yield first, feature
            for start in range(0, len(feature), most) if feature.ndim == 3 else ():
                piece = feature[start : start + most]
                yield slice(first + start, first + start + len(piece)), piece
            first += len(feature) if feature.ndim == 3 else 1

    def _average(self, weighted: np.ndarray) -> np.ndarray:
        return weighted.sum(axis=-1) / self.total
