"""Weights of (B, P) particles in NumPy, and the moments that they give.

Every sum is float64 and pairwise along one contiguous row, so a filter's bits do not depend on its neighbours.
"""

import numpy as np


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
        """Fills `mean`, (B, F), and `variance`, which is (B, F) for variances or (B, F, F) for covariances."""
        weightless = None if self.values.min() > 0 else self.values == 0
        centred = []
        for i, feature in enumerate(features):
            # Zero times a NaN or infinite state is not zero.
            x = feature if weightless is None else np.where(weightless, 0, feature)
            centre = self._average(np.multiply(self.values, x, out=self._scratch))
            mean[:, i] = centre
            if variance is None:
                continue
            deviation = x - centre[:, None]
            weighted = np.multiply(self.values, deviation, out=self._scratch)
            if variance.ndim == 2:
                variance[:, i] = self._average(np.multiply(weighted, deviation, out=weighted))
                continue
            centred.append(deviation)
            for j, other in enumerate(centred):
                variance[:, i, j] = variance[:, j, i] = self._average(weighted * other)

    def _average(self, weighted: np.ndarray) -> np.ndarray:
        return weighted.sum(axis=1) / self.total
