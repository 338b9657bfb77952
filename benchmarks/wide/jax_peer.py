"""The robot's and Lorenz's filters in JAX, each series in one compiled scan. Only the likelihood leaves the GPU.

Each is compiled with the particles on the first axis and on the last, and the quicker counts. Like the models for cupf,
they work out every beam's formula as it is written.
"""

import functools
import itertools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.jax_filter import _systematic
from benchmarks.wide import models as m

_UNROLLED_WIDTH = 64  # up to here a step is short enough for its launches to count


class _Layout:
    """Particles are (particles, values) if `axis`, that of the values, is 1, and (values, particles) if it is 0."""

    def __init__(self, width: int, particles: int, axis: int):
        self.width, self.particles, self.axis = width, particles, axis

    def normals(self, key, values: int):
        return jax.random.normal(key, (self.particles, values) if self.axis else (values, self.particles))

    def shared(self, vector):
        """A vector that is the same for all particles, shaped to broadcast against them."""
        return jnp.expand_dims(jnp.asarray(vector, jnp.float32), 1 - self.axis)


class _Robot(_Layout):
    log_constant = 0.0

    def initial(self, key):
        return self.shared(m.START) + self.shared(m.START_SD) * self.normals(key, 3)

    def transition(self, key, pose):
        heading = jnp.split(pose, 3, self.axis)[2]
        move = [m.STRIDE * jnp.cos(heading), m.STRIDE * jnp.sin(heading), jnp.full_like(heading, m.TURN)]
        return pose + jnp.concatenate(move, self.axis) + m.SLIP * self.normals(key, 3)

    def log_weights(self, ranges, pose, bearings, distances):
        east, north, heading = jnp.split(pose, 3, self.axis)
        ranges, directions = self.shared(ranges), heading + self.shared(bearings)
        ends = east + ranges * jnp.cos(directions), north + ranges * jnp.sin(directions)
        i, j = (jnp.clip(end / m.CELL, 0, m.CELLS - 1).astype(jnp.int32) for end in ends)
        # One flat index that needs no checks is the least that a gather can cost.
        found = distances.ravel().at[i * m.CELLS + j].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return m.TEMPERING * jnp.log(m.STRAY + jnp.exp(-(found**2) / m.TWICE_VARIANCE)).sum(self.axis)


class _Lorenz(_Layout):
    @property
    def log_constant(self) -> float:
        return -self.width / 2 * math.log(math.tau * m.NOISE_SD**2)

    def initial(self, key):
        return m.CENTRE + self.normals(key, self.width)

    def transition(self, key, x):
        return m.runge_kutta(x, functools.partial(jnp.roll, axis=self.axis)) + m.STEP_SD * self.normals(key, self.width)

    def log_weights(self, y, x):
        return -0.5 / m.NOISE_SD**2 * ((self.shared(y) - x) ** 2).sum(self.axis)


def _run(model: _Robot | _Lorenz, unroll: int, seed, y, tables):
    particle_axis = 1 - model.axis

    def step(x, given):
        moving, resampling = jax.random.split(given[0])
        x = model.transition(moving, x)
        log_weights = model.log_weights(given[1], x, *tables)
        total = jax.nn.logsumexp(log_weights)
        weights = jnp.exp(log_weights - total)
        mean = (jnp.expand_dims(weights, model.axis) * x).sum(particle_axis)
        ancestors = _systematic(weights.cumsum(), jax.random.uniform(resampling))
        return jnp.take(x, ancestors, particle_axis, mode="clip"), (total, mean)

    keys = jax.random.split(jax.random.key(seed), len(y) + 1)
    return jax.lax.scan(step, model.initial(keys[0]), (keys[1:], y), unroll=unroll)[1]


def _compiled(model: _Robot | _Lorenz, unroll: int, y, tables) -> Callable:
    run = jax.jit(functools.partial(_run, model, unroll)).lower(np.int32(0), y, tables).compile()
    constant = len(y) * (model.log_constant - math.log(model.particles))

    def log_likelihood(seed: int = 1) -> float:
        totals, _ = jax.block_until_ready(run(np.int32(seed), y, tables))
        return np.asarray(totals).sum(dtype=np.float64) + constant

    return log_likelihood


def variants(name: str, y: np.ndarray, particles: int) -> dict[str, Callable]:
    """Each runs the filter in float32 from a seed, and returns the log-likelihood."""
    width, form = y.shape[1], {"robot": _Robot, "lorenz": _Lorenz}[name]
    robot = m.Robot(width)
    tables = (robot.bearings, robot.distances) if name == "robot" else ()
    given = jax.tree.map(lambda array: jax.device_put(array.astype(np.float32)), (y, tables))
    choices = itertools.product({"first": 1, "last": 0}.items(), (1, 5) if width <= _UNROLLED_WIDTH else (1,))
    with ThreadPoolExecutor() as threads:
        compiling = {
            f"particles {place}, unroll {unroll}": threads.submit(
                _compiled, form(width, particles, axis), unroll, *given
            )
            for (place, axis), unroll in choices
        }
    return {variant: future.result() for variant, future in compiling.items()}
