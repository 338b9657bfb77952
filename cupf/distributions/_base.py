"""What the tracer asks of a distribution."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from cupf.distributions._algebra import checked, to_double, to_real, total, without_zero_loading
from cupf.errors import ModelError
from cupf.ir import arrays
from cupf.ir.graph import REAL, Graph, Tables
from cupf.ir.interpreter import value_of
from cupf.layout import Shape
from cupf.symbolic.arrays import array_of, elements_of, symbols_of
from cupf.symbolic.context import ACTIVE, Trace, recording, users_line
from cupf.symbolic.symbols import Symbol, lift, literal, operate
from cupf.symbolic.ufuncs import where
from cupf.symbolic.wide import fold, goes_wide, pack, packed


class Distribution:
    """Of a number or an array.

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
            with recording(Trace(Tables())) as trace:
                return float(value_of(trace, self.log_density(value).index))
        values, shape = symbols_of(value), self._shape()
        if values.shape != shape and not values.size == math.prod(shape) == 1:
            raise ModelError(
                f"This {type(self).__name__} has shape {shape}, but the value has shape {values.shape}. "
                "They never broadcast: give the distribution an array as an argument."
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
    graph, node = value.graph, value.node
    if _is_observed(graph, value.index):
        return ~operate("isnan", value)
    args = [Symbol(graph, arg) for arg in node.args]
    if value.index in graph.selections:
        return where(args[0], *map(is_present, args[1:]))
    moved = args if node.op in arrays.MOVES else args[:1] if node.op == "take" else []
    present = list(map(is_present, moved))
    if all(each.is_literal(1) for each in present):
        return lift(True)
    # The answers are moved as the values were. An index that is none gives NaN, which counts as present.
    answers = [arrays.fill(graph, to_real(each).index, arg.node.size) for each, arg in zip(present, moved, strict=True)]
    index = graph.combine(node.op, (*answers, *node.args[len(moved) :]), REAL, node.detail, node.size)
    return Symbol(graph, index) != 0


def _is_observed(graph: Graph, index: int) -> bool:
    node = graph.nodes[index]
    if node.op in arrays.MOVES:
        return all(_is_observed(graph, arg) for arg in node.args)
    return node.op == "step_input" and node.detail.kind == "y"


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
        given = {name: symbols_of(getattr(self, name)) for name in self.__dataclass_fields__}
        try:
            return list(np.broadcast_arrays(*given.values()))
        except ValueError:
            shapes = " and ".join(f"{name} {array.shape}" for name, array in given.items())
            raise ModelError(f"The shapes of {type(self).__name__}'s arguments do not broadcast: {shapes}.") from None

    def _components(self) -> list[tuple[Any, ...]]:
        """The arguments of each. Those of a wide distribution are packed, and count as one."""
        given = self._arguments()
        if goes_wide(given[0].shape, given):
            return [tuple(to_real(pack(array)) for array in given)]
        return list(zip(*(map(to_real, array.flat) for array in given), strict=True))

    def _shape(self) -> Shape:
        return self._arguments()[0].shape

    def _draw(self) -> list[Symbol]:
        given = self._arguments()
        if goes_wide(given[0].shape, given):
            with packed(given[0].shape, given) as arguments:
                return elements_of(type(self)._sample(*map(to_real, arguments)), given[0].size)
        return [type(self)._sample(*arguments) for arguments in self._components()]

    def _log_terms(self, values: list[Symbol]) -> list[Symbol]:
        given = self._arguments()
        given.insert(0, array_of(values, given[0].shape))
        if goes_wide(given[0].shape, given):
            return [fold("add", term, 1, len(values)) for term in self._present_terms(*map(pack, given))]
        return [
            term for each in zip(*(array.flat for array in given), strict=True) for term in self._present_terms(*each)
        ]

    def _present_terms(self, value: Symbol, *arguments: Symbol) -> list[Symbol]:
        """A component's hoisted terms, and its others. Both are 0 if it is missing."""
        terms = self._component_terms(to_real(value), tuple(without_zero_loading(to_real(each)) for each in arguments))
        parts = (total(term for term in terms if term.hoisted == hoisted) for hoisted in (True, False))
        return [where(is_present(value), part, 0) for part in parts]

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
