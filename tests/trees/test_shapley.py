"""Tree Shapley values, compared with an enumeration of all coalitions."""

import math
from itertools import combinations

import numpy as np
import pytest
from sklearn.base import clone, is_classifier

import gapmix as gm
from gapmix.estimators.base import open_prediction_table
from gapmix.trees import node_format
from gapmix.trees.features import build_feature_matrix
from tests.trees.tables import make_signal_table


def is_right_branch(tree, node, value):
    payload, header = tree.nodes[node].tolist()
    if header & node_format.CATEGORY_LIST:
        return (
            value
            in tree.category_lists[payload >> node_format.LIST_START_SHIFT :][: payload & node_format.LIST_COUNT_MASK]
        )
    if header & node_format.CATEGORY_MASK:
        return bool(payload >> int(value) & 1)
    if np.isnan(value):
        return bool(header & node_format.MISSING_RIGHT)
    return value > np.int64(payload).view(float)


def compute_coalition_value(tree, row, coalition, node=0):
    """Return a tree's expected last output when only the features in `coalition` are observed."""
    header = int(tree.nodes[node, 1])
    if header & node_format.LEAF:
        return tree.get_leaf_value(node)[-1]
    left = header >> node_format.CHILD_SHIFT
    feature = (header & node_format.LOW_WORD) >> node_format.FEATURE_SHIFT
    if feature in coalition:
        child = left + 1 if is_right_branch(tree, node, row[feature]) else left
        return compute_coalition_value(tree, row, coalition, child)
    weights = tree.node_weights
    total = sum(weights[child] * compute_coalition_value(tree, row, coalition, child) for child in (left, left + 1))
    return total / weights[node]


def compute_reference_shapley_value(tree, row, feature):
    n_features = len(row)
    value = 0.0
    for n_members in range(n_features):
        for coalition in combinations(set(range(n_features)) - {feature}, n_members):
            with_feature = compute_coalition_value(tree, row, {*coalition, feature})
            without_feature = compute_coalition_value(tree, row, coalition)
            value += (with_feature - without_feature) / (n_features * math.comb(n_features - 1, n_members))
    return value


@pytest.mark.parametrize(
    "estimator", [gm.DecisionTreeRegressor(), gm.RandomForestClassifier(3), gm.GradientBoostingRegressor(3)], ids=repr
)
def test_contributions_match_brute_force_shapley_values(estimator):
    X, signal = make_signal_table(400)
    model = clone(estimator).set_params(random_state=0).fit(X, signal > 1 if is_classifier(estimator) else signal)
    trees = model.boosted_trees.trees[0] if isinstance(model, gm.GradientBoostingRegressor) else model.tree_ensemble
    with open_prediction_table(model, X[:6]) as adapter:
        feature_matrix = build_feature_matrix(adapter, model.schema_)
    expected = np.zeros((6, 4))
    for row, feature in np.ndindex(expected.shape):
        expected[row, feature] = np.mean(
            [compute_reference_shapley_value(trees[index], feature_matrix[row], feature) for index in range(len(trees))]
        )
    np.testing.assert_allclose(model.contributions(X[:6])[["x", "z", "size", "shop"]], expected, atol=1e-9)
