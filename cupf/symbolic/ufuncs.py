"""NumPy's and SciPy's elementwise functions, and their reductions, on traced values."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from cupf.errors import ModelError
from cupf.ir.graph import BOOLEAN, REAL
from cupf.ir.operations import OPERATIONS
from cupf.symbolic import linalg, messages
from cupf.symbolic.context import refuse
from cupf.symbolic.symbols import HANDLERS, Symbol, array_of, convert, each, lift, literal, operate, symbols_of, wrap

Rule = Callable[..., Symbol]


def where(condition: Any, chosen: Any, otherwise: Any) -> Symbol:
    return operate("where", condition, chosen, otherwise)


def _all_boolean(*operands: Symbol) -> bool:
    return all(operand.node.kind == BOOLEAN for operand in operands)


def _arithmetic(op: str) -> Rule:
    def rule(*operands: Symbol) -> Symbol:
        if _all_boolean(*operands):
            raise ModelError(messages.BOOLEAN_ARITHMETIC)
        return operate(op, *operands)

    return rule


def _or_logical(op: str, logical: str) -> Rule:
    return lambda a, b: operate(logical if _all_boolean(a, b) else op, a, b)


def _bitwise(op: str) -> Rule:
    def rule(*operands: Symbol) -> Symbol:
        if not all(_all_boolean(operand) or operand.index in operand.graph.flags for operand in operands):
            raise ModelError(messages.BITWISE)
        return operate(op, *operands)

    return rule


def _times_logarithm(op: str) -> Rule:
    return lambda x, y: where((x == 0) & ~operate("isnan", y), 0, x * operate(op, y))


RULES: dict[str, Rule] = {
    **{op: functools.partial(operate, op) for op in OPERATIONS if op not in ("where", "convert")},
    **{op: _arithmetic(op) for op in ("add", "subtract", "negative")},
    "multiply": _or_logical("multiply", "logical_and"),
    "minimum": _or_logical("minimum", "logical_and"),
    "maximum": _or_logical("maximum", "logical_or"),
    **{f"bitwise_{op}": _bitwise(f"logical_{op}") for op in ("and", "or", "xor")},
    "invert": _bitwise("logical_not"),
    "greater": lambda a, b: operate("less", b, a),
    "greater_equal": lambda a, b: operate("less_equal", b, a),
    "isinf": lambda x: abs(x) == literal(math.inf),
    "isfinite": lambda x: abs(x) < literal(math.inf),
    "signbit": lambda x: operate("copysign", 1, x) < 0,
    "positive": lambda x: x,
    "conjugate": lambda x: x,
    "fabs": abs,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "ldexp": lambda x, y: x * operate("exp2", y),
    **dict.fromkeys(("deg2rad", "radians"), lambda x: x * literal(math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), lambda x: x * literal(180 / math.pi)),
    "clip": lambda x, low, high: operate("minimum", operate("maximum", x, low), high),
    "heaviside": lambda x, at_zero: where(x == 0, at_zero, operate("maximum", operate("sign", x), 0)),
    "logaddexp2": lambda a, b: (
        operate("logaddexp", a * literal(math.log(2)), b * literal(math.log(2))) / literal(math.log(2))
    ),
    "log_expit": lambda x: -operate("logaddexp", 0, -x),
    "xlogy": _times_logarithm("log"),
    "xlog1py": _times_logarithm("log1p"),
}

HANDLERS.update({name: functools.partial(each, rule) for name, rule in RULES.items()})
HANDLERS["matmul"] = linalg.matmul
HANDLERS["divmod"] = lambda a, b: (HANDLERS["floor_divide"](a, b), HANDLERS["remainder"](a, b))
HANDLERS["modf"] = lambda x: (np.copysign(np.where(np.isinf(x), 0, x - np.trunc(x)), x), np.trunc(x))


def dispatch(ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None, **options: Any) -> Any:
    name = ufunc.__name__
    options.pop("dtype", None)
    masked = options.pop("where", True) is not True
    if masked:
        raise ModelError(
            f"The `where` argument of {name} is not traced. Write np.where(condition, {name}(...), other)."
        )
    if method == "__call__" and name in HANDLERS:
        result = HANDLERS[name](*inputs)
    elif method == "outer" and name in RULES:
        first, second = map(symbols_of, inputs)
        result = each(RULES[name], first.reshape(first.shape + (1,) * second.ndim), second)
    elif method in ("reduce", "accumulate") and name in RULES:
        values = symbols_of(inputs[0])
        if name in ("add", "multiply") or name.startswith("logical"):  # a sum counts booleans, as in NumPy
            values = symbols_of(each(lambda x: convert(x, BOOLEAN if name.startswith("logical") else REAL), values))
        result = (_reduce if method == "reduce" else _accumulate)(ufunc, values, **options)
    else:
        refuse(messages.UNSUPPORTED.format(name=name if method == "__call__" else f"{name}.{method}"))
    if out is None:
        return result
    if out[0].dtype != object:
        raise ModelError("An array of floats cannot hold traced values. Write a = a + x for a += x.")
    out[0][...] = result
    return wrap(out[0])


def _reduce(ufunc: np.ufunc, values: np.ndarray, axis: Any = 0, keepdims: bool = False, initial: Any = None) -> Any:
    axes = np.lib.array_utils.normalize_axis_tuple(range(values.ndim) if axis is None else axis, values.ndim)
    kept = [axis for axis in range(values.ndim) if axis not in axes]
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(values.shape) if keepdims or axis in kept)
    rows = values.transpose(*kept, *axes).reshape(math.prod(shape), math.prod(values.shape[axis] for axis in axes))
    if not isinstance(initial, Symbol | float | int):  # absent, or NumPy's mark for that
        initial = None if rows.shape[1] else ufunc.identity
    first = [] if initial is None else [lift(initial)]
    return wrap(array_of([functools.reduce(RULES[ufunc.__name__], [*first, *row]) for row in rows], shape))


def _accumulate(ufunc: np.ufunc, values: np.ndarray, axis: int = 0) -> Any:
    for row in map(np.moveaxis(values, axis, -1).__getitem__, np.ndindex(np.moveaxis(values, axis, -1).shape[:-1])):
        row[:] = list(itertools.accumulate(row, RULES[ufunc.__name__]))
    return wrap(values)


HANDLERS[np.ufunc] = dispatch
