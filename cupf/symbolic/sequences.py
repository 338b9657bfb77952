"""A list or a tuple of numbers, as the model sees that attribute: traced values can index it, or be its elements."""

from typing import Any

import numpy as np

from cupf.symbolic.indexing import take
from cupf.symbolic.symbols import is_traced, traced


class _Sequence:
    def __getitem__(self, key: Any) -> Any:
        return take(np.array(self), key) if is_traced(key) else super().__getitem__(key)  # type: ignore[misc]

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return self.__array_function__(getattr(ufunc, method), (), inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return function(*_for_numpy(args), **{name: _for_numpy(value) for name, value in kwargs.items()})


SEQUENCES = {base: type(base.__name__, (_Sequence, base), {}) for base in (list, tuple)}


def _for_numpy(value: Any) -> Any:
    if isinstance(value, _Sequence) and is_traced(value):
        return traced(value)
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_for_numpy, value))
    return value


def like(old: Any, new: Any) -> Any:
    """The array `new`, as a list or a tuple if `old` is one, since + and * mean other things for those."""
    if type(old) in SEQUENCES or isinstance(old, _Sequence):
        return type(old)(map(like, old, new))
    return new.item() if isinstance(new, np.generic) else new
