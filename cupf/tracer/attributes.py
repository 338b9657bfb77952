"""A model's attributes: copying them, showing them to its methods, and telling whether they have changed."""

import copy
import functools
import hashlib
import inspect
import pickle
import types
import warnings
from typing import Any

import numpy as np

from cupf.errors import ModelError
from cupf.layout import Shape
from cupf.model import Model
from cupf.symbolic import messages
from cupf.symbolic.indexing import SEQUENCES, Table
from cupf.symbolic.symbols import Symbol
from cupf.tracer.errors import Refused
from cupf.tracer.outside_draws import GENERATORS

# Their objects are copied whole: compiled code inside them expects plain arrays.
_FOREIGN = ("numpy", "scipy", "pandas", "cupy")
_NEAR_MISSES = {"maxdt": "max_dt", "accumulator": "accumulators", "accumvars": "accumulators"}


def public_attributes(model: Any) -> dict[str, Any]:
    return {name: value for name, value in held_by(model).items() if not name.startswith("_")}


def held_by(model: Any) -> dict[str, Any]:
    """The values that an object holds, its class's included. Methods, properties and their caches are left out."""
    found = dict(getattr(model, "__dict__", {}))
    for name, value in _members(model).items():
        if isinstance(value, functools.cached_property):
            found.pop(name, None)
        elif isinstance(value, types.MemberDescriptorType):
            found |= {name: getattr(model, name)} if hasattr(model, name) else {}
        elif not hasattr(type(value), "__get__"):
            found.setdefault(name, value)
    return found


def _members(model: Any) -> dict[str, Any]:
    classes = [cls for cls in reversed(type(model).__mro__) if cls not in (Model, object)]
    return {name: value for cls in classes for name, value in vars(cls).items() if not name.startswith(("__", "_abc"))}


def snapshot(model: Any) -> Any:
    """A copy that later changes to the model, or to its class's attributes, do not reach."""
    if inspect.isclass(model) and issubclass(model, Model):
        raise TypeError(f"model is the class {model.__name__}. Pass an instance of it: {model.__name__}(...).")
    if not isinstance(model, Model):
        raise TypeError(f"model is a {type(model).__name__}. Pass an instance of a subclass of cupf.Model.")
    return _copied(model, {})


def _copied(model: Any, memo: dict[int, Any]) -> Any:
    clone = memo[id(model)] = object.__new__(type(model))
    for name, value in held_by(model).items():
        try:
            value = copy.deepcopy(value, memo)
        except (TypeError, copy.Error):  # a module, a lock or an open file stays shared
            memo.pop(id(value), None)
        # A float is told from others by its identity, so each attribute gets its own.
        object.__setattr__(clone, name, value * 1 if type(value) in (float, np.float64) else value)
    return clone


def stand_in(model: Any) -> Any:
    """The copy whose methods are called. Traced values can index its arrays and lists, and its generators refuse."""
    memo: dict[int, Any] = {}
    _replace(model, memo, set())
    return _copied(model, memo)


def _replace(value: Any, memo: dict[int, Any], seen: set[int]) -> None:
    """Enters in `memo` what `copy.deepcopy` is to put in the place of the value and of its parts."""
    if id(value) in seen or isinstance(value, int | float | str | type | types.ModuleType | types.FunctionType):
        return
    seen.add(id(value))
    parts: Any = ()
    if isinstance(value, GENERATORS):
        memo[id(value)] = Refused(messages.GLOBAL_DRAW)
    elif isinstance(value, np.ndarray):
        if type(value) in (np.ndarray, np.memmap) and value.dtype.kind in "biuf" and value.ndim:
            memo[id(value)] = np.array(value).view(Table)
    elif isinstance(value, list | tuple | dict):
        parts = value.values() if isinstance(value, dict) else value
    elif type(value).__module__.partition(".")[0] not in _FOREIGN:
        parts = held_by(value).values()
    for part in parts:
        _replace(part, memo, seen)
    if type(value) in SEQUENCES and _numeric_shape(value):
        memo[id(value)] = SEQUENCES[type(value)](memo.get(id(part), part) for part in value)


def show(model: Any, values: dict[str, Any]) -> None:
    """Gives a stand-in's attributes these values, and forgets what was cached from earlier ones."""
    for name, value in values.items():
        object.__setattr__(model, name, value)
    for name, member in _members(model).items() if values else ():
        if isinstance(member, functools.cached_property):
            vars(model).pop(name, None)


def attribute_shape(model: Any, name: Any) -> Shape:
    """That of an attribute which is to be varied or fitted."""
    shapes = {known: _numeric_shape(value) for known, value in held_by(model).items() if known not in vars(Model)}
    shape = shapes.get(name)
    if shape is None:
        known = ", ".join(repr(known) for known in shapes if shapes[known] is not None) or "none"
        fault = "is not an attribute that holds a number or an array of numbers"
        raise ModelError(f"{name!r} {fault}. Those of {type(model).__name__} are: {known}.")
    return shape


def warn_of_misspelt_settings(model: Any) -> None:
    """`maxdt` or `accumulator` would otherwise be an attribute like any other, and the setting would stay off."""
    given = public_attributes(model)
    for name in given:
        meant = _NEAR_MISSES.get(name.lower().replace("_", ""))
        if meant and meant not in given:
            warnings.warn(f"{type(model).__name__}.{name} is no setting of cupf's. Is {meant} meant?", stacklevel=2)


def _numeric_shape(value: Any) -> Shape | None:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError):
        return None
    return array.shape if array.dtype.kind in "biuf" and array.size else None


def fingerprints(model: Any) -> dict[str, bytes | None]:
    """Of each attribute. None for one that cannot be read, such as a lock or an open file."""
    return {name: _Digest(model).of(value) for name, value in held_by(model).items()}


class _Digest(pickle.Pickler):
    def __init__(self, model: Any) -> None:
        self.model, self.hash = model, hashlib.sha256()
        super().__init__(types.SimpleNamespace(write=self.hash.update), protocol=5)

    def of(self, value: Any) -> bytes | None:
        try:
            self.dump(value)
        except Exception:
            return None
        return self.hash.digest()

    def persistent_id(self, part: Any) -> Any:
        """A function counts by what it has captured."""
        if isinstance(part, types.FunctionType):
            cells = [cell.cell_contents for cell in part.__closure__ or ()]
            # A copy of the model shares its functions, so one that captured `self` goes on reading the original.
            names = part.__code__.co_names if any(cell is self.model for cell in cells) else ()
            return [cells, part.__defaults__, [getattr(self.model, name, None) for name in names]]
        if type(part) in SEQUENCES.values():
            return list(part)
        return 0 if part is self.model or isinstance(part, type | types.ModuleType | Symbol | Refused) else None
