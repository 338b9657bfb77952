"""Checks of the numbers and words that a user passes, and of optional packages."""

import importlib
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np


def integer(value: Any, name: str, least: int, most: int = 2**31 - 1) -> int:
    if type(value) is not int and (isinstance(value, bool) or not isinstance(value, numbers.Integral)):
        raise TypeError(f"{name} is {value!r}. Pass a whole number.")
    if not least <= int(value) <= most:
        raise ValueError(f"{name} is {value}. Pass a whole number from {least} to {most}.")
    return int(value)


def whole_number(value: Any, name: str, least: int, most: int) -> int:
    """As `integer`, but a float such as 1e6 will do."""
    whole = isinstance(value, float | np.floating) and value.is_integer()
    return integer(int(value) if whole else value, name, least, most)


def real_number(value: Any, name: str, least: float = 0.0, most: float = np.inf) -> float:
    """`value`, which may be an array of no axes, as a float from `least` to `most`."""
    if type(value) is not float:
        if getattr(value, "shape", None) == ():
            value = value.item()
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(f"{name} is {value!r}. Pass one number.")
    if not least <= value <= most:
        raise ValueError(f"{name} is {value}. Pass a number from {least:g} to {most:g}.")
    return float(value)


def one_of(value: Any, name: str, known: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in known:
        raise ValueError(f"{name} is {value!r}. Pass one of {', '.join(map(repr, known))}.")
    return value


def import_extra(module: str, needed_by: str) -> Any:
    """An optional package, which is imported only where it is used."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ImportError(f"{needed_by} needs {package}. Run pip install {package}.") from error
