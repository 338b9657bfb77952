"""Draws paths backwards through a filter's history. F filters, N paths, P particles, D values of the state.

At each step a path chooses between its particle's parent and a few particles drawn by their weights, in proportion
to the transition's density. That is a Markov move which keeps the backward kernel invariant, begun at a draw from
it (Bunch and Godsill 2013; Dau and Chopin 2023), so a step costs P + N, not P * N. The history stays on its device,
and only the candidates come to the host.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from cupf.data.series import Series
from cupf.device.arrays import array_module, to_host
from cupf.engines.numpy import evaluate
from cupf.filtering.smoothing.history import DeviceHistory
from cupf.ir.program import Program


class Density:
    """The transition's density over a series."""

    def __init__(self, program: Program, series: Series, constants: np.ndarray, dtype: np.dtype) -> None:
        span = series.span(program, 0, len(series))
        self._program, self._substeps = program, span.substeps
        self._step_values = evaluate.prepare(program, "transition", constants, span.step_inputs["transition"], dtype)

    def leads_to(self, step: int) -> bool:
        """False after a gap of zero, when a particle can only have come from its parent."""
        return self._substeps[step + 1] > self._substeps[step]

    @np.errstate(all="ignore")
    def relative(self, step: int, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """(F, K, N) densities of (F, N, D) `after`, given each of (F, K, N, D) `before`, relative to the largest.

        The first of the K is the parent. If it has no finite density, as where a scale is zero, it gave `after` for
        certain and the others had no chance to, so they all get 0.
        """
        shape = before.shape[:3]
        pairs = np.concatenate((before, np.broadcast_to(after[:, None], before.shape)), axis=-1)
        state = evaluate.blocks_of(self._program, pairs.reshape(shape[0], -1, pairs.shape[-1]))
        logs = evaluate.apply(
            self._program, "transition", self._step_values, self._substeps[step], state, []
        ).log_weight
        logs = np.broadcast_to(0.0 if logs is None else logs, state[0].shape[-2:]).reshape(shape)
        finite = np.isfinite(logs)
        logs = np.where(finite & finite[:, :1], logs, -np.inf)
        return np.fmax(np.exp(logs - logs.max(axis=1, keepdims=True)), 0)  # NaN counts as 0


def walk_back(
    history: DeviceHistory,
    density: Density | None,
    n_paths: int,
    n_candidates: int,
    generators: list[np.random.Generator],
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """From the last step to the first: the step, the paths' (F, N, D) states, and (F,) counts of distinct ones."""

    def uniforms(count: int) -> np.ndarray:
        return np.array([generator.random(count) for generator in generators])

    xp, last = array_module(history.particles), len(history.particles) - 1
    indices = history.draw(last, uniforms(n_paths))
    states = history.states(last, indices)
    yield last, states, _count_distinct(indices)
    for step in range(last, 0, -1):
        indices = history.parents(step, indices)
        if density is not None and density.leads_to(step):
            drawn = history.draw(step - 1, uniforms(n_candidates * n_paths))
            candidates = xp.concatenate((indices, drawn), axis=1).reshape(len(generators), -1, n_paths)
            cumulative = density.relative(step, history.states(step - 1, candidates), states).cumsum(axis=1)
            # Where every candidate has a density of 0, the first, which is the parent, stays.
            chosen = (cumulative > uniforms(n_paths)[:, None] * cumulative[:, -1:]).argmax(axis=1, keepdims=True)
            indices = xp.asarray(np.take_along_axis(to_host(candidates), chosen, axis=1)[:, 0].copy())
        states = history.states(step - 1, indices)
        yield step - 1, states, _count_distinct(indices)


def _count_distinct(indices: Any) -> np.ndarray:
    return 1 + np.count_nonzero(np.diff(np.sort(to_host(indices), axis=1), axis=1), axis=1)
