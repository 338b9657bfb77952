"""Spells positions in a wide array as C, from the variables of the loops round them."""

import itertools
import math
from typing import NamedTuple

import numpy as np

_MOST_JUMPS = 4


class Index(NamedTuple):
    variables: tuple[str, ...]
    positions: np.ndarray  # with an axis for each variable, of length 1 if they do not depend on it

    def within(self, variable: str, count: int, start: np.ndarray, stride: int = 1) -> "Index":
        """That of an inner loop, which steps on from `start`."""
        return Index((*self.variables, variable), start[..., None] + stride * np.arange(count, dtype=np.int32))


NO_LOOP = Index((), np.zeros((), np.int32))


class Spelling:
    """Slices, rolls, transposes and broadcasts become arithmetic. Anything else is read from `table`."""

    def __init__(self) -> None:
        self.table = np.empty(0, np.int32)
        self._starts: dict[bytes, int] = {}

    def of(self, index: Index, start: int = 0) -> str:
        variables, positions = index
        first, axes = int(positions.flat[0]), range(positions.ndim)
        # How the position changes with each variable alone. Mostly those changes add up.
        lines = [positions[tuple(slice(None if other == axis else 1) for other in axes)] - first for axis in axes]
        if np.all(sum(lines, first) == positions):
            terms = list(itertools.chain(*map(self._terms, map(np.ravel, lines), variables)))
        else:
            flat = self.of(Index(variables, np.arange(positions.size).reshape(positions.shape)))
            terms = self._terms(positions.ravel() - first, f"({flat})")
        return " + ".join([str(start + first)] * bool(start + first or not terms) + terms)

    def _terms(self, values: np.ndarray, variable: str) -> list[str]:
        """Those that add up to `values[variable]`. The first value is 0."""
        if not values.any():
            return []
        steps = np.diff(values)
        step = int(np.partition(steps, len(steps) // 2)[len(steps) // 2])
        jumps = np.flatnonzero(steps != step)
        if len(jumps) <= _MOST_JUMPS:  # a slice or a roll
            terms = [f"({variable} > {at} ? {steps[at] - step} : 0)" for at in jumps]
            return [variable if step == 1 else f"{step} * {variable}"] * bool(step) + terms
        small = [period for period in range(2, math.isqrt(len(values)) + 1) if len(values) % period == 0]
        for period in (*small, *(len(values) // period for period in reversed(small))):
            rows = values.reshape(-1, period)  # a flattened matrix, if all rows step alike
            if (rows[1] - rows[1, 0] == rows[0]).all() and (rows - rows[:, :1] == rows[0]).all():
                outer = self._terms(rows[:, 0], f"({variable} / {period})")
                return outer + self._terms(rows[0], f"({variable} % {period})")
        return [self.listed(values, variable)]

    def listed(self, values: np.ndarray, variable: str) -> str:
        values = values.astype(np.int32)
        if (start := self._starts.setdefault(values.tobytes(), len(self.table))) == len(self.table):
            self.table = np.concatenate([self.table, values])
        return f"positions[{start} + {variable}]"
