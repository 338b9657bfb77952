"""The names that each statement of a function reads and assigns, from its instructions, which need no source."""

import dis
import functools
import re
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

_ELEMENTS = ("STORE_SUBSCR", "STORE_SLICE")
_ENDS = ("POP_TOP", "RAISE_VARARGS", "RETURN_VALUE", "RETURN_CONST", *_ELEMENTS)
_READS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_CLOSURE", "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_STORES = {"STORE_FAST": 0, "STORE_DEREF": 0, "STORE_ATTR": 1}  # with the instructions that load what each stores into
_SETTERS = {"setattr", "__setattr__"}


class Statement(NamedTuple):
    """A variable and an attribute of the same name count as one. A condition goes with the statement after it."""

    reads: list[str]
    assigned: set[str]


@functools.lru_cache(maxsize=64)
def statements_in(code: types.CodeType) -> list[Statement]:
    statements: list[Statement] = []
    pending: list[tuple[str, Any]] = []
    for operation, operand in _instructions(code):
        if statements and _STORES.get(operation) == len(pending):  # another target of `a, b = ...`
            statements[-1].assigned.add(operand)
        elif operation in _STORES or (operation in _ENDS and not _is_within_choice(operation, pending)):
            reads = [name for name in _reads(pending) if name not in code.co_varnames[:1]]
            assigned = {operand} if operation in _STORES else set()
            if operation in _ELEMENTS:  # which name is the array is not known, so each may go into any other
                reads, assigned = reads * 2, set(reads)
            if any(isinstance(name, str) and name in _SETTERS for _, name in pending):
                assigned |= {text for kind, text in pending if kind == "LOAD_CONST" and isinstance(text, str)}
            statements.append(Statement(reads, assigned))
        else:
            pending.append((operation, operand))
            continue
        pending = []
    return statements


def _is_within_choice(operation: str, pending: list[tuple[str, Any]]) -> bool:
    """From Python 3.12 on, `a or b` drops its first value just as a statement would."""
    return operation == "POP_TOP" and bool(pending) and "JUMP" in pending[-1][0]


def _reads(instructions: list[tuple[str, Any]]) -> Iterator[str]:
    for operation, operand in instructions:
        if operation.startswith(_READS):
            yield operand
        elif isinstance(operand, types.CodeType):  # a lambda or a comprehension
            yield from operand.co_names


def _instructions(code: types.CodeType) -> Iterator[tuple[str, Any]]:
    """Those that Python joins in pairs, such as STORE_FAST_LOAD_FAST, come one at a time."""
    for each in dis.get_instructions(code):
        if len(joined := re.findall("(?:LOAD|STORE)_FAST", each.opname)) > 1:
            yield from zip(joined, each.argval, strict=True)
        elif each.opname not in ("EXTENDED_ARG", "NOP", "NOT_TAKEN"):
            yield each.opname, each.argval
