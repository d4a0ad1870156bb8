"""Tests of the classification tables and of `bivariate_residuals`."""

import numpy as np
import polars as pl
import pytest

import gapmix as gm
from benchmarks.latent_inference import generate_latent_class_data
from gapmix import analysis
from tests.helpers import make_mixed_table


def test_classification_tables_match_true_classes():
    items, _, _, true_classes = generate_latent_class_data(20_000, 0)
    model = gm.Mixture(2, random_state=0).fit(items)
    assigned_classes = model.predict(items)
    if (assigned_classes == true_classes).mean() <= 0.5:
        true_classes = 1 - true_classes
    expected = [assigned_classes[true_classes == index].mean() for index in (0, 1)]
    np.testing.assert_allclose(analysis.classification_errors(model, items)["assigned_1"], expected, atol=0.015)
    expected = [true_classes[assigned_classes == index].mean() for index in (0, 1)]
    np.testing.assert_allclose(analysis.average_posteriors(model, items)["class_1"], expected, atol=0.015)


def test_bivariate_residuals_are_small_for_correct_model():
    items = generate_latent_class_data(20_000, 0)[0]
    model = gm.Mixture(2, random_state=0).fit(items)
    assert analysis.bivariate_residuals(model, items)["residual"].max() < 3.84


@pytest.mark.slow
def test_bivariate_residuals_rank_dependent_pairs_first():
    table, column_types, _ = make_mixed_table(2000, n_numeric=2)
    table = table.with_columns(duplicate=pl.col("c1"))
    model = gm.Mixture(3, covariance_type="diag", column_types=column_types, random_state=0).fit(table)
    result = analysis.bivariate_residuals(model, table)
    assert {row[:2] for row in result.head(2).rows()} == {("c1", "duplicate"), ("x0", "x1")}
    assert "full" in result.filter(first="x0", second="x1")["remedy"].item()


def test_bivariate_residuals_ignore_values_missing_at_random():
    items = generate_latent_class_data(3000, 0)[0].astype(float)
    items[(items[:, 0] == 1) & (np.random.default_rng(0).random(3000) < 0.6), 1] = np.nan
    model = gm.Mixture(2, random_state=0).fit(items)
    assert analysis.bivariate_residuals(model, items)["residual"].max() < 3.84
