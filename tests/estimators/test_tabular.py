"""Tests of `TabularClassifier`."""

import numpy as np
import pandas as pd
import pytest

import gapmix as gm


@pytest.mark.slow
@pytest.mark.parametrize("alpha", [0.0, 1.5])
def test_predict_proba_smooths_counts_over_observed_columns(alpha):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {"a": rng.choice(list("uvw"), 300), "b": rng.integers(4, size=300), "c": rng.choice(list("pq"), 300)}
    )
    X = X.mask(rng.random(X.shape) < 0.2)
    y = rng.integers(3, size=300)
    probabilities = gm.TabularClassifier(alpha).fit(X, y).predict_proba(X)
    for index, row in X.iterrows():
        counts = np.bincount(y[((row == X) | row.isna()).all(axis=1)], minlength=3) + alpha
        np.testing.assert_allclose(probabilities[index], counts / counts.sum())


def test_predict_proba_gives_class_prior_for_unseen_combination():
    model = gm.TabularClassifier().fit([["a", "x"], ["a", "x"], ["a", "x"], ["b", "y"]], [0, 0, 0, 1])
    np.testing.assert_allclose(model.predict_proba([["a", "y"], ["a", "x"]]), [[0.75, 0.25], [0.8, 0.2]])


def test_parameter_table_labels_bins_of_numeric_column(penguins):
    model = gm.TabularClassifier(n_bins=4).fit(penguins["flipper_length_mm", "island"], penguins["species"])
    table = model.parameter_table()
    assert model.bin_edges_[0].tolist() == [190.5, 197.5, 213.5]
    assert table.row(0)[:3] == ("213.5 to 231", "Biscoe", (penguins["flipper_length_mm"] > 213).sum())
    assert table["count"].sum() == 344
    assert "probability_Gentoo" in str(model.summary())


def test_feature_importances_follow_input_column_order():
    X = {"x": np.arange(100) // 2, "g": ["a", "b"] * 50}
    np.testing.assert_allclose(gm.TabularClassifier().fit(X, X["g"]).feature_importances_, [0, np.log(2)], atol=1e-9)


def test_parameter_table_matches_predict_proba_with_class_weight():
    model = gm.TabularClassifier(class_weight={1: 5}).fit({"g": ["a"] * 4 + ["b"] * 3}, [0, 0, 0, 1, 0, 1, 1])
    np.testing.assert_allclose(model.parameter_table()["probability_1"], model.predict_proba({"g": ["b", "a"]})[:, 1])
