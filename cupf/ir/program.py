"""A traced model: four graphs of scalar operations, and what an engine must know of them. It has no dtype."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cupf.ir.graph import FILTER, REAL, Node, StageGraph
from cupf.ir.interpreter import run_hoisted
from cupf.ir.lowering import Lowered, Stage, lower
from cupf.layout import Layout, Shape

STAGES = ("initial", "begin_step", "transition", "observation")


class Varied(NamedTuple):
    """An attribute that is traced, since it has no one value."""

    name: str
    shape: Shape
    level: int = FILTER  # at PARTICLE, a rewrite must say where each particle's value comes from
    transform: Callable[[Any], Any] | None = None  # the model sees this function of the values

    def leaves(self) -> list[Node]:
        return [Node("varied", (), self.level, REAL, (self.name, k)) for k in range(math.prod(self.shape))]


@dataclass(frozen=True)
class Signature:
    """All that tracing must know besides the model."""

    observed: Layout | None  # one observation, as the user gave it; None when simulating
    inputs: tuple[tuple[Any, Shape], ...] = ()  # each input's name, and the shape of one row
    varied: tuple[Varied, ...] = ()


@dataclass(frozen=True, eq=False)
class Program:
    """A rewrite makes a new one from the `graphs`, with `dataclasses.replace`. Engines run the lowered `stages`."""

    signature: Signature
    graphs: dict[str, StageGraph]  # one for each of STAGES, in order
    tables: np.ndarray  # the arrays that traced values index, end to end
    layout: Layout  # of the model's state
    n_states: int  # all values that a particle holds: the model's, then any appended
    observed: Layout | None  # one observation, as the model sees it
    summarised: range  # the positions in the state whose moments are taken
    angles: tuple[int, ...]
    max_dt: float | None
    reads_dt: bool
    inputs_read: frozenset[Any]

    @functools.cached_property
    def lowered(self) -> Lowered:
        return lower(self.graphs)

    @functools.cached_property
    def stages(self) -> dict[str, Stage]:
        return self.lowered.stages

    @functools.cached_property
    def features(self) -> tuple[tuple[str | None, int], ...]:
        """A function, if any, and a position: the values in order, angles as cosines, and then the angles' sines."""
        values = [("cos" if position in self.angles else None, position) for position in self.summarised]
        return (*values, *(("sin", position) for position in self.angles))

    @functools.cached_property
    def initial_inputs(self) -> dict[Any, Shape]:
        """The inputs that only `initial` needs."""
        later = {each.name for name in STAGES[1:] for each in self.stages[name].step_inputs}
        return {name: shape for name, shape in self.signature.inputs if name in self.inputs_read - later}

    @property
    def n_features(self) -> int:
        return len(self.features)

    @property
    def has_samplers(self) -> bool:
        return any(stage.has_samplers for stage in self.stages.values())

    def constants(self, varied: dict[Any, np.ndarray]) -> np.ndarray:
        """The table that the stages read: (B, N) float64, or (1, N) with nothing varied. `varied[name]` is (B, ...)."""
        flat = {name: np.reshape(values, (len(values), -1)) for name, values in varied.items()}

        def leaf(node: Node) -> Any:
            name, position = node.detail
            return np.array(flat[name][:, position], np.float64)

        found = run_hoisted(self.lowered.constant_nodes, self.lowered.constants, leaf, self.tables)
        constants = np.empty((max(map(len, flat.values()), default=1), len(found)))
        for column, value in enumerate(found):
            constants[:, column] = value
        return constants
