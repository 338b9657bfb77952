"""How a number, a vector or a dict of those lies in a flat row, and what its values are called."""

import math
from dataclasses import dataclass
from typing import Any

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    """How a number, a vector or a dict of those lies in a flat row. `names` is None unless it is a dict."""

    shapes: tuple[Shape, ...]
    names: tuple[Any, ...] | None = None

    @property
    def size(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes)

    def split(self, flat: Any) -> Any:
        """Views of the last axis of a NumPy or CuPy array, shaped as the user's value."""
        parts, start = [], 0
        for shape in self.shapes:
            stop = start + math.prod(shape)
            parts.append(flat[..., start:stop].reshape(flat.shape[:-1] + shape))
            start = stop
        return parts[0] if self.names is None else dict(zip(self.names, parts, strict=True))
