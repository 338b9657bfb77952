"""Models that are ready to use."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cupf.distributions import MultivariateNormal, Normal
from cupf.distributions._draws import check_covariance
from cupf.errors import ModelError
from cupf.model import Model

__all__ = ["LinearGaussian", "StochasticVolatility"]


@dataclass(eq=False)
class LinearGaussian(Model):
    """The model that the Kalman filter solves. Its state is always a vector.

        x[0] ~ N(m0, P0),    x[t] ~ N(A x[t-1], Q),    y[t] ~ N(C x[t], R)

    With D states and M observed values, `A`, `Q` and `P0` are (D, D), `C` is (M, D), `R` is (M, M) and `m0` is
    (D,). `Q`, `R` and `P0` are covariances. A number stands for a 1 x 1 matrix, and a vector `C` for one row.
    Each keeps the shape it was given in, which is the one that `vary` and `priors` see.
    """

    A: Any
    C: Any
    Q: Any
    R: Any
    m0: Any
    P0: Any

    def __post_init__(self) -> None:
        for name in ("A", "C", "Q", "R", "m0", "P0"):
            setattr(self, name, _numbers(name, getattr(self, name)))
        states, observed = len(np.atleast_2d(self.A)), len(np.atleast_2d(self.C))
        square = (states, states)
        shapes = {"A": square, "C": (observed, states), "Q": square, "R": (observed, observed), "P0": square}
        for name, shape in (shapes | {"m0": (states,)}).items():
            value = getattr(self, name)
            if np.array(value, ndmin=len(shape)).shape != shape:
                raise ModelError(
                    f"{name} has shape {value.shape}, but must have shape {shape}: "
                    f"the rows of A give {states} states, and those of C {observed} observed values."
                )
        for name in ("Q", "R", "P0"):
            check_covariance(np.atleast_2d(getattr(self, name)), name)

    def initial(self, step: Any) -> MultivariateNormal:
        return MultivariateNormal(np.atleast_1d(self.m0), self.P0)

    def transition(self, x: Any, step: Any) -> MultivariateNormal:
        return MultivariateNormal(np.atleast_2d(self.A) @ x, self.Q)

    def observation(self, x: Any, step: Any) -> MultivariateNormal:
        return MultivariateNormal(np.atleast_2d(self.C) @ x, self.R)


def _numbers(name: str, value: Any) -> Any:
    try:
        array = np.asarray(value).astype(np.float64, casting="same_kind")
    except (TypeError, ValueError):
        raise ModelError(f"{name} must be a real number or an array of them, but it is {value!r}.") from None
    if not array.size or not np.isfinite(array).all():
        raise ModelError(f"{name} must hold finite numbers, but it is {value!r}.")
    return array[()]


@dataclass
class StochasticVolatility(Model):
    """Returns whose log-variance x is a stationary autoregression (Taylor 1982).

        x[t] ~ N(mu + rho (x[t-1] - mu), sigma^2),    y[t] ~ N(0, exp(x[t]))

    x starts from its stationary distribution, so `rho` lies strictly between -1 and 1.
    """

    mu: float
    rho: float
    sigma: float

    def initial(self, step: Any) -> Normal:
        return Normal(self.mu, self.sigma / np.sqrt(1 - self.rho**2))

    def transition(self, x: Any, step: Any) -> Normal:
        return Normal(self.mu * (1 - self.rho) + self.rho * x, self.sigma)

    def observation(self, x: Any, step: Any) -> Normal:
        return Normal(0.0, np.exp(x / 2))
