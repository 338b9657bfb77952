"""The iterations of `if2`, as pure tasks for a share of the S starts. Each particle holds its own d free values."""

import math
from typing import Any, NamedTuple

import numpy as np

from cupf.device.arrays import placed
from cupf.device.cuda import array_module, to_host
from cupf.engines.base import Cloud
from cupf.inference.likelihood import Share
from cupf.inference.problem import CLIMBING
from cupf.ops.arguments import device_of

_COOLING_ITERATIONS = 50


class Walk(NamedTuple):
    """How the particles' values move."""

    sd: np.ndarray  # (d,) of a step, in the first iteration
    cooling: float

    def sd_at(self, iteration: int) -> np.ndarray:
        return self.sd * self.cooling ** (iteration / _COOLING_ITERATIONS)


class Swarms(NamedTuple):
    """The starts between two iterations, on the host."""

    centre: np.ndarray  # (S, d) free: the estimate, and where a swarm is made anew
    alive: np.ndarray  # (S,) False before the first iteration, and after one in which the filter failed
    particles: np.ndarray  # (S, P, values of the state and then d); (S, 0, 0) before the first iteration
    log_weights: np.ndarray  # (S, P), or (S, 0)
    log_base: np.ndarray  # (S,) of the engine that wrote them


class Climb(NamedTuple):
    """What each of n iterations gave."""

    centre: np.ndarray  # (S, n, d)
    log_likelihood: np.ndarray  # (S, n), with the values moving
    invalid: np.ndarray  # (S, n) particles that met a NaN
    failed_at: np.ndarray  # (S, n)


def unborn(centre: np.ndarray) -> Swarms:
    count = len(centre)
    return Swarms(centre, np.zeros(count, bool), np.empty((count, 0, 0)), np.empty((count, 0)), np.ones(count))


def controls(split: Any, centre: np.ndarray, sd: np.ndarray, alive: np.ndarray) -> dict[str, np.ndarray]:
    """The pseudo-attributes by which the tracer moves the values. `split` is the layout's."""
    values = {f"{name} centre": each for name, each in split(centre).items()}
    values |= {f"{name} sd": each for name, each in split(np.tile(sd, (len(centre), 1))).items()}
    return values | {"keep swarm": alive.astype(np.float64)}


def climb(
    share: Share, walk: Walk, fixed: dict[str, np.ndarray], swarms: Swarms, start: int, stop: int
) -> tuple[Swarms, Climb]:
    """Iterations `start` up to `stop`. The particles stay on the device in between."""
    problem, centre, alive = share.problem, swarms.centre, swarms.alive
    arrays, steps = _on_device(share, swarms) if start else None, []
    for iteration in range(start, stop):
        values = fixed | controls(problem.space.layout.split, centre, walk.sd_at(iteration), alive)
        key = problem.key(CLIMBING, iteration)
        cloud, records, lost, _ = share.run(values, key, None if arrays is None else _restarted(*arrays, alive))
        assert records.mean is not None
        arrays, alive = cloud[:2], (cloud.failed_at < 0) & np.isfinite(records.mean[:, -1]).all(axis=1)
        centre = np.where(alive[:, None], records.mean[:, -1], centre)
        failed_at = np.where(cloud.failed_at < 0, -1, cloud.failed_at - (iteration > 0))
        steps.append((centre, cloud.log_likelihood, lost, failed_at))
    assert arrays is not None
    base = np.full(len(alive), share.prepared.engine.log_base)
    done = Climb._make(np.stack(each, axis=1) for each in zip(*steps, strict=True))
    return Swarms(centre, alive, to_host(arrays[0]), to_host(arrays[1]), base), done


def _on_device(share: Share, swarms: Swarms) -> tuple[Any, Any]:
    """Copies, which the engine may overwrite. The last round may have run on another kind of device."""
    _, engine, _, index = share.prepared
    ratio = np.array([math.log(base, engine.log_base) for base in swarms.log_base], swarms.log_weights.dtype)
    return placed(swarms.particles.copy(), index), placed(swarms.log_weights * ratio[:, None], index)


def _restarted(particles: Any, log_weights: Any, alive: np.ndarray) -> Cloud:
    """A start whose filter failed gets sound particles, which `initial` then scatters about its centre."""
    with device_of(particles):
        if not alive.all():
            failed = array_module(particles).asarray(np.flatnonzero(~alive))
            particles[failed] = log_weights[failed] = 0
    return Cloud(particles, log_weights, np.zeros(len(alive)), np.full(len(alive), -1, np.int64))
