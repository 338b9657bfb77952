"""One pass through a model's methods, a stage at a time."""

import contextlib
import math
import numbers
from collections.abc import Iterator
from typing import Any

from cupf.distributions._algebra import narrow
from cupf.errors import ModelError, ObservationShapeError
from cupf.ir.graph import FILTER, PARTICLE, Tables
from cupf.ir.lowering import Draft
from cupf.layout import Layout, Shape
from cupf.symbolic import messages
from cupf.symbolic.context import Trace, active, recording
from cupf.symbolic.sequences import like
from cupf.symbolic.symbols import Symbol, array_of, leaf, symbols_of, wrap
from cupf.tracer import attributes
from cupf.tracer.derived import derived_from
from cupf.tracer.outside_draws import outside_draw
from cupf.tracer.returned import Returned, shaped
from cupf.tracer.signature import Moving, Signature
from cupf.tracer.step import Reads, Step

_FORMS = {
    "initial": "initial(self, step)",
    "transition": "transition(self, x, step)",
    "observation": "observation(self, x, step), or log_density(self, y, x, step) in its place",
    "sample_observation": "sample_observation(self, x, step), which simulating needs beside log_density",
}


class Recorder:
    """Holds the stages that are recorded so far. With `earlier`, they must come out as they did in that pass."""

    layout: Layout  # of the state; known after `initial`

    def __init__(
        self, model: Any, signature: Signature, moving: tuple[Moving, ...], earlier: "Recorder | None"
    ) -> None:
        traced = [*dict(signature.varied), *(each.name for each in moving)]
        self.model: Any = earlier.model if earlier else _stand_in(model, traced)
        self.tables: Tables = earlier.tables if earlier else Tables()
        self.max_dt = _max_dt(model)
        self.signature, self.moving, self.earlier = signature, moving, earlier
        self.drafts: dict[str, Draft] = {}
        self.reads = Reads()
        self.attributes_read: dict[str, set[str]] = {}  # of those that are traced, by stage
        self.flags: list[int] = []  # the positions in the state that `initial` filled with booleans
        self.observed: Layout | None = None
        self.appended = sum(math.prod(each.shape) for each in moving)  # values that follow the model's own
        self._shown: dict[str, set[int]] = {}
        self._stage = ""

    def defines(self, method: str) -> bool:
        return callable(getattr(self.model, method, None))

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[Draft]:
        expected = self.earlier.drafts[name].graph.nodes if self.earlier else None
        trace = Trace(self.tables, expected)
        self._stage, self.drafts[name] = name, Draft(trace)
        self.attributes_read[name] = set()
        with recording(trace):
            yield self.drafts[name]

    def state(self, start: int = 0, count: int | None = None) -> list[Symbol]:
        """The particle's values from `start` on: as many as the model's state has, unless told."""
        stop = start + (self.layout.size if count is None else count)
        values = [leaf("state", PARTICLE, position) for position in range(start, stop)]
        active().flags.update(values[position].index for position in self.flags if count is None)
        return values

    def x(self) -> Any:
        return shaped(self.layout, self.state())

    def varied(self, name: str, shape: Shape) -> Any:
        return array_of([leaf("varied", FILTER, (name, position)) for position in range(math.prod(shape))], shape)

    def show_attributes(self, unconstrained: list[Symbol] | None = None) -> None:
        """Gives the model traced values for the attributes that are varied or moving."""
        held = attributes.held_by(self.model)
        values = {name: wrap(self.varied(name, shape)) for name, shape in self.signature.varied if name in held}
        if self.moving:
            rest = self.state(self.layout.size, self.appended) if unconstrained is None else unconstrained
            for name, shape, to_natural in self.moving:
                own, rest = rest[: math.prod(shape)], rest[math.prod(shape) :]
                values[name] = to_natural(wrap(array_of(own, shape)))
        attributes.show(self.model, {name: like(held[name], value) for name, value in values.items()})
        self._shown = {name: {each.index for each in symbols_of(value).flat} for name, value in values.items()}
        active().used.clear()

    @contextlib.contextmanager
    def blaming(self, method: str) -> Iterator[None]:
        """Whatever goes wrong inside is shown at the user's line, or else at the method's first."""
        if not self.defines(method):
            raise ModelError(f"{type(self.model).__name__} has no method {method!r}. Define {_FORMS[method]}.")
        function, title = getattr(self.model, method), f"{type(self.model).__name__}.{method}"
        if self.earlier is None and (place := outside_draw(function)):
            raise ModelError(messages.shown(title, place, messages.GLOBAL_DRAW))
        try:
            yield
        except (ObservationShapeError, MemoryError):
            raise
        except Exception as error:
            raise messages.located(error, function, title) from error
        used = active().used
        self.attributes_read[self._stage].update(name for name, indices in self._shown.items() if indices & used)

    def call(self, method: str, *arguments: Any) -> Any:
        result = getattr(self.model, method)(*arguments, Step(dict(self.signature.inputs), self.reads))
        if refusal := active().refusal:  # the model's own `except` caught it, and went another way
            raise refusal
        return result

    def returned(self, method: str, *arguments: Any) -> Returned:
        return Returned(self.call(method, *arguments))


def _max_dt(model: Any) -> float | None:
    max_dt = model.max_dt
    if max_dt is not None and not (isinstance(max_dt, numbers.Real) and float(max_dt) > 0):
        raise ModelError(f"max_dt is {max_dt!r}. It must be a positive number, or None for no substeps.")
    return None if max_dt is None else float(max_dt)


def _stand_in(model: Any, traced: list[str]) -> Any:
    copy = attributes.stand_in(model)
    for name, source in derived_from(model, traced).items():
        attributes.show(copy, {name: messages.Refused(messages.DERIVED.format(name=name, source=source))})
    return copy


def write(draft: Draft, values: list[Symbol], start: int = 0) -> None:
    draft.writes.update({position: narrow(value).index for position, value in enumerate(values, start)})
