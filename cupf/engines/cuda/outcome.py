"""Turns what a launch wrote into a Cloud and Records."""

from typing import Any

import numpy as np

from cupf.engines.base import Cloud, Records, Span


def outcome(
    given: Cloud | None, span: Span, written: Any, results: dict[str, np.ndarray], history: tuple[Any, ...]
) -> tuple[Cloud, Records]:
    done, dropped = results["steps_done"], results.get("dropped")
    failed_at = np.full(len(done), -1) if given is None else given.failed_at
    # Copies, so that whoever keeps only a likelihood does not keep the whole block.
    cloud = Cloud(written[0], written[1], results["running_log_likelihood"].copy(), failed_at)
    records = Records(
        results["log_likelihood"].copy(),
        results["increments"],
        results["ess"],
        results["resampled"],
        results["nan_at"],
        None if dropped is None else dropped.astype(np.int64),
        results.get("mean"),
        results.get("spread"),
        *(history or (None, None, None)),
    )
    if (done.item() if len(done) == 1 else done.min()) < len(span.substeps) - 1:
        cloud = _with_failures(cloud, records, span, done)
    return cloud, records


def _with_failures(cloud: Cloud, records: Records, span: Span, done: np.ndarray) -> Cloud:
    """Fills in what the kernel left unwritten for the filters that stopped."""
    import cupy

    steps = np.arange(len(span.substeps) - 1)
    failed, at, since = done < len(steps), steps == done[:, None], steps >= done[:, None]
    for values in (records.increments, records.ess, records.mean, records.spread):
        if values is not None:
            values[since] = np.nan
    records.increments[at], records.ess[at], records.resampled[since] = -np.inf, 0, False
    records.log_likelihood[failed] = cloud.log_likelihood[failed] = -np.inf
    on_device = cupy.asarray(failed)
    cupy.copyto(cloud.particles, np.nan, where=on_device[:, None, None])
    cupy.copyto(cloud.log_weights, -np.inf, where=on_device[:, None])
    if records.particles is not None:
        unwritten = cupy.asarray(since)[:, :, None]
        cupy.copyto(records.particles, np.nan, where=unwritten[..., None])
        cupy.copyto(records.log_weights, np.nan, where=unwritten)
        cupy.copyto(records.ancestors, cupy.arange(records.ancestors.shape[2], dtype=np.int32), where=unwritten)
    cupy.cuda.get_current_stream().synchronize()
    newly = failed & (cloud.failed_at < 0)
    return cloud._replace(failed_at=np.where(newly, span.first_step + np.maximum(done, 0), cloud.failed_at))
