"""The fitted attributes as one flat vector, each value on the scale (plain, log or logit) that its range calls for."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from cupf.data.coerce import as_floats
from cupf.filtering.plans import value_names
from cupf.layout import Layout
from cupf.tracer.signature import Moving


@dataclass(frozen=True)
class Scale:
    """Maps the whole line onto the open range from `low` to `high`."""

    low: float
    high: float

    @property
    def ends(self) -> int:
        """How many are finite."""
        return math.isfinite(self.low) + math.isfinite(self.high)

    def natural(self, free: Any) -> Any:
        """Takes an array or a traced value."""
        if self.ends == 2:
            return self.low + (self.high - self.low) / (1 + np.exp(-free))
        if self.ends == 1:
            return self.low + np.exp(free) if math.isfinite(self.low) else self.high - np.exp(free)
        return free

    def free(self, natural: np.ndarray) -> np.ndarray:
        if self.ends == 2:
            return np.log(natural - self.low) - np.log(self.high - natural)
        if self.ends == 1:
            return np.log(natural - self.low if math.isfinite(self.low) else self.high - natural)
        return natural

    def log_slope(self, free: np.ndarray) -> np.ndarray:
        """The logarithm of |d natural / d free|."""
        if self.ends == 2:
            return math.log(self.high - self.low) - np.abs(free) - 2 * np.log1p(np.exp(-np.abs(free)))
        return free if self.ends else np.zeros_like(free)


class Space:
    """Points are (..., d) arrays, either natural or free."""

    def __init__(self, ranges: dict[str, tuple[np.ndarray, np.ndarray]]) -> None:
        """`ranges` holds each attribute's lower and upper ends, shaped as it is."""
        self.layout = Layout(tuple(low.shape for low, _ in ranges.values()), tuple(ranges))
        self.names, self.labels = tuple(ranges), value_names(self.layout)
        self.scales = [
            Scale(*ends) for low, high in ranges.values() for ends in np.column_stack((low.flat, high.flat)).tolist()
        ]
        self.plain = np.array([not scale.ends for scale in self.scales])

    def join(self, values: dict[str, np.ndarray], count: int | None = None) -> np.ndarray:
        """The inverse of `layout.split`, for one point or for `count`."""
        return np.concatenate([values[name].reshape(-1 if count is None else (count, -1)) for name in self.names], -1)

    def natural(self, free: np.ndarray) -> np.ndarray:
        return self._each(Scale.natural, free)

    def free(self, natural: np.ndarray) -> np.ndarray:
        """Not finite for a value outside its range, or on its end."""
        return self._each(Scale.free, natural)

    def log_jacobian(self, free: np.ndarray) -> np.ndarray:
        return self._each(Scale.log_slope, free).sum(axis=-1)

    def describe(self, natural: np.ndarray) -> str:
        return ", ".join(f"{label}={value:.6g}" for label, value in zip(self.labels, natural, strict=True))

    def moving(self) -> Iterator[Moving]:
        """What the tracer needs to give each particle its own values."""
        positions = self.layout.split(np.arange(len(self.scales)))
        for name, each in positions.items():
            yield Moving(name, each.shape, _ToNatural([self.scales[k] for k in each.flat], each.shape))

    @np.errstate(all="ignore")
    def _each(self, method: Any, points: np.ndarray) -> np.ndarray:
        # Contiguous columns: NumPy may round differently on other strides, and so in a batch of another size.
        return np.stack([method(scale, points[..., k].copy()) for k, scale in enumerate(self.scales)], axis=-1)


@dataclass(frozen=True, eq=False)
class _ToNatural:
    scales: list[Scale]
    shape: tuple[int, ...]

    def __call__(self, free: Any) -> Any:
        if not self.shape:
            return self.scales[0].natural(free)
        values = [scale.natural(free[at]) for scale, at in zip(self.scales, np.ndindex(self.shape), strict=True)]
        return np.stack(values).reshape(self.shape)


def like_attribute(value: Any, shape: tuple[int, ...], label: str) -> np.ndarray:
    """One number for all of an attribute's values, or one for each."""
    array = as_floats(value, label).astype(np.float64)
    try:
        return np.broadcast_to(array, shape)
    except ValueError:
        raise ValueError(
            f"{label} has shape {array.shape}, and the attribute has shape {shape}. Give it one value, or one for "
            "each of the attribute's."
        ) from None
