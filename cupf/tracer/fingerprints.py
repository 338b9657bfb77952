"""Tells whether a model's attributes have changed, whatever they hold."""

import hashlib
import pickle
import types
from typing import Any

from cupf.symbolic.messages import Refused
from cupf.symbolic.sequences import SEQUENCES
from cupf.symbolic.symbols import Symbol
from cupf.tracer.attributes import held_by


def fingerprints(model: Any) -> dict[str, bytes | None]:
    """Of each attribute. None for one that cannot be read, such as a lock or an open file."""
    return {name: _Digest(model).of(value) for name, value in held_by(model).items()}


class _Digest(pickle.Pickler):
    def __init__(self, model: Any) -> None:
        self.model, self.hash = model, hashlib.sha256()
        super().__init__(types.SimpleNamespace(write=self.hash.update), protocol=5)

    def of(self, value: Any) -> bytes | None:
        try:
            self.dump(value)
        except Exception:
            return None
        return self.hash.digest()

    def persistent_id(self, part: Any) -> Any:
        """A function counts by what it has captured."""
        if isinstance(part, types.FunctionType):
            cells = [cell.cell_contents for cell in part.__closure__ or ()]
            # A copy of the model shares its functions, so one that captured `self` goes on reading the original.
            names = part.__code__.co_names if any(cell is self.model for cell in cells) else ()
            return [cells, part.__defaults__, [getattr(self.model, name, None) for name in names]]
        if type(part) in SEQUENCES.values():
            return list(part)
        return 0 if part is self.model or isinstance(part, type | types.ModuleType | Symbol | Refused) else None
