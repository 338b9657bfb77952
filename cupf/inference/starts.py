"""Where chains and starts begin."""

from typing import Any, NamedTuple

import numpy as np

from cupf.data.coerce import whole_number
from cupf.filtering.options import MAX_FILTERS, read_varied
from cupf.inference.transforms import Space


class Default(int):
    """A number of chains or starts that the caller did not give, so the rows of `init` or `vary` overrule it."""


class Origins(NamedTuple):
    free: np.ndarray  # (n, d): `init`, and the model's values for the attributes that it leaves out
    scattered: np.ndarray  # (d,) bool: the latter

    def scatter(self, spread: np.ndarray, key: int) -> np.ndarray:
        """Row k depends on the key and k alone."""
        return self.free + self.scattered * spread * np.random.default_rng(key).standard_normal(self.free.shape)


def read_init(model: Any, init: Any, space: Space, keyword: str) -> dict[str, np.ndarray]:
    given = read_varied(model, init, "init")
    if unknown := [name for name in given if name not in space.names]:
        raise ValueError(
            f"init names {unknown[0]!r}, which is not in {keyword}: {', '.join(space.names)}. Add it there, or set it "
            "on the model."
        )
    return given


def count_runs(count: Any, keyword: str, **rows: dict[str, np.ndarray]) -> int:
    """The number of chains or starts, on which the keyword and every array in `rows` must agree."""
    sizes = {} if isinstance(count, Default) else {keyword: whole_number(count, keyword, 1, MAX_FILTERS)}
    sizes |= {f"{group}[{name!r}]": len(values) for group, each in rows.items() for name, values in each.items()}
    if len(set(sizes.values())) > 1:
        counts = ", ".join(f"{name} has {size}" for name, size in sizes.items())
        raise ValueError(f"The numbers of {keyword} disagree: {counts}. Give each one value for every one of them.")
    return next(iter(sizes.values()), int(count))


def find_origins(model: Any, given: dict[str, np.ndarray], space: Space, count: int, limit: str) -> Origins:
    """`limit` is what the ranges come from, for the error."""
    own = {name: np.asarray(getattr(model, name), np.float64) for name in space.names if name not in given}
    rows = given | {name: np.broadcast_to(value, (count, *value.shape)) for name, value in own.items()}
    natural = space.join(rows, count)
    free = space.free(natural)
    scattered = space.join({name: np.full(values.shape[1:], name in own) for name, values in rows.items()})
    if not np.isfinite(free).all():
        row, k = np.argwhere(~np.isfinite(free))[0]
        source, scale = "The model starts" if scattered[k] else f"Row {row} of init starts", space.scales[k]
        raise ValueError(
            f"{source} at {space.labels[k]}={natural[row, k]:.9g}, outside its {limit}. Start strictly between "
            f"{scale.low:.9g} and {scale.high:.9g}: set the attribute, or pass init."
        )
    return Origins(free, scattered)
