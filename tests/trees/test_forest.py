"""Random forests and their out-of-bag statistics."""

import _thread
import itertools
import signal

import numpy as np
import polars as pl
import pytest
from sklearn import ensemble as sklearn_ensemble

import gapmix as gm
from gapmix.trees import builder_kernels
from tests.trees.tables import make_noisy_labels


def test_random_forest_resolves_rare_extremes_of_heavy_tailed_features():
    rng = np.random.default_rng(0)
    X = rng.lognormal(0, 2, (40_000, 3))
    is_extreme = X[:, 0] > np.quantile(X[:, 0], 0.9985)
    y = np.where(is_extreme, 50.0, 0.0) + np.sin(np.log(X[:, 1])) + 0.1 * rng.normal(size=40_000)

    def compute_test_error(model_class):
        model = model_class(10, max_depth=12, random_state=0).fit(X[:20_000], y[:20_000])
        return np.abs(model.predict(X[20_000:]) - y[20_000:]).mean()

    sklearn_error = compute_test_error(sklearn_ensemble.RandomForestRegressor)
    assert compute_test_error(gm.RandomForestRegressor) < 1.05 * sklearn_error


@pytest.mark.slow
@pytest.mark.parametrize("prune", [False, True])
@pytest.mark.parametrize("clean_fraction", [0.0, 0.7])
def test_oob_score_matches_the_test_score(prune, clean_fraction):
    forest = gm.RandomForestClassifier(oob_score=True, prune=prune, random_state=0)
    forest.fit(*make_noisy_labels(3000, 0, clean_fraction))
    assert forest.oob_score_ == pytest.approx(forest.score(*make_noisy_labels(20_000, 1, clean_fraction)), abs=0.025)
    np.testing.assert_allclose(forest.oob_decision_function_.sum(axis=1), 1)


def test_oob_prediction_keeps_the_row_order_of_a_large_table():
    X = np.random.default_rng(0).integers(50, size=(30_000, 80))
    forest = gm.RandomForestRegressor(30, max_depth=5, max_samples=0.1, oob_score=True, random_state=0).fit(X, X[:, 3])
    assert np.corrcoef(forest.oob_prediction_, X[:, 3])[0, 1] > 0.99


def test_oob_importances_match_the_closed_form():
    rng = np.random.default_rng(0)
    X = pl.DataFrame(
        {"noise": rng.integers(300, size=5000).astype(str), "a": rng.normal(size=5000), "b": rng.normal(size=5000)}
    )
    forest = gm.RandomForestRegressor(30, oob_importance=True, random_state=0).fit(X, 2 * X["a"] + X["b"])
    np.testing.assert_allclose(forest.oob_importances_, [0, 8, 2], atol=0.3)  # twice the variance of each term


def test_oob_sampling_is_uniform_under_weights():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1500, 3))
    y = X[:, 0] + 0.3 * rng.normal(size=1500) > 1.6
    forest = gm.RandomForestClassifier(40, oob_score=True, oob_importance=True, prune=True, random_state=0)
    assert forest.fit(X, y, np.full(1500, 20)).oob_score_ == forest.fit(X, y).oob_score_
    assert forest.set_params(class_weight="balanced").fit(X, y).oob_importances_[0] > 0.2


def test_random_forest_predicts_the_mean_of_its_estimators(penguins):
    X = penguins.drop("sex")
    forest = gm.RandomForestClassifier(7, min_samples_leaf=4, random_state=0).fit(X, penguins["sex"])
    expected = np.mean([tree.predict_proba(X) for tree in forest.estimators_], axis=0)
    np.testing.assert_allclose(forest.predict_proba(X), expected)


def test_random_forest_prediction_does_not_depend_on_missing_values_in_other_rows():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 3))
    y = X[:, 0] > 1
    X[:300, 0] = np.where(y[:300], np.nan, X[:300, 0])
    forest = gm.RandomForestClassifier(20, random_state=0).fit(X, y)
    probabilities = forest.predict_proba(X)
    np.testing.assert_array_equal(probabilities[300:], forest.predict_proba(X[300:]))
    assert probabilities[np.isnan(X[:, 0]), 1].min() > 0.5


def test_random_forest_fit_stops_within_a_few_kernel_calls_of_an_interrupt(monkeypatch):
    X, y = make_noisy_labels(300_000, 0)
    grow_nodes = builder_kernels.grow_nodes
    call_counter = itertools.count(1)
    remaining_stack_sizes = []

    def grow_nodes_and_interrupt(features, targets, weights, params, workspace, cell_budget):
        grow_nodes(features, targets, weights, params, workspace, cell_budget)
        remaining_stack_sizes.append(workspace.counters[builder_kernels.STACK_SIZE])
        if next(call_counter) == 2:
            _thread.interrupt_main()

    monkeypatch.setattr(builder_kernels, "grow_nodes", grow_nodes_and_interrupt)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore SIGINT
    try:
        with pytest.raises(KeyboardInterrupt):
            gm.RandomForestClassifier(500, n_jobs=2, random_state=0).fit(X, y)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert remaining_stack_sizes[0] > 0  # one call does bounded work: less than a full tree
    assert len(remaining_stack_sizes) <= 12
