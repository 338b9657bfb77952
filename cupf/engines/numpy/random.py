"""The NumPy engine's random streams: one SFC64 generator a filter, whose whole state is a row of six words."""

import numpy as np

from cupf.engines.base import Settings

STREAM_WORDS = 6  # SFC64's four, then whether half a word is left over, and that half


def new_streams(key: int, step: int, settings: Settings) -> np.ndarray:
    """Each filter's row is one block of Philox, so it depends on the key, the step and its own index alone."""
    blocks = np.random.Philox(key=key, counter=[settings.first_filter, step, 0, 0])
    streams = np.zeros((settings.n_filters, STREAM_WORDS), np.uint64)
    streams[:, :4] = blocks.random_raw((settings.n_filters, 4))
    return streams


class Generators:
    """A few generators that take each group of filters' streams in turn; making one costs more than setting it."""

    def __init__(self, count: int) -> None:
        self._generators = [np.random.Generator(np.random.SFC64(0)) for _ in range(count)]

    def at(self, streams: np.ndarray) -> list[np.random.Generator]:
        generators = self._generators[: len(streams)]
        for generator, words in zip(generators, streams, strict=True):
            generator.bit_generator.state = {
                "bit_generator": "SFC64",
                "state": {"state": words[:4]},
                "has_uint32": int(words[4]),
                "uinteger": int(words[5]),
            }
        return generators

    def streams(self, count: int) -> np.ndarray:
        """Where the first `count` have got to."""
        states = (generator.bit_generator.state for generator in self._generators[:count])
        return np.array([[*s["state"]["state"].tolist(), s["has_uint32"], s["uinteger"]] for s in states], np.uint64)
