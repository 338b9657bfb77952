"""Copies and pickles the values that are kept. A part that cannot be copied or pickled leaves the rest unharmed."""

import contextlib
import copy
import functools
import pickle
import threading
import types
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from cupf.tracer.outside.contents import PLAIN, contents, is_cupfs
from cupf.tracer.outside.reach import Path

_CODE = (type, types.FunctionType, functools._lru_cache_wrapper)
_THREAD = threading.local()


@dataclass
class _LeftOut:
    """Stands in a pickle for a part of a value, such as a lock, a module or a filter."""

    kind: str


def copy_of(value: Any, shared: Iterable[Any], memo: dict[int, Any]) -> Any:
    """`memo` is that of `copy.deepcopy`. What it has already takes the place of a shared part."""
    for each in shared:
        memo.setdefault(id(each), each)
    if type(value) in (dict, list) and id(value) not in memo:
        parts = [*value, *value.values()] if type(value) is dict else value
        if PLAIN.issuperset(map(type, parts)):  # deepcopy takes a microsecond for each
            memo[id(value)] = value.copy()
            memo.setdefault(id(memo), []).append(value)  # as deepcopy does, so that the id stays its own
    try:
        return copy.deepcopy(value, memo)
    except Exception:  # an object may refuse in any way, and then stays shared
        memo.pop(id(value), None)
        return value


def packed(values: dict[Path, Any]) -> dict[Path, tuple[bool, Any]]:
    """Each value in a form that pickle takes, and whether that is cloudpickle's bytes. One with none is left out."""
    if getattr(_THREAD, "packing", False):
        raise pickle.PicklingError("A function's globals hold a filter, whose own may hold that function.")
    _THREAD.packing = True
    try:
        memo: dict[int, Any] = {}
        forms = {}
        for path, value in values.items():
            shared = contents(value, arrays=False).shared
            memo |= {id(each): _LeftOut(_kind(each)) for each in shared if not _can_be_packed(each)}
            forms[path] = _form(copy_of(value, shared, memo))
        return {path: form for path, form in forms.items() if form}
    finally:
        _THREAD.packing = False


def unpacked(forms: dict[Path, tuple[bool, Any]]) -> dict[Path, Any]:
    values = {}
    for path, (is_bytes, value) in forms.items():
        with contextlib.suppress(ImportError, AttributeError):
            values[path] = pickle.loads(value) if is_bytes else value
    return values


def filled(value: Any, found: list[Any]) -> Any:
    """An unpacked value, with the parts of the same kinds in `found` in the place of those that were left out."""
    shared, memo = contents(value, arrays=False).shared, dict[int, Any]()
    gaps = [each for each in shared if type(each) is _LeftOut]
    for kind in {gap.kind for gap in gaps}:
        parts = [each for each in found if _kind(each) == kind]
        memo |= dict(zip([id(gap) for gap in gaps if gap.kind == kind], parts, strict=False))
    return copy_of(value, shared, memo) if gaps else value


def _kind(part: Any) -> str:
    return part.__name__ if isinstance(part, types.ModuleType) else type(part).__name__


def _can_be_packed(part: Any) -> bool:
    if isinstance(part, _CODE):
        return True
    return (not is_cupfs(part) or type(part).__module__.startswith("cupf.results.")) and _pickles(part)


def _pickles(value: Any) -> bool:
    with contextlib.suppress(Exception):
        pickle.dumps(value, protocol=5, buffer_callback=lambda _: False)
        return True
    return False


def _form(value: Any) -> tuple[bool, Any] | None:
    """A lambda or a redefined function needs cloudpickle."""
    if type(value) is _LeftOut:
        return None
    if _pickles(value):
        return False, value
    with contextlib.suppress(Exception):
        import cloudpickle

        return True, cloudpickle.dumps(value)
    return None
