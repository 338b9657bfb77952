"""Runs a whole series through an engine, in spans short enough for Ctrl-C and the progress bar."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from cupf.data.series import Series
from cupf.device.cuda import to_host
from cupf.engines.base import Cloud, Engine, Records, Settings, Span
from cupf.engines.numpy.engine import CpuEngine
from cupf.ir.program import Program
from cupf.progress import progress_bar

Digest = Callable[[Records], Records]

_BY_STEP = tuple(name for name in Records._fields if name not in ("log_likelihood", "nan_at"))


def make_engine(program: Program, settings: Settings, device_index: int | None) -> Engine:
    if device_index is None:
        return CpuEngine(program, settings)
    from cupf.engines.cuda.engine import GpuEngine

    return GpuEngine(program, settings, device_index)


def run_series(
    engine: Engine,
    program: Program,
    series: Series,
    constants: np.ndarray,
    key: int,
    cloud: Cloud | None = None,
    *,
    restart_at: int = 0,
    progress: bool | None = False,
    digest: Digest | None = None,
) -> tuple[Cloud, Records]:
    """Runs one step or more, and leaves `cloud` as it was. All the records come back on the host.

    It stops at the first span with a `nan_at`, and returns that span's records. `restart_at` above 0 runs `initial`
    on `cloud`, and numbers the steps from there. `digest` sees each span's records while the history is still on
    the device, and returns what to keep of them.
    """
    n_steps = len(series)
    longest = engine.longest_span(series.most_substeps(program))
    if n_steps <= longest and not progress:
        return _run_span(engine, cloud, series.span(program, 0, n_steps), constants, key, True, restart_at, digest)
    series.span(program, n_steps - 1, n_steps)  # an input that ends too soon is found now, not after the run
    fresh = cloud is None
    joined: dict[str, Any] = {}
    store = None
    with progress_bar(n_steps, progress, "step") as bar:
        for start in range(0, n_steps, longest):
            stop = min(start + longest, n_steps)
            span = series.span(program, start, stop)
            span = span._replace(meanwhile=store) if store else span  # a GPU need not wait for the copy
            cloud, records = _run_span(engine, cloud, span, constants, key, start == 0, restart_at, digest)
            if met_nan(records):
                return cloud, records
            store = partial(_store, joined, records, slice(start, stop), n_steps)
            bar.update(stop - start)
    assert cloud is not None and store is not None
    store()
    total = cloud.log_likelihood.copy() if fresh else _total(joined["increments"], cloud.failed_at)
    return cloud, records._replace(log_likelihood=total, **joined)


def _run_span(
    engine: Engine, cloud: Cloud | None, span: Span, constants: np.ndarray, key: int,
    first: bool, restart_at: int, digest: Digest | None,
) -> tuple[Cloud, Records]:  # fmt: skip
    if restart_at:
        span = span._replace(first_step=span.first_step + restart_at, restart=first)
    cloud, records = engine.filter(cloud, span, constants, key, not first)
    if digest is not None and not met_nan(records):
        records = digest(records)
    return cloud, records if records.particles is None else Records(*map(to_host, records))


def met_nan(records: Records) -> bool:
    return any_marked(records.nan_at)


def any_marked(steps: np.ndarray) -> bool:
    """Whether any filter has a step, rather than -1."""
    return (steps.item() if len(steps) == 1 else steps.max()) >= 0


def _store(joined: dict[str, Any], records: Records, steps: slice, n_steps: int) -> None:
    for name in _BY_STEP:
        part = getattr(records, name)
        if part is not None:
            if name not in joined:
                joined[name] = np.empty((len(part), n_steps, *part.shape[2:]), part.dtype)
            joined[name][:, steps] = part


def _total(increments: np.ndarray, failed_at: np.ndarray) -> np.ndarray:
    """Added in order, as an engine adds them, so that the bits do not depend on the spans."""
    return np.where(failed_at < 0, increments.cumsum(axis=1)[:, -1], -np.inf)
