"""What `smooth` returns."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cupf.results.figures import pick_filter
from cupf.results.frames import frame, step_axes
from cupf.results.labels import labelled
from cupf.results.series_plots import plot_paths
from cupf.results.tables import extent, failure, html_table, listing


@dataclass(frozen=True, eq=False, repr=False)
class Smoothed:
    """Paths given the whole series, as NumPy arrays. A batch adds a leading axis B, but not to `times`."""

    states: Any  # (n_paths, T, ...), or a dict of those; NaN for a filter that failed
    mean: Any  # (T, ...) over the paths, or a dict of those; circular for angles
    var: Any  # likewise
    distinct: np.ndarray  # (T,) how many different particles the paths pass through
    method: str  # "backward" or "ancestors"
    log_likelihood: Any  # of the filter behind the paths
    failed_at: Any  # the step at which no particle fitted, else -1
    times: np.ndarray  # (T,)
    seed: int
    device: str
    index: Any  # the pandas index of y, if it had one
    state_names: tuple[str, ...]

    def to_pandas(self) -> Any:
        """A row for each step, labelled with the data's own index or else the times, after the filter in a batch."""
        columns = [("mean", self.mean), ("var", self.var), ("distinct", self.distinct)]
        return frame(columns, step_axes(np.shape(self.failed_at), self.times), self.index)

    def plot(self, names: Any = None, *, filter: int = 0) -> Any:
        """Plots the median and bands of the state's `names`. Returns Matplotlib's Axes."""
        at, note = pick_filter(filter, np.shape(self.failed_at))
        paths = [(label, values[at]) for label, values in labelled(self.states, np.ndim(self.failed_at) + 2)]
        return plot_paths(paths, self.times, self.index, names, note)

    def _repr_html_(self) -> str:
        facts = [("log_likelihood", extent(self.log_likelihood)), ("state", listing(self.state_names))]
        facts += [("distinct", extent(self.distinct, ","))] if self.distinct.size else []
        return html_table(repr(self), [*facts, ("failed", failure(self.failed_at) or "no")])

    def __repr__(self) -> str:
        first = next(iter(self.states.values())) if isinstance(self.states, dict) else self.states
        n_paths, method = first.shape[np.ndim(self.failed_at)], self.method
        return f"Smoothed({n_paths:,} paths of {len(self.times):,} steps, {method=}, device={self.device!r})"
