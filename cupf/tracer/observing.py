"""The stage that weighs a particle by an observation, or draws one."""

from typing import Any

from cupf.distributions._algebra import every, narrow, total
from cupf.distributions._base import Distribution, is_present
from cupf.errors import ModelError
from cupf.layout import Layout
from cupf.symbolic.symbols import Symbol, operate, symbols_of
from cupf.symbolic.ufuncs import where
from cupf.tracer.recorder import Recorder, write
from cupf.tracer.returned import MAX_OBSERVED, Returned, matched, shaped, too_many
from cupf.tracer.step import feed


def _latest(recorder: Recorder, *methods: str) -> list[str]:
    """Those of `methods` that the most derived class with any of them defines: a subclass's choice stands."""
    for owner in (recorder.model, *type(recorder.model).__mro__):
        if found := [method for method in methods if method in vars(owner) and recorder.defines(method)]:
            return found
    return [methods[0]]


def weigh(recorder: Recorder, given: Layout) -> tuple[Layout, list[int]]:
    """Returns the layout in which the model sees y, and where each of its values lies in a row."""
    methods = _latest(recorder, "observation", "log_density")
    if len(methods) > 1:
        raise ModelError(
            f"{type(recorder.model).__name__} defines both `observation` and `log_density`. Keep one; beside "
            "`log_density`, name the method that simulates `sample_observation`."
        )
    if methods == ["observation"]:
        return _weigh_by_distribution(recorder, given)
    try:
        return _weigh_by_log_density(recorder, given)
    except ModelError as error:
        # A column is the same as a series of numbers, and only the model can tell which it expects.
        other = Layout(tuple({(): (1,), (1,): ()}.get(shape, shape) for shape in given.shapes), given.names)
        try:
            return _weigh_by_log_density(recorder, other)
        except ModelError:
            raise error from error.__cause__


def _any_present(y: list[Symbol]) -> Symbol:
    return ~every(~is_present(value) for value in y)


def _distributions(recorder: Recorder) -> Returned:
    result = recorder.returned("observation", recorder.x())
    if not result.is_distribution:
        raise ModelError(
            "`observation` must return a distribution, such as Normal(x, sd), or a dict of them. To give a "
            "log-density yourself, define log_density(self, y, x, step) instead."
        )
    return _within_limit(result)


def _within_limit(result: Returned) -> Returned:
    if result.layout.size > MAX_OBSERVED:
        raise ModelError(too_many(result.layout.size))
    return result


def _weigh_by_distribution(recorder: Recorder, given: Layout) -> tuple[Layout, list[int]]:
    with recorder.stage("observation") as draft:
        recorder.show_attributes()
        with recorder.blaming("observation"):
            result = _distributions(recorder)
            positions = matched(result.layout, given)
            y = [feed("y", None, position) for position in range(given.size)]
            draft.weight = total(result.log_terms([y[position] for position in positions])).index
            draft.observed = _any_present(y).index
    return result.layout, positions


def _weigh_by_log_density(recorder: Recorder, layout: Layout) -> tuple[Layout, list[int]]:
    if layout.size > MAX_OBSERVED:
        raise ModelError(f"Each step of y has {layout.size:,} values, but may have {MAX_OBSERVED:,}. Time comes first.")
    with recorder.stage("observation") as draft:
        recorder.show_attributes()
        y = [feed("y", None, position) for position in range(layout.size)]
        with recorder.blaming("log_density"):
            weight = _one_number(recorder.call("log_density", shaped(layout, y), recorder.x()))
            draft.weight, draft.observed = where(_any_present(y), weight, 0).index, _any_present(y).index
    return layout, list(range(layout.size))


def _one_number(result: Any) -> Symbol:
    if isinstance(result, Distribution):
        raise ModelError("`log_density` returned a distribution. Return its .log_density(y), or define `observation`.")
    values = symbols_of(result)
    if values.size != 1:
        raise ModelError(f"`log_density` returned shape {values.shape}, but must return one number. Use np.sum.")
    return narrow(values.item())


def sample(recorder: Recorder) -> Layout:
    """Draws an observation into the values that follow the model's state."""
    methods = _latest(recorder, "observation", "sample_observation", "log_density")
    method = "observation" if "observation" in methods and "sample_observation" not in methods else "sample_observation"
    with recorder.stage("observation") as draft:
        recorder.show_attributes()
        with recorder.blaming(method):
            result = _distributions(recorder) if method == "observation" else recorder.returned(method, recorder.x())
            write(draft, _within_limit(result).drawn(), recorder.layout.size)
        draft.observed = (~operate("isnan", feed("t"))).index  # always, and once for each step
    return result.layout
