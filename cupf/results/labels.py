"""Takes a number, an array or a dict of those apart, into one labelled array for each value."""

from collections.abc import Container
from typing import Any

import numpy as np

from cupf.layout import labels_of

Labelled = list[tuple[str, np.ndarray]]


def labelled(value: Any, n_axes: int, stem: str = "x") -> Labelled:
    """Views with only the first `n_axes` axes. `stem` names a value that is not a dict; None holds no values."""
    parts = {} if value is None else value if isinstance(value, dict) else {stem: value}
    found: Labelled = []
    for name, part in parts.items():
        array = np.asarray(part)
        shape = array.shape[n_axes:]
        found += zip(labels_of(name, shape), [array[..., *index] for index in np.ndindex(shape)], strict=True)
    return found


def kept_apart(values: dict[str, Any], taken: Container[str]) -> dict[str, Any]:
    """The same values, with underscores after any name that is taken, until it is free."""

    def free(name: str) -> str:
        while name in taken or name in values:
            name += "_"
        return name

    return {free(name) if name in taken else name: value for name, value in values.items()}


def mapped(function: Any, value: Any) -> Any:
    """The function of an array, or of each array in a dict. None stays None."""
    if isinstance(value, dict):
        return {name: function(part) for name, part in value.items()}
    return None if value is None else function(value)


def percent(level: float) -> str:
    return f"{100 * level:.12g}%"
