"""The Metropolis-Hastings steps of `pmmh`, as pure tasks for a shard of the C chains, in d dimensions."""

from typing import NamedTuple

import numpy as np

from cupf.inference.likelihood import Likelihood
from cupf.inference.priors import Priors
from cupf.seeds import SAMPLING

# Each proposal is stretched by a log-normal factor. It helps in tails and funnels, and shows which size moves best.
STRETCH_SD = 0.5


class Chains(NamedTuple):
    """Where they are now."""

    unconstrained: np.ndarray  # (C, d)
    log_likelihood: np.ndarray  # (C,) the estimate that came with that point, never made anew
    log_prior: np.ndarray  # (C,) on the unconstrained scale


class Steps(NamedTuple):
    """What each of n iterations gave."""

    unconstrained: np.ndarray  # (C, n, d)
    log_likelihood: np.ndarray  # (C, n), as are the rest
    log_prior: np.ndarray
    accepted: np.ndarray
    invalid: np.ndarray  # the proposal gave a NaN
    partly_nan: np.ndarray  # and did so in only some of its particles
    log_stretch: np.ndarray
    jump: np.ndarray  # the squared length of the move, in the proposal's own metric; 0 if it was rejected
    unfinished: np.ndarray  # of the proposal, as in StepResults


@np.errstate(all="ignore")  # a proposal whose ratio is NaN is rejected
def take_steps(
    likelihood: Likelihood, priors: Priors, chains: Chains, root: np.ndarray, start: int, stop: int
) -> Steps:
    """Iterations `start` up to `stop`, with normal proposals of covariance `root @ root.T`."""
    steps = []
    for iteration in range(start, stop):
        steps.append(_step(likelihood, priors, chains, root, iteration))
        chains = Chains(*steps[-1][:3])
    return Steps._make(np.stack(each, axis=1) for each in zip(*steps, strict=True))


def _step(likelihood: Likelihood, priors: Priors, chains: Chains, root: np.ndarray, iteration: int) -> Steps:
    problem, parameters = likelihood.problem, priors.parameters
    # Chain k reads row k however the chains are sharded. No BLAS: its rounding depends on the number of rows.
    generator = np.random.default_rng([problem.key(SAMPLING), iteration])
    key = int(generator.bit_generator.random_raw())
    normals = generator.standard_normal((likelihood.filters.stop, len(root) + 3))[likelihood.filters]
    log_stretch = STRETCH_SD * normals[:, 0]
    log_uniform = -(normals[:, 1] ** 2 + normals[:, 2] ** 2) / 2
    move = np.exp(log_stretch)[:, None] * normals[:, 3:]
    unconstrained = chains.unconstrained + (move[:, None, :] * root).sum(axis=2)

    values = parameters.values(unconstrained)
    log_prior = priors.log_density(unconstrained, values)
    estimates = likelihood.estimate(values, key)
    accepted = log_uniform < (estimates.log_likelihood - chains.log_likelihood) + (log_prior - chains.log_prior)
    return Steps(
        np.where(accepted[:, None], unconstrained, chains.unconstrained),
        np.where(accepted, estimates.log_likelihood, chains.log_likelihood),
        np.where(accepted, log_prior, chains.log_prior),
        accepted,
        estimates.nan_at >= 0,
        (estimates.nan_at >= 0) & (estimates.failed_at < 0),
        log_stretch,
        accepted * np.square(move).sum(axis=1),
        estimates.unfinished,
    )
