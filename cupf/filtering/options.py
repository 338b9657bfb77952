"""Checks the filter's keywords."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cupf.data.coerce import as_floats, finite_number, is_pandas, whole_number
from cupf.engines.base import Settings
from cupf.engines.numpy.resampling import SCHEMES
from cupf.layout import Shape
from cupf.seeds import checked_seed
from cupf.tracer.attributes import attribute_shape

MAX_PARTICLES = 2**30
MAX_FILTERS = 2**31 - 1
RECORDS = ("mean", "var", "cov", "history")

# Purposes for `seeds.key`: a simulation and a filter that share a seed share no draws.
FILTERING, ADVANCING, SIMULATING, FORECASTING = range(4)


@dataclass(frozen=True, eq=False)
class Options:
    settings: Settings
    batch: int | None  # None if outputs have no leading axis
    varied: dict[str, np.ndarray]  # each (B, *the attribute's shape)
    t0: float | None
    seed: int | None
    record: tuple[str, ...]
    quantiles: np.ndarray | None

    @property
    def varied_shapes(self) -> tuple[tuple[str, Shape], ...]:
        return tuple((name, values.shape[1:]) for name, values in self.varied.items())


def read_settings(
    n_filters: Any,
    n_particles: Any,
    *,
    resampling: Any = "systematic",
    ess_threshold: Any = 0.5,
    dtype: Any = "float64",
    on_nan: Any = "raise",
) -> Settings:
    """Settings that record nothing but the likelihood."""
    threshold = finite_number(ess_threshold, "ess_threshold")
    if not 0 <= threshold <= 1:
        raise ValueError(f"ess_threshold is {threshold}. Pass a share of the particles, from 0 (never) to 1 (always).")
    return Settings(
        n_filters=whole_number(n_filters, "batch", 1, MAX_FILTERS),
        n_particles=whole_number(n_particles, "n_particles", 1, MAX_PARTICLES),
        dtype=_read_dtype(dtype),
        resampling=one_of(resampling, "resampling", SCHEMES),
        ess_threshold=threshold,
        moments=0,
        drop_nan=one_of(on_nan, "on_nan", ("raise", "drop")) == "drop",
    )


def read_options(
    model: Any,
    n_particles: Any,
    *,
    batch: Any = None,
    vary: Any = None,
    t0: Any = None,
    seed: Any = None,
    record: Any = (),
    quantiles: Any = None,
    **keywords: Any,
) -> Options:
    """`keywords` are those of `read_settings`."""
    settings = read_settings(1 if batch is None else batch, n_particles, **keywords)
    varied = read_varied(model, vary)
    sizes = {f"vary[{name!r}]": len(values) for name, values in varied.items()}
    if batch is not None:
        sizes["batch"] = settings.n_filters
    if len(set(sizes.values())) > 1:
        counts = ", ".join(f"{name} has {size}" for name, size in sizes.items())
        raise ValueError(f"The numbers of filters disagree: {counts}. Give each one value for every filter.")
    batch = next(iter(sizes.values()), None)
    record, levels = _read_record(record), _read_quantiles(quantiles)
    # An angle's quantiles are taken about its mean.
    moments = 3 if "cov" in record else 2 if "var" in record else int("mean" in record or levels is not None)
    history = "history" in record or levels is not None
    return Options(
        replace(settings, n_filters=batch or 1, moments=moments, history=history),
        batch,
        varied,
        None if t0 is None else finite_number(t0, "t0"),
        None if seed is None else checked_seed(seed),
        record,
        levels,
    )


def read_varied(model: Any, vary: Any, keyword: str = "vary") -> dict[str, np.ndarray]:
    """A float64 copy of each attribute's values, one for each filter."""
    if vary is None:
        return {}
    if not isinstance(vary, Mapping) and not is_pandas(vary, "DataFrame"):
        raise TypeError(f"{keyword} is a {type(vary).__name__}. Pass a dict from attribute names to their values.")
    varied = {}
    for name, given in vary.items():
        shape, label = attribute_shape(model, name), f"{keyword}[{name!r}]"
        values = as_floats(given, label)
        if not values.ndim or values.shape[1:] != shape:
            raise ValueError(
                f"{label} has shape {values.shape}, and the attribute has shape {shape}. Pass one leading axis "
                "more than the attribute has, with a value for each filter."
            )
        whole_number(len(values), f"The length of {label}", 1, MAX_FILTERS)
        varied[name] = np.array(values, np.float64, order="C")
    return varied


def one_of(value: Any, name: str, known: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in known:
        raise ValueError(f"{name} is {value!r}. Pass one of {', '.join(map(repr, known))}.")
    return value


def _read_dtype(dtype: Any) -> np.dtype:
    try:
        name = np.dtype(dtype).name
    except TypeError:
        name = dtype
    return np.dtype(one_of(name, "dtype", ("float32", "float64")))


def _read_record(record: Any) -> tuple[str, ...]:
    names = () if record is None else record if np.iterable(record) and not isinstance(record, str) else (record,)
    return tuple(one_of(name, "A name in record", RECORDS) for name in names)


def _read_quantiles(quantiles: Any) -> np.ndarray | None:
    if quantiles is None:
        return None
    levels = np.array(as_floats(quantiles, "quantiles"), np.float64, ndmin=1)
    if levels.ndim > 1 or not levels.size or not ((levels >= 0) & (levels <= 1)).all():
        raise ValueError(f"quantiles is {quantiles!r}. Pass probabilities from 0 to 1, such as [0.05, 0.5, 0.95].")
    levels.flags.writeable = False  # every result shares it
    return levels
