"""The C of one value."""

import math
from collections.abc import Sequence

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


def checked_position(
    nodes: Sequence[Node], axes: Axes, names: dict[int, str], indices: Sequence[int]
) -> tuple[str, list[str]]:
    """Whether those nodes are valid indices, and the terms of the offset that they give."""
    whole = "int" if sum(size * abs(stride) for size, stride in axes) < 2**30 else "long long"
    checks, terms = [], []
    for (size, stride), index in zip(axes, indices, strict=True):
        name, (low, high, is_whole) = names[index], _range_of(nodes, index)
        if size > _SMALL_TABLE:
            checks.append(f"operations::is_index({name}, {size})")
        elif not (is_whole and low >= 0 and high < size):
            checks.append(f"operations::is_small_index({name}, {size})")
        elif nodes[index].op == "counter":
            name = f"k{index}"
        else:
            checks.append(f"({name} == {name})")
        terms.append(f"({whole}){name} * {stride}")
    return " & ".join(checks) or "true", terms


def _range_of(nodes: Sequence[Node], index: int, depth: int = 4) -> tuple[float, float, bool]:
    """The least and the most that a value can be, unless it is NaN, and whether it is whole. It sees through a clip."""
    node = nodes[index]
    if node.op == "literal" and node.detail.is_integer() and abs(node.detail) <= _SMALL_TABLE:
        return node.detail, node.detail, True
    if node.op == "counter":
        return 0, node.detail - 1, True
    if depth and node.op in ("floor", "ceil", "trunc", "rint"):
        return *_range_of(nodes, node.args[0], depth - 1)[:2], True
    if depth and node.op in ("minimum", "maximum"):
        lows, highs, wholes = zip(*(_range_of(nodes, arg, depth - 1) for arg in node.args), strict=True)
        pick = min if node.op == "minimum" else max
        return pick(lows), pick(highs), all(wholes)
    return -math.inf, math.inf, False
