"""The `contributions` and `explain` methods, and the accessors for a fitted model's target."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.exceptions import NotFittedError

import gapmix as gm
from gapmix.estimators.targets import find_labeled_rows, is_continuous_target
from tests.trees.tables import discretize_signal, make_signal_table

SHAPLEY_CLASSIFIERS = ["DecisionTreeClassifier", "GradientBoostingClassifier", "SoftmaxRegression", "AutoClassifier"]


def assert_reasons_follow_contributions(reasons, contributions, strengths):
    """Assert that `reasons` lists each row's three columns with the largest positive `strengths`, in order."""
    for row in range(len(reasons)):
        ranked = strengths.iloc[row].sort_values(ascending=False, kind="stable")
        expected_names = ranked.index[ranked > 0][:3].tolist()
        actual = reasons.iloc[row]
        assert actual.filter(like="column_").dropna().tolist() == expected_names
        assert actual.filter(like="reason_").count() == len(expected_names)
        expected_values = contributions.iloc[row][expected_names].tolist()
        assert actual.filter(like="contribution_").dropna().tolist() == pytest.approx(expected_values)


@pytest.mark.slow
@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("name", SHAPLEY_CLASSIFIERS)
def test_contributions_sum_to_the_prediction_and_rank_the_reasons(name, n_classes):
    X, signal = make_signal_table(300)
    X.index += 50
    y = np.array(["a", "b", "c"])[discretize_signal(signal, n_classes)]
    model = getattr(gm, name)(random_state=0).fit(X, y)
    scores = model.predict_proba(X) if name == "DecisionTreeClassifier" else model.decision_function(X)
    scores = np.column_stack([-scores, scores]) if scores.ndim == 1 else scores

    contributions = model.contributions(X)
    assert list(contributions) == [*X, "baseline"]
    assert contributions.index.equals(X.index)
    expected_totals = scores.max(axis=1) if n_classes > 2 else scores[:, 1]
    np.testing.assert_allclose(contributions.sum(axis=1), expected_totals, atol=1e-8)

    contributions = model.contributions(X, label="a")
    np.testing.assert_allclose(contributions.sum(axis=1), scores[:, 0], atol=1e-8)
    assert contributions.drop(columns="baseline").abs().mean().idxmax() == "x"
    if name == "SoftmaxRegression":
        np.testing.assert_allclose(contributions.mean()[:-1], 0, atol=1e-9)

    reasons = model.explain(X)
    assert reasons.index.equals(X.index)
    is_first_class = model.predict(X) == "a"
    by_column = contributions.drop(columns="baseline")[is_first_class][:20]
    assert_reasons_follow_contributions(reasons[is_first_class][:20], by_column, by_column)
    assert reasons["reason_1"][is_first_class].dropna().str.startswith("towards a as ").all()


@pytest.mark.parametrize("name", ["DecisionTreeRegressor", "RandomForestRegressor", "GradientBoostingRegressor"])
def test_explain_ranks_regression_reasons_by_absolute_contribution(name):
    X, signal = make_signal_table(200)
    model = getattr(gm, name)(random_state=0).fit(X, signal)
    contributions = model.contributions(X[:20]).drop(columns="baseline")
    assert_reasons_follow_contributions(model.explain(X[:20]), contributions, contributions.abs())


def test_explain_formats_values_directions_and_absent_reasons():
    X = pl.DataFrame({"age": [20.5, 30.5, None, None], "noise": [1.5, 2.5, 1.5, 2.5]})
    model = gm.DecisionTreeRegressor(column_types="numeric").fit(X, [0, 0, 10, 10])
    reasons = model.explain(X[1:3], n_reasons=5)
    assert reasons.columns == ["reason_1", "column_1", "contribution_1", "reason_2", "column_2", "contribution_2"]
    assert reasons["reason_1"].to_list() == ["lower as age is 30.5 (-5)", "higher as age is missing (+5)"]
    assert reasons["contribution_1"].to_list() == pytest.approx([-5, 5])
    assert reasons["reason_2"].to_list() == reasons["column_2"].to_list() == [None, None]
    assert reasons["contribution_2"].null_count() == 2
    assert reasons.dtypes == [pl.String, pl.String, pl.Float64] * 2


