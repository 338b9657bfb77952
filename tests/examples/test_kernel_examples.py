"""The examples of the stand-alone kernels, run as a user runs them."""

import re
import runpy
import sys
from pathlib import Path

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(device, tmp_path, monkeypatch, capsys):
    """Runs an example in an empty folder, checks its picture, and gives what it printed."""
    matplotlib.use("Agg")
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments, *(["--gpu"] if device == "cuda" else [])])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        assert plt.imread(f"{name}.png")[..., :3].std() > 0.05
        return capsys.readouterr().out

    yield run
    plt.close("all")


def test_align_scans_undoes_the_turn_that_it_made(run):
    printed = run("align_scans")
    assert printed.startswith("Converged")
    assert float(re.search(r"rotation (\S+)", printed)[1]) == pytest.approx(12, abs=0.3)


def test_align_scans_reads_files(run):
    cloud = np.random.default_rng(0).random((200, 3))
    np.save("source.npy", cloud)
    np.savetxt("target.xyz", cloud + [0.01, 0.02, 0.03])
    assert "translation [0.01 0.02 0.03]" in run("align_scans", "source.npy", "target.xyz", "--max-distance", "0.2")
    Path("target.csv").write_text("x;y;z\n1;2;3\n")
    with pytest.raises(SystemExit, match="target.csv.*lines like"):
        run("align_scans", "source.npy", "target.csv")


def test_template_matching_finds_every_shape(run):
    assert "Found 25 of 25 shapes, and 0 that are not there" in run("template_matching")


def test_fibre_tracking_agrees_with_dipy(run):
    walkers, mean, dipy = map(float, re.findall(r"[\d.]+", run("fibre_tracking", "--walkers", "4")))
    assert abs(mean - dipy) < 4 * 13.3 / np.sqrt(walkers)  # DIPY's lengths have a standard deviation of 13.3
