"""What a saved filter holds, and the checks that it goes through on the way back. docs/saving.md has the format."""

import hashlib
import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from cupf.data.timeline import NO_GAPS
from cupf.device.arrays import placed
from cupf.device.cuda import to_host
from cupf.engines.base import Cloud
from cupf.engines.numpy.random import STREAM_WORDS
from cupf.errors import ObservationShapeError
from cupf.filtering.advance import Advancer
from cupf.filtering.archive import damaged
from cupf.filtering.options import Options
from cupf.filtering.plans import Plan, Planner, require_same_state
from cupf.filtering.position import Position
from cupf.layout import Layout
from cupf.tracer.attributes import parameters
from cupf.tracer.signature import Signature
from cupf.tracer.trace import trace_filter

_SPELT_OUT = 16  # a larger array is known by its digest
_SAME_MODEL = "Pass the model that the filter was saved with."


def contents(planner: Planner, position: Position, advancer: Advancer) -> tuple[dict[str, Any], dict[str, Any]]:
    """The header, and the arrays on the host."""
    options, cloud, plan = planner.options, position.cloud, position.plan
    header = {
        "options": _keywords(options),
        "varied": list(options.varied),
        "device": "cpu" if planner.device_index is None else "cuda",
        "attributes": _described(parameters(planner.model), leave_out=options.varied),
        "seed": position.seed,
        "time": position.time,
        "steps": position.steps,
        "gap_range": None if position.gap_range == NO_GAPS else position.gap_range,
        "advance": {"seed": advancer.seed, "calls": advancer.calls},
    }
    arrays = {f"varied_{k}": values for k, values in enumerate(options.varied.values())}
    if cloud is not None and plan is not None:
        layouts = {"state": vars(plan.program.layout), "observed": vars(plan.signature.observed)}
        header["cloud"] = {**layouts, "inputs": plan.signature.inputs, "log_base": plan.engine.log_base}
        arrays |= {name: to_host(array) for name, array in cloud._asdict().items() if array is not None}
    return header, arrays


class Saved:
    """The contents of a file or a pickle, found whole. `path` names it in errors."""

    def __init__(self, path: str | os.PathLike, header: dict[str, Any], arrays: dict[str, Any]) -> None:
        self._path, self._arrays = path, arrays
        try:
            varied = {name: self._arrays[f"varied_{k}"] for k, name in enumerate(header["varied"])}
            self.keywords = {**header["options"], "vary": varied}
            self.device = "cpu" if header["device"] == "cpu" else "auto"
            self.advancing = header["advance"]["seed"], header["advance"]["calls"]
            self._attributes = header["attributes"]
            gap_range = _tuples(header["gap_range"]) or NO_GAPS
            self._position = Position(header["seed"], header["time"], header["steps"], gap_range)
            if header["steps"]:
                cloud = header["cloud"]
                self._state, self._observed = _layout(cloud["state"]), _layout(cloud["observed"])
                self._inputs, self._log_base = _tuples(cloud["inputs"]), cloud["log_base"]
        except (KeyError, TypeError) as error:
            raise damaged(path, f"it lacks {error}") from None

    def position(self, planner: Planner, check_attributes: bool) -> Position:
        """Where the filter had got to, on the planner's device."""
        if check_attributes:
            self._check_attributes(planner.model)
        if not self._position.steps:
            return self._position
        signature = Signature(self._observed, self._inputs, planner.options.varied_shapes)
        try:
            program = trace_filter(planner.model, signature)
        except ObservationShapeError as error:
            raise ValueError(f"This model does not observe what the saved filter did. {_SAME_MODEL}") from error
        require_same_state(self._state, program.layout, _SAME_MODEL)
        plan = planner.plan_for(signature, program)
        return self._position._replace(cloud=self._cloud(planner, plan), plan=plan)

    def _check_attributes(self, model: Any) -> None:
        now = _described(parameters(model))
        changed = [
            f"{name} was {was}, and is {now.get(name, 'absent')}"
            for name, was in self._attributes.items()
            if now.get(name) != was
        ]
        if changed:
            raise ValueError(
                f"This model does not fit the saved filter: {'; '.join(changed)}. {_SAME_MODEL} To go on with other "
                "values, pass check_attributes=False."
            )

    def _cloud(self, planner: Planner, plan: Plan) -> Cloud:
        settings, index = planner.options.settings, planner.device_index
        shape = (settings.n_filters, settings.n_particles, plan.program.n_states)
        particles = self._array("particles", shape, settings.dtype)
        log_weights = self._array("log_weights", shape[:2], settings.dtype)
        failed_at = self._array("failed_at", shape[:1], np.int64)
        if self._log_base != plan.engine.log_base:
            log_weights[failed_at < 0] -= log_weights[failed_at < 0].max(axis=1, keepdims=True)
            log_weights *= math.log(self._log_base, plan.engine.log_base)
        particles[failed_at >= 0], log_weights[failed_at >= 0] = 0, -np.inf
        streams = None
        if index is None and "streams" in self._arrays:
            streams = self._array("streams", (shape[0], STREAM_WORDS), np.uint64)
        log_likelihood = self._array("log_likelihood", shape[:1], np.float64)
        return Cloud(placed(particles, index), placed(log_weights, index), log_likelihood, failed_at, streams)

    def _array(self, name: str, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        array = self._arrays.get(name)
        if array is None or array.shape != shape or array.dtype.name != np.dtype(dtype).name:
            raise damaged(self._path, f"it lacks {name} of shape {shape} in {np.dtype(dtype)}")
        return np.array(array, dtype, order="C")  # a copy: `copy.copy` passes the first filter's own


def _keywords(options: Options) -> dict[str, Any]:
    """The arguments that make the same filter."""
    settings = options.settings
    return {
        "n_particles": settings.n_particles,
        "batch": options.batch,
        "t0": options.t0,
        "seed": options.seed,
        "resampling": settings.resampling,
        "ess_threshold": settings.ess_threshold,
        "record": options.record,
        "quantiles": None if options.quantiles is None else options.quantiles.tolist(),
        "dtype": settings.dtype.name,
        "on_nan": "drop" if settings.drop_nan else "raise",
    }


def _described(attributes: Mapping, leave_out: Any = ()) -> dict[str, str]:
    """Text for each attribute that is text, numbers or a dict of those. Equal values give equal text."""
    described: dict[str, str] = {}
    for name, value in attributes.items():
        if name in leave_out:
            continue
        if isinstance(value, Mapping):
            described |= _described({f"{name}[{key}]": item for key, item in value.items()})
        elif isinstance(value, str):
            described[name] = repr(str(value))
        elif (text := _described_numbers(value)) is not None:
            described[name] = text
    return described


def _described_numbers(value: Any) -> str | None:
    try:
        array = np.asarray(to_host(value))
    except (ValueError, TypeError):
        return None
    if array.dtype.kind not in "biuf":
        return None
    array = np.asarray(array, "<f8", order="C")
    if array.size <= _SPELT_OUT:
        return repr(array.tolist())
    return f"an array of shape {array.shape} with SHA-256 {hashlib.sha256(array.data).hexdigest()}"


def _layout(fields: dict[str, Any]) -> Layout:
    return Layout(_tuples(fields["shapes"]), _tuples(fields["names"]))


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
