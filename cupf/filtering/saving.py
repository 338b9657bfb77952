"""What a saved filter holds, and the checks that it goes through on the way back. docs/saving.md has the format.

The file is a versioned .npz of a JSON header and plain arrays. It holds no pickle, and is written atomically.
"""

import hashlib
import json
import math
import os
import secrets
import shutil
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from cupf.data.timeline import NO_GAPS
from cupf.device.arrays import to_host
from cupf.device.cuda import Device
from cupf.engines.base import FilterState, state_specs
from cupf.engines.numpy.random import STREAM_WORDS
from cupf.errors import ObservationShapeError
from cupf.filtering.advance import Advancer
from cupf.filtering.compiled import CompiledFilter
from cupf.filtering.options import Options, varied_of
from cupf.filtering.position import FilterPosition, require_same_state
from cupf.ir.program import Signature
from cupf.layout import Layout
from cupf.tracer import trace_filter
from cupf.tracer.attributes import public_attributes

_SPELT_OUT = 16  # a larger array is known by its digest
_SAME_MODEL = "Pass the model that the filter was saved with."
FORMAT = 1
_KIND = "cupf.ParticleFilter"


def contents(
    options: Options, device: Device, position: FilterPosition, advancer: Advancer
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The header, and the arrays on the host."""
    state, compiled = position.state, position.compiled
    header = {
        "options": _keywords(options),
        "varied": list(options.varied),
        "device": "cpu" if device.index is None else "cuda",
        "attributes": _described(public_attributes(options.model), leave_out=options.varied),
        "seed": position.seed,
        "time": position.time,
        "steps": position.steps,
        "gap_range": None if position.gap_range == NO_GAPS else position.gap_range,
        "advance": {"seed": advancer.seed, "calls": advancer.calls},
    }
    arrays = {f"varied_{k}": values for k, values in enumerate(options.varied.values())}
    if state is not None and compiled is not None:
        signature: Any = compiled.program.signature
        layouts = {"state": asdict(compiled.program.layout), "observed": asdict(signature.observed)}
        # Format 1 calls the FilterState a cloud.
        header["cloud"] = {**layouts, "inputs": signature.inputs, "log_base": compiled.engine.log_base}
        arrays |= {name: to_host(array) for name, array in state._asdict().items() if array is not None}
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
            self._position = FilterPosition(header["seed"], header["time"], header["steps"], gap_range)
            if header["steps"]:
                cloud = header["cloud"]
                self._state, self._observed = _layout(cloud["state"]), _layout(cloud["observed"])
                self._inputs, self._log_base = _tuples(cloud["inputs"]), cloud["log_base"]
        except (KeyError, TypeError) as error:
            raise _damaged(path, f"it lacks {error}") from None

    def position(self, options: Options, device: Device, check_attributes: bool) -> FilterPosition:
        """Where the filter had got to, on that device."""
        if check_attributes:
            self._check_attributes(options.model)
        if not self._position.steps:
            return self._position
        signature = Signature(self._observed, self._inputs, varied_of(options.varied))
        try:
            program = trace_filter(options.model, signature)
        except ObservationShapeError as error:
            raise ValueError(f"This model does not observe what the saved filter did. {_SAME_MODEL}") from error
        require_same_state(self._state, program.layout, _SAME_MODEL)
        compiled = CompiledFilter(options, program, device)
        return self._position._replace(state=self._filter_state(compiled), compiled=compiled)

    def _check_attributes(self, model: Any) -> None:
        now = _described(public_attributes(model))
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

    def _filter_state(self, compiled: CompiledFilter) -> FilterState:
        settings, device, log_base = compiled.options.settings, compiled.device, compiled.engine.log_base
        specs = state_specs(settings, compiled.program.n_states)
        particles, log_weights = (self._array(name, *spec) for name, spec in specs.items())
        failed_at = self._array("failed_at", (settings.n_filters,), np.int64)
        if self._log_base != log_base:
            log_weights[failed_at < 0] -= log_weights[failed_at < 0].max(axis=1, keepdims=True)
            log_weights *= math.log(self._log_base, log_base)
        particles[failed_at >= 0], log_weights[failed_at >= 0] = 0, -np.inf
        streams = None
        if compiled.engine_name == "numpy" and "streams" in self._arrays:
            streams = self._array("streams", (settings.n_filters, STREAM_WORDS), np.uint64)
        log_likelihood = self._array("log_likelihood", (settings.n_filters,), np.float64)
        return FilterState(device.put(particles), device.put(log_weights), log_likelihood, failed_at, streams)

    def _array(self, name: str, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        array = self._arrays.get(name)
        if array is None or array.shape != shape or array.dtype.name != np.dtype(dtype).name:
            raise _damaged(self._path, f"it lacks {name} of shape {shape} in {np.dtype(dtype)}")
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


def write_archive(path: str | os.PathLike, header: dict[str, Any], arrays: dict[str, Any]) -> None:
    text = json.dumps({"kind": _KIND, "format": FORMAT, **header}, default=_plain)
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".cupf-{secrets.token_hex(8)}.tmp")
    try:
        with open(draft, "xb") as file:
            if target.is_file():
                shutil.copymode(target, draft)  # a private file stays private
            np.savez(file, header=np.frombuffer(text.encode(), np.uint8), **arrays)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None  # the draft's name would mean nothing
    finally:
        if os.path.exists(draft):
            draft.unlink()


def read_archive(path: str | os.PathLike) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    with open(path, "rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                header = json.loads(archive["header"].tobytes())
                if header["kind"] != _KIND:
                    raise ValueError(f"it holds a {header['kind']}")
                if header["format"] <= FORMAT:
                    return header, {name: archive[name] for name in archive.files}
        except (zipfile.BadZipFile, zlib.error, OSError, EOFError, KeyError, TypeError, ValueError) as error:
            raise _damaged(path, error) from None
    raise ValueError(
        f"{os.fspath(path)} was saved in format {header['format']} by a newer version of cupf, and this one reads "
        f"up to format {FORMAT}. Upgrade cupf."
    )


def _damaged(path: str | os.PathLike, cause: object) -> ValueError:
    return ValueError(
        f"{os.fspath(path)} is cut off, damaged, or not a saved filter ({cause}). Pass a whole file that "
        "ParticleFilter.save wrote."
    )


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"The name {value!r} cannot be saved. Name states, channels and inputs with text or numbers.")
