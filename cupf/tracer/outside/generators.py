"""Finds a draw that is not from `step.rng`, by watching the generators while the methods run.

Tracing twice shows most such draws, but misses one that is mostly the same, such as a rare event.
"""

import contextlib
import ctypes
import gc
import os
import pickle
import random
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

import numpy as np

from cupf.tracer.outside.contents import GENERATORS
from cupf.tracer.outside.reach import HOOKS, Reach

Draw = tuple[str, tuple[str, int]]  # the method's title, and the file and line

_GLOBAL = (np.random.random.__self__, random.random.__self__)  # type: ignore[attr-defined]
_SEEDING = {
    "default_rng", "Generator", "RandomState", "Random", "SystemRandom", "secrets", "urandom", "rvs", "sample",
    "resample",
}  # fmt: skip
_SAMPLING = ("rvs", "sample", "resample", "random")
_RUNS, _ENOUGH = 24, 10  # a RandomState moves for only every other normal
_TWISTER_BYTES = 625 * 4


def may_seed(reach: Reach) -> bool:
    """Whether the code could make a generator of its own. Observing it is slow, so other code is spared."""
    modules = {part for module in reach.libraries for part in module.split(".")}
    return not (_SEEDING.isdisjoint(reach.names) and modules.isdisjoint(("random", "secrets")))


def _state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return None if isinstance(generator, random.SystemRandom) else generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return pickle.dumps(generator.get_state(legacy=False))
    return pickle.dumps(getattr(generator, "bit_generator", generator).state)


def _restore(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(pickle.loads(state))
    else:
        getattr(generator, "bit_generator", generator).state = pickle.loads(state)


def _position(generator: Any) -> Any:
    """Of one of NumPy's. Asking a Mersenne Twister for its state would let other threads run, so its memory is read."""
    bits = getattr(generator, "_bit_generator", generator)
    if isinstance(bits, np.random.MT19937):
        return ctypes.string_at(bits.ctypes.state_address, _TWISTER_BYTES)
    return repr(bits.state)


class Generators:
    """The global ones and these, with the states that they have now."""

    def __init__(self, held: Iterable[Any] = ()) -> None:
        self._before = [(each, _state(each)) for each in _with_global(held)]

    def moved(self) -> list[tuple[Any, Any]]:
        return [(each, state) for each, state in self._before if _state(each) != state]

    def put_back(self) -> None:
        """Only after a model has drawn, since another thread that drew meanwhile would get the same numbers again."""
        for each, state in self.moved():
            _restore(each, state)


@contextlib.contextmanager
def generators_kept(model: Any, *methods: str) -> Iterator[None]:
    """Round a call of those methods that the user did not ask for."""
    generators = Generators()
    try:
        yield
    finally:
        if generators.moved() and (may_seed(reach := Reach(model, {}, methods)) or "random" in reach.names):
            generators.put_back()


def _with_global(held: Iterable[Any]) -> list[Any]:
    return [*_GLOBAL, *(each for each in held if isinstance(each, GENERATORS))]


def own_draw(observe: Callable[[], dict[int, Draw]]) -> Draw | None:
    """Another thread may draw at any moment, but only the model's own draw comes at the same moment of many runs."""
    counts: Counter[int] = Counter()
    for run in range(_RUNS):
        draws = observe()
        counts.update(draws.keys())
        if repeated := [moment for moment in draws if counts[moment] == _ENOUGH]:
            return draws[min(repeated)]
        if run and not counts:
            break
    return None


class Observer:
    """Follows one thread through the user's lines. A library's own use of random numbers, as in `logm`, is no draw."""

    def __init__(self, held: Iterable[Any], reach: Reach, title: Callable[[], str]) -> None:
        self.generators, self.reach, self.title = _with_global(held), reach, title
        # NumPy's methods raise no event, so their draws show only in the state.
        self.silent = [each for each in self.generators if not isinstance(each, random.Random)]
        self.moment = 0  # counts the user's lines as they are run
        self.draws: dict[int, Draw] = {}
        self.legacy: list[tuple[int, Draw, Any]] = []
        self.since: tuple[Draw, list[Any]] | None = None

    def draws_in(self, call: Callable[[], Any]) -> dict[int, Draw]:
        tracer, profiler = sys.gettrace(), sys.getprofile()
        sys.settrace(lambda frame, *_: self._on_event if self._is_own(frame) else None)
        sys.setprofile(self._on_event)
        try:
            call()
        finally:
            sys.setprofile(None)
            sys.settrace(tracer)
            profiler.enable() if hasattr(profiler, "enable") else sys.setprofile(profiler)  # type: ignore[union-attr]
        unseeded = {moment: draw for moment, draw, made in self.legacy if made._bit_generator.seed_seq is not None}
        return self.draws | unseeded

    def _is_own(self, frame: FrameType) -> bool:
        return self.reach.is_own(frame.f_globals.get("__name__", ""), frame.f_code.co_filename)

    def _asker(self, frame: FrameType | None) -> FrameType | None:
        """The user's frame, if this is it or is drawing for it."""
        called = None
        while frame is not None and not self._is_own(frame):
            if frame.f_globals.get("__name__", "").startswith("cupf."):
                return None
            called, frame = frame, frame.f_back
        if called is None or called.f_code.co_name in _SAMPLING:
            return frame
        return frame if called.f_globals.get("__name__") in ("random", "secrets") else None

    def _on_event(self, frame: FrameType, event: str, function: Any) -> Any:
        if self.since and self.since[1] != list(map(_position, self.silent)):
            self.draws[self.moment] = self.since[0]
        self.since = None
        self.moment += event == "line"
        # After a return the caller runs. Within a built-in function, such as `sleep`, only other threads can draw.
        if asker := self._asker(frame.f_back if event == "return" else frame):
            draw = self.title(), (asker.f_code.co_filename, asker.f_lineno)
            if event == "c_call" and function is os.urandom:
                self._on_entropy(draw)
            elif self._is_draw(frame, event, function):
                self.draws[self.moment] = draw
            if event != "c_call":
                self.since = draw, list(map(_position, self.silent))
        return self._on_event

    def _is_draw(self, frame: FrameType, event: str, function: Any) -> bool:
        if event == "c_call":
            return any(getattr(function, "__self__", None) is each for each in self.generators)
        if event != "call" or self._is_own(frame):
            return False
        if frame.f_code is random.Random.seed.__code__ and frame.f_locals["a"] is None:
            return True
        # In a method itself, `rvs` is meant as a draw even with a seed. Elsewhere that makes a fixed number.
        if frame.f_code.co_name == "rvs" and frame.f_back and frame.f_back.f_code.co_name in HOOKS:
            return True
        return any(frame.f_locals.get("self") is each for each in self.generators)

    def _on_entropy(self, draw: Draw) -> None:
        """A generator is being seeded by the system. A RandomState does that even if it then takes a given seed."""
        unfinished = [
            each for each in gc.get_objects() if type(each) is np.random.RandomState and each._bit_generator is None
        ]
        self.legacy += [(self.moment, draw, each) for each in unfinished]
        if not unfinished:
            self.draws[self.moment] = draw
