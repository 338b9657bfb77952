"""The C of one value."""

import numpy as np

from cupf.ir.arrays import Axes
from cupf.ir.graph import BOOLEAN, PARTICLE, REAL, Node

_SMALL_TABLE = 2**24  # an index into no more can be checked as an int


def type_of(node: Node) -> str:
    return "bool" if node.kind == BOOLEAN else "real" if node.level == PARTICLE and node.kind == REAL else "double"


def call(spelling: str, args: list[str]) -> str:
    return spelling.format(*args) if "{" in spelling else f"{spelling}({', '.join(args)})"


@np.errstate(over="ignore")
def literal(value: float, dtype: np.dtype) -> str:
    rounded = dtype.type(value)
    if np.isfinite(rounded):
        return repr(float(rounded)) + "f" * (dtype == np.float32)
    return "not_a_number()" if np.isnan(rounded) else "-" * int(rounded < 0) + "infinity()"


def checked_position(axes: Axes, indices: list[str], counters: list[str | None]) -> tuple[str, list[str]]:
    """Whether the indices are valid, and the terms of the offset that they give. A counter is an int that fits."""
    whole = "int" if sum(size * abs(stride) for size, stride in axes) < 2**30 else "long long"
    checks, terms = [], []
    for (size, stride), index, counter in zip(axes, indices, counters, strict=True):
        if counter is None:
            checks.append(f"operations::{'is_small_index' if size <= _SMALL_TABLE else 'is_index'}({index}, {size})")
        terms.append(f"({whole}){counter or index} * {stride}")
    return " & ".join(checks) or "true", terms
