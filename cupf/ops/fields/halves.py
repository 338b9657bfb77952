"""Makes whole fibres of the two halves that are walked from each start, on the device that holds them."""

from types import ModuleType

from cupf.device.arrays import Array
from cupf.ops.fields.walks import Tracks


def first_steps(xp: ModuleType, tracks: Tracks, headings: Array) -> Array:
    """Each walker's first step, `(N, 3)`, or its heading if it did not move."""
    firsts = _first_rows(xp, tracks.lengths)
    steps = tracks.points[firsts + xp.minimum(tracks.lengths, 1)] - tracks.points[firsts]
    x, y, z = (steps != 0).T
    return xp.where((x | y | z)[:, None], steps, headings)


def join(xp: ModuleType, backwards: Tracks, forwards: Tracks, start_visits: Array) -> Tracks:
    """Tracks that run from the end of each backward half, through the start, to the end of the forward half.

    Both halves hold the starts, whose own visits are `start_visits`.
    """
    lengths = backwards.lengths + forwards.lengths
    start_rows = _first_rows(xp, lengths) + backwards.lengths
    points = xp.empty((len(backwards.points) + len(forwards.points) - len(lengths), 3))
    for half, sign in ((backwards, -1), (forwards, 1)):
        firsts, rows = _first_rows(xp, half.lengths), xp.arange(len(half.points))
        walkers = xp.searchsorted(firsts, rows, side="right") - 1
        points[(start_rows - sign * firsts)[walkers] + sign * rows] = half.points
    return Tracks(lengths, points, backwards.visits + forwards.visits - start_visits)


def _first_rows(xp: ModuleType, lengths: Array) -> Array:
    """The row of `points` at which each track begins."""
    return xp.cumsum(lengths + 1) - lengths - 1
