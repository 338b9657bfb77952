"""How a number, a vector or a dict of those lies in a flat row, and what its values are called."""

import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    """The shape of each part, in order. `names` is None unless the value is a dict."""

    shapes: tuple[Shape, ...]
    names: tuple[Any, ...] | None = None

    @property
    def size(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes)

    @functools.cached_property
    def slices(self) -> tuple[slice, ...]:
        """Where each part lies in the row."""
        ends = itertools.accumulate(map(math.prod, self.shapes), initial=0)
        return tuple(itertools.starmap(slice, itertools.pairwise(ends)))

    @functools.cached_property
    def labels(self) -> tuple[str, ...]:
        """One for each value of the row: "x", "x[0]", "S", "position[1]"."""
        parts = zip(self.names or ("x",), self.shapes, strict=True)
        return tuple(label for name, shape in parts for label in labels_of(name, shape))

    def split(self, flat: Any) -> Any:
        """Views of the last axis of a NumPy or CuPy array, shaped as the user's value."""
        if self.names is None:
            return _shaped(flat, self.shapes[0])
        parts = zip(self.names, self.shapes, self.slices, strict=True)
        return {name: _shaped(flat[..., where], shape) for name, shape, where in parts}

    def __str__(self) -> str:
        shapes = ["a number" if shape == () else f"shape {shape}" for shape in self.shapes]
        if self.names is None:
            return shapes[0]
        return "{" + ", ".join(f"{name!r}: {shape}" for name, shape in zip(self.names, shapes, strict=True)) + "}"


def _shaped(values: Any, shape: Shape) -> Any:
    """A scalar where no axis is left."""
    if not shape:
        return values[0] if values.ndim == 1 else values[..., 0]
    return values if len(shape) == 1 else values.reshape(values.shape[:-1] + shape)


def labels_of(name: Any, shape: tuple[int, ...]) -> list[str]:
    """Such as "S" for a number, and "position[0]", "position[1]" for a vector."""
    return [f"{name}{list(index) if index else ''}" for index in np.ndindex(shape)]
