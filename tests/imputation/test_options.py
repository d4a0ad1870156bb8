"""The parameters `bounds`, `where` and `delta`, and structurally missing values."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import gapmix as gm
from gapmix.imputation.skip_patterns import find_unplanned_skips, restore_missing


def run_single_imputation(X, **options):
    return gm.Imputer("mixture", random_state=0, **options).fit_transform(X)


def run_multiple_imputation(X, **options):
    return gm.multiple_impute(X, 1, random_state=0, **options)[0]


@pytest.fixture(params=[run_single_imputation, run_multiple_imputation])
def impute(request):
    return request.param


@pytest.fixture(scope="module")
def survey():
    """A table in which the income of non-workers is structurally missing. The column "id" is not modeled."""
    rng = np.random.default_rng(0)
    is_working = rng.random(200) < 0.6
    return pl.DataFrame(
        {
            "id": np.arange(1, 201),
            "status": np.where(is_working, "working", "retired"),
            "hours": np.where(rng.random(200) < 0.1, np.nan, rng.normal(30, 5, 200)),
            "income": np.where(is_working & (rng.random(200) < 0.8), rng.normal(50, 5, 200), np.nan),
        },
        nan_to_null=True,
    )


@pytest.mark.slow
def test_imputation_applies_bounds_where_and_delta(incomplete_penguins, impute):
    table = incomplete_penguins
    is_missing = table.isna()
    default = impute(table)
    assert not default.isna().any(axis=None)
    assert default.where(~is_missing).equals(table)
    assert default["body_mass_g"].between(2000, 7000).all()
    assert (default["flipper_length_mm"] % 1 == 0).all()
    assert set(default["year"]) == {2007, 2008, 2009}

    bounded = impute(table, bounds={"body_mass_g": (4000.5, None)})
    assert bounded["body_mass_g"][is_missing["body_mass_g"]].min() == 4025

    restricted = impute(table, where={"sex": table["island"] != "Dream"})
    assert restricted["sex"].isna().equals(is_missing["sex"] & (table["island"] == "Dream"))

    shifted = impute(table, delta={"bill_depth_mm": 2.0, "sex": {"male": 60}})
    differences = (shifted["bill_depth_mm"] - default["bill_depth_mm"])[is_missing["bill_depth_mm"]]
    assert differences.mean() == pytest.approx(2, abs=0.3)
    assert (shifted["sex"][is_missing["sex"]] == "male").all()


def test_multiple_impute_preserves_delta_smaller_than_resolution():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"yes": rng.integers(2, size=6000), "scale": rng.choice([10, 20, 30], 6000, p=[0.5, 0.49, 0.01])}
    )
    table = table.mask(rng.random(table.shape) < 0.5)
    imputed = run_multiple_imputation(table, delta={"yes": 1.0, "scale": 3})[table.isna()]
    assert imputed["yes"].mean() == pytest.approx(1 / (1 + np.exp(-1)), abs=0.04)
    assert imputed["scale"].mean() - table["scale"].mean() == pytest.approx(3, abs=0.6)


def test_where_condition_equals_its_mask_and_is_false_for_missing_values(survey, impute):
    table = survey.drop("id")
    mask = ((table["status"] == "working") & (table["hours"] > 30)).fill_null(False)
    imputed = impute(table, where={"income": "status = 'working' and hours > 30"})
    assert_frame_equal(imputed, impute(table, where={"income": mask}))
    assert imputed["income"].is_null().equals(table["income"].is_null() & ~mask)
    assert not imputed["hours"].has_nulls()


def test_where_single_condition_applies_to_every_column(survey, impute):
    table = survey.drop("id")
    imputed = impute(table, where="status = 'working'")
    is_working = pl.col("status") == "working"
    assert imputed.filter(is_working).null_count().row(0) == (0, 0, 0)
    assert_frame_equal(imputed.filter(~is_working), table.filter(~is_working))


def test_where_condition_can_use_ignored_column(survey, impute):
    imputed = impute(survey, where={"income": "id <= 100"}, column_types={"id": "ignore"})
    assert imputed["income"].is_null().equals(survey["income"].is_null() & (survey["id"] > 100))


@pytest.mark.parametrize(
    ("where", "message"),
    [({"income": "huors > 1"}, "Did you mean 'hours'"), ({"incme": "hours > 1"}, "Did you mean 'income'")],
)
def test_where_condition_reports_unknown_column(survey, impute, where, message):
    with pytest.raises(gm.InputError, match=message):
        impute(survey.drop("id"), where=where)


def test_where_warns_if_condition_matches_no_row(survey, impute):
    with pytest.warns(gm.GapmixWarning, match="matches none of the 200 rows"):
        impute(survey.drop("id"), where={"income": "hours > 300"})


@pytest.mark.parametrize("convert", [pl.Series, pd.Series, np.array, list])
def test_where_rejects_row_mask_without_column(survey, impute, convert):
    with pytest.raises(gm.InputError, match="column: mask"):
        impute(survey.drop("id"), where=convert([True] * len(survey)))


def test_summary_counts_values_that_where_excludes(survey):
    tables = gm.multiple_impute(survey.drop("id"), 2, where={"income": "status = 'working'"}, random_state=0)
    assert f"where excludes them: {tables[0]['income'].null_count()} in 'income'." in str(tables.summary())


def test_imputer_applies_saved_condition_to_single_rows_and_lazy_frames(survey, tmp_path):
    table = survey.drop("id")
    gm.save(gm.Imputer("simple", where={"income": "status = 'working'"}).fit(table), tmp_path / "model.gapmix")
    model = gm.load(tmp_path / "model.gapmix")
    expected = model.transform(table)
    assert expected["income"].is_null().equals(table["status"] == "retired")
    assert_frame_equal(pl.concat(model.transform(table[row]) for row in range(20)), expected[:20])
    assert_frame_equal(model.transform(table.lazy()).collect(), expected)
    assert len(model.uncertainty(table)) == sum(table.null_count().row(0)) - expected["income"].null_count()
    assert not model.transform(table, where="status != 'working' or status = 'working'")["income"].has_nulls()


def test_imputer_fit_warns_about_skips_unless_disabled(survey):
    table = survey.drop("id")
    with pytest.warns(gm.GapmixWarning, match="'income' where 'status'"):
        gm.Imputer("simple").fit(table)
    assert gm.Imputer("simple").fit(table, warn_skips=False).skips_ == [("income", "status", ("retired",))]
    gm.Imputer("simple").fit_transform(table, where={"income": "status = 'working'"})


def test_restore_missing_applies_detected_skips_and_masks(survey):
    table = survey.drop("id")
    model = gm.Imputer("simple").fit(table, warn_skips=False)
    skips = find_unplanned_skips(model.schema_, table)
    assert skips == model.skips_
    assert find_unplanned_skips(model.schema_, table, planned=["income"], known=model.skips_) == []
    is_first_half = np.arange(200) < 100
    restored = restore_missing(model.schema_, table, model.transform(table), skips, {"hours": is_first_half})
    assert restored["income"].is_null().equals(table["status"] == "retired")
    assert restored["hours"].is_null().equals(table["hours"].is_null() & ~pl.Series(is_first_half))


@pytest.mark.slow
@pytest.mark.parametrize(
    "extra_options", [[], ["-m", "2", "--derived", "bmi=wgt / (hgt / 100) ** 2", "--predictors", "hgt=age,wgt"]]
)
def test_impute_command_applies_column_options(children, extra_options, run_command):
    children.to_csv("in.csv", index=False)
    options = ["--where", "stage=age >= 8", "--bounds", "hgt=:170", "--delta", "stage=G5:40", "--report", "r.html"]
    assert run_command("impute", "in.csv", "-o", "out.csv", *options, *extra_options).status == 0
    imputed = pd.read_csv("out.csv").tail(600).reset_index(drop=True)
    assert imputed["stage"].isna().equals(children["age"] < 8)
    assert imputed["hgt"][children["hgt"].isna()].max() <= 170
    assert (imputed["stage"][children["stage"].isna() & (children["age"] > 13)] == "G5").all()
