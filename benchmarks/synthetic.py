"""Seeded synthetic tables for the benchmarks."""

import numpy as np
import polars as pl

MIXED_TABLE_CLASSES = 5
MIXED_TABLE_ROWS = 1_000_000


def generate_latent_classes(n_rows, n_items, n_levels, n_classes, seed=0):
    """Return level codes of shape (n_rows, n_items) from a latent class model, and each row's class."""
    rng = np.random.default_rng(seed)
    classes = rng.integers(n_classes, size=n_rows)
    cumulative = rng.dirichlet(np.full(n_levels, 2.0), (n_items, n_classes)).cumsum(axis=2)[:, :, :-1]
    return np.stack([(rng.random((n_rows, 1)) > item[classes]).sum(axis=1) for item in cumulative], axis=1), classes


def generate_blobs(n_rows, n_columns, n_classes, seed=0, center_scale=1.0):
    """Return rows from overlapping Gaussian classes with different covariance matrices, and each row's class."""
    rng = np.random.default_rng(seed)
    classes = rng.integers(n_classes, size=n_rows)
    values = rng.standard_normal((n_rows, n_columns))
    for label in range(n_classes):
        mixing = np.eye(n_columns) + rng.standard_normal((n_columns, n_columns)) * 0.5 / n_columns**0.5
        values[classes == label] = values[classes == label] @ mixing + center_scale * rng.standard_normal(n_columns)
    return values, classes


def generate_mixed_table(seed):
    """Return a million rows of 20 four-level columns and 10 numeric columns, with 10% of the values missing.

    The class parameters do not depend on `seed`, so tables with different seeds are partitions of one dataset.
    """
    parameter_rng = np.random.default_rng(0)
    rng = np.random.default_rng(seed + 1)
    classes = rng.integers(MIXED_TABLE_CLASSES, size=MIXED_TABLE_ROWS)
    columns = {}
    for index in range(30):
        modes = parameter_rng.integers(4, size=MIXED_TABLE_CLASSES)[classes]
        is_missing = rng.random(MIXED_TABLE_ROWS) < 0.1
        if index < 20:
            codes = np.where(rng.random(MIXED_TABLE_ROWS) < 0.5, modes, rng.integers(4, size=MIXED_TABLE_ROWS))
            columns[f"c{index}"] = pl.Series([*"abcd", None]).gather(np.where(is_missing, 4, codes))
        else:
            columns[f"x{index}"] = pl.Series(np.where(is_missing, np.nan, rng.normal(modes)), nan_to_null=True)
    return pl.DataFrame(columns)


def mask_values(values, missing_fraction, seed=1):
    """Return `values` with each entry set to NaN with probability `missing_fraction`."""
    return np.where(np.random.default_rng(seed).random(values.shape) < missing_fraction, np.nan, values)
