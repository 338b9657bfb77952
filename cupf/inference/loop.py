"""Runs a fit's iterations in rounds, so that Ctrl-C loses only the round under way and the fit can be resumed."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, Self, TypeVar

import numpy as np

from cupf.progress import progress_bar
from cupf.results.tables import Summary

MAX_ITERATIONS = 10**9
_ROUND_SECONDS, _SHARED_ROUND_SECONDS = 0.2, 3.0  # a worker traces the model anew in each round


class _State(Protocol):
    @property
    def done(self) -> int: ...


State = TypeVar("State", bound=_State)


def run_rounds(
    state: State, total: int, advance: Callable[[State, int], State], executor: Any, progress: bool | None
) -> tuple[State, bool]:
    """The state after `total` iterations, and whether Ctrl-C stopped it sooner.

    `advance(state, stop)` makes a new state, no further than `stop`. Where rounds end must not change its result.
    """
    length, aim = 1, _ROUND_SECONDS if executor is None else _SHARED_ROUND_SECONDS
    try:
        with progress_bar(total - state.done, progress, "iteration") as bar:
            while state.done < total:
                began, before = time.perf_counter(), state.done
                state = advance(state, min(before + length, total))
                bar.update(state.done - before)
                pace = (state.done - before) / max(time.perf_counter() - began, 1e-6)
                length = max(min(int(aim * pace), 2 * length), 1)
    except KeyboardInterrupt:
        if not state.done:
            raise
        return state, True
    return state, False


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """What the result of every method has."""

    interrupted: bool
    times: np.ndarray
    index: Any  # the pandas index of y, if it had one
    seed: int
    device: str
    _resume: Callable[..., Any]

    def resume(self, n: int, *, executor: Any = None, progress: bool | None = None) -> Self:
        """A fit with `n` more draws or iterations, after any warm-up: the same as if it had never stopped."""
        return self._resume(n, executor, progress)

    def summary(self) -> Summary:
        raise NotImplementedError

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_(repr(self))
