"""Exact log-likelihoods of the table's models, against which a filter is checked before it is timed."""

import numpy as np
from scipy import stats

from benchmarks.models import DECAY, MU, NOISE_SD, OBSERVATION_MATRIX, RHO, SIGMA, STEP_SD

CHECKED_FILTERS = 16
_STEP_VARIANCE = 1.0  # of a step's increment, times the particles; over twice what either model has
_ROUNDING = 2e-6  # of a step's increment in float32, where it is a difference of terms as large as log(particles)


def linear(y: np.ndarray) -> np.ndarray:
    """By the Kalman filter, for (filters, steps, 2) observations."""
    C, mean, cov, total = OBSERVATION_MATRIX, np.zeros((len(y), 4)), np.eye(4), np.zeros(len(y))
    for observed in y.swapaxes(0, 1):
        mean, cov = DECAY * mean, DECAY**2 * cov + STEP_SD**2 * np.eye(4)
        residual, spread = observed - mean @ C.T, C @ cov @ C.T + NOISE_SD**2 * np.eye(2)
        total += stats.multivariate_normal.logpdf(residual, cov=spread)
        gain = np.linalg.solve(spread, C @ cov).T
        mean, cov = mean + residual @ gain.T, cov - gain @ C @ cov
    return total


def volatility(y: np.ndarray) -> np.ndarray:
    """By quadrature on a grid, for (filters, steps) observations."""
    stationary_sd = SIGMA / np.sqrt(1 - RHO**2)
    grid, width = np.linspace(MU - 8 * stationary_sd, MU + 8 * stationary_sd, 300, retstep=True)
    moves = stats.norm.pdf(grid, MU + RHO * (grid[:, None] - MU), SIGMA) * width
    chances, total = stats.norm.pdf(grid, MU, stationary_sd) * width, np.zeros(len(y))
    for observed in y.T:
        chances = chances @ moves * stats.norm.pdf(observed[:, None], 0, np.exp(grid / 2))
        total += np.log(chances.sum(axis=1))
        chances /= chances.sum(axis=1, keepdims=True)
    return total


EXACT = {"linear": linear, "volatility": volatility}


def check(exact: np.ndarray, steps: int, particles: int, found: np.ndarray, whose: str, step_bias: float) -> None:
    """The tolerance follows from the sizes alone. The logarithm of an unbiased estimate is low by half its variance."""
    variance = _STEP_VARIANCE * steps / particles
    error = np.mean(found[: len(exact)] - exact)
    allowed = 4 * np.sqrt(variance / len(exact)) + variance / 2 + (_ROUNDING + step_bias) * steps
    if not abs(error) <= allowed:
        raise AssertionError(f"The log-likelihood of {whose} is off by {error:.3g}, and {allowed:.3g} is allowed.")
