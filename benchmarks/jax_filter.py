"""The peer: a bootstrap filter in JAX, the whole series in one compiled scan, from NumPy to NumPy.

It records each step's likelihood and mean, and always resamples. It is compiled in several variants, each of which
must give the right log-likelihood, and the quickest is the one that is timed.
"""

import itertools
import math
import os
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import NamedTuple

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # cupf shares the card

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.serialize_executable import deserialize_and_load, serialize

from benchmarks.models import DECAY, MU, NOISE_SD, OBSERVATION_MATRIX, RHO, SIGMA, STEP_SD
from benchmarks.timing import median_seconds

_STEADY_SECONDS = 0.1  # a longer run is timed once


class Variant(NamedTuple):
    state_axis: int  # 0 for particles of shape (states, filters, particles), 2 for (filters, particles, states)
    generator: str
    unroll: int


class Model(NamedTuple):
    states: int
    initial: Callable  # of standard normals
    transition: Callable  # of the state and standard normals
    log_weight: Callable  # of the states, each (filters, particles), and y
    log_constant: float  # the rest of the observation's density, which is added once a step


def _linear_log_weight(x, y):
    """Written out, which is quicker than a matrix product this small."""
    predicted = [sum(float(entry) * value for entry, value in zip(row, x, strict=True)) for row in OBSERVATION_MATRIX]
    return -0.5 / NOISE_SD**2 * sum((y[:, k, None] - mean) ** 2 for k, mean in enumerate(predicted))


MODELS = {
    "linear": Model(
        4,
        lambda normals: normals,
        lambda x, normals: DECAY * x + STEP_SD * normals,
        _linear_log_weight,
        -math.log(math.tau * NOISE_SD**2),
    ),
    "volatility": Model(
        1,
        lambda normals: MU + SIGMA / math.sqrt(1 - RHO**2) * normals,
        lambda x, normals: MU + RHO * (x - MU) + SIGMA * normals,
        lambda x, y: -0.5 * (x[0] + y[:, None] ** 2 * jnp.exp(-x[0])),
        -math.log(math.tau) / 2,
    ),
}


def _systematic(cdf, uniform):
    """Scatters where each particle's offspring end and scans that, which is quicker here than a search."""
    ends = jnp.ceil(cdf * len(cdf) - uniform).astype(jnp.int32)
    return jnp.cumsum(jnp.zeros(len(cdf), jnp.int32).at[ends].add(1, mode="drop"))


def _compiled(name: str, particles: int, y: jax.ShapeDtypeStruct, variant: Variant) -> tuple:
    """Serialised, since it is compiled in another process."""
    model, axis, filters = MODELS[name], variant.state_axis, len(y)
    particle_axis = 2 if axis == 0 else 1
    shape = (model.states, filters, particles) if axis == 0 else (filters, particles, model.states)

    def step(x, given):
        moving, resampling = jax.random.split(given[0])
        x = model.transition(x, jax.random.normal(moving, shape, x.dtype))
        log_weights = model.log_weight(jnp.unstack(x, axis=axis), given[1])
        total = jax.nn.logsumexp(log_weights, axis=1)
        weights = jnp.exp(log_weights - total[:, None])
        ancestors = jax.vmap(_systematic)(weights.cumsum(axis=1), jax.random.uniform(resampling, (filters,), x.dtype))
        mean = jnp.sum(jnp.expand_dims(weights, axis) * x, axis=particle_axis)
        return jnp.take_along_axis(x, jnp.expand_dims(ancestors, axis), particle_axis, mode="clip"), (total, mean)

    def run(seed, y):
        keys = jax.random.split(jax.random.key(seed, impl=variant.generator), y.shape[1] + 1)
        x = model.initial(jax.random.normal(keys[0], shape, y.dtype))
        totals, means = jax.lax.scan(step, x, (keys[1:], jnp.moveaxis(y, 1, 0)), unroll=variant.unroll)[1]
        return totals + (model.log_constant - math.log(particles)), means

    with jax.enable_x64(y.dtype == np.float64):
        return serialize(jax.jit(run).lower(np.int32(0), y).compile())


def compile_variants(pool: Executor, name: str, particles: int, y: np.ndarray) -> dict[Variant, Future]:
    axes = (0, 2) if MODELS[name].states > 1 else (0,)
    unrolls = (10, 1) if len(y) * particles <= 2**20 else (1,)
    variants = itertools.starmap(Variant, itertools.product(axes, ("threefry2x32", "rbg"), unrolls))
    form = jax.ShapeDtypeStruct(y.shape, y.dtype)
    return {variant: pool.submit(_compiled, name, particles, form, variant) for variant in variants}


def seconds_a_step(variants: dict[Variant, Future], y: np.ndarray, check: Callable) -> dict[Variant, float]:
    """Of each variant. Before any is timed, `check` is given its log-likelihoods, and raises if they are wrong."""

    def seconds(run: Callable, repeats: int) -> float:
        return median_seconds(lambda: run(np.int32(1), y), jax.device_get, repeats=repeats, warmups=0)

    with jax.enable_x64(y.dtype == np.float64):
        runs = {variant: deserialize_and_load(*compiled.result()) for variant, compiled in variants.items()}
        for variant, run in runs.items():
            check(jax.device_get(run(np.int32(1), y))[0].sum(axis=0, dtype=np.float64), f"JAX's {variant}")
        found = {variant: seconds(run, 1) for variant, run in runs.items()}
        quickest = min(found, key=found.get)
        if found[quickest] < _STEADY_SECONDS:
            found[quickest] = min(found[quickest], seconds(runs[quickest], 3))
    return {variant: each / y.shape[1] for variant, each in found.items()}
