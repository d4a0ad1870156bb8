"""Seeded tables for the tests of model selection, outlier handling and summaries."""

import numpy as np
import polars as pl

PENGUIN_MEASUREMENTS = pl.col("^.*_(mm|g)$")


def make_three_classes(n_rows=600, n_columns=4):
    """Return a numeric array of three normal classes with unit variances, and the class labels."""
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=n_rows)
    return rng.normal(0, 2.5, (3, n_columns))[labels] + rng.normal(size=(n_rows, n_columns)), labels


def format_summary(model):
    """Return the summary of `model` as text without line wrapping."""
    return " ".join(str(model.summary()).split())
