"""Synthetic tables for the tests of the supervised models."""

import numpy as np
import pandas as pd


def make_signal_table(n_rows, seed=0, n_shops=90):
    """Return a table with missing values and low- and high-cardinality columns, and a signal in all columns but "z"."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=n_rows)
    z = rng.normal(size=n_rows)
    shop = rng.integers(n_shops, size=n_rows)
    size = rng.integers(3, size=n_rows)
    is_missing = rng.random(n_rows) < 0.2
    signal = np.where(is_missing, 1.5, x) * np.where(size == 1, 2, 1) + np.where(shop % 3 == 0, 1, 0)
    columns = {
        "x": np.where(is_missing, np.nan, x),
        "size": np.array(["s", "m", "l"])[size],
        "shop": np.char.add("s", shop.astype(str)),
        "z": z,
    }
    return pd.DataFrame(columns), signal


def discretize_signal(signal, n_classes):
    """Return two or three class indices that increase with `signal`."""
    return np.digitize(signal, [0.5, 2][: n_classes - 1])


def make_noisy_labels(n_rows, seed, clean_fraction=0.7):
    """Return five normal columns, and binary labels that follow the first two in `clean_fraction` of the rows."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 5))
    return X, np.where(rng.random(n_rows) < clean_fraction, X[:, 0] + X[:, 1] > 0, rng.random(n_rows) < 0.5)
