"""Random code with views, updates in place and keywords gives what plain NumPy gives, or is refused."""

from types import SimpleNamespace

import numpy as np
import pytest
from support.programs import run_stage
from support.random_code import TABLE, random_lines, run

import cupf
from cupf.ir import arrays
from cupf.ir.program import Signature
from cupf.layout import Layout
from cupf.tracer import trace_filter

STARTS = np.array([[1.5, -0.25, 2.75, -1.25, 0.5, 3.25], [-2.5, 1.75, -0.75, 2.25, -3.5, 0.25]])
PLAIN = SimpleNamespace(table=TABLE)


class Lines(cupf.Model):
    table = TABLE

    def __init__(self, lines, size):
        self.lines, self.size = lines, size

    def initial(self, step):
        return np.zeros(self.size)

    def transition(self, x, step):
        return run(self.lines, self, x[:6].copy())

    def log_density(self, y, x, step):
        return 0.0


def outcome(lines):
    expected = np.array([run(lines, PLAIN, start.copy()) for start in STARTS]).T
    try:
        program = trace_filter(Lines(lines, len(expected)), Signature(Layout(((),))))
    except cupf.ModelError as error:
        return "wrong" if "keeps its shape" in str(error) else "refused"
    found, _ = run_stage(program, "transition", np.pad(STARTS.T, ((0, len(expected) - 6), (0, 0))))
    return "right" if np.allclose(found, expected, rtol=1e-12, atol=1e-12) else "wrong"


@pytest.mark.parametrize(("wide", "seeds"), [(arrays.WIDE, range(200)), (2, range(200, 260)), (3, range(260, 320))])
def test_it_is_right_or_refused_and_mostly_right(monkeypatch, wide, seeds):
    monkeypatch.setattr(arrays, "WIDE", wide)  # a lower one sends these small arrays the way of wide ones
    programs = [random_lines(seed, PLAIN, STARTS) for seed in seeds]
    outcomes = [outcome(lines) for lines in programs]
    assert [lines for lines, each in zip(programs, outcomes, strict=True) if each == "wrong"] == []
    assert outcomes.count("right") > 0.6 * len(programs)
