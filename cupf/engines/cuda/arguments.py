"""The kernel's one argument: the structs of cuda/filter/arguments.cuh. A pointer is an int; 0 is null."""

import functools
import struct
from typing import NamedTuple

import numpy as np

from cupf.device.sources import by_value


class Sizes(NamedTuple):
    filters: int
    particles: int
    first_filter: int
    spacing: int
    resample_at: int
    per_particle: int
    equal_log_weight: int
    tiles: int
    segment_tiles: int
    segments: int
    team_blocks: int
    counts_per_weight: int
    weight_per_count: int
    tables: int


class Span(NamedTuple):
    steps: int
    upload: int
    feeds: int
    substeps: int
    constants: int
    constants_stride: int
    log_likelihoods: int
    row_bytes: int


class Results(NamedTuple):
    log_likelihood: int = 0
    running_log_likelihood: int = 0
    steps_done: int = 0
    increments: int = 0
    mean: int = 0
    spread: int = 0
    ess: int = 0
    dropped: int = 0
    resampled: int = 0


class Scratch(NamedTuple):
    arrivals: int = 0
    cdf: int = 0
    tile_masses: int = 0
    segment_masses: int = 0
    tile_moments: int = 0
    segment_moments: int = 0
    tile_ends: int = 0


_CHANGING = struct.Struct("80s8x16Q")
_PIECE, _PIECE_AT = struct.Struct("Q"), 80
_LASTING = struct.Struct(f"{sum(len(part._fields) for part in (Sizes, Span, Results, Scratch))}Q")
_BY_VALUE = np.dtype([("words", np.uint64, (_CHANGING.size + _LASTING.size) // 8)])


@functools.lru_cache(maxsize=64)
def _round_keys(key: int) -> bytes:
    """`RoundKeys` in random.cuh."""
    halves = (key % 2**32, 0x9E3779B9), (key >> 32, 0xBB67AE85)
    return struct.pack("20I", *((half + round * bump) % 2**32 for round in range(10) for half, bump in halves))


def real(value: float, dtype: np.dtype) -> int:
    """A field of the kernel's type `real`."""
    return int.from_bytes(dtype.type(value).tobytes(), "little")


class Job:
    """`argument` goes to the kernel."""

    def __init__(self, sizes: Sizes, span: Span, results: Results, scratch: Scratch) -> None:
        self.scratch = scratch
        self._bytes = bytearray(_CHANGING.size) + _LASTING.pack(*sizes, *span, *results, *scratch)
        self.argument = by_value(np.frombuffer(self._bytes, _BY_VALUE))

    def aim(self, key: int, *fields: int) -> None:
        """Sets the key, and the fields of Clouds, Given and History. The launch then starts at filter 0."""
        _CHANGING.pack_into(self._bytes, 0, _round_keys(key), *fields)

    def start_at(self, first_filter: int) -> None:
        _PIECE.pack_into(self._bytes, _PIECE_AT, first_filter)
