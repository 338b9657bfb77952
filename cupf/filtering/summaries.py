"""Turns an engine's records into a result, shaped as the user's state is."""

import math
from typing import Any

import numpy as np

from cupf.data.series import Series
from cupf.device.cuda import array_module, to_host
from cupf.engines.base import Records
from cupf.filtering.options import Options
from cupf.filtering.plans import Plan
from cupf.ir.program import Program
from cupf.layout import Layout
from cupf.ops.arguments import device_of
from cupf.ops.quantiles import weighted_quantiles
from cupf.results.circular import circular_covariance, circular_mean, circular_variance
from cupf.results.filter import History, Result

_ALL = slice(None)


class Quantiles:
    """Takes the quantiles of each span's history where it lies, and lets the history go unless it is recorded."""

    def __init__(self, options: Options, program: Program, n_steps: int) -> None:
        assert options.quantiles is not None
        settings, self._levels, self._angles = options.settings, options.quantiles, program.angles
        self._keeps_history = "history" in options.record
        self._done = 0
        self.values = np.empty((settings.n_filters, n_steps, len(self._levels), program.n_states), settings.dtype)

    def digest(self, records: Records) -> Records:
        n_filters, n_steps, n_particles, size = records.particles.shape
        with device_of(records.particles):
            particles, centres = self._about_centres(records) if self._angles else (records.particles, 0)
            rows = particles.reshape(-1, n_particles, size), records.log_weights.reshape(-1, n_particles)
            found = to_host(weighted_quantiles(*rows, self._levels))
        self.values[:, self._done : self._done + n_steps] = found.reshape(n_filters, n_steps, -1, size) + centres
        self._done += n_steps
        return records if self._keeps_history else records._replace(particles=None, log_weights=None, ancestors=None)

    @np.errstate(invalid="ignore")
    def _about_centres(self, records: Records) -> tuple[Any, np.ndarray]:
        """The particles with each angle as its turn from the circular mean, and those means, (B, steps, 1, D)."""
        assert records.mean is not None
        xp, particles = array_module(records.particles), records.particles.copy()
        means = circular_mean(records.mean, self._angles)[:, :, None]
        centres = np.zeros(means.shape, particles.dtype)
        for angle in self._angles:
            centres[..., angle] = means[..., angle]
            turn = particles[..., angle] - xp.asarray(centres[..., angle].copy())
            particles[..., angle] = turn - 2 * np.pi * xp.rint(turn / (2 * np.pi))
        return particles, centres


def shaped(layout: Layout, flat: Any) -> Any:
    """`Layout.split`, quick enough for `step`, and giving scalars where no axis is left."""
    parts, start = [], 0
    for shape in layout.shapes:
        size = math.prod(shape)
        if not shape:
            parts.append(flat[start] if flat.ndim == 1 else flat[..., start])
        else:
            part = flat if size == flat.shape[-1] else flat[..., start : start + size]
            parts.append(part if len(shape) == 1 else part.reshape(flat.shape[:-1] + shape))
        start += size
    return parts[0] if layout.names is None else dict(zip(layout.names, parts, strict=True))


def make_result(
    options: Options,
    plan: Plan,
    series: Series,
    records: Records,
    quantiles: Quantiles | None,
    failed_at: np.ndarray,
    seed: int,
    device: str,
    single: bool,
) -> Result:
    """`single` drops the time axis."""
    filters, steps = 0 if options.batch is None else _ALL, 0 if single else _ALL
    at, layout = (filters, steps), plan.program.layout
    mean, var, cov = _moments(records, plan.program.angles, options.record)
    history = None
    if "history" in options.record:
        history = History(shaped(layout, records.particles[at]), records.log_weights[at], records.ancestors[at])
    return Result(
        records.log_likelihood[filters],
        records.increments[at],
        records.ess[at],
        records.resampled[at],
        series.timeline.edges[1] if single else series.times,
        failed_at[0] if options.batch is None else failed_at.copy(),
        None if records.dropped is None else records.dropped[at],
        None if mean is None else shaped(layout, mean[at]),
        None if var is None else shaped(layout, var[at]),
        None if cov is None else cov[at],
        None if quantiles is None else shaped(layout, quantiles.values[at]),
        history,
        seed,
        device,
        series.index,
        plan.state_names,
        options.quantiles,
    )


def _moments(records: Records, angles: tuple[int, ...], record: tuple[str, ...]) -> tuple[Any, Any, Any]:
    """The state's mean, variance and covariance, each None unless it is recorded."""
    mean: Any = records.mean
    var: Any = records.spread
    cov = None
    if "cov" in record:
        cov = circular_covariance(mean, var, angles) if angles else var
        var = var.diagonal(axis1=2, axis2=3).copy() if "var" in record else None
    if "var" not in record:
        var = None
    elif angles:
        var = circular_variance(var, angles)
    return None if "mean" not in record else circular_mean(mean, angles) if angles else mean, var, cov
