"""The progress bar of long runs, for terminals and notebooks."""

import contextlib
import functools
import sys
import warnings
from typing import Any

_PATIENCE_SECONDS = 2.0


class _NoBar(contextlib.AbstractContextManager):
    """Making even a disabled tqdm bar would take as long as a `step`."""

    def update(self, count: int) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        pass


def progress_bar(total: int, progress: bool | None, unit: str) -> Any:
    """A tqdm bar. With `progress` None it appears after a couple of seconds, and never in a pipe or a log."""
    if progress is None:
        # To tqdm, None means "unless it is a terminal", which a notebook's output is not.
        disable = False if "ipykernel" in sys.modules else None
        return _tqdm()(total=total, unit=unit, delay=_PATIENCE_SECONDS, leave=False, disable=disable)
    return _tqdm()(total=total, unit=unit, disable=False) if progress else _NoBar()


@functools.cache
def _tqdm() -> Any:
    """It is slow to import, and short runs never need it."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "IProgress not found")  # a notebook without widgets gets the text bar
        from tqdm.auto import tqdm
    return tqdm
