"""The size and shape of a series' records on the host."""

import numpy as np

from cupf.device.memory import require_host_memory
from cupf.engines.base import Records, Settings
from cupf.ir.program import Program


def blank_records(settings: Settings, program: Program, n_steps: int) -> Records:
    steps, features, dtype = (settings.n_filters, n_steps), program.n_features, settings.dtype
    particles = (*steps, settings.n_particles)
    return Records(
        log_likelihood=np.zeros(settings.n_filters),
        increments=np.empty(steps),
        ess=np.empty(steps, dtype),
        resampled=np.empty(steps, bool),
        nan_at=np.full(settings.n_filters, -1, np.int64),
        dropped=np.zeros(steps, np.int64) if settings.drop_nan else None,
        mean=np.empty((*steps, features), dtype) if settings.moments else None,
        spread=np.empty(steps + (features,) * (settings.moments - 1), dtype) if settings.moments > 1 else None,
        particles=np.empty((*particles, program.n_states), dtype) if settings.history else None,
        log_weights=np.empty(particles, dtype) if settings.history else None,
        ancestors=np.empty(particles, np.int32) if settings.history else None,
    )


def require_room(
    settings: Settings, program: Program | None, n_steps: int, keeps_history: bool, n_quantiles: int = 0
) -> None:
    """Refuses results that the host cannot hold. Without a program, it counts on the smallest state there is."""
    states, features = (1, 1) if program is None else (program.n_states, program.n_features)
    size, rows = settings.dtype.itemsize, settings.n_filters * n_steps
    moments = (0, features, 2 * features, features + features**2)[settings.moments]
    total = 16 * n_steps + rows * (9 + size * (1 + moments + n_quantiles * states))
    if keeps_history:
        total += rows * settings.n_particles * ((states + 1) * size + 4)
        what = f"The history of {settings.n_filters * settings.n_particles:,} particles over {n_steps:,} steps"
        require_host_memory(total, what, "Record summaries instead, use fewer particles, or extend in pieces.")
    else:
        what = f"The results of {settings.n_filters:,} filter(s) over {n_steps:,} steps"
        require_host_memory(total, what, "Use a smaller batch, record less, or extend in pieces.")
