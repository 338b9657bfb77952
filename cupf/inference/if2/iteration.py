"""The iterations of `if2`, as pure tasks for a shard of the S starts. Each particle holds d parameters."""

import math
from typing import Any, NamedTuple

import numpy as np

from cupf.device.arrays import array_module, device_of, to_host
from cupf.engines.base import FilterState, starting_state
from cupf.filtering.compiled import CompiledFilter
from cupf.inference.if2.perturbation import Control
from cupf.inference.likelihood import Likelihood, unfinished_of
from cupf.seeds import ITERATING

_COOLING_ITERATIONS = 50


class Perturbation(NamedTuple):
    """The size of the steps that the particles' parameters take."""

    sd: np.ndarray  # (d,) of a step, in the first iteration
    cooling: float

    def sd_at(self, iteration: int) -> np.ndarray:
        return self.sd * self.cooling ** (iteration / _COOLING_ITERATIONS)


class Swarms(NamedTuple):
    """The starts between two iterations, on the host."""

    centre: np.ndarray  # (S, d) unconstrained: the estimate, and where a swarm is made anew
    alive: np.ndarray  # (S,) False before the first iteration, and after one in which the filter failed
    particles: np.ndarray  # (S, P, values of the state and then d); (S, 0, 0) before the first iteration
    log_weights: np.ndarray  # (S, P), or (S, 0)
    log_base: np.ndarray  # (S,) of the engine that wrote them


class Iterations(NamedTuple):
    """What each of n iterations gave."""

    centre: np.ndarray  # (S, n, d)
    log_likelihood: np.ndarray  # (S, n), with the values moving
    invalid: np.ndarray  # (S, n) particles that met a NaN
    failed_at: np.ndarray  # (S, n)
    unfinished: np.ndarray  # (S, n), as in StepResults


def initial_swarms(centre: np.ndarray) -> Swarms:
    """Before the first iteration, there are no particles yet."""
    count = len(centre)
    return Swarms(centre, np.zeros(count, bool), np.empty((count, 0, 0)), np.empty((count, 0)), np.ones(count))


def iterate(
    likelihood: Likelihood, perturbation: Perturbation, fixed: dict[Any, np.ndarray], swarms: Swarms, iterations: range
) -> tuple[Swarms, Iterations]:
    """The particles stay on the device from one iteration to the next."""
    compiled, centre, alive, steps = likelihood.compiled[0], swarms.centre, swarms.alive, []
    arrays = _on_device(compiled, swarms) if iterations.start else None
    for iteration in iterations:
        sd = np.broadcast_to(perturbation.sd_at(iteration), centre.shape)
        values = fixed | {Control.KEEP: alive, Control.CENTRE: centre, Control.SD: sd}
        key = likelihood.problem.key(ITERATING, iteration)
        state, results, nans = likelihood.run(values, key, None if arrays is None else _restarted(*arrays, alive))
        arrays, alive = state[:2], (state.failed_at < 0) & np.isfinite(results.mean[:, -1]).all(axis=1)
        centre = np.where(alive[:, None], results.mean[:, -1], centre)
        failed_at = np.where(state.failed_at < 0, -1, state.failed_at - (iteration > 0))  # a restart counts from 1
        steps.append((centre, state.log_likelihood, nans.lost, failed_at, unfinished_of(results)))
    assert arrays is not None
    trace = Iterations._make(np.stack(each, axis=1) for each in zip(*steps, strict=True))
    return Swarms(
        centre, alive, to_host(arrays[0]), to_host(arrays[1]), np.full(len(alive), compiled.engine.log_base)
    ), trace


def _on_device(compiled: CompiledFilter, swarms: Swarms) -> tuple[Any, Any]:
    """Copies, which the engine may overwrite. The last round may have run on another engine."""
    ratio = np.array([math.log(base, compiled.engine.log_base) for base in swarms.log_base], swarms.log_weights.dtype)
    return compiled.device.put(swarms.particles.copy()), compiled.device.put(swarms.log_weights * ratio[:, None])


def _restarted(particles: Any, log_weights: Any, alive: np.ndarray) -> FilterState:
    """A start whose filter failed gets particles without NaN, which `initial` then scatters about its centre."""
    with device_of(particles):
        if not alive.all():
            failed = array_module(particles).asarray(np.flatnonzero(~alive))
            particles[failed] = log_weights[failed] = 0
    return starting_state(particles, log_weights)
