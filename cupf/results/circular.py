"""Summaries of angles, from the moments of their cosines and sines.

Variances and covariances are those of the wrapped normal with the same moments (Mardia and Jupp 2000), so a narrow
cloud gets the ordinary ones. The features are the state's values, each angle as its cosine, then the angles' sines.
"""

import numpy as np


def circular_mean(mean: np.ndarray, angles: tuple[int, ...]) -> np.ndarray:
    """(..., D) from the features' (..., F) means."""
    size = mean.shape[-1] - len(angles)
    result = mean[..., :size].copy()
    for sine, angle in enumerate(angles, size):
        result[..., angle] = np.arctan2(mean[..., sine], mean[..., angle])
    return result


@np.errstate(all="ignore")
def circular_variance(variance: np.ndarray, angles: tuple[int, ...]) -> np.ndarray:
    """(..., D) from the features' (..., F) variances: -2 log R, where R is the mean resultant length."""
    size = variance.shape[-1] - len(angles)
    result = variance[..., :size].copy()
    for sine, angle in enumerate(angles, size):
        result[..., angle] = -np.log1p(-np.minimum(variance[..., angle] + variance[..., sine], 1))
    return result


@np.errstate(all="ignore")
def circular_covariance(mean: np.ndarray, cov: np.ndarray, angles: tuple[int, ...]) -> np.ndarray:
    """(..., D, D) from the features' means and (..., F, F) covariances.

    With u = sin(angle - its mean) / R, cov(u, z) is cov(angle, z), and between two angles it is sinh of theirs.
    """
    size = mean.shape[-1] - len(angles)
    turned = cov.astype(np.float64)
    for sine, angle in enumerate(angles, size):
        c, s = mean[..., angle, None], mean[..., sine, None]
        for rows in (turned, turned.swapaxes(-1, -2)):
            rows[..., angle, :] = (c * rows[..., sine, :] - s * rows[..., angle, :]) / (c * c + s * s)
    result = turned[..., :size, :size]
    result = (result + result.swapaxes(-1, -2)) / 2
    first, second = np.ix_(angles, angles)
    result[..., first, second] = np.arcsinh(result[..., first, second])
    each = np.arange(size)
    result[..., each, each] = circular_variance(cov.diagonal(axis1=-2, axis2=-1), angles)
    return result.astype(cov.dtype)
