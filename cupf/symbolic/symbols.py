"""What a model's methods compute with while they are traced: a Symbol for a number, a Traced array of them.

NumPy itself does the shapes, slices and broadcasting. The other modules of this package fill HANDLERS.
"""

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
        return HANDLERS[getattr](self, name)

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


def operate(op: str, *operands: Any) -> Symbol:
    """A row of the table of operations, on numbers."""
    graph = active()
    return Symbol(graph, graph.apply(op, *[lift(operand).index for operand in operands]))


def convert(value: Any, kind: str) -> Symbol:
    return Symbol(active(), active().convert(lift(value).index, kind))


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
