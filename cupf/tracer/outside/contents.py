"""What a value holds: a checksum that tells whether it has changed, and the code and generators inside it."""

import contextlib
import copyreg
import functools
import gc
import io
import pickle
import random
import threading
import types
import zlib
from typing import Any, NamedTuple

import numpy as np

from cupf.symbolic.indexing.tables import SEQUENCES
from cupf.symbolic.symbols import Symbol
from cupf.tracer.errors import Refused

GENERATORS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)
_LOCKS = (type(threading.Lock()), type(threading.RLock()), threading.Condition, threading.Event, threading.Barrier)
_SHARED = (type, types.ModuleType, functools._lru_cache_wrapper, io.IOBase, *_LOCKS, *GENERATORS)
_CUPFS = ("cupf.filtering.", "cupf.inference.", "cupf.results.", "cupf.tracer.")
_CODE = (types.FrameType, types.CodeType, types.FunctionType)
PLAIN = {float, int, str, bool, type(None)}
_FOLD = 4093  # a prime, so that moving a table's rows or columns changes the sums


class Contents(NamedTuple):
    checksum: int
    shared: list[Any]  # what a copy shares with the value: code, generators, cupf's objects, what cannot be copied


def contents(value: Any, model: Any = None, *, arrays: bool = True, closures: bool = False) -> Contents:
    """`model` itself is left out. So are the numbers in arrays without `arrays`, and closures without `closures`."""
    if type(value) in PLAIN:
        return Contents(zlib.crc32(pickle.dumps(value)), [])
    reader = _Reader(model, arrays, closures)
    with contextlib.suppress(Exception):  # what cannot be pickled counts as far as it could be read
        reader.dump(value)
    return Contents(zlib.crc32(reader.file.getvalue()), list(reader.shared.values()))


def is_cupfs(value: Any) -> bool:
    """A filter, a fit or a result. Those hold models, and the globals of those, so they are never looked into."""
    return any(str(cls.__module__).startswith(_CUPFS) for cls in type(value).__mro__)


class _Reader(pickle.Pickler):
    def __init__(self, model: Any, arrays: bool, closures: bool) -> None:
        self.model, self.arrays, self.closures, self.file = model, arrays, closures, io.BytesIO()
        self.shared: dict[int, Any] = {}
        super().__init__(self.file, protocol=5)

    def reducer_override(self, part: Any) -> Any:
        """Pickle asks this of all but plain numbers, text and containers. What it writes is never loaded."""
        if part is slice:
            return NotImplemented
        if (summary := self._summary(part)) is None:
            try:
                reducer = copyreg.dispatch_table.get(type(part))
                summary = reducer(part) if reducer else part.__reduce_ex__(4)
            except Exception:  # an object may refuse in any way
                self.shared |= {} if hasattr(type(part), "__deepcopy__") else {id(part): part}
        return summary if isinstance(summary, tuple) else (slice, (summary,))

    def _summary(self, part: Any) -> Any:
        """None for what is read as pickle would read it."""
        kind, known = type(part), id(part) in self.shared
        if part is self.model or issubclass(kind, Symbol | Refused):
            return 0
        if kind is types.FunctionType:
            self.shared[id(part)] = part
            return [id(part.__code__), self._captured(part) if self.closures and not known else None]
        if kind is types.GeneratorType:
            self.shared[id(part)] = part
            return 0 if known else _progress(part)
        # A bare object is a sentinel, which is known by its identity alone.
        if kind is object or issubclass(kind, _SHARED) or (kind is np.memmap and part.mode == "r") or is_cupfs(part):
            self.shared[id(part)] = part
            return 0
        if issubclass(kind, np.ndarray) and not part.dtype.hasobject and not issubclass(kind, np.ma.MaskedArray):
            return f"{part.shape} {part.dtype.str} {_checksum(part) if self.arrays else 0}"
        return list(part) if kind in SEQUENCES.values() else None

    def _captured(self, function: Any) -> list[Any]:
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        # A copy of the model shares its functions, so one that captured `self` goes on reading the original.
        names = function.__code__.co_names if any(cell is self.model for cell in cells) else ()
        return [cells, function.__defaults__, [getattr(self.model, name, None) for name in names]]


def _progress(generator: Any) -> list[Any]:
    """How far a generator function has got: its place, its variables, and the iterators of its loops."""
    place = generator.gi_frame and generator.gi_frame.f_lasti
    return [place, [each for each in gc.get_referents(generator) if not issubclass(type(each), _CODE)]]


def _checksum(array: np.ndarray) -> int:
    """A large array is first added up in columns of words, which is quicker."""
    data = np.asarray(array).ravel("K").view(np.uint8)
    folded = data.size - data.size % (8 * _FOLD)
    if not folded:
        return zlib.crc32(data.data)
    sums = data[:folded].view(np.uint32).reshape(-1, 2 * _FOLD).sum(axis=0, dtype=np.uint64)
    return zlib.crc32(data[folded:].data, zlib.crc32(sums.data))
