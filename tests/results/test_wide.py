"""Results and messages stay short with thousands of values."""

import numpy as np
import pytest

from cupf.errors import ObservationShapeError
from cupf.filtering.position import require_same_state
from cupf.layout import Layout
from cupf.results.filter import Paths, Result
from cupf.results.tables import Summary
from cupf.tracer.returned import matched

STATE = Layout(((64, 64),))
MEAN = np.arange(3.0 * 4096).reshape(3, 64, 64)
RESULT = Result(
    -1.0, np.ones(3), np.ones(3), np.ones(3, bool), np.arange(3.0), -1, None, MEAN, MEAN, None, None, None, 1, "cpu",
    None, STATE.labels, None,
)  # fmt: skip
PATHS = Paths(MEAN, np.zeros((3, 128, 128)), np.arange(3.0), 1, "cpu", STATE.labels, {})


@pytest.mark.parametrize("shown", [RESULT, PATHS], ids=["result", "paths"])
def test_text_and_plots_are_short(shown, pyplot):
    assert len(repr(shown)) < 200 and len(shown._repr_html_()) < 600 and "4,096 in all" in repr(shown)
    assert len(shown.plot()) <= 9
    axes = shown.plot("x")
    assert len(axes) <= 9 and "the first 8 of 4,096" in axes[0].figure.get_suptitle()
    assert shown.plot("x[63, 1]")[0].lines[0].get_ydata().tolist() == MEAN[:, 63, 1].tolist()
    with pytest.raises(ValueError, match=r"Choose among \[('y', )?'x'\]"):
        shown.plot("x[64, 0]")


def test_a_table_has_every_value():
    assert (RESULT.to_pandas()["mean"].to_numpy() == MEAN.reshape(3, -1)).all()
    assert PATHS.to_pandas()["observation"].columns[-1] == "y[127, 127]"


def test_a_summary_of_thousands_of_values_prints_its_start():
    long = Summary.of(STATE.labels, {"mean": MEAN[0].ravel()})
    wide = Summary.of(["start 0"], dict(zip(STATE.labels, MEAN[0].reshape(-1, 1), strict=True)))
    assert repr(long).endswith("and 4,066 more") and "and 4,090 more" in repr(wide)
    for summary in (long, wide):
        assert len(repr(summary)) < 600 and len(summary._repr_html_()) < 2000 and summary.to_pandas().size == 4096


def test_a_message_about_a_long_dict_shows_where_it_differs():
    names = tuple(f"c{k}" for k in range(4096))
    one, other = Layout(((),) * 4096, names), Layout((*((),) * 4095, (2,)), names)
    for check, error in [(matched, ObservationShapeError), (require_same_state, ValueError)]:
        with pytest.raises(error, match=r"'c4095': shape \(2,\).*4,096 in all") as refusal:
            check(one, other)
        assert len(str(refusal.value)) < 1500
