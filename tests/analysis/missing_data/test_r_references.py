"""Compare `pool` and `missingness` with R's mice, mitml and naniar, and pool the results of other libraries."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats

import gapmix as gm


@pytest.fixture(scope="module")
def mitml_reference(data_directory):
    return json.loads((data_directory / "classes" / "reference.json").read_text())


@pytest.mark.parametrize("case", ["small_sample", "infinite_sample"])
def test_pool_matches_mice(reference, case):
    inputs, expected = (reference["rubin_rules"][case][key] for key in ("inputs", "outputs"))
    pooled = gm.pool(inputs["Q"], inputs["U"], float(inputs["n"]) - inputs["k"])
    assert (pooled.estimate, pooled.std_error**2, pooled.df, pooled.fmi) == pytest.approx(
        [expected[key] for key in ("qbar", "t", "df", "fmi")]
    )
    assert pooled.interval == pytest.approx(
        stats.t.interval(0.95, expected["df"], expected["qbar"], expected["t"] ** 0.5)
    )


def test_pool_accepts_statsmodels_results(penguins):
    formula_api = pytest.importorskip("statsmodels.formula.api")
    complete = penguins.drop_nulls().to_pandas()
    incomplete = complete.mask(np.random.default_rng(0).random(complete.shape) < 0.2)
    fits = [
        formula_api.ols("body_mass_g ~ sex + flipper_length_mm", table).fit()
        for table in gm.multiple_impute(incomplete, 3, random_state=0)
    ]
    pooled = gm.pool(fits)
    expected = gm.pool([fit.params.to_numpy() for fit in fits], [fit.cov_params() for fit in fits], 330)
    np.testing.assert_allclose([pooled.std_error, pooled.df], [expected.std_error, expected.df])
    assert pooled.to_frame()["term"].to_list() == list(fits[0].params.index)


@pytest.mark.parametrize("frame_class", [pd.DataFrame, pl.DataFrame])
def test_pool_combines_softmax_coefficient_tables(frame_class):
    rng = np.random.default_rng(0)
    x = rng.normal(size=200)
    columns = {
        "x": np.where(rng.random(200) < 0.2, np.nan, x),
        "g": rng.choice(["a", "b"], 200),
        "y": x > rng.logistic(size=200),
    }
    tables = gm.multiple_impute(frame_class(columns), 4, random_state=0)
    models = [gm.SoftmaxRegression(0).fit(table[["x", "g"]], table["y"]) for table in tables]
    coefficients, std_errors = np.array(
        [[model.coefficient_table()[key][1] for model in models] for key in ("coefficient", "std_error")]
    )
    pooled = gm.pool(models).to_frame()
    assert type(pooled) is frame_class
    assert list(pooled["term"]) == ["True (intercept)", "True x", "True g b"]
    assert pooled["std_error"][1] == pytest.approx(np.sqrt(np.mean(std_errors**2) + 1.25 * coefficients.var(ddof=1)))
    with pytest.raises(gm.InputError, match="alpha=0"):
        gm.pool([gm.SoftmaxRegression().fit(x[:, None], x > 0)] * 2)


def test_pool_joint_test_matches_mitml(mitml_reference):
    for case in mitml_reference["wald_d1"].values():
        estimates = [pd.Series(values, case["terms"]) for values in case["estimates"]]
        for variant, complete_df in (("large_sample", None), ("small_sample", case["df_complete"])):
            pooled = gm.pool(estimates, case["covariances"], complete_df)
            np.testing.assert_allclose(pooled.covariance.diagonal(), pooled.std_error**2)
            if expected := case[variant]:
                result = pooled.test(case["tested"])
                assert result == pytest.approx([expected[key] for key in ("F", "df1", "df2", "p")], rel=1e-6)
    np.testing.assert_allclose(pooled.to_frame(exponentiate=True)["low"], np.exp(pooled.interval[0]))


@pytest.mark.slow
def test_pool_of_mixed_models_matches_mitml(mitml_reference, data_directory):
    formula_api = pytest.importorskip("statsmodels.formula.api")
    case = mitml_reference["pooled_mixed_model"]["student_ratings"]
    tables = pd.read_csv(data_directory / "classes" / case["file"]).groupby("imputation")
    models = [formula_api.mixedlm("ReadAchiev ~ ReadDis + SES", table, groups="ID") for _, table in tables]
    pooled = gm.pool([model.fit(method="powell") for model in models])
    for actual, key in ((pooled.estimate, "estimate"), (pooled.std_error, "se"), (pooled.df, "df")):
        np.testing.assert_allclose(actual, case["pooled"][key], rtol=0.02)
    assert pooled.test(["ReadDis", "SES"]).df1 == 2


@pytest.mark.filterwarnings("ignore:.*estimates are identical:gapmix.GapmixWarning")
def test_pool_aligns_frames_by_column_name():
    estimates, variances = pd.DataFrame({"a": [1, 1], "b": [3, 3]}), pd.DataFrame({"b": [100, 100], "a": [1, 1]})
    np.testing.assert_allclose(gm.pool(estimates, variances).std_error, [1, 10])


def test_missingness_matches_littles_test_in_naniar(data_directory):
    result = gm.analysis.missingness(gm.read_table(data_directory / "airquality.csv"))
    assert (result.statistic, result.df) == pytest.approx((35.1, 14), abs=0.05)
    assert result.patterns.rows()[:2] == [("", 111), ("Ozone", 35)]
    assert result.predictors.row(0)[:2] == ("Ozone", "Month")
    assert "No test can rule out" in str(result)


def test_pool_warns_if_all_estimates_are_identical():
    with pytest.warns(gm.GapmixWarning, match="identical in all 3 analyses"):
        gm.pool([1.5] * 3, [0.1] * 3)
