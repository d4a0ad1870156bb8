"""Dates in the default `JointModel`: formats, centuries, time zones, and calendars that omit days."""

import datetime as dt

import numpy as np
import pandas as pd
import polars as pl
import pytest

import gapmix as gm
from gapmix.data.reason import ColumnReason
from tests.autoregressive.customers import fit_joint_model, get_customer_model

WEEKDAYS = pd.Series(pd.bdate_range("2021-01-01", periods=300))
TEXT_TIMES = (WEEKDAYS + pd.to_timedelta(range(300), "min")).dt.strftime("%Y-%m-%d %H:%M")


def fit_date_model(dates):
    """Return the model of a table with `dates` in the column "t", and one column of noise."""
    return fit_joint_model(pd.DataFrame({"t": dates, "x": np.random.default_rng(0).normal(size=len(dates))}))


@pytest.mark.slow
@pytest.mark.parametrize(
    "dates",
    [
        WEEKDAYS,
        WEEKDAYS.dt.tz_localize("Europe/Paris"),
        WEEKDAYS.dt.date,
        WEEKDAYS.dt.strftime("%d/%m/%Y"),
        WEEKDAYS.dt.strftime("%b %d, %Y"),
        WEEKDAYS.dt.strftime("%Y%m%d").astype(int),
        TEXT_TIMES,
    ],
    ids=lambda dates: str(dates[0]),
)
@pytest.mark.parametrize("container", [pd.DataFrame, pl.from_pandas])
def test_sample_and_impute_preserve_date_format(dates, container):
    table = pd.DataFrame({"when": dates, "price": np.arange(300) + np.random.default_rng(0).normal(0, 9, 300)})
    model = fit_joint_model(container(table))
    mean_price = model.expectation("price", "`when` >= '2022-01-01'").value
    assert mean_price == pytest.approx(table["price"][261:].mean(), abs=8)
    sampled_dates = model.sample(500)["when"]
    assert sampled_dates.dtype == container(table)["when"].dtype
    # Times have a resolution of one minute, so few sampled ones equal a training value.
    has_times = dates is TEXT_TIMES
    training_dates = set(dates)
    assert np.mean([date in training_dates for date in sampled_dates]) > (0 if has_times else 0.9)
    incomplete = container(table.assign(when=dates.convert_dtypes().where(table.index != 100)))
    assert model.impute(incomplete)["when"][100] in set(dates[80:120]) or has_times


def test_fit_excludes_dates_with_ambiguous_day_and_month():
    dates = [f"{day:02}/{month:02}/2020" for day in range(1, 7) for month in range(1, 13)]
    with pytest.warns(gm.GapmixWarning, match="'day'"):
        model = fit_joint_model(pl.DataFrame({"day": dates, "x": np.sin(range(72))}))
    assert model.schema_["day"].reason is ColumnReason.AMBIGUOUS_DATES


def test_probability_rejects_unquoted_date():
    with pytest.raises(gm.InputError, match="single quotes"):
        get_customer_model().probability("arrival < 2021-03-05")


@pytest.mark.parametrize(
    ("first_year", "last_year"), [(1940, 1998), (1925, 2005), (1935, 1965), (1995, 2020), (2024, 2054)]
)
def test_probability_maps_two_digit_years_to_contiguous_range(first_year, last_year, tmp_path):
    dates = pd.date_range(f"{first_year}-01-01", f"{last_year}-12-31", freq="17D")
    gm.save(fit_date_model(dates.strftime("%m/%d/%y")), tmp_path / "model.gapmix")
    model = gm.load(tmp_path / "model.gapmix")
    quartile = dates[len(dates) // 4]
    assert model.probability(f"t < '{quartile:%Y-%m-%d}'").value == pytest.approx(0.25, abs=0.02)
    assert model.probability(f"t < '{quartile:%m/%d/%y}'").value == pytest.approx(0.25, abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("frequency", ["MS", "ME", "QS", "QE", "YS", "YE", "7D", "B"])
def test_queries_use_only_days_of_calendar(frequency):
    dates = pd.date_range("1900-01-01", periods=300, freq=frequency)
    model = fit_date_model(dates)
    before, day, after = (f"'{date:%Y-%m-%d}'" for date in dates[149:152])
    for event, n_rows in [
        (f"t = {day}", 1),
        (f"t between {before} and {after}", 3),
        (f"{before} < t and t < {after}", 1),
    ]:
        assert 300 * model.probability(event).value == pytest.approx(n_rows, rel=0.3)
    assert set(model.sample(300, f"t > {before} and t <= {after}")["t"]) == set(dates[150:152])
    sampled_dates = model.sample(1000)["t"]
    assert sampled_dates[sampled_dates.between(dates[0], dates[-1])].isin(dates).all()


def test_probability_of_weekend_is_zero_for_weekday_column():
    model = fit_date_model(pd.bdate_range("2024-01-01", periods=60))
    assert model.probability("t between '2024-02-03' and '2024-02-04'").value == 0


@pytest.mark.slow
@pytest.mark.parametrize(("as_text", "offset_hours"), [(False, 2), (True, 0)])
def test_fit_models_times_with_fixed_utc_offset(as_text, offset_hours):
    times = pd.date_range("2024-03-01", periods=400, freq="61min", tz=dt.timezone(dt.timedelta(hours=offset_hours)))
    model = fit_date_model(times.astype(str) if as_text else times)
    assert model.probability("t < '2024-03-05'").value == pytest.approx((times < "2024-03-05").mean(), abs=0.02)
    assert pd.Timestamp(model.sample(5)["t"][0]).utcoffset() == times[0].utcoffset()


def test_convert_to_dates_formats_mean_of_date_column_only():
    model = fit_date_model(pd.date_range("2024-01-01", "2024-12-30"))
    value, low, high = map(pd.Timestamp, model.convert_to_dates("t", model.expectation("t")))
    assert low < value < high
    assert abs(value - pd.Timestamp("2024-07-01")) <= pd.Timedelta(days=3)
    assert model.convert_to_dates("x", model.expectation("x")) is None
    assert model.convert_to_dates("t - 1", model.expectation("t - 1")) is None
