"""Decision trees, compared with brute force and scikit-learn."""

import itertools

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.special import entr
from sklearn import tree as sklearn_tree

import gapmix as gm
from examples import titanic_tree
from gapmix.trees.node_format import CHILD_SHIFT
from gapmix.trees.ranking import allocate_ranked_features, rank_numeric_columns
from gapmix.trees.ranking_kernels import MAX_RANK
from tests.trees.tables import make_noisy_labels, make_signal_table


def compute_weighted_impurity(criterion, y, weights):
    if criterion == "squared_error":
        return weights @ (y - np.average(y, weights=weights)) ** 2
    proportions = np.bincount(y, weights) / weights.sum()
    return weights.sum() * (entr(proportions).sum() if criterion == "entropy" else 1 - proportions @ proportions)


def enumerate_left_masks(column):
    """Return the mask of the left child for every possible split of a column."""
    is_missing = column.is_null().to_numpy()
    if column.dtype == pl.String:
        values = column.fill_null("missing").to_numpy()
        subsets = (subset for length in range(1, 8) for subset in itertools.combinations(set(values), length))
        return [np.isin(values, subset) for subset in subsets]
    values = column.to_numpy()
    thresholds = np.unique(values[~is_missing])
    return [(values <= threshold) | (is_missing & left) for threshold in thresholds for left in (False, True)]


@pytest.mark.slow
@pytest.mark.parametrize("criterion", ["entropy", "gini", "squared_error"])
@pytest.mark.parametrize("seed", range(12))
def test_decision_stump_matches_brute_force(criterion, seed):
    rng = np.random.default_rng(seed)
    n_rows = [30, 150, 900][seed % 3]
    missing_rate = 0.15 if seed % 2 else 0.0
    X = pl.DataFrame(
        {"x": rng.normal(size=n_rows), "n": rng.integers(6, size=n_rows), "c": rng.choice(list("abcdef"), n_rows)}
    )
    X = X.with_columns(column.set(pl.Series(rng.random(n_rows) < missing_rate), None) for column in X)
    y = rng.normal(size=n_rows) if criterion == "squared_error" else rng.integers(2 + seed % 4, size=n_rows)
    weights = rng.uniform(0.2, 3, n_rows) if seed % 4 > 1 else np.ones(n_rows)
    min_samples_leaf = 1 if seed < 8 else 7

    def compute_split_impurity(is_left):
        return sum(compute_weighted_impurity(criterion, y[mask], weights[mask]) for mask in (is_left, ~is_left))

    tree_class = gm.DecisionTreeRegressor if criterion == "squared_error" else gm.DecisionTreeClassifier
    for columns in (["x"], ["n"], ["c"], ["x", "n", "c"]):
        stump = tree_class(criterion=criterion, max_depth=1, min_samples_leaf=min_samples_leaf)
        stump.fit(X[columns], y, weights)
        valid_masks = [
            is_left
            for name in columns
            for is_left in enumerate_left_masks(X[name])
            if min_samples_leaf <= is_left.sum() <= n_rows - min_samples_leaf
        ]
        expected = min(map(compute_split_impurity, valid_masks))
        assert compute_split_impurity(stump.apply(X[columns]) == 1) == pytest.approx(expected)


@pytest.mark.parametrize(
    "params",
    [
        {"max_depth": 4},
        {"min_samples_leaf": 25},
        {"min_samples_split": 0.1},
        {"min_impurity_decrease": 0.01},
        {"min_weight_fraction_leaf": 0.03, "class_weight": "balanced"},
        {"max_depth": 3, "class_weight": {0: 5}, "criterion": "gini"},
    ],
    ids=str,
)
def test_decision_tree_stopping_parameters_match_scikit_learn(params):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 4)).astype(np.float32)
    y = (X[:, 0] + X[:, 1] * X[:, 2] + rng.normal(size=3000) > 0.5).astype(int) + (X[:, 3] > 1).astype(int)
    params = {"criterion": "entropy", "random_state": 0} | params
    model = gm.DecisionTreeClassifier(**params).fit(X, y)
    expected = sklearn_tree.DecisionTreeClassifier(**params).fit(X, y)
    assert (model.get_n_leaves(), model.get_depth()) == (expected.get_n_leaves(), expected.get_depth())
    np.testing.assert_allclose(model.feature_importances_, expected.feature_importances_, atol=0.01)
    assert np.isclose(model.predict_proba(X), expected.predict_proba(X)).mean() > 0.97


@pytest.mark.parametrize(
    "params", [{"max_leaf_nodes": 9}, {"ccp_alpha": 0.01}, {"monotonic_cst": [1, -1, 0], "max_depth": 3}]
)
@pytest.mark.parametrize("criterion", ["squared_error", "gini", "entropy"])
def test_decision_tree_pruning_and_monotone_parameters_match_scikit_learn(params, criterion):
    rng = np.random.default_rng(2)
    X = rng.normal(size=(600, 3)).astype(np.float32).astype(float)
    y = np.sin(2 * X[:, 0]) - X[:, 1] + X[:, 2] ** 2 + rng.normal(size=600)
    params = {"criterion": criterion, "min_samples_leaf": 8} | params
    if criterion == "squared_error":
        actual = gm.DecisionTreeRegressor(**params).fit(X, y).predict(X)
        expected = sklearn_tree.DecisionTreeRegressor(**params).fit(X, y).predict(X)
    else:
        actual = gm.DecisionTreeClassifier(**params).fit(X, y > 1).predict_proba(X)
        expected = sklearn_tree.DecisionTreeClassifier(**params).fit(X, y > 1).predict_proba(X)
    np.testing.assert_allclose(actual, expected, atol=1e-9)


