"""Finds the attributes that a model's constructor works out from one which is to be varied or fitted.

They would keep their old values. To tell, the constructor is run again, on a copy, with that attribute nudged.
"""

import contextlib
import inspect
import pickle
import random
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from cupf.model import Model
from cupf.symbolic.indexing import like
from cupf.tracer.attributes import fingerprints, held_by, show, snapshot

_NUDGES = (0.125, 1e-9)  # the second is for a constructor that refuses the first
_ANY_NUMBER = 0.625  # for an argument that the model did not keep


def derived_from(model: Any, names: Iterable[str]) -> dict[str, str]:
    """Each such attribute that is not itself among `names`, and its source."""
    held = held_by(model)
    sources = [name for name in names if name in held]
    if not sources:
        return {}
    with _global_generators_kept():
        found = {derived: source for source in sources for derived in _following(model, source)}
    return {name: source for name, source in found.items() if name in held and name not in (*sources, *vars(Model))}


def with_values(model: Any, values: dict[str, Any]) -> Any:
    """A copy with these attributes changed, and those that the constructor works out from them."""
    values = {name: like(getattr(model, name), value) for name, value in values.items()}
    changed, derived = snapshot(model), derived_from(model, values)
    if derived:
        with _global_generators_kept():
            old, new = _constructed(model, {name: getattr(model, name) for name in values}), _constructed(model, values)
        # Only where the constructor, as it is run here, gives what the model holds.
        rebuilt = fingerprints(old).items() & fingerprints(model).items()
        values = values | {name: getattr(new, name) for name, _ in rebuilt if name in derived and hasattr(new, name)}
    show(changed, values)
    return changed


def _following(model: Any, source: str) -> list[str]:
    def contents(value: Any) -> dict[str, bytes | None]:
        return fingerprints(_constructed(model, {source: value}))

    value = getattr(model, source)
    before = contents(value)
    after = next(filter(None, (contents(_nudged(value, size)) for size in _NUDGES)), {})
    changed = [name for name in before if name != source and after.get(name, before[name]) != before[name]]
    again = contents(value) if changed else {}
    return [name for name in changed if again.get(name) == before[name]]  # and not by chance or by the clock


def _nudged(value: Any, size: float) -> Any:
    """Elements change by different factors, but a covariance stays one."""
    array = np.asarray(value)
    if array.dtype.kind != "f" and size == _NUDGES[0]:
        result = ~array if array.dtype == bool else array + 1
    else:
        factors = (1 - size) * np.prod(1 - size / (2 + np.indices(array.shape)), axis=0)
        result = (array + size * (array == 0)) * factors
    return like(value, result) if np.ndim(value) else result.item()


def _constructed(model: Any, pinned: dict[str, Any]) -> Any:
    """A new model with these values, whatever its constructor assigns to them. Empty if the constructor refuses."""
    cls, held = type(model), held_by(snapshot(model)) | pinned
    members = {name: _pin(value) for name, value in pinned.items()}
    try:
        made: Any = object.__new__(type(cls.__name__, (cls,), members))
        arguments = {
            each.name: held.get(each.name, _ANY_NUMBER if each.default is each.empty else each.default)
            for each in inspect.signature(made.__init__).parameters.values()
            if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
        }
        with np.errstate(all="ignore"):
            made.__init__(**arguments)
    except Exception:  # the user's constructor may refuse in any way
        return types.SimpleNamespace()
    return made


def _pin(value: Any) -> property:
    return property(lambda _: value, lambda *_: None)


@contextlib.contextmanager
def _global_generators_kept() -> Iterator[None]:
    """A constructor may draw from them."""
    before = np.random.get_state(legacy=False), random.getstate()
    yield
    if pickle.dumps(before) != pickle.dumps((np.random.get_state(legacy=False), random.getstate())):
        np.random.set_state(before[0])
        random.setstate(before[1])
