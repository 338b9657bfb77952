"""What goes wrong with a model."""

from typing import Any


class ModelError(ValueError):
    """The model does something that cannot be traced, or gives NaN. The message says where, and what to do."""

    _nan_at: tuple[int, int]  # of a NaN: its step and its filter, by which the first among shards is found


class NoDensity(ModelError):
    """The transition has no density, which a proposal and backward smoothing need."""


class ObservationShapeError(ValueError):
    """`y` is not laid out as the model's observation is. `expected` is the Layout of the latter."""

    def __init__(self, message: str, expected: Any = None) -> None:
        super().__init__(message)
        self.expected = expected
