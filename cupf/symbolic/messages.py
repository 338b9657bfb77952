"""What a model may not do, what to write instead, and how the user's line gets into the message."""

import inspect
import linecache
import os
import sysconfig
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from cupf.errors import ModelError

BRANCH = (
    "A traced value differs from particle to particle or step to step, so Python cannot branch on it. "
    "Write np.where(condition, a, b) for `if`, & | ~ for `and`, `or` and `not`, np.maximum and np.minimum for max "
    "and min, and give loops a fixed length. To compare or reduce several values, join them with np.stack([a, b])."
)
FLOAT = (
    "A traced value cannot become a Python float or go into an array of floats. Write np.exp(x) for math.exp(x), "
    "x for float(x), and step.rng for np.random. Build a vector with np.stack([a, b]), or fill one from "
    "np.zeros_like(x, shape=3) in place of np.zeros(3)."
)
INTEGER = (
    "A traced value cannot become a Python integer. Write np.floor(x) for int(x), and give loops and shapes a "
    "fixed size. It can index an array or a list of numbers that is an attribute of the model. For any other "
    "list, write np.choose(index, [a, b]). For a covariate, pass inputs={'name': values} and read step.inputs['name']."
)
STALE = (
    "A traced value was kept from an earlier call of the model. The methods are traced, not run at every step: "
    "return whatever must last as part of the state."
)
NOT_REPEATABLE = (
    "The model gave different numbers when called twice. It is traced, not run at every step, so a draw from "
    "np.random or an attribute that it changes would be frozen. Draw from step.rng, and keep what changes in the state."
)
CHANGING = (
    "The attribute {name!r} changes whenever the methods are called. They are traced, not run at every step, so it "
    "would be frozen. Keep what changes in the state, or read the time from step.t."
)
GLOBAL_DRAW = "A draw from another generator would be made once and shared by all particles. Draw from step.rng."
DERIVED = (
    "{name!r} is worked out from {source!r} when the model is made, so it would keep its old value while {source!r} "
    "is varied or fitted. Work it out in the method, or make it a property."
)
SCIPY = (
    "This function of SciPy's takes attributes, but no traced values. For a density write Normal(m, s).log_density(y) "
    "or another of cupf.distributions; for a normal probability, scipy.special.ndtr; for logsumexp, "
    "np.logaddexp.reduce; and for scipy.linalg, np.linalg."
)
TOO_LONG = (
    "One method may take at most {limit:,} operations. Its loops are unrolled: cut a long transition into "
    "substeps with max_dt, and look values up by indexing an array attribute."
)
BOOLEAN_ARITHMETIC = (
    "True + True is True in NumPy and 2 in Python, so booleans cannot be added, subtracted or negated. "
    "Write a | b or ~a for logic, and a.astype(float) + b or np.sum to count."
)
BITWISE = "& | ^ and ~ take booleans. Compare first, in brackets: (x > 0) & (y != 0)."
UNSUPPORTED = (
    "{name} does not take traced values. Write it with arithmetic, NumPy's elementwise functions, where, sum, "
    "@ and indexing; docs/model.md lists all that is traced."
)
OBJECTS = (
    "np.array([a, b]) of traced values can only be returned, added and multiplied. For anything else write "
    "np.stack([a, b]), and for a matrix np.block([[a, b], [c, d]])."
)
NO_VECTOR = (
    "This traced value is one number, not a vector or a dict. A state has the shape that `initial` gave it; "
    "np.atleast_1d makes a vector of a number."
)
MASK = (
    "A traced boolean cannot select elements, since their number would vary. Write np.where(condition, a, b), "
    "or, if these are positions, index with positions.astype(int)."
)

_LIBRARIES = tuple(
    f"{folder}{os.sep}"
    for folder in (Path(__file__).parents[1], Path(np.__file__).parents[1], Path(sysconfig.get_path("stdlib")))
)
_TRACED = ("traced value", "object arrays")


class Refused:
    """Stands for an attribute that the methods must not use. Whatever is done with it raises `message`."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __deepcopy__(self, _: Any) -> "Refused":
        return self

    def __getattr__(self, *_: Any, **__: Any) -> NoReturn:
        raise ModelError(self._message)


_BINARY = "add sub mul truediv floordiv mod divmod pow matmul and or xor"
_OTHERS = "neg pos abs invert round lt le gt ge eq ne bool float int index len iter getitem call array array_ufunc"
for _name in (*_BINARY.split(), *(f"r{name}" for name in _BINARY.split()), *_OTHERS.split()):
    setattr(Refused, f"__{_name}__", Refused.__getattr__)


def is_library(file: str) -> bool:
    return file.startswith(_LIBRARIES) or file.endswith(".pyx")


def located(error: Exception, method: Callable[..., Any], title: str) -> ModelError:
    """`error`, which was raised in or just after `method`, as a ModelError that shows the user's line."""
    refusal: BaseException | None = error
    while refusal is not None and not isinstance(refusal, ModelError):  # NumPy may have replaced it
        refusal = refusal.__cause__
    message = str(refusal) if refusal else f"{type(error).__name__}: {error}{_remedy(error)}"
    code = getattr(inspect.unwrap(method), "__code__", None)
    place = (code.co_filename, code.co_firstlineno) if code else None
    in_scipy = False
    for frame, line in traceback.walk_tb(error.__traceback__):
        file = frame.f_code.co_filename
        if (code and file == code.co_filename) or not is_library(file):
            place, in_scipy = (file, line), False
        in_scipy |= frame.f_globals.get("__name__", "").startswith("scipy.")
    message = f"{SCIPY}\nIt stopped at: {message}" if in_scipy and any(sign in message for sign in _TRACED) else message
    return (type(refusal) if isinstance(refusal, ModelError) else ModelError)(shown(title, place, message))


def _remedy(error: Exception) -> str:
    """For what Python and NumPy refuse by themselves, before a traced value is asked."""
    if isinstance(error, KeyError) and "traced value" in str(error):  # pandas, asked for a row by step.t
        return f"\n{INTEGER}"
    remedies = {
        OBJECTS: ("dtype('O')", "loop of ufunc", "input types"),
        INTEGER: ("only integers", "used as indices"),
        NO_VECTOR: ("'Symbol' object is not", "non-iterable Symbol", "'Symbol' has no len", "'Symbol' object does not"),
        "Write distribution.log_density(value), or draw from step.rng.": ("'logpdf'", "'logpmf'", "'rvs'", "'sample'"),
        "Write NegativeBinomial(mean=..., size=...).": ("NegativeBinomial.__init__",),
        UNSUPPORTED.format(name="That line"): ("'Symbol'", "'Traced'"),
    }
    return next((f"\n{remedy}" for remedy, signs in remedies.items() if any(sign in str(error) for sign in signs)), "")


def shown(title: str, place: tuple[str, int] | None, message: str) -> str:
    if place is None:
        return f"In {title}: {message}"
    text = linecache.getline(*place).strip()
    return f'In {title}, file "{place[0]}", line {place[1]}:\n' + (f"    {text}\n" if text else "") + message
