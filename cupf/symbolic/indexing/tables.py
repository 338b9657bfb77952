"""Attributes as the model sees them: arrays, lists and tuples that traced values can index."""

import operator
from typing import Any

import numpy as np

from cupf.symbolic import ufuncs, views
from cupf.symbolic.arrays import traced
from cupf.symbolic.symbols import HANDLERS, call, is_traced


class Table(np.ndarray):
    """An array attribute as the model sees it: an ordinary array, except that traced values can index it."""

    def __getitem__(self, key: Any) -> Any:
        return HANDLERS[operator.getitem](self, key) if is_traced(key) else super().__getitem__(key)

    def __del__(self) -> None:
        views.check_tables()

    def take(self, indices: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        return (HANDLERS[np.take] if is_traced(indices) else np.ndarray.take)(self, indices, *args, **kwargs)

    def searchsorted(self, v: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        return (np.searchsorted if is_traced(v) else np.ndarray.searchsorted)(self, v, *args, **kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if is_traced(inputs):
            return ufuncs.dispatch(ufunc, method, *inputs, **options)
        options = {name: _plain(option) for name, option in options.items()}
        return _as_table(getattr(ufunc, method)(*_plain(inputs), **options))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in HANDLERS and is_traced(args):
            return call(function, *args, **kwargs)
        return _as_table(super().__array_function__(function, types, args, kwargs))


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    return value.view(np.ndarray) if isinstance(value, Table) else value


def _as_table(result: Any) -> Any:
    return result.view(Table) if type(result) is np.ndarray and result.dtype.kind in "biuf" else result


class _Sequence:
    """A list or a tuple of numbers as the model sees it: traced values can index it, or be its elements."""

    def __getitem__(self, key: Any) -> Any:
        return HANDLERS[operator.getitem](self, key) if is_traced(key) else super().__getitem__(key)  # type: ignore[misc]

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
