"""NumPy's dtypes on traced values. All are held in the filter's dtype, so a cast changes only the number."""

from typing import Any

import numpy as np

from cupf.errors import ModelError
from cupf.ir.graph import BOOLEAN, REAL
from cupf.symbolic import messages
from cupf.symbolic.arrays import array_of, symbols_of
from cupf.symbolic.context import refuse
from cupf.symbolic.symbols import BOOL, FLOAT, HANDLERS, INT, RANKS, Symbol, Traced, convert, operate, rank_of
from cupf.symbolic.wide import each

DTYPES = {BOOL: bool, INT: int, FLOAT: float}


def cast(value: Symbol, rank: int) -> Symbol:
    if rank == INT and value.rank == FLOAT:
        return operate("trunc", value).ranked(INT)
    return convert(value, BOOLEAN if rank == BOOL else REAL).ranked(rank)


def astype(a: Any, dtype: Any, order: str = "K", casting: str = "unsafe", subok: bool = True, copy: bool = True) -> Any:
    dtype, old = np.dtype(dtype), rank_of(symbols_of(a).flat)
    rank = FLOAT if dtype.kind == "O" else RANKS.get(dtype.kind)
    if rank is None or dtype == np.float16:
        refuse(messages.KEYWORD.format(name="A cast", keyword=f"dtype={dtype}"))
    if rank < old and casting != "unsafe":
        raise ModelError(f"{DTYPES[old].__name__} cannot be cast to {dtype} with casting={casting!r}. Use .astype.")
    if not copy and isinstance(a, Traced) and dtype == DTYPES[old]:
        return in_order(a, order)
    result = each(lambda value: cast(value, rank), a)
    if rank == INT and dtype.itemsize < 4:  # these wrap round
        least, count = int(np.iinfo(dtype).min), 256**dtype.itemsize
        result = (result - least) % count + least
    return in_order(result, order)


def in_order(a: Any, order: Any) -> Any:
    """Laid out in memory as `order` asks."""
    return np.asanyarray(a, order=order) if isinstance(a, np.ndarray) else a


def for_array(array: Traced, value: Any) -> np.ndarray:
    """The value as Symbols that the array can hold."""
    rank, values = rank_of(array.checked().flat), symbols_of(value)
    if rank_of(values.flat) > rank:
        return symbols_of(each(lambda x: cast(x, rank), values))
    return reranked(values, rank)


def reranked(values: np.ndarray, rank: int) -> np.ndarray:
    """The same Symbols, as NumPy would hold them in another dtype."""
    return array_of([value.ranked(rank) for value in values.flat], values.shape).view(np.ndarray)


def promote(array: np.ndarray, rank: int) -> None:
    """Lets an array of integers take the floats of `a += 0.5` whole. NumPy would refuse them."""
    if rank > rank_of(array.flat):
        array.view(Traced).highest[0] = FLOAT
        while isinstance(array.base, np.ndarray):
            array = array.base
        plain = array.view(np.ndarray)
        plain[...] = reranked(symbols_of(plain), rank)


HANDLERS["astype"] = astype
