"""The one way to run a filter: filtering, simulating, smoothing, sharding and fitting all come through here."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from cupf.data.series import Series
from cupf.device.arrays import to_host
from cupf.device.cuda import Device
from cupf.engines import ENGINES, engine_for
from cupf.engines.base import FilterState, StepResults, count_bytes, state_specs
from cupf.errors import ModelError
from cupf.filtering.diagnostics.loops import warn_of_unfinished
from cupf.filtering.diagnostics.nan import nan_error
from cupf.filtering.diagnostics.rounding import RoundingCheck, few_of
from cupf.filtering.diagnostics.times import TimesCheck
from cupf.filtering.diagnostics.weights import collapsed_below, warn_of_weights
from cupf.filtering.options import Options
from cupf.ir.program import Program
from cupf.progress import progress_bar

# Sees a span's results while its history is still on the device, and which steps they are. Returns what to keep.
OnSpan = Callable[[StepResults, slice], StepResults]

_BY_FILTER = ("log_likelihood", "nan_at", "least_ess", "unfinished")
_BY_STEP = tuple(name for name in StepResults._fields if name not in _BY_FILTER)
_KEPT_BYTES = 1 << 26  # a state no larger is kept through its span, so that a NaN is soon found again


class CompiledFilter:
    """A Program on a named engine. It runs any series of the shapes that the Program was traced for."""

    def __init__(self, options: Options, program: Program, device: Device) -> None:
        self.options, self.program, self.device, self.engine_name = options, program, device, engine_for(device)
        self.engine = ENGINES[self.engine_name](program, options.settings, device)
        self._is_large = count_bytes(state_specs(options.settings, program.n_states)) > _KEPT_BYTES
        self._collapsed_below = collapsed_below(options.settings.n_particles)
        self._times, self._rounding = TimesCheck(program), RoundingCheck(program, options.settings.dtype)

    @functools.cached_property
    def constants(self) -> np.ndarray:
        return self.program.constants(self.options.varied)

    def run(
        self,
        series: Series,
        key: int,
        state: FilterState | None = None,
        *,
        varied: dict[Any, np.ndarray] | None = None,
        restart: bool = False,
        on_span: OnSpan | None = None,
        join: bool = True,
        warns: bool = True,
        progress: bool | None = False,
    ) -> tuple[FilterState, StepResults]:
        """Runs one step or more, in spans short enough for Ctrl-C and the progress bar. A NaN raises ModelError.

        Args:
            state: what to go on from, which is left as it was. Without one, the filters start from `initial`.
            varied: values of the varied attributes, in place of those in the options.
            restart: runs `initial` on the resampled `state`, which is given up. The steps are then counted from 1.
            join: False keeps only the last span's results, but for `unfinished`.
            warns: False leaves it to the caller to warn of an answer that may be wrong, as a worker must.

        Returns:
            The state after the last step, and the results, on the host.
        """
        program, n_steps, fresh = self.program, len(series), state is None
        constants = self.constants if varied is None else program.constants(varied)
        substeps = series.most_substeps(program)
        longest = 1 if n_steps == 1 else self.engine.longest_span(substeps)
        if several := n_steps > longest:
            series.span(program, n_steps - 1, n_steps)  # an input that ends too soon is found now, not after the run
        if warns and self._times.applies:
            self._times.of(series)
        if warns and fresh:
            self._rounding.at_start(series, constants)
        joined: dict[str, Any] = {}
        unfinished: Any = 0
        store, kept, alone = None, (0, state), self.options.settings.n_filters == 1  # NumPy's overhead shows in `step`
        with progress_bar(n_steps, progress if several else bool(progress), "step") as bar:
            for start in range(0, n_steps, longest):
                stop = min(start + longest, n_steps)
                span = series.span(program, start, stop)
                if restart:  # no engine resamples before step 0
                    span = span._replace(first_step=span.first_step + 1, restart=not start)
                if store:  # a GPU need not wait while the span before is stored
                    span = span._replace(overlap=store)
                reuse = restart or (start > 0 and self._is_large)
                kept = kept if reuse else (start, state)
                state, results = self.engine.filter(state, span, constants, key, reuse)
                if (results.nan_at.item() if alone else results.nan_at.max()) >= 0:
                    del state  # running the steps again needs its memory
                    raise self._nan_error(series, key, *kept, results.nan_at)
                if results.unfinished is not None:
                    unfinished = np.maximum(unfinished, results.unfinished)
                    results = results._replace(unfinished=unfinished)
                if on_span:
                    results = on_span(results, slice(start, stop))
                if results.particles is not None:
                    results = StepResults(*map(to_host, results))
                if several and join:
                    store = functools.partial(_store, joined, results, slice(start, stop), n_steps)
                bar.update(stop - start)
        assert state is not None
        if store:
            store()
            # They are added in order, as an engine adds them, so that the bits do not depend on the spans.
            total = state.log_likelihood if fresh else joined["increments"].cumsum(axis=1)[:, -1]
            results = results._replace(log_likelihood=np.where(state.failed_at < 0, total, -np.inf), **joined)
        if warns and (results.least_ess.item() if alone else results.least_ess.min()) < self._collapsed_below:
            warn_of_weights(self.options, series, state.failed_at, results.ess)
        elif warns and self._rounding.applies:
            self._rounding.of_weights(series, constants, results.log_likelihood, results.increments)
        if warns and results.unfinished is not None:
            warn_of_unfinished(program, results.unfinished)
        if warns and self._rounding.counted:  # means are on the host already, where particles may not be
            self._rounding.at_end(few_of(state.particles) if results.mean is None else results.mean[:, -1])
        return state, results

    def _nan_error(
        self, series: Series, key: int, start: int, state: FilterState | None, nan_at: np.ndarray
    ) -> ModelError:
        """`state` is the one before the series' step `start`. The steps from there up to the NaN are run again."""
        step = int(nan_at[nan_at >= 0].min())
        stop, longest = step - series.first_step, self.engine.longest_span(series.most_substeps(self.program))
        for first in range(start, stop, longest):
            span = series.span(self.program, first, min(first + longest, stop))
            state, _ = self.engine.filter(state, span, self.constants, key, first > start)
        return nan_error(self.options, self.program, series, step, int(np.argmax(nan_at == step)), state)


def _store(joined: dict[str, Any], results: StepResults, steps: slice, n_steps: int) -> None:
    joined["least_ess"] = np.minimum(joined.get("least_ess", np.inf), results.least_ess)
    for name in _BY_STEP:
        part = getattr(results, name)
        if part is not None:
            if name not in joined:
                joined[name] = np.empty((len(part), n_steps, *part.shape[2:]), part.dtype)
            joined[name][:, steps] = part
