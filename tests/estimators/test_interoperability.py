"""Row alignment of arguments, and interoperability with pandas, Polars, scikit-learn and statsmodels."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf
from sklearn.feature_selection import RFE, SelectFromModel

import gapmix as gm
from tests.estimator_cases import ESTIMATORS, fit_clone, format_estimator_id


def make_table():
    rng = np.random.default_rng(0)
    return pd.DataFrame({"g": rng.choice(["a", "b"], 60), "age": rng.integers(20, 70, 60), "x": rng.normal(size=60)})


X = make_table()
Y = (X["age"] > 45).astype(int)


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=format_estimator_id)
def test_fit_rejects_sample_weight_with_reordered_index(estimator):
    with pytest.raises(gm.InputError, match="sample_weight has the index of X in another order"):
        fit_clone(estimator, X, Y, sample_weight=X["age"][::-1])


@pytest.mark.parametrize(
    "call",
    [
        lambda reordered: gm.NaiveBayes().fit(X, reordered),
        lambda reordered: gm.NaiveBayes().partial_fit(X, reordered),
        lambda reordered: gm.RandomForestRegressor().fit(X, Y).score(X, reordered),
        lambda reordered: gm.SoftmaxRegression().fit(X, Y).score(X, reordered),
        lambda reordered: gm.Mixture(2).fit(X).score(X, sample_weight=reordered),
        lambda reordered: gm.Imputer().fit_transform(X, where={"x": reordered > 0}),
        lambda reordered: gm.multiple_impute(X, 1, sample_weight=reordered + 1),
        lambda reordered: gm.analysis.standard_errors(gm.Mixture(2).fit(X), X, cluster=reordered),
        lambda reordered: gm.analysis.three_step(gm.Mixture(2).fit(X), X, covariates=reordered),
        lambda reordered: gm.analysis.compare(X, sample_weight=reordered + 1),
    ],
)
def test_row_aligned_arguments_reject_reordered_index(call):
    with pytest.raises(gm.InputError, match="another order"):
        call(Y[::-1])


def test_fit_predict_accepts_lazy_frame():
    lazy = pl.from_pandas(X).lazy()
    model = gm.KMeans(2, random_state=0)
    labels = model.fit_predict(lazy)
    assert labels.collect().equals(model.predict(lazy).collect())
    with pytest.raises(gm.InputError, match=r"\by\b"):
        gm.NaiveBayes().fit(lazy, ["a", "b"])


def test_probability_handles_undefined_expressions_and_logarithms():
    model = gm.Mixture(1).fit(X)

    def compute_probability(event):
        return model.probability(event, method="sample", random_state=0).value

    assert compute_probability("not (sqrt(age - 45) > 1)") == compute_probability("sqrt(age - 45) <= 1") < 0.2
    for event in ("log10(age) > 1.6", "log(10, age) > 1.6", "log2(age) > 5.3", "log(age) > 3.68"):
        assert compute_probability(event) == compute_probability("age > 39.5")


@pytest.mark.filterwarnings("ignore:Excluded from the model:gapmix.GapmixWarning")
def test_softmax_regression_works_with_feature_selectors():
    table = X.assign(x=X["x"].mask(X.index % 7 == 0)).reindex(columns=["empty", "g", "x", "age"])
    assert SelectFromModel(gm.SoftmaxRegression(), max_features=1).fit(table, Y).get_feature_names_out() == ["age"]
    assert RFE(gm.SoftmaxRegression(), n_features_to_select=1).fit(
        table.drop(columns="g"), Y
    ).get_feature_names_out() == ["age"]


@pytest.mark.parametrize("convert", [pl.from_pandas, pa.table])
def test_imputer_set_output_preserves_dtypes(convert):
    imputer = gm.Imputer("simple").set_output(transform="pandas")
    pd.testing.assert_frame_equal(imputer.fit_transform(convert(X)), X)
    with pytest.raises(gm.InputError, match="lazy"):
        imputer.transform(pl.from_pandas(X).lazy())


@pytest.mark.filterwarnings("ignore:.*estimates are identical:gapmix.GapmixWarning")
def test_pool_uses_statsmodels_cluster_df_and_fixed_effects():
    visits = X.assign(patient=X.index // 3, x=X["x"] + np.repeat(np.random.default_rng(1).normal(0, 3, 20), 3))
    clustered = smf.ols("x ~ age", visits).fit(cov_type="cluster", cov_kwds={"groups": visits["patient"]}, use_t=True)
    assert gm.pool([clustered] * 3).to_frame()["df"].max() <= 19
    mixed = smf.mixedlm("x ~ age", visits, groups="patient").fit()
    np.testing.assert_allclose(gm.pool([mixed] * 3).to_frame()["estimate"], mixed.fe_params)
