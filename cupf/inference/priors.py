"""Reads `priors`, and gives their density on the free scale."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cupf.inference.families import Density, arguments_of, family_of
from cupf.inference.transforms import Space, like_attribute
from cupf.layout import Shape
from cupf.tracer.attributes import attribute_shape


class Priors:
    """Independent between attributes. A univariate prior holds for each of a vector's values."""

    def __init__(self, model: Any, priors: Any) -> None:
        if not isinstance(priors, Mapping) or not priors:
            raise TypeError(
                f"priors is {priors!r}. Pass a dict from attribute names to frozen scipy.stats distributions, such "
                "as {'sigma': scipy.stats.gamma(2)}."
            )
        self._priors = dict(priors)
        self.space = Space({k: _support(v, attribute_shape(model, k), f"priors[{k!r}]") for k, v in priors.items()})
        self._densities = {name: Density(prior) for name, prior in priors.items()}

    @np.errstate(all="ignore")
    def log_density(self, free: np.ndarray, values: dict[str, np.ndarray]) -> np.ndarray:
        """Of (n, d) free points, whose natural values are `values`, up to a constant; -inf where it is not finite."""
        total = self.space.log_jacobian(free)
        for name, density in self._densities.items():
            total = total + np.reshape(density(values[name]), (len(free), -1)).sum(axis=1)
        return np.where(np.isfinite(total), total, -np.inf)

    def spread(self) -> np.ndarray:
        """The distance between each value's quartiles, on the free scale."""
        shapes = dict(zip(self.space.names, self.space.layout.shapes, strict=True))
        lower, upper = (
            self.space.free(self.space.join({k: _quartile(v, shapes[k], sign) for k, v in self._priors.items()}))
            for sign in (-1, 1)
        )
        with np.errstate(invalid="ignore"):
            return np.nan_to_num(np.abs(upper - lower), nan=1.0, posinf=1.0)  # a quartile may round to an end


def _is_multivariate(prior: Any) -> bool:
    return type(prior).__name__ in ("multivariate_normal_frozen", "multivariate_t_frozen")


def _support(prior: Any, shape: Shape, label: str) -> tuple[np.ndarray, np.ndarray]:
    if _is_multivariate(prior):
        if shape != (prior.dim,):
            raise ValueError(f"{label} is of {prior.dim} values, and the attribute has shape {shape}. Match them.")
        return np.full(shape, -np.inf), np.full(shape, np.inf)
    if hasattr(prior, "freeze") and type(prior).__name__.endswith("_gen"):  # `stats.norm` would pass for N(0, 1)
        raise TypeError(f"{label} is a whole family. Pass one of it with its arguments: stats.{prior.name}(...).")
    if not _is_continuous(prior):
        raise TypeError(
            f"{label} is a {type(prior).__name__}. Pass a continuous scipy.stats distribution with its arguments, "
            "such as scipy.stats.gamma(2, scale=0.5): a univariate one, multivariate_normal or multivariate_t."
        )
    low, high = (like_attribute(end, shape, label) for end in _ends(prior))
    if not (low < high).all():
        raise ValueError(f"{label} has no support. Check its arguments: a scale or a shape must be positive.")
    return low, high


def _is_continuous(prior: Any) -> bool:
    """SciPy's newer discrete distributions have a `logpdf` too."""
    discrete = any(kind.__name__ == "DiscreteDistribution" for kind in type(prior).__mro__)
    return hasattr(prior, "logpdf") and hasattr(prior, "support") and not discrete


def _ends(prior: Any) -> tuple[Any, Any]:
    if family_of(prior) != "vonmises":
        return prior.support()
    _, loc, scale = arguments_of(prior)  # SciPy repeats its density along the whole line
    return loc - np.pi * scale, loc + np.pi * scale


def _quartile(prior: Any, shape: Shape, sign: int) -> np.ndarray:
    if _is_multivariate(prior):  # only the distance between them counts, and only roughly
        return sign * 0.67 * np.sqrt(np.diag(prior.cov if hasattr(prior, "cov") else prior.shape))
    return np.broadcast_to((prior.ppf if hasattr(prior, "ppf") else prior.icdf)(0.5 + sign / 4), shape)
