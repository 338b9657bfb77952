"""The result of `track`."""

import functools
import operator
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from cupf.device.arrays import Array, to_host


@dataclass(frozen=True, eq=False, repr=False)
class Tracks:
    """The walkers' paths, on the field's device. `tracks[n]` is walker n's `(lengths[n] + 1, 3)` points."""

    lengths: Array  # (N,) int64: the steps that each walker took
    points: Array  # (lengths.sum() + N, 3) float64: one walker after another, each from its start
    visits: Array  # (X, Y, Z) int64: the points that lie nearest to each voxel, starts included

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, walker: int) -> Array:
        walker = operator.index(to_host(walker))
        if not -len(self) <= walker < len(self):
            raise IndexError(f"There is no track {walker}: there are {len(self)}.")
        walker %= len(self)
        return self.points[int(self._edges[walker]) : int(self._edges[walker + 1])]

    def __iter__(self) -> Iterator[Array]:
        return (self[walker] for walker in range(len(self)))

    def __repr__(self) -> str:
        return f"<Tracks: {len(self)} walkers, {len(self.points)} points>"

    @functools.cached_property
    def _edges(self) -> np.ndarray:
        return np.concatenate([[0], np.cumsum(to_host(self.lengths) + 1)])
