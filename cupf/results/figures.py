"""What all plots share: the choice of what to show, and the figure."""

import operator
import re
from typing import Any

import numpy as np

from cupf.checks import import_extra
from cupf.results.tables import MOST_IN_FULL, MOST_ROWS, listing

MOST_PANELS = 8


def pick_labels(labels: list[str], names: Any) -> tuple[list[int], str]:
    """The positions of the labels to show, and a note if some had to be left out."""
    positions = list(range(len(labels))) if names is None else _named(labels, names)
    if len(positions) <= (MOST_PANELS if names is None else MOST_IN_FULL):
        return positions, ""
    return positions[:MOST_PANELS], f"the first {MOST_PANELS} of {len(positions):,} values; choose others with names"


def _named(labels: list[str], names: Any) -> list[int]:
    """An array's name means all of it, and "x[1]" a matrix's row. The space in "x[1, 2]" may be left out."""
    groups: dict[str, list[int]] = {}
    for position, label in enumerate(labels):
        wholes = {label[: mark.start()] + "]" * (mark[0] == ",") for mark in re.finditer(r"\[|,(?=[ \d,]+\]$)", label)}
        for name in {label, *wholes}:
            groups.setdefault(name, []).append(position)
    positions = []
    for name in [names] if isinstance(names, str) or not np.iterable(names) else names:
        found = groups.get(str(name)) or groups.get(re.sub(", *", ", ", str(name)))
        if not found:
            shown = labels if len(labels) <= MOST_ROWS else dict.fromkeys(each.partition("[")[0] for each in labels)
            raise ValueError(f"There is no {name!r} to plot. Choose among {listing([*map(repr, shown)], MOST_ROWS)}.")
        positions += found
    return positions


def pick_filter(which: Any, batch: tuple[int, ...]) -> tuple[Any, str]:
    """The index of one filter in arrays whose batch has that shape, () if there is none, and a note that names it."""
    count = batch[0] if batch else 1
    if not 0 <= operator.index(which) < count:
        raise ValueError(f"filter is {which}, and there are {count:,}. Pass a number from 0 to {count - 1}.")
    return (which, f"filter {which} of {count:,}") if batch else ((), "")


def new_axes(labels: list[str], notes: list[str], columns: int = 1, **layout: Any) -> Any:
    """A new figure's Axes: a row for each label."""
    if not labels:
        raise ValueError("There is nothing to plot. Pass at least one name.")
    size = (9, 0.9 + 1.9 * len(labels))
    figure = import_extra("matplotlib.pyplot", "plot").figure(figsize=size, layout="constrained")
    axes = figure.subplots(len(labels), columns, squeeze=False, **layout)
    for row, label in zip(axes, labels, strict=True):
        row[0].set_ylabel(label, parse_math=False)
    if any(notes):
        figure.suptitle("; ".join(filter(None, notes)))
    return axes if columns > 1 else axes[:, 0]
