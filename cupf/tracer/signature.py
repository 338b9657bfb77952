"""The shapes that a model is traced with, and that it turns out to have."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from cupf.layout import Layout, Shape


@dataclass(frozen=True)
class Signature:
    """All that tracing must know besides the model."""

    observed: Layout | None  # one observation, as the user gave it; None when simulating
    inputs: tuple[tuple[Any, Shape], ...] = ()  # each input's name, and the shape of one row
    varied: tuple[tuple[str, Shape], ...] = ()  # attributes with a value for each filter


class Moving(NamedTuple):
    """An attribute of which every particle holds its own value, on an unconstrained scale."""

    name: str
    shape: Shape
    to_natural: Callable[[Any], Any]
