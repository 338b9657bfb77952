"""What the filter asks of an engine, and what it gets back. B filters, P particles, D states, F features."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

# For each stage that runs, by name, an array for each of its feeds: (B or 1, rows), floating, of any strides.
Feeds = dict[str, list[np.ndarray]]


@dataclass(frozen=True)
class Settings:
    """What stays the same for an engine's life."""

    n_filters: int
    n_particles: int
    dtype: np.dtype
    resampling: str = "systematic"
    ess_threshold: float = 0.5
    moments: int = 2  # of the features: 0 none, 1 the mean, 2 and the variance, 3 the mean and the covariance
    history: bool = False
    drop_nan: bool = False
    first_filter: int = 0  # the index of the first filter in the whole batch, which picks the random streams


class Cloud(NamedTuple):
    """The filters between two steps: weighed, and not yet resampled."""

    particles: Any  # (B, P, D), on the engine's device
    log_weights: Any  # (B, P), there too: not normalised, and logarithms to the engine's `log_base`
    log_likelihood: np.ndarray  # (B,) float64 since the start, added up step by step
    failed_at: np.ndarray  # (B,) int64: the step since the start at which no particle fitted, else -1
    streams: np.ndarray | None = None  # the CPU's generators; None makes them from the key and the step


class Span(NamedTuple):
    """Consecutive steps. Each is: resample if due, `initial` if starting, `renew`, `transition`s, `observation`."""

    first_step: int  # since the start; picks the random streams, and a cloud is never resampled before step 0
    substeps: np.ndarray  # (steps + 1,) integers from 0: step k takes the transition's rows [k] up to [k + 1]
    feeds: Feeds  # `initial` has one row, `transition` one a substep, the others one a step
    restart: bool = False  # run `initial` on the given cloud, after resampling it; without a cloud it always runs
    meanwhile: Callable[[], None] | None = None  # the host's work, for while `filter` waits, or first; it may raise


class Records(NamedTuple):
    """What a span gave. NumPy arrays that are the caller's to keep, but for the history, which is on the device.

    A filter that fails gets an increment of -inf and an `ess` of 0 at that step. Its moments are NaN from that
    step on, and its increments, `ess` and history after it. It resamples no more.
    """

    log_likelihood: np.ndarray  # (B,) float64, of these steps; -inf for a filter that has failed, now or earlier
    increments: np.ndarray  # (B, steps) float64; exactly 0 where nothing was observed
    ess: np.ndarray  # (B, steps), at most P
    resampled: np.ndarray  # (B, steps) bool: whether that step's weights call for resampling
    nan_at: np.ndarray  # (B,) the first step since the start with a NaN state or a NaN or +inf log-weight, else -1
    dropped: np.ndarray | None  # (B, steps) living particles lost that way, with `drop_nan`; `nan_at` is then -1
    mean: np.ndarray | None  # (B, steps, F)
    spread: np.ndarray | None  # (B, steps, F) variances or (B, steps, F, F) covariances
    particles: Any  # (B, steps, P, D), or None without `history`
    log_weights: Any  # (B, steps, P) natural logarithms, normalised
    ancestors: Any  # (B, steps, P) int32: each particle's parent in the step before; itself if not resampled


class Engine(Protocol):
    """Made from a Program and Settings. Raises MemoryError, with the sizes, before taking more than there is."""

    log_base: float

    def longest_span(self, substeps: int) -> int:
        """How many steps, of at most that many substeps, to ask for at once, so that time and memory stay bounded."""

    def filter(
        self, cloud: Cloud | None, span: Span, constants: np.ndarray, key: int, reuse: bool = False
    ) -> tuple[Cloud, Records]:
        """Runs a span of one step or more. `cloud` is left as it was, unless `reuse` gives it up.

        `constants` is from `Program.constants`. If any `nan_at` is not -1, all else that comes back is void.
        """

    def advance(
        self, particles: Any, log_weights: Any, y: Any, noise: Any, uniforms: Any,
        span: Span, constants: np.ndarray, key: int,
    ) -> tuple[Any, Any]:  # fmt: skip
        """One step on the caller's arrays, then resampling. It never waits for a GPU, and skips no step.

        The arrays are C-contiguous, on the engine's device and in its dtype; `noise` and `uniforms` may be None.
        `y` is (B, observed), and stands in for the span's feeds of kind "y", which are None. `first_step` counts
        the calls. A filter that fails or meets a NaN gets NaN log-weights, and its moved particles unresampled.
        """
