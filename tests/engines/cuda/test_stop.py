"""Ctrl-C ends a launch, however long its model's loops would go on."""

import ctypes
import subprocess
import sys

import numpy as np
import pytest
from support.device.lockstep import emulated_gpu

import cupf

ENDLESS = """
import signal, threading
import numpy as np
import cupf

class Endless(cupf.Model):
    def __init__(self, width):
        self.width = width

    def initial(self, step):
        return step.rng.random(self.width)

    def transition(self, x, step):
        def many(_, x):
            return cupf.loop(2**24, lambda k, x: np.sin(x) + 1, x, until=lambda x: x[0] > step.inputs["goal"])

        return cupf.loop(2**24, many, x, until=lambda x: x[0] > step.inputs["goal"])

    def log_density(self, y, x, step):
        return -x[0]
"""
INTERRUPTED = """
signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background starts with it ignored
for width in (1, 300):
    pf = cupf.ParticleFilter(Endless(width), 5000, seed=1, dtype="float32", device="cuda")
    before = pf.run([0.0], inputs={"goal": 1.5}).log_likelihood
    threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
    try:
        pf.extend([0.0], inputs={"goal": 9.0})
    except KeyboardInterrupt:
        print(pf.log_likelihood == before == pf.run([0.0], inputs={"goal": 1.5}).log_likelihood)
"""


@pytest.mark.gpu
def test_ctrl_c_ends_a_launch_and_leaves_the_filter_as_it_was():
    """In a process of its own, which can be ended if the launch cannot."""
    done = subprocess.run([sys.executable, "-c", ENDLESS + INTERRUPTED], capture_output=True, text=True, timeout=60)
    assert done.stdout.split() == ["True", "True"], done.stderr


@pytest.mark.parametrize("width", [1, 300])
def test_loops_end_once_the_word_is_set(width, monkeypatch):
    exec(ENDLESS, names := {"__name__": __name__})
    with emulated_gpu() as cupy:
        monkeypatch.setattr(cupy.cuda.runtime, "memsetAsync", lambda to, value, size, _: ctypes.memset(to, 1, size))
        pf = cupf.ParticleFilter(names["Endless"](width), 2, seed=1, device="cuda")
        with pytest.warns(RuntimeWarning, match="had not met"):
            result = pf.run([0.0], inputs={"goal": 9.0})
    assert np.all(result.mean < 1)  # a round would have taken it further
