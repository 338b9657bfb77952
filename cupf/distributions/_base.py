"""What the tracer asks of a distribution."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from cupf.distributions._algebra import checked, to_double, to_real, total, without_zero_loading
from cupf.errors import ModelError
from cupf.ir.graph import Tables
from cupf.layout import Shape
from cupf.symbolic.context import ACTIVE, Trace, recording, users_line
from cupf.symbolic.symbols import Symbol, lift, literal, operate, symbols_of
from cupf.symbolic.ufuncs import where


class Distribution:
    """Of a number or a vector.

    The tracer calls `_shape`, `_draw`, `_log_terms` and `_scales`, which a family defines and a user never sees.
    Values go in and out of them as flat lists of Symbols.
    """

    def __post_init__(self) -> None:
        """Its draw and its density are recorded after the method returns, but an error should show this line."""
        if (trace := ACTIVE.get()) is not None:
            trace.made_at[id(self)] = users_line()

    def log_density(self, value: Any) -> Any:
        """The logarithm of the density at `value`, added up over its components.

        In a model's `log_density`, missing components of `y` drop out. Outside a model it takes plain numbers.
        """
        if ACTIVE.get() is None:
            with recording(Trace(Tables())):
                return self.log_density(value).known
        values, shape = symbols_of(value), self._shape()
        if values.shape != shape and not values.size == math.prod(shape) == 1:
            raise ModelError(
                f"This {type(self).__name__} has shape {shape}, but the value has shape {values.shape}. "
                "They never broadcast: give the distribution a vector as an argument."
            )
        return total(self._log_terms(list(values.flat)))

    def _shape(self) -> Shape:
        """That of one value."""
        raise NotImplementedError

    def _draw(self) -> list[Symbol]:
        """One value, made of the draws in `_draws`."""
        raise NotImplementedError

    def _log_terms(self, values: list[Symbol]) -> list[Symbol]:
        """Terms that add up to the log-density. They stay apart so that those which particles share are hoisted."""
        raise NotImplementedError

    def _scales(self) -> list[Symbol]:
        """If any of these is 0, there is no density."""
        return []


def is_present(value: Symbol) -> Symbol:
    """Only the observation itself can be missing: any other NaN is a fault, and must show."""
    observed = value.node.op == "step_input" and value.node.detail.kind == "y"
    return ~operate("isnan", value) if observed else lift(True)


class Independent(Distribution):
    """A dataclass whose fields broadcast, with one independent component for each element.

    The static methods take one component's arguments, in the order of the fields.
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]
    _sample: ClassVar[Callable[..., Symbol]]
    _terms: ClassVar[Callable[..., list[Symbol]]]  # takes the value first; need only hold inside the support
    _domain: ClassVar[Callable[..., list[Symbol]]] = staticmethod(lambda *arguments: [])
    _outside: ClassVar[Callable[..., Any]] = staticmethod(lambda value, *arguments: False)
    _needs_double: ClassVar[bool] = False  # whether the terms are large and cancel, and so need float64

    def _arguments(self) -> list[np.ndarray]:
        arrays = {name: symbols_of(getattr(self, name)) for name in self.__dataclass_fields__}
        try:
            return list(np.broadcast_arrays(*arrays.values()))
        except ValueError:
            shapes = " and ".join(f"{name} {array.shape}" for name, array in arrays.items())
            raise ModelError(f"The shapes of {type(self).__name__}'s arguments do not broadcast: {shapes}.") from None

    def _components(self) -> list[tuple[Any, ...]]:
        return list(zip(*(map(to_real, array.flat) for array in self._arguments()), strict=True))

    def _shape(self) -> Shape:
        return self._arguments()[0].shape

    def _draw(self) -> list[Symbol]:
        return [type(self)._sample(*arguments) for arguments in self._components()]

    def _log_terms(self, values: list[Symbol]) -> list[Symbol]:
        result = []
        for value, arguments in zip(values, self._components(), strict=True):
            terms = self._component_terms(to_real(value), tuple(map(without_zero_loading, arguments)))
            for hoisted in (True, False):
                result.append(where(is_present(value), total(term for term in terms if term.hoisted == hoisted), 0))
        return result

    def _component_terms(self, value: Symbol, arguments: tuple[Any, ...]) -> list[Symbol]:
        family = type(self)
        if self._needs_double:
            terms = [to_real(total(family._terms(to_double(value), *map(to_double, arguments))))]
        else:
            terms = family._terms(value, *arguments)
        outside = lift(family._outside(value, *arguments))
        if not outside.is_literal(0):
            terms = [where(outside, literal(-math.inf), total(terms))]
        return [*terms, checked(0, *family._domain(*arguments))]
