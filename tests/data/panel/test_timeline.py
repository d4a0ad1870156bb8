"""Reading of the time column of a long table."""

import numpy as np
import pandas as pd
import pytest

import gapmix as gm


def test_read_times_parses_year_month_digits_as_dates():
    noise = np.random.default_rng(0).normal(0, 0.3, 240)
    months = np.tile([202310, 202311, 202312, 202401, 202402, 202403], 40)
    table = pd.DataFrame({"id": np.arange(240) // 6, "month": months, "y": np.arange(240) % 6 + noise})
    model = gm.GrowthMixture(1, subject="id", time="month").fit(table)
    np.testing.assert_allclose(model.curves([202310, 202401]).ravel(), [0, 3], atol=0.15)


@pytest.mark.filterwarnings("ignore:.*unevenly spaced:gapmix.GapmixWarning")
@pytest.mark.parametrize("times", [["15/01/2024", "03/02/2024", "20/03/2024"], ["Nov 2023", "Dec 2023", "Jan 2024"]])
def test_read_times_orders_formatted_dates_chronologically(times):
    rng = np.random.default_rng(0)
    values = rng.normal(size=600) + rng.choice([0, 4], 600)
    table = pd.DataFrame({"who": np.arange(600) // 3, "when": np.tile(times, 200), "x": values})
    model = gm.LatentTransition(2, subject="who", time="when", n_init=1, random_state=0).fit(table[::-1])
    assert list(model.schema_.groups) == times
    assert len(model.predict(table[table["when"] == times[1]])) == 200
