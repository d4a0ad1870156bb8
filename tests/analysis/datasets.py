"""Simulated tables for the tests of analyses and reports."""

from functools import cache

import numpy as np
import pandas as pd
import polars as pl
from scipy.special import expit

import gapmix as gm


@cache
def make_study(n_rows=1200, item_accuracy=0.85):
    """Return six binary items of two classes, and a table of external variables.

    `x` has a log-odds coefficient of 1 for class 1. The outcome `y` is higher by 2 in class 1, and has a coefficient
    of 0.5 on `x`. `x_incomplete` is `x` with values missing at random given the items.
    """
    rng = np.random.default_rng(0)
    x = rng.normal(size=n_rows)
    classes = x - 0.7 + rng.logistic(size=n_rows) > 0
    probabilities = np.where(classes, item_accuracy, 1 - item_accuracy)[:, None]
    items = pl.DataFrame(rng.random((n_rows, 6)) < probabilities, list("abcdef"))
    y = np.where(classes, 2, 0) + 0.5 * x + rng.normal(size=n_rows)
    is_missing = rng.random(n_rows) < np.where(items["a"] & items["b"], 0.1, 0.45)
    variables = pl.DataFrame({"x": x, "y": y, "site": np.arange(n_rows) % 40}).with_columns(
        x_incomplete=pl.when(pl.Series(~is_missing)).then("x"),
        weight=rng.uniform(0.5, 3, n_rows),
        region=np.arange(n_rows) % 4,
    )
    return items, variables


def fit_two_classes(X, sample_weight=None, **params):
    """Fit a two-class `Mixture` by maximum likelihood."""
    return gm.Mixture(2, prior_strength=0, random_state=0, **params).fit(X, sample_weight=sample_weight)


def make_churn_data(n_rows=600, seed=0):
    """Return the features, the labels "left" and "stayed", and the true probabilities of "left"."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "calls": rng.normal(size=n_rows),
            "noise": rng.normal(size=n_rows),
            "plan": rng.choice(["basic", "plus"], n_rows),
        }
    )
    probabilities = expit(2 * X["calls"] + np.where(X["plan"] == "plus", 1, 0) - 2.5).to_numpy()
    X.loc[::13, "noise"] = np.nan
    y = pd.Series(np.where(rng.random(n_rows) < probabilities, "left", "stayed"), name="churn")
    return X, y, probabilities