def test_explain_shows_cells_as_passed_and_matches_columns_by_name():
    prices = np.arange(1, 61) * 100
    X = pl.DataFrame({"price": [f"${price:,}" for price in prices], "color": ["red", "blue"] * 30})
    model = gm.DecisionTreeClassifier(max_depth=1).fit(X, np.where(prices > 3000, "high", "low"))
    reasons = model.explain(X[-1].select("color", "price"), n_reasons=1)
    assert reasons["reason_1"].item() == "towards high as price is $6,000 (+0.5)"


def test_explain_names_the_class_that_costs_select():
    X, signal = make_signal_table(200, n_shops=5)
    y = np.where(signal + np.random.default_rng(1).normal(size=200) > 2, "bad", "good")
    model = gm.AutoClassifier("softmax", costs={"bad": 20}).fit(X, y)
    predictions = model.predict(X)
    assert (predictions != model.classes_[model.predict_proba(X).argmax(axis=1)]).any()
    for label, reason in zip(predictions, model.explain(X)["reason_1"], strict=True):
        assert pd.isna(reason) or reason.startswith(f"towards {label} as ")


def test_explain_gives_the_same_reasons_for_every_container():
    X = np.random.default_rng(0).normal(size=(100, 3))
    model = gm.SoftmaxRegression().fit(X, X[:, 0] + X[:, 1] > 0)
    expected = model.explain(X)
    assert isinstance(expected, pl.DataFrame)
    assert model.explain(pl.DataFrame(X)).equals(expected)
    assert pl.from_pandas(model.explain(pd.DataFrame(X))).equals(expected)


def test_explain_rejects_invalid_calls():
    X = np.random.default_rng(0).normal(size=(50, 2))
    with pytest.raises(NotFittedError):
        gm.SoftmaxRegression().explain(X)
    with pytest.raises(gm.InputError, match="n_reasons"):
        gm.SoftmaxRegression().fit(X, X[:, 0] > 0).explain(X, n_reasons=0)
    multilabel_model = gm.SoftmaxRegression().fit(X, X > 0)
    for method in (multilabel_model.explain, multilabel_model.contributions):
        with pytest.raises(gm.InputError, match="one target"):
            method(X)


def test_target_name_and_multioutput_names_describe_y():
    X = np.random.default_rng(0).normal(size=(50, 2))
    labels = pl.DataFrame({"first": X[:, 0] > 0, "second": X[:, 1] > 0})
    for model in (gm.SoftmaxRegression(), gm.DecisionTreeClassifier()):
        model.fit(X, labels["first"])
        assert (model.target_name, model.multioutput_names) == ("first", ())
    model = gm.SoftmaxRegression().fit(X, labels)
    assert (model.target_name, model.multioutput_names) == (None, ("first", "second"))
    assert gm.DecisionTreeRegressor().fit(X, pl.Series("mass", X[:, 0])).target_name == "mass"


def test_find_labeled_rows_treats_sentinels_as_missing_only_in_regression():
    y = pl.Series([None, -999.0, -999.0, *np.random.default_rng(0).uniform(10, 20, 100)])
    assert np.flatnonzero(~find_labeled_rows(y, is_classification=True)).tolist() == [0]
    assert np.flatnonzero(~find_labeled_rows(y, is_classification=False)).tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (np.arange(100), True),
        (np.arange(100) % 20, False),
        (np.arange(1000) % 50, False),
        (np.arange(100).astype(str), False),
    ],
)
def test_is_continuous_target_requires_many_distinct_numeric_values(values, expected):
    assert is_continuous_target(pl.Series(values)) is expected


def test_naive_bayes_explain_follows_its_contributions(penguins):
    X = penguins.drop("species", "year")
    model = gm.NaiveBayes().fit(X, penguins["species"])
    reasons = model.explain(X[:5], n_reasons=1)
    for row, label in enumerate(model.predict(X[:5])):
        strongest = model.contributions(X[row])[1:].sort("log_odds").row(-1, named=True)
        assert reasons["column_1"][row] == strongest["column"]
        assert reasons["contribution_1"][row] == pytest.approx(strongest["log_odds"])
        assert reasons["reason_1"][row].startswith(f"towards {label} as {strongest['column']} is ")