@pytest.mark.parametrize("method", ["DecisionTree", "RandomForest", "GradientBoosting"])
@pytest.mark.parametrize("task", ["Classifier", "Regressor"])
def test_monotonic_cst_makes_predictions_monotone(method, task):
    X, signal = make_signal_table(500)
    y = signal + np.random.default_rng(1).normal(size=500)
    model = getattr(gm, method + task)(monotonic_cst={"x": 1, "z": -1}, random_state=0)
    model.fit(X, y > 1 if task == "Classifier" else y)
    for column, sign in (("x", 1), ("z", -1)):
        grid = X.loc[X.index[:40].repeat(30)].assign(**{column: np.tile(np.linspace(-3, 3, 30), 40)})
        predictions = model.predict_proba(grid)[:, 1] if task == "Classifier" else model.predict(grid)
        curves = predictions.reshape(40, 30)
        assert (sign * np.diff(curves) >= -1e-12).all()
        if column == "x":
            assert np.ptp(curves, axis=1).mean() > 0.2
    with pytest.raises(gm.InputError, match="'size' is categorical"):
        model.set_params(monotonic_cst={"size": 1}).fit(X, y > 1)


def test_monotonic_cst_matches_a_series_by_column_name():
    X, signal = make_signal_table(200)
    constraints = {"z": -1, "x": 1}
    from_series = gm.DecisionTreeRegressor(monotonic_cst=pd.Series(constraints), random_state=0).fit(X, signal)
    from_dict = gm.DecisionTreeRegressor(monotonic_cst=constraints, random_state=0).fit(X, signal)
    np.testing.assert_array_equal(from_series.predict(X), from_dict.predict(X))


def test_decision_tree_sends_unseen_missing_values_and_levels_to_the_larger_child():
    X = pl.DataFrame({"x": [1.0] * 3 + [2.0] * 7, "c": ["a"] * 7 + ["b"] * 3})
    y = [0] * 3 + [1] * 7
    assert gm.DecisionTreeClassifier().fit(X["x",], y).predict(X["x",].clear(1)).tolist() == [1]
    model = gm.DecisionTreeClassifier().fit(X["c",], y[::-1])
    with pytest.warns(gm.GapmixWarning, match="new"):
        assert model.predict([["new"], [None]]).tolist() == [1, 1]


@pytest.mark.parametrize("n_classes", [2, 5])
def test_tree_builder_splits_a_high_cardinality_column_only_if_informative(n_classes):
    rng = np.random.default_rng(0)
    levels, x = rng.integers(2000, size=24_000), rng.normal(size=24_000)
    X = pl.DataFrame({"place": levels.astype(str), "x": x})
    weak_labels = np.where(rng.random(24_000) < 0.2, x > 0, rng.integers(n_classes, size=24_000))
    assert gm.DecisionTreeClassifier(max_depth=1).fit(X[:6000], weak_labels[:6000]).rules().startswith("x")
    forest = gm.RandomForestClassifier(20, random_state=0).fit(X[:20_000], levels[:20_000] % n_classes)
    assert forest.score(X[20_000:], levels[20_000:] % n_classes) > 0.99


@pytest.mark.parametrize("offset", [0, 1e5, 1e9])
def test_rank_numeric_columns_preserves_order_and_exact_tails(offset):
    values = offset + np.random.default_rng(0).standard_cauchy(100_000)
    features = allocate_ranked_features(100_000, 1, [])
    rank_numeric_columns(values[None].copy(), features)
    ranks, bounds = features.ranks[0], features.rank_bounds[0]
    assert ranks.max() == len(bounds) == MAX_RANK
    assert ((bounds[ranks - 1, 0] <= values) & (values <= bounds[ranks - 1, 1])).all()
    assert (np.diff(bounds.ravel()) >= 0).all()
    assert np.sort(values)[-1000:].tolist() == bounds[-1000:, 0].tolist()


@pytest.mark.parametrize(
    "model_class", [gm.DecisionTreeClassifier, gm.RandomForestClassifier, gm.DecisionTreeRegressor]
)
def test_prune_shrinks_trees_without_lowering_the_score_on_noisy_labels(model_class):
    X, y = make_noisy_labels(2000, 0)
    unpruned = model_class(prune=False, random_state=0).fit(X, y)
    pruned = model_class(prune=True, random_state=0).fit(X, y)
    assert len(pruned.tree_ensemble.nodes) < len(unpruned.tree_ensemble.nodes) / 2
    test_data = make_noisy_labels(10_000, 1)
    assert pruned.score(*test_data) >= unpruned.score(*test_data)


def test_decision_tree_saves_and_prints_beyond_the_recursion_limit(tmp_path):
    X, y = np.arange(3000.0)[:, None], np.arange(3000) % 2
    gm.save(gm.DecisionTreeClassifier().fit(X, y), tmp_path / "deep.gapmix")
    model = gm.load(tmp_path / "deep.gapmix")
    assert model.get_depth() > 1000
    assert model.score(X, y) == 1
    assert len(model.rules().splitlines()) == 5998


def test_load_rejects_a_child_index_that_is_out_of_bounds(tmp_path):
    model = gm.DecisionTreeClassifier().fit(*make_noisy_labels(100, 0))
    model.tree_ensemble.nodes[0, 1] += 10_000 << CHILD_SHIFT
    gm.save(model, tmp_path / "corrupt.gapmix")
    with pytest.raises(gm.InputError, match="out of bounds"):
        gm.load(tmp_path / "corrupt.gapmix")


def test_titanic_example_prints_splits_in_original_units(data_directory, capsys):
    titanic_tree.main(data_directory / "titanic.csv")
    output = capsys.readouterr().out
    assert "sex is female" in output
    assert "age <= 9.5" in output
    assert "family_size > 4.5: survived = 0" in output
