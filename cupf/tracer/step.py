"""The `step` that a model's methods are given."""

import difflib
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from cupf.distributions._generator import Generator
from cupf.errors import ModelError
from cupf.ir.graph import STEP
from cupf.ir.program import Feed
from cupf.layout import Shape
from cupf.symbolic.symbols import Symbol, array_of, leaf, wrap


def feed(kind: str, name: Any = None, position: int = 0) -> Symbol:
    return leaf("feed", STEP, Feed(kind, name, position))


@dataclass
class Reads:
    """What the model has looked at."""

    dt: bool = False
    inputs: set[Any] = field(default_factory=set)
    absent: set[Any] = field(default_factory=set)  # inputs that it asked for, and did without

    def check_spelling(self, given: Iterable[Any]) -> None:
        """An input that is never read, but is spelt much like an absent one, was meant for that."""
        unread = {str(name).lower(): name for name in given if name not in self.inputs}
        for name in sorted(self.absent, key=str):
            for close in difflib.get_close_matches(str(name).lower(), unread, 1, 0.75):
                raise ModelError(
                    f"The model asks for the input {name!r}, which was not given, and never reads {unread[close]!r}, "
                    "which was. Rename that one, or leave it out."
                )


class Inputs(Mapping):
    """The covariates, each a number or one row."""

    def __init__(self, shapes: dict[Any, Shape], reads: Reads) -> None:
        self._shapes, self._reads = shapes, reads

    def __getitem__(self, name: Any) -> Any:
        if name not in self._shapes:
            given = ", ".join(map(repr, self._shapes)) or "none"
            raise ModelError(
                f"The input {name!r} was not given; the inputs are: {given}. Pass inputs={{{name!r}: ...}}."
            )
        self._reads.inputs.add(name)
        shape = self._shapes[name]
        return wrap(array_of([feed("input", name, position) for position in range(math.prod(shape))], shape))

    def __contains__(self, name: Any) -> bool:
        if name not in self._shapes:
            self._reads.absent.add(name)
        return name in self._shapes

    def get(self, name: Any, default: Any = None) -> Any:
        given = name in self
        return self[name] if given else default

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
        return feed("t")

    @property
    def dt(self) -> Symbol:
        self._reads.dt = True
        return feed("dt")

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"step has no attribute {name!r}. It has t, dt, inputs and rng.")
