"""Finds a draw that is not from `step.rng` by reading a method's code, and that of the helpers which it names.

Tracing twice shows most such draws, but misses one that is mostly the same, such as a rare event.
"""

import dis
import inspect
import random
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from cupf.tracer.errors import is_library

GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


def outside_draw(method: Any) -> tuple[str, int] | None:
    """The file and the line of one, if there is any."""
    model, waiting, seen = getattr(method, "__self__", None), [method], set()
    while waiting:
        function = inspect.unwrap(waiting.pop())
        if not hasattr(function, "__code__") or function.__code__ in seen:
            continue
        seen.add(function.__code__)
        for named, line in _named(function.__code__, _scope(function), model):
            if inspect.isroutine(named) and isinstance(getattr(named, "__self__", None), GENERATORS):
                return function.__code__.co_filename, line
            if isinstance(named, types.FunctionType) and not is_library(named.__code__.co_filename):
                waiting.append(named)
    return None


def _scope(function: Any) -> dict[str, Any]:
    scope = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        scope[name] = None if cell == types.CellType() else cell.cell_contents
    return scope


def _named(code: types.CodeType, scope: dict[str, Any], model: Any) -> Iterator[tuple[Any, int]]:
    """The globals, and members of modules, classes and generators, that the code names, each with its line."""
    named: Any = None
    scope = scope | dict.fromkeys(code.co_cellvars)  # locals that hide a global
    for instruction in dis.get_instructions(code):
        op, name = instruction.opname, instruction.argval
        if isinstance(name, types.CodeType):  # a comprehension or an inner function
            yield from _named(name, scope, model)
        if op.startswith(("LOAD_FAST", "LOAD_DEREF")) and "self" in (name[-1:] if isinstance(name, tuple) else [name]):
            named = type(model)
        elif op in ("LOAD_GLOBAL", "LOAD_DEREF"):
            named = scope.get(name)
        elif op in ("LOAD_ATTR", "LOAD_METHOD") and name == "rvs":  # of scipy.stats
            named = np.random.random
        elif op in ("LOAD_ATTR", "LOAD_METHOD") and isinstance(named, (types.ModuleType, type, *GENERATORS)):
            named = getattr(named, name, None)
        else:
            named = None
        yield named, (instruction.positions and instruction.positions.lineno) or 0
