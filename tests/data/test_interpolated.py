"""An `Interpolated` input is read at the right knot, however the times were rounded."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from support.checks import assert_close, assert_same

import cupf
from cupf import Interpolated, PerFilter

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:The transition's substeps range")


@dataclass
class Tally(cupf.Model):
    """Adds up the input over each gap's substeps. The log-weight is the input at the observation."""

    max_dt: float | None = None
    accumulators = (0,)

    def initial(self, step):
        return 0.0

    def transition(self, x, step):
        return x + step.inputs["u"]

    def log_density(self, y, x, step):
        return step.inputs["u"] + y


MONTHS = np.arange(241)
KNOTS = {
    "divided": 1891 + MONTHS / 12,
    "ranged": np.arange(1891, 1911.01, 1 / 12),
    "summed": np.cumsum(np.r_[1891, np.full(240, 1 / 12)]),
    "float32": (1891 + MONTHS / 12).astype(np.float32),
}


@pytest.mark.parametrize("kind", ["previous", "linear"])
@pytest.mark.parametrize("knots", KNOTS)
def test_a_monthly_table_is_read_at_its_own_month(make64, knots, kind):
    times = 1891 + np.arange(1, 49) * 5 / 12
    pf = make64(Tally(max_dt=1 / 12), 100, t0=1891)
    result = pf.run(np.zeros(48), times=times, inputs={"u": Interpolated(KNOTS[knots], MONTHS, kind)})
    assert_close(result.mean, MONTHS[:-1].reshape(48, 5).sum(axis=1), rtol=1e-11)
    assert_close(result.increments, MONTHS[5::5], rtol=1e-11)


def test_previous_holds_each_value_wherever_the_series_is_cut(make64):
    values = np.array([[1.0, 2, 3, 4], [-5, -6, -7, -8]])
    inputs = {"u": Interpolated([-1, 0, 0.3, 7], PerFilter(values), kind="previous")}
    times = np.array([-1e-9, -1e-17, 0.3 - 1e-9, 0.7 - 0.4, 6.9, 7])
    whole, steps = (make64(Tally(max_dt=10), 100, t0=-1, batch=2) for _ in range(2))
    found = whole.run(np.zeros(6), times=times, inputs=inputs).increments
    assert_close(found, values[:, [0, 1, 1, 2, 2, 3]], rtol=1e-11)
    assert_same(np.column_stack([steps.step(0, time=time, inputs=inputs).increments for time in times]), found)
    with pytest.raises(ValueError, match="known from time -1.0 to 7.0"):
        steps.step(0, time=7.001, inputs=inputs)


def test_a_millisecond_is_not_rounding_in_unix_time(make64):
    inputs = {"u": Interpolated(1.7e9 + np.array([0, 3600, 7200]), [1, 2, 3], "previous")}
    pf = make64(Tally(max_dt=4000), 100, t0=1.7e9)
    assert_close(pf.run([0, 0], times=1.7e9 + np.array([3599.999, 3600]), inputs=inputs).increments, [1, 2])


def test_bad_tables_are_told():
    with pytest.raises(ValueError, match="kind is 'nearest'. Pass one of 'linear', 'previous'"):
        Interpolated([0, 1], [1, 2], kind="nearest")
    table = pd.DataFrame({"time": [2, 0, 1], "rain": [5, 3, 4]})
    with pytest.warns(RuntimeWarning, match="values has the labels of times's index in another order"):
        Interpolated(table["time"].sort_values(), table["rain"])
