"""Gradient boosting, compared with closed forms and scikit-learn."""

import numpy as np
import pytest
from scipy.special import expit
from sklearn import tree as sklearn_tree
from sklearn.metrics import log_loss

import gapmix as gm
from gapmix.trees import boosting
from gapmix.trees.binned_features import BinnedFeatures
from gapmix.trees.params import BoostingParams
from tests.helpers import make_mixed_table
from tests.trees.tables import discretize_signal, make_signal_table

NO_SAMPLING = {"subsample": 1.0, "max_features": 1.0, "min_samples_leaf": 1, "random_state": 0}


def test_gradient_boosting_round_is_a_newton_step():
    X, y = np.repeat([[0.0], [1.0]], [30, 10], axis=0), np.repeat([0, 1, 0, 1], [24, 6, 2, 8])
    model = gm.GradientBoostingClassifier(1, learning_rate=0.5, l2_regularization=2, **NO_SAMPLING).fit(X, y)
    steps = np.array([6 - 30 * 0.35, 8 - 10 * 0.35]) / (np.array([30, 10]) * 0.35 * 0.65 + 2)
    np.testing.assert_allclose(model.decision_function([[0], [1]]), np.log(14 / 26) + 0.5 * steps, atol=1e-4)


def test_gradient_boosting_regression_round_matches_a_best_first_tree():
    rng = np.random.default_rng(0)
    X = rng.integers(6, size=(400, 4)).astype(float)
    y = X[:, 0] * X[:, 1] + rng.normal(size=400)
    model = gm.GradientBoostingRegressor(1, learning_rate=1, max_leaf_nodes=12, l2_regularization=0, **NO_SAMPLING)
    expected = sklearn_tree.DecisionTreeRegressor(max_leaf_nodes=12).fit(X, y).predict(X)
    np.testing.assert_allclose(model.fit(X, y).predict(X), expected, atol=1e-6)


@pytest.mark.parametrize("n_classes", [0, 2, 3])
@pytest.mark.parametrize("n_shops", [40, 90, 400])
def test_boosted_trees_reproduce_the_holdout_scores_of_training(n_classes, n_shops, monkeypatch):
    monkeypatch.setattr(boosting, "_ROWS_PER_CHUNK", 700)  # selects the multithreaded path
    monkeypatch.setattr(boosting, "_CELLS_PER_TASK", 1000)
    X, signal = make_signal_table(3000, n_shops=n_shops)
    targets = discretize_signal(signal, n_classes).astype(float) if n_classes else signal
    weights, holdout_mask = np.ones(3000), np.arange(3000) % 3 == 0
    params = BoostingParams(
        n_classes=n_classes,
        learning_rate=0.3,
        max_leaf_nodes=20,
        max_features=4,
        subsample=0.7,
        l2_regularization=1.0,
        min_samples_leaf=2,
    )
    with gm.GradientBoostingRegressor(n_jobs=2)._open_training_set(X, signal, None) as training_set:
        feature_matrix = training_set.build_feature_matrix()
        rng = np.random.default_rng(0)
        features = BinnedFeatures.from_feature_matrix(feature_matrix, training_set.n_levels, weights, rng)
        trainer = boosting.BoostingTrainer(features, targets, weights, np.zeros(4, dtype=int), params)
        result = trainer.train_boosters([holdout_mask], max_rounds=20, n_iter_no_change=20, seed=0)
    scores = result.model.predict_raw_scores(feature_matrix[holdout_mask])
    np.testing.assert_allclose(scores, result.holdout_scores[holdout_mask], atol=1e-9)
    assert result.feature_gains[2] > 0


def test_gradient_boosting_defaults_approach_the_bayes_loss_and_stop_early_on_noise():
    X, signal = make_signal_table(9000, n_shops=12)
    y = np.random.default_rng(1).random(9000) < expit(signal)
    model = gm.GradientBoostingClassifier(random_state=0).fit(X[:6000], y[:6000])
    assert log_loss(y[6000:], model.predict_proba(X[6000:])) < 1.04 * log_loss(y[6000:], expit(signal[6000:]))
    assert model.feature_importances_.argmax() == 0
    assert model.fit(X[:1000], y[1000:2000]).n_estimators_ <= 20


@pytest.mark.parametrize("max_leaf_nodes", [2, 6, 31])
def test_small_tree_kernel_matches_the_traversal_kernel(max_leaf_nodes):
    frame = make_mixed_table(1003)[0]
    y = frame["x0"].fill_null(3) + frame["c2"].is_in(["a", "e"]).fill_null(True)
    model = gm.GradientBoostingRegressor(40, max_leaf_nodes=max_leaf_nodes, random_state=0).fit(frame, y)
    small_tree_predictions = model.predict(frame)
    (trees,) = model.boosted_trees.trees
    assert vars(trees)["_should_use_small_tree_kernel"]
    vars(trees)["_should_use_small_tree_kernel"] = False
    np.testing.assert_array_equal(model.predict(frame), small_tree_predictions)


def test_boosting_with_small_n_iter_no_change_continues_while_loss_improves():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(500, 3))
    model = gm.GradientBoostingRegressor(n_iter_no_change=5, random_state=0).fit(X, X[:, 0] + X[:, 1] ** 2)
    assert model.n_estimators_ > 10
