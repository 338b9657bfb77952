"""How a number, an array or a dict of those lies in a flat row, in C order, and what its values are called."""

import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

Shape = tuple[int, ...]

_MOST_PARTS = 32  # of a dict, in a message


@dataclass(frozen=True)
class Layout:
    """The shape of each part, in order. `names` is None unless the value is a dict."""

    shapes: tuple[Shape, ...]
    names: tuple[Any, ...] | None = None

    @functools.cached_property
    def size(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes)

    @property
    def is_flat(self) -> bool:
        """Whether every part is a number or a vector."""
        return all(len(shape) < 2 for shape in self.shapes)

    @functools.cached_property
    def slices(self) -> tuple[slice, ...]:
        """Where each part lies in the row."""
        ends = itertools.accumulate(map(math.prod, self.shapes), initial=0)
        return tuple(itertools.starmap(slice, itertools.pairwise(ends)))

    @functools.cached_property
    def labels(self) -> tuple[str, ...]:
        """One for each value of the row: "x", "x[0]", "x[0, 1]", "S", "position[1]"."""
        parts = zip(self.names or ("x",), self.shapes, strict=True)
        return tuple(label for name, shape in parts for label in labels_of(name, shape))

    def split(self, flat: Any) -> Any:
        """Views of the last axis of a NumPy or CuPy array, shaped as the user's value."""
        if self.names is None:
            return _shaped(flat, self.shapes[0])
        parts = zip(self.names, self.shapes, self.slices, strict=True)
        return {name: _shaped(flat[..., where], shape) for name, shape, where in parts}

    def beside(self, other: "Layout") -> str:
        """As text. A long dict is cut short, and starts with the parts that `other` does not have."""
        if self.names is None:
            return _described(self.shapes[0])
        parts, more = list(zip(self.names, self.shapes, strict=True)), ""
        if len(parts) > _MOST_PARTS:
            shared = set(zip(other.names or (), other.shapes, strict=False))
            parts, more = sorted(parts, key=shared.__contains__)[:_MOST_PARTS], f", ... {len(parts):,} in all"
        return "{" + ", ".join(f"{name!r}: {_described(shape)}" for name, shape in parts) + more + "}"

    def __str__(self) -> str:
        return self.beside(self)


def _described(shape: Shape) -> str:
    return f"shape {shape}" if shape else "a number"


def _shaped(values: Any, shape: Shape) -> Any:
    """A scalar where no axis is left."""
    if not shape:
        return values[0] if values.ndim == 1 else values[..., 0]
    return values if len(shape) == 1 else values.reshape(values.shape[:-1] + shape)


def labels_of(name: Any, shape: tuple[int, ...]) -> list[str]:
    """Such as "S" for a number, "position[1]" in a vector and "x[0, 1]" in a matrix."""
    return [f"{name}{list(index) if index else ''}" for index in np.ndindex(shape)]
