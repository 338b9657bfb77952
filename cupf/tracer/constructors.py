"""What can be told of a model's constructor without running it."""

import dataclasses
import inspect
import numbers
import os
from collections.abc import Collection
from typing import Any

from cupf.model import Model
from cupf.tracer.attributes import held_by
from cupf.tracer.outside.reach import CONSTRUCTORS, Reach
from cupf.tracer.statements import statements_in


def can_rebuild(model: Any, names: Collection[str] = ()) -> bool:
    """Whether the constructor is the one that `dataclass` writes, and takes just what the model holds, with `names`."""
    constructor = type(model).__init__
    # That function is made inside another, and renamed afterwards.
    if "__create_fn__" not in getattr(getattr(constructor, "__code__", None), "co_qualname", ""):
        return False
    fields = {field.name for field in dataclasses.fields(model) if field.init}
    return set(names) <= fields == set(list(inspect.signature(constructor).parameters)[1:])


def touched(model: Any, sources: Collection[str]) -> list[str]:
    """The other attributes that the constructor could set, or change in place, from these."""
    plain = can_rebuild(model)
    if not _constructors(model) or (plain and not hasattr(model, "__post_init__")):
        return []
    code = Reach(model, {}, ["__post_init__"] if plain else CONSTRUCTORS)
    if plain and not any(map(code.uses, sources)):
        return []

    def could_change(name: str, value: Any) -> bool:
        fixed = isinstance(value, numbers.Number | str | os.PathLike | None)
        within_reach = code.by_text or (name in code.names and not fixed)
        return name in code.assigned or (within_reach and (plain or not hasattr(type(model), name)))

    held = held_by(model)
    return [name for name in held if name not in (*sources, *vars(Model)) and could_change(name, held[name])]


def made(model: Any, sources: Collection[str]) -> list[str]:
    """The touched attributes that the constructor was not given. One that is None is a cache, not yet filled."""
    parameters = [each for function in _constructors(model) for each in inspect.signature(function).parameters.values()]
    given = {each.name for each in parameters}
    if any(each.kind == each.VAR_KEYWORD for each in parameters):  # what it never names came by **keywords
        given |= held_by(model).keys() - Reach(model, {}, CONSTRUCTORS).names
    given -= reworked(model, sources)
    return [name for name in touched(model, sources) if name not in given and getattr(model, name) is not None]


def reworked(model: Any, sources: Collection[str]) -> set[str]:
    """The names that the constructor assigns from `sources`, directly or by way of others, as in `b = b or 2 * a`."""
    constructors = _constructors(model)
    parameters = {name for each in constructors for name in inspect.signature(each).parameters}
    statements = [statement for each in constructors for statement in statements_in(inspect.unwrap(each).__code__)]
    found, known = set(sources), 0
    while known != (known := len(found)):
        for reads, assigned in statements:
            targets = parameters if "__init__" in reads else assigned
            # A name that is read once, and assigned, is only being stored, as in `self.a, self.b = float(a), b`.
            if any(name in found and (name not in targets or reads.count(name) > 1) for name in reads):
                found |= targets
    return found.difference(sources)


def _constructors(model: Any) -> list[Any]:
    members = [vars(cls).get(name) for cls in type(model).__mro__ for name in CONSTRUCTORS]
    return [each for each in members if inspect.isfunction(each)]
