"""Tests of the predictions of the stacked and boosted models on simulated data."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import gapmix as gm
from tests.analysis.datasets import make_churn_data


def test_auto_classifier_recovers_true_probabilities_and_applies_threshold():
    X, y, _ = make_churn_data(900)
    X_test, _, true_probabilities = make_churn_data(2000, seed=1)
    model = gm.AutoClassifier(threshold=0.2).fit(X, y)
    probabilities = model.predict_proba(X_test)[:, 0]
    assert np.abs(probabilities - true_probabilities).mean() < 0.04
    np.testing.assert_array_equal(model.predict(X_test) == "left", probabilities > 0.2)


def test_auto_classifier_converts_costs_to_threshold():
    X, y, _ = make_churn_data(900)
    X_test, _, _ = make_churn_data(2000, seed=1)
    model = gm.AutoClassifier("softmax", costs={"left": 4}).fit(X, y)
    np.testing.assert_array_equal(model.predict(X_test) == "left", model.predict_proba(X_test)[:, 0] > 0.2)


@pytest.mark.slow
def test_auto_classifier_learns_from_unlabeled_rows():
    rng = np.random.default_rng(0)
    y = np.arange(1500) % 2
    X = rng.normal(0.55 * y[:, None], size=(1500, 40))
    partial_labels = np.where(np.arange(1500) < 16, y, np.nan)
    supervised = gm.AutoClassifier().fit(X[:16], partial_labels[:16]).predict_proba(X)
    semi_supervised = gm.AutoClassifier().fit(X, partial_labels).predict_proba(X)
    assert metrics.log_loss(y, semi_supervised) < 0.6 * metrics.log_loss(y, supervised)


def test_auto_classifier_contributions_do_not_depend_on_class_weight():
    X, y, _ = make_churn_data()
    unweighted = gm.AutoClassifier("softmax").fit(X, y).contributions(X)
    balanced = gm.AutoClassifier("softmax", class_weight="balanced").fit(X, y).contributions(X)
    np.testing.assert_allclose(unweighted[list(X)], balanced[list(X)], atol=1e-9)


def test_auto_regressor_intervals_cover_and_adapt_to_noise():
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(5000, 3))
    y = 5 * X[:, 0] + rng.standard_exponential(5000) * np.where(X[:, 1] > 0.5, 3, 0.5)
    low, high = gm.AutoRegressor().fit(X[:1500], y[:1500]).predict_interval(X[1500:]).T
    is_covered = (low <= y[1500:]) & (y[1500:] <= high)
    is_noisy = X[1500:, 1] > 0.5
    assert 0.87 < is_covered.mean() < 0.93
    assert 0.83 < is_covered[is_noisy].mean() < 0.95
    assert np.mean((high - low)[is_noisy]) > 3 * np.mean((high - low)[~is_noisy])


def test_auto_regressor_linear_method_fits_numeric_categorical_and_missing_effects(tmp_path):
    X, _, _ = make_churn_data()
    y = X["calls"] + np.where(X["plan"] == "plus", 2, 0) + np.where(X["noise"].isna(), 3, 0)
    gm.save(gm.AutoRegressor("linear").fit(X, y), tmp_path / "model.gapmix")
    assert gm.load(tmp_path / "model.gapmix").score(X, y) > 0.99


def test_regressor_parses_formatted_target():
    X = np.arange(60.0)[:, None] % 12
    y = [f"${1000 + 100 * value:,.0f}" for value in X[:, 0]]
    assert gm.DecisionTreeRegressor().fit(X, y).predict([[7.0]]) == pytest.approx(1700)


def test_regressor_treats_sentinel_target_as_missing():
    X = np.arange(60.0)[:, None] % 12
    y = np.where(np.arange(60) == 7, -9999, 1000 + 100 * X[:, 0])
    with pytest.warns(gm.GapmixWarning, match="-9999"):
        model = gm.DecisionTreeRegressor().fit(X, y)
    assert model.predict([[7.0]]) == pytest.approx(1700)


def test_gradient_boosting_learns_rare_rows_of_frequency_table():
    X, counts = pd.DataFrame({"a": list("ppqqrr")}), [500_000, 6, 500_000, 4, 3, 10]
    model = gm.GradientBoostingClassifier(random_state=0).fit(X, [0, 1] * 3, counts)
    assert model.predict_proba(X)[5, 1] > 0.5


def test_gradient_boosting_stops_early_on_rare_random_labels():
    X = np.random.default_rng(0).normal(size=(6000, 3))
    assert gm.GradientBoostingClassifier(random_state=0).fit(X, np.arange(6000) < 7).n_estimators_ < 100
