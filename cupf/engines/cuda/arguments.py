"""The filter kernel's one argument, whose fields `cuda/filter/arguments.cuh` lists and explains."""

import numpy as np

from cupf.device.launch import by_value, struct_type
from cupf.engines.codegen import real_type

_FILE = "filter/arguments.cuh"


class Arguments:
    """Each attribute is the struct of that name. What is set on them holds for every later launch."""

    def __init__(self, dtype: np.dtype) -> None:
        self.whole = whole = struct_type(_FILE, "Arguments", real=real_type(dtype))()
        self.sizes, self.span, self.state, self.given = whole.sizes, whole.span, whole.state, whole.given
        self.results, self.history, self.scratch = whole.results, whole.history, whole.scratch
        # ctypes makes a new object whenever it is asked for an array or a struct, which would show in `advance`.
        self.particles, self.log_weights = self.state.particles, self.state.log_weights
        self.by_value = (by_value(whole),)
        self._key: int | None = None

    def set_key(self, key: int) -> None:
        """The key of each of Philox's ten rounds, as `round_key` in cuda/math/random.cuh gives them."""
        if key != self._key:
            high, low = divmod(key, 2**32)
            halves = (((high + k * 0xBB67AE85) % 2**32, (low + k * 0x9E3779B9) % 2**32) for k in range(10))
            self.whole.keys.of, self._key = tuple(upper << 32 | lower for upper, lower in halves), key


def step_input_table(entries: list[dict[str, int]]) -> np.ndarray:
    """The bytes of a `StepInput` with each entry's fields."""
    struct = struct_type(_FILE, "StepInput")
    return np.frombuffer(b"".join(bytes(struct(**entry)) for entry in entries), np.uint8)
