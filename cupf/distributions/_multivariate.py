"""The normal distribution of a vector."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from cupf.distributions import _draws as draws
from cupf.distributions._algebra import log, ratio, without_zero_loading
from cupf.distributions._base import Distribution, is_present
from cupf.layout import Shape
from cupf.symbolic import linalg
from cupf.symbolic.symbols import Symbol, literal, symbols_of
from cupf.symbolic.ufuncs import where


@dataclass(frozen=True, eq=False)
class MultivariateNormal(Distribution):
    """With a `mean` of shape (n,) and a covariance `cov` of shape (n, n). A singular one can only be drawn from."""

    mean: Any
    cov: Any

    def _shape(self) -> Shape:
        return symbols_of(self.mean).shape

    def _draw(self) -> list[Symbol]:
        return draws.multivariate_normal(*draws.mean_and_covariance(self.mean, self.cov))

    def _scales(self) -> list[Symbol]:
        return list(np.diagonal(symbols_of(linalg.cholesky(draws.mean_and_covariance(self.mean, self.cov)[1]))))

    def _log_terms(self, values: list[Symbol]) -> list[Symbol]:
        """A missing component is given unit variance, no covariance and no residual."""
        mean, cov = draws.mean_and_covariance(self.mean, self.cov)
        present = [is_present(value) for value in values]
        for row, column in zip(*np.tril_indices(len(mean), -1), strict=True):
            if not cov[row, column].is_literal(0):
                cov[row, column] = where(present[row] & present[column], cov[row, column], 0)
        for k in range(len(mean)):
            if not all(entry.is_literal(0) for entry in (*cov[k, :k], *cov[k + 1 :, k])):  # else it stays hoisted
                cov[k, k] = where(present[k], cov[k, k], 1)
        terms: list[Symbol] = []
        whitened: list[Symbol] = []
        for k, weights in enumerate(symbols_of(linalg.cholesky(cov))):
            residual = values[k] - without_zero_loading(mean[k]) - linalg.inner(weights[:k], whitened)
            whitened.append(where(present[k], ratio(residual, weights[k]), 0))
            terms.append(where(present[k], literal(-math.log(math.tau) / 2) - log(weights[k]), 0))
        return [*terms, literal(-0.5) * linalg.inner(whitened, whitened)]
