"""What a model's methods compute with while they are traced: a Symbol for a number, a Traced array of them.

NumPy itself does the shapes, slices and broadcasting. The other modules of this package fill HANDLERS.
"""

import gc
import itertools
import math
import numbers
import operator
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import numpy as np

from cupf.errors import ModelError
from cupf.ir import arrays
from cupf.ir.graph import BOOLEAN, PARTICLE, REAL, Node
from cupf.symbolic import messages
from cupf.symbolic.context import MAX_OPERATIONS, Trace, active, refuse

HANDLERS: dict[Any, Callable[..., Any]] = {}
# NumPy's kinds of dtype, in the order of promotion. All are held as floats, but an array casts what is put into it.
BOOL, INT, FLOAT = range(3)
RANKS = {"b": BOOL, "i": INT, "u": INT, "f": FLOAT}
_PLAIN = {bool, int, float, np.bool_, np.int64, np.float32, np.float64}


def _method(function: Any) -> Any:
    return lambda *args, **kwargs: call(function, *args, **kwargs)


def call(function: Any, *args: Any, out: Any = None, **kwargs: Any) -> Any:
    """One of NumPy's functions, on traced values."""
    result = HANDLERS[function](*args, **kwargs)
    return result if out is None else np.positive(result, out=out)


class _Dispatching:
    """Hands NumPy's calls to HANDLERS."""

    __slots__ = ()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return HANDLERS[np.ufunc](ufunc, method, *inputs, **options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function not in HANDLERS:
            refuse(messages.UNSUPPORTED.format(name=f"{function.__module__}.{function.__name__}"))
        return call(function, *args, **kwargs)

    def __bool__(self) -> NoReturn:
        refuse(messages.BRANCH)

    def __float__(self) -> NoReturn:
        refuse(messages.FLOAT)

    def __int__(self) -> NoReturn:
        refuse(messages.INTEGER)

    astype, mean = _method("astype"), _method(np.mean)
    dot, round, take = _method(np.dot), _method(np.round), _method(np.take)
    argmax, argmin, var, std = _method(np.argmax), _method(np.argmin), _method(np.var), _method(np.std)


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        return HANDLERS[name](*(operands[::-1] if reflected else operands))

    return method


class Symbol(_Dispatching):
    """One number or boolean that is not known while tracing. Out of the model's sight, it may be a whole wide node."""

    __slots__ = ("graph", "index", "rank", "source")  # a wide array has one for each value
    shape, ndim, size, dtype = (), 0, 1, np.dtype(object)
    position = 0  # in the node `source`

    def __init__(self, graph: Trace, index: int, rank: int | None = None) -> None:
        self.graph = graph
        self.index = self.source = index
        # BOOL, INT or FLOAT: what it would be in NumPy.
        self.rank = (BOOL if graph.nodes[index].kind == BOOLEAN else FLOAT) if rank is None else rank

    def ranked(self, rank: int) -> "Symbol":
        return self if rank == self.rank else Symbol(self.graph, self.index, rank)

    @property
    def node(self) -> Node:
        return self.graph.nodes[self.index]

    @property
    def kind(self) -> str:
        return self.graph.nodes[self.source].kind

    @property
    def hoisted(self) -> bool:
        return self.node.level != PARTICLE

    @property
    def known(self) -> float | None:
        return self.graph.value(self.index)

    def is_literal(self, value: float) -> bool:
        return self.graph.is_literal(self.index, value)

    def __repr__(self) -> str:
        return "<traced value>"

    def __format__(self, _: str) -> str:
        return repr(self)

    def __deepcopy__(self, _: Any = None) -> "Symbol":
        return self

    __copy__ = __deepcopy__

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """So that isinstance and np.isscalar answer as they would for one particle."""
        return float

    def __index__(self) -> NoReturn:
        raise ModelError(messages.INTEGER)

    def __hash__(self) -> NoReturn:
        raise ModelError(messages.INTEGER)

    def __round__(self, decimals: int | None = None) -> Any:
        return self.round(decimals or 0)

    def __getattr__(self, name: str) -> Any:
        """np.exp of a plain array of objects calls each one's `exp`; and a NumPy scalar has an array's methods."""
        if name in HANDLERS:
            return lambda *others: HANDLERS[name](self, *others)
        if name.startswith("_") or not hasattr(np.float64, name):
            raise AttributeError(f"a traced number has no attribute {name!r}")
        found = getattr(traced(self), name)
        return (lambda *args, **kwargs: wrap(found(*args, **kwargs))) if callable(found) else wrap(found)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", True)
    __divmod__, __rdivmod__ = _operator("divmod"), _operator("divmod", True)
    __pow__, __rpow__ = _operator("power"), _operator("power", True)
    __and__ = __rand__ = _operator("bitwise_and")
    __or__ = __ror__ = _operator("bitwise_or")
    __xor__ = __rxor__ = _operator("bitwise_xor")
    __lt__, __gt__ = _operator("less"), _operator("greater")
    __le__, __ge__ = _operator("less_equal"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")
    __neg__, __pos__ = _operator("negative"), _operator("positive")
    __abs__, __invert__ = _operator("absolute"), _operator("invert")


class Element(Symbol):
    """One value of a wide node. It gets a node of its own only if it is used alone."""

    __slots__ = ("position",)

    def __init__(self, graph: Trace, source: int, position: int, rank: int) -> None:
        self.graph, self.source = graph, source
        self.position, self.rank = position, rank

    def ranked(self, rank: int) -> Symbol:
        return self if rank == self.rank else Element(self.graph, self.source, self.position, rank)

    @property
    def index(self) -> int:  # type: ignore[override]
        return arrays.element(self.graph, self.source, self.position, self.rank < FLOAT)


def elements_of(whole: Symbol, size: int) -> list[Symbol]:
    """Those of a wide node; or a number, that many times."""
    if whole.node.size == 1:
        return [whole] * size
    graph, source, rank = map(itertools.repeat, (whole.graph, whole.index, whole.rank))
    collects = gc.isenabled()
    gc.disable()  # Elements form no cycles, and looking for some would take most of the time
    try:
        return list(map(Element, graph, source, range(size), rank))  # type: ignore[arg-type]
    finally:
        if collects:
            gc.enable()


class Traced(_Dispatching, np.ndarray):  # type: ignore[misc]
    """An array of Symbols."""

    highest: list[int]  # the rank that it was made with, in a list which its views and copies share

    def __array_finalize__(self, source: Any) -> None:
        self.highest = getattr(source, "highest", None) or [FLOAT]

    def checked(self) -> "Traced":
        """What is assigned through `.flat` or `np.asarray` is not cast, so it must not have needed to be."""
        if self.highest[0] < FLOAT and self.size and rank_of(self.flat) > self.highest[0]:
            refuse(messages.UNCAST)
        return self

    def __getitem__(self, key: Any) -> Any:
        self.checked()
        if type(key) not in (int, slice):
            if is_traced(key):
                return HANDLERS[operator.getitem](self, key)
            require_size(*np.shape(np.empty(self.shape, [])[key]))  # elements of no bytes
        return super().__getitem__(key)

    def __setitem__(self, key: Any, value: Any) -> None:
        HANDLERS[operator.setitem](self, key, value)

    def fill(self, value: Any) -> None:
        self[...] = lift(value)

    def conjugate(self) -> "Traced":
        return self

    conj, put, repeat = conjugate, _method("put"), _method(np.repeat)

    def __repr__(self) -> str:
        return f"<traced array of shape {self.shape}>"

    __str__ = __repr__


def is_traced(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(is_traced, value))
    return isinstance(value, Symbol) or (isinstance(value, np.ndarray) and value.dtype == object)


def lift(value: Any) -> Symbol:
    """A number as a Symbol of the stage that is being traced."""
    graph = active()
    if isinstance(value, Symbol):
        if value.graph is not graph:
            raise ModelError(messages.STALE)
        graph.used.add(value.source)
        return value
    if isinstance(value, np.ndarray) and value.ndim == 0:
        return lift(value.item())
    if not isinstance(value, numbers.Real | np.bool_):
        raise ModelError(messages.not_a_number(value))
    return Symbol(graph, graph.number(value), INT if type(value) is int or isinstance(value, np.integer) else None)


def literal(value: float) -> Symbol:
    """A number that is written into the source, since no attribute can change it."""
    return Symbol(active(), active().literal(value))


def leaf(op: str, level: int, detail: Any, size: int = 1) -> Symbol:
    return Symbol(active(), active().add(Node(op, (), level, REAL, detail, size)))


def of_numbers(array: np.ndarray) -> Symbol:
    """One Symbol for a whole array of plain numbers."""
    return Symbol(active(), arrays.numbers(active(), array), RANKS[array.dtype.kind])


def operate(op: str, *operands: Any) -> Symbol:
    """A row of the table of operations, on numbers."""
    graph = active()
    return Symbol(graph, graph.apply(op, *[lift(operand).index for operand in operands]))


def convert(value: Any, kind: str) -> Symbol:
    return Symbol(active(), active().convert(lift(value).index, kind))


def symbols_of(value: Any) -> np.ndarray:
    """Anything array-like as a new, plain array of Symbols."""
    if isinstance(value, Symbol | float | int):
        return np.array(lift(value), object)
    # This comes before a Symbol is made for each element.
    require_size(len(value) if isinstance(value, range) else size_of(value))
    if isinstance(value, np.ma.MaskedArray):
        value = np.ma.filled(value.astype(float), np.nan)
    if isinstance(value, np.ndarray) and value.dtype.kind in RANKS and arrays.is_wide(*value.shape):
        array = np.empty_like(np.asarray(value), object)
        array[...] = array_of(elements_of(of_numbers(np.asarray(value)), value.size), value.shape)
        return array
    array = np.array(value.checked() if type(value) is Traced else value, object)
    require_size(array.size)
    values = array.ravel().tolist()
    symbols = _lifted_together(values) if arrays.is_wide(*array.shape) else list(map(lift, values))
    array[...] = array_of(promoted(symbols), array.shape)
    return array


def _lifted_together(values: list[Any]) -> list[Symbol]:
    """Many plain numbers share one node."""
    types, graph = set(map(type, values)), active()
    if types <= {Symbol, Element} and set(map(operator.attrgetter("graph"), values)) == {graph}:
        graph.used.update(map(operator.attrgetter("source"), values))
        return values
    plain = [k for k, value in enumerate(values) if type(value) in _PLAIN]
    if len(plain) >= arrays.WIDE and (numbers := np.array([values[k] for k in plain])).dtype != object:
        for k, symbol in zip(plain, elements_of(of_numbers(numbers), len(plain)), strict=True):
            values[k] = symbol
    return list(map(lift, values))


def numbers_or_symbols(value: Any) -> np.ndarray:
    """As `symbols_of`, but a wide array of plain numbers stays plain, so it may be of any size."""
    plain = isinstance(value, np.ndarray) and value.dtype.kind in RANKS and not isinstance(value, np.ma.MaskedArray)
    return np.asarray(value) if plain and arrays.is_wide(*value.shape) else symbols_of(value)


def size_of(parts: Any) -> int:
    """How many numbers there are in an array, or in lists of arrays."""
    if isinstance(parts, list | tuple):
        return sum(map(size_of, parts))
    return math.prod(parts.shape) if hasattr(parts, "__array__") and hasattr(parts, "shape") else 1


def require_size(*shape: int) -> None:
    """Refuses an array that no method could fill, before it takes memory."""
    if (size := math.prod(map(int, shape))) > MAX_OPERATIONS:
        raise ModelError(messages.TOO_LARGE.format(size=size, limit=MAX_OPERATIONS))


def rank_of(symbols: Iterable[Any]) -> int:
    """That of an array of these."""
    rank = -1
    for symbol in symbols:
        if (rank := max(rank, (symbol if isinstance(symbol, Symbol) else lift(symbol)).rank)) == FLOAT:
            break
    return FLOAT if rank < 0 else rank


def promoted(symbols: list[Symbol]) -> list[Symbol]:
    ranks = set(map(operator.attrgetter("rank"), symbols))
    return symbols if len(ranks) < 2 else [symbol.ranked(max(ranks)) for symbol in symbols]


def array_of(symbols: list[Symbol], shape: tuple[int, ...]) -> Traced:
    return np.fromiter(symbols, object, len(symbols)).reshape(shape).view(Traced)


def typed(symbols: np.ndarray) -> Traced:
    """A view that knows its rank."""
    array = symbols.view(Traced)
    if array.highest[0] != (rank := rank_of(array.flat)):
        array.highest = [rank]
    return array


def traced(value: Any) -> Traced:
    return typed(symbols_of(value))


def wrap(result: Any) -> Any:
    """What NumPy made of arrays of Symbols, as a model should see it. A view stays a view."""
    if isinstance(result, list | tuple):
        return type(result)(map(wrap, result))
    if not isinstance(result, np.ndarray) or result.dtype != object:
        return result
    if result.ndim == 0:
        return lift(result.item())
    require_size(result.size)
    ranks = {element.rank if isinstance(element, Symbol) else None for element in result.flat}
    if None in ranks or len(ranks) > 1:
        if not result.flags.writeable:
            return traced(result)
        result.view(np.ndarray)[...] = symbols_of(result)
    return typed(result)
