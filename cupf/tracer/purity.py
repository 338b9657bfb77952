"""A method is traced once and stands for every call, so each call must do the same. This finds those that do not."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from cupf.errors import ModelError, warn
from cupf.symbolic import messages
from cupf.tracer.attributes import held_by
from cupf.tracer.errors import Refused, shown
from cupf.tracer.outside import replaced
from cupf.tracer.outside.contents import Contents, contents
from cupf.tracer.outside.generators import Draw, Generators, Observer, may_seed, own_draw
from cupf.tracer.outside.reach import Reach, Variable
from cupf.tracer.recorder import Recorder

Stage = Callable[[Recorder], None]


def recorded_purely(
    new: Callable[[Recorder | None], Recorder],
    stages: Sequence[Stage],
    reach: Reach,
    afresh: Callable[[], AbstractContextManager[None]],
) -> Recorder:
    """Records the stages, of which the first is `initial`.

    `new` makes a Recorder, given any earlier one. Within `afresh()`, the globals are as they were at the start.
    """

    def observe() -> dict[int, Draw]:
        with afresh():  # and with a new copy of the model, since a draw may have been cached
            recorder = new(None)
            observer = Observer(_Watch(recorder, reach).shared(), reach, lambda: recorder.title)
            return observer.draws_in(lambda: [stage(recorder) for stage in stages])

    first = new(None)
    watch = _Watch(first, reach)
    generators, changed = Generators(watch.shared()), False
    for stage in stages:
        stage(first)
        changed |= bool(watch.changes())
    if (generators.moved() or may_seed(reach)) and (draw := own_draw(observe)):
        generators.put_back()
        raise ModelError(shown(*draw, messages.GLOBAL_DRAW))
    again = new(first)
    _repeat(again, stages)  # shows what no comparison can, such as the time of day
    if changed:
        _refuse_memory(again, stages, watch)
    return first


class _Watch:
    """Compares the attributes, and the variables outside the model, with what they were at the last look."""

    def __init__(self, recorder: Recorder, reach: Reach) -> None:
        self.model, self.reach = recorder.model, reach
        self.varied = {each.name for each in recorder.signature.varied}  # the Recorder itself sets and checks these
        self.last = self._look()

    def _look(self) -> dict[str | int, Contents]:
        """An attribute goes by its name, and a variable by its position."""
        values: list[tuple[Any, Any]] = [
            *held_by(self.model).items(),
            *enumerate(each.get() for each in self.reach.variables),
        ]
        return {key: contents(value, self.model) for key, value in values if key not in self.varied}

    def shared(self) -> list[Any]:
        return [each for held in self.last.values() for each in held.shared]

    def changes(self) -> list[Variable]:
        before, self.last = self.last, self._look()
        keys = [key for key, now in self.last.items() if key not in before or now.checksum != before[key].checksum]
        keys += before.keys() - self.last.keys()
        return [Variable(self.model, key, key) if isinstance(key, str) else self.reach.variables[key] for key in keys]


def _repeat(again: Recorder, stages: Sequence[Stage]) -> None:
    assert again.earlier is not None
    for stage in stages:
        stage(again)
    for name, graph in again.graphs.items():
        if (graph.writes, graph.weight) != (again.earlier.graphs[name].writes, again.earlier.graphs[name].weight):
            raise ModelError(f"In {type(again.model).__name__}.{name}: {messages.NOT_REPEATABLE}")


def _refuse_memory(again: Recorder, stages: Sequence[Stage], watch: _Watch) -> None:
    """The methods have changed something. That is harmless if it settles, in each order that a filter calls them.

    Outside the model it may be a timer or a count of calls, so it is refused only if it changes what is recorded.
    """
    changing = watch.changes()
    if own := [each for each in changing if each.holder is again.model]:
        raise _changing(again, own[0])
    for order in (stages[1:], *([stage] for stage in stages[1:])):
        _repeat(again, order)
        watch.changes()
        _repeat(again, order)
        changing += watch.changes()
    for variable in {(id(each.holder), each.key): each for each in changing}.values():
        if not _is_log(variable, again, stages[1:], watch.reach):
            if variable.holder is again.model:
                raise _changing(again, variable)
            warn(f"In {type(again.model).__name__}: {messages.CHANGING_OUTSIDE.format(name=variable.name)}")


def _changing(recorder: Recorder, variable: Variable) -> ModelError:
    return ModelError(f"In {type(recorder.model).__name__}: {messages.CHANGING.format(name=variable.name)}")


def _is_log(variable: Variable, again: Recorder, stages: Sequence[Stage], reach: Reach) -> bool:
    """Whether the methods only add to it, and never look."""
    log = _Log(messages.CHANGING.format(name=variable.name))
    try:
        with replaced([(variable, log)], reach.assigned):
            _repeat(again, stages)
            return variable.get() is log
    except (ValueError, TypeError, AttributeError):
        return False


class _Log(Refused):
    def _itself(self, *_: Any, **__: Any) -> "_Log":
        return self

    def __getattr__(self, name: str) -> Any:  # type: ignore[override]
        return super().__getattr__() if name.startswith("_") else self

    def _nothing(self, *_: Any, **__: Any) -> None:
        pass

    __add__ = __sub__ = __getitem__ = __call__ = _itself
    __setitem__ = append = extend = add = update = _nothing
