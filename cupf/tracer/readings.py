"""The ways in which `log_density` may read a row of y: as a dict or a vector, and one value as a number or a vector."""

import numbers
from collections.abc import Iterator
from typing import Any

from cupf.errors import ModelError
from cupf.layout import Layout
from cupf.tracer.recorder import Recorder
from cupf.tracer.returned import MAX_OBSERVED, as_vector, shaped
from cupf.tracer.step import observed


def readings(recorder: Recorder, given: Layout) -> list[Layout]:
    """In the order in which to try them."""
    layouts = [given] if given.names is None or given.size > MAX_OBSERVED else _dict_or_vector(recorder, given)
    return list(dict.fromkeys(each for layout in layouts for each in (layout, _other_column(layout))))


def _other_column(layout: Layout) -> Layout:
    """A column is the same as a series of numbers."""
    return Layout(tuple({(): (1,), (1,): ()}.get(shape, shape) for shape in layout.shapes), layout.names)


def _dict_or_vector(recorder: Recorder, given: Layout) -> list[Layout]:
    """Code for a vector may run on a dict and never read it: `a, b = y` takes the keys, and `y == 0` is False."""
    assert given.names is not None
    vector = as_vector(given)
    with recorder.stage("observation"):
        y = _Watched(shaped(given, observed(given)))
        try:
            with recorder.blaming("log_density"):
                recorder.call("log_density", y, recorder.x())
        except ModelError:
            y._asked = True  # it is tried as a dict again, for the error
    if not y._asked:
        return [vector]
    by_name = all(y._loops) if y._loops else given.names != tuple(range(len(given.names)))
    return [given, vector] if by_name else [vector, given]


class _Watched(dict):
    """Notes whether it is asked anything as a dict, and for each loop over it, whether a key was then looked up."""

    def __init__(self, values: dict) -> None:
        super().__init__(values)
        self._asked = False
        self._loops: list[bool] = []

    def __iter__(self) -> Iterator[Any]:
        self._loops.append(False)
        return iter([_marked(key, len(self._loops) - 1) for key in super().__iter__()])

    def __getitem__(self, key: Any) -> Any:
        self._asked = True
        if hasattr(key, "loop"):
            self._loops[key.loop] = True
        return super().__getitem__(key)

    def __contains__(self, key: Any) -> bool:
        self._asked = True
        return super().__contains__(key)

    def __getattribute__(self, name: str) -> Any:
        if not name.startswith("_") and hasattr(dict, name):
            self._asked = True
        return super().__getattribute__(name)

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


def _marked(key: Any, loop: int) -> Any:
    """An equal key that knows which loop gave it."""
    kinds = ((numbers.Integral, int), (numbers.Real, float), (str, str), (tuple, tuple))
    base = next((base for kind, base in kinds if isinstance(key, kind)), None)
    return key if base is None else type("Key", (base,), {"loop": loop})(key)
