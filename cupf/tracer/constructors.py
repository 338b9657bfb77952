"""What can be told of a model's constructor without running it."""

import ast
import dataclasses
import functools
import inspect
import numbers
import os
import textwrap
from collections.abc import Collection, Iterator
from typing import Any

from cupf.model import Model
from cupf.tracer.attributes import held_by
from cupf.tracer.outside.reach import CONSTRUCTORS, Reach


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
    """What the constructor assigns with a formula that has one of `sources` in it, as in `self.b = b or 2 * a`."""
    formulas = [pair for each in _constructors(model) for pair in _formulas(each)]
    return {name for name, terms in formulas if not terms.isdisjoint(sources)}


def _constructors(model: Any) -> list[Any]:
    members = [vars(cls).get(name) for cls in type(model).__mro__ for name in CONSTRUCTORS]
    return [each for each in members if inspect.isfunction(each)]


@functools.lru_cache(maxsize=64)
def _formulas(function: Any) -> list[tuple[str, set[str]]]:
    """Each name that is assigned to, and those on the right-hand side. There are none without the source."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):
        return []
    return [
        (_name(target), {_name(part) for part in ast.walk(value)})
        for node in ast.walk(tree)
        if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign) and node.value
        for whole in (node.targets if isinstance(node, ast.Assign) else [node.target])
        for target, value in _paired(whole, node.value)
    ]


def _paired(target: ast.expr, value: ast.expr) -> Iterator[tuple[ast.expr, ast.expr]]:
    targets = target.elts if isinstance(target, ast.Tuple) else [target]
    both = isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple)
    return zip(targets, value.elts if both else [value] * len(targets), strict=False)  # type: ignore[attr-defined]


def _name(node: ast.AST) -> str:
    return _name(node.value) if isinstance(node, ast.Subscript) else getattr(node, "attr", getattr(node, "id", ""))
