"""A job in a process of its own, so that a crash, a fault on the GPU or a hang costs that job alone."""

import os
import traceback
from collections.abc import Callable, Iterator
from multiprocessing import get_context
from typing import Any


class Failure(Exception):
    pass


def _serve(pipe, environment: dict[str, str], job: Callable[..., Iterator], arguments: tuple) -> None:
    os.environ.update(environment)
    try:
        for value in job(*arguments):
            pipe.send(value)
            pipe.recv()
    except Exception as error:
        traceback.print_exc()
        pipe.send(Failure(f"{type(error).__name__}: {error}"))


class Worker:
    """Runs a generator up to its first value at once, and on to each later one only when that is asked for."""

    def __init__(self, job: Callable[..., Iterator], *arguments: Any, environment: dict[str, str], patience: float):
        context = get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, environment, job, arguments), daemon=True)
        self._process.start()
        theirs.close()
        self._patience, self._started, self.failure = patience, False, None

    def next(self) -> Any:
        """The next value, or None from the time that the job has failed. `failure` then says why."""
        if self.failure:
            return None
        try:
            if self._started:
                self._pipe.send(None)
            self._started = True
            answered = self._pipe.poll(self._patience)
            value = self._pipe.recv() if answered else Failure(f"no answer in {self._patience:g} s")
        except (EOFError, OSError):
            value = Failure("its process died")
        if not isinstance(value, Failure):
            return value
        self.failure = str(value)
        self.close()
        return None

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()
