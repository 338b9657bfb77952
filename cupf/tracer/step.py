"""The `step` that a model's methods are given."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from cupf.distributions._generator import Generator
from cupf.errors import ModelError
from cupf.ir.graph import STEP, StepInput
from cupf.layout import Shape
from cupf.symbolic.symbols import Symbol, array_of, leaf, wrap


def step_input(kind: str, name: Any = None, position: int = 0) -> Symbol:
    return leaf("step_input", STEP, StepInput(kind, name, position))


@dataclass
class Reads:
    """What the model has looked at."""

    dt: bool = False
    inputs: set[Any] = field(default_factory=set)


class Inputs(Mapping):
    """The covariates, each a number or one row."""

    def __init__(self, shapes: dict[Any, Shape], reads: Reads) -> None:
        self._shapes, self._reads = shapes, reads
        self._rows: dict[Any, Any] = {}  # so that a change to one shows when it is read again

    def __getitem__(self, name: Any) -> Any:
        if name not in self._shapes:
            given = ", ".join(map(repr, self._shapes)) or "none"
            raise ModelError(
                f"The input {name!r} was not given; the inputs are: {given}. Pass inputs={{{name!r}: ...}}."
            )
        self._reads.inputs.add(name)
        if name not in self._rows:
            shape = self._shapes[name]
            values = [step_input("covariate", name, position) for position in range(math.prod(shape))]
            self._rows[name] = wrap(array_of(values, shape))
        return self._rows[name]

    def __contains__(self, name: Any) -> bool:
        return name in self._shapes

    def get(self, name: Any, default: Any = None) -> Any:
        return self[name] if name in self._shapes else default

    def __iter__(self) -> Iterator[Any]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)


class Step:
    """The time `t`, the length `dt`, the covariates `inputs` and the generator `rng`."""

    __slots__ = ("_reads", "inputs", "rng")

    def __init__(self, input_shapes: dict[Any, Shape], reads: Reads) -> None:
        self._reads = reads
        self.inputs = Inputs(input_shapes, reads)
        self.rng = Generator()

    @property
    def t(self) -> Symbol:
        return step_input("t")

    @property
    def dt(self) -> Symbol:
        self._reads.dt = True
        return step_input("dt")

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"step has no attribute {name!r}. It has t, dt, inputs and rng.")
