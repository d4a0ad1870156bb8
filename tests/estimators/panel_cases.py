"""Seeded panels and fitted models for the tests of `LatentTransition` and `GrowthMixture`."""

from functools import cache

import numpy as np
import pandas as pd
from scipy import special

import gapmix as gm

TRANSITIONS = np.array([[0.85, 0.15], [0.3, 0.7]])
LONG_SETTINGS = {"subject": "id", "time": "wave", "random_state": 0}

# By case name: the columns, and the estimator's parameters.
TRANSITION_CASES = {
    "stationary": ("a b c", {}),
    "by step": ("a b c", {"stationary": False}),
    "by wave": ("a b c", {"invariant": ["a", "b"]}),
    "covariates": ("a b c x", {"covariates": ["x"], "stationary": False}),
}
GROWTH_CASES = {
    "curves": ("y yes k", {"degree": 2, "column_types": {"k": "count"}}),
    "intercepts": ("y x", {"random": "intercept", "variance_by_wave": True, "covariates": "x"}),
    "slopes": ("y", {"random": "slope"}),
}
CASES = TRANSITION_CASES | GROWTH_CASES


@cache
def make_panel():
    """Return a shuffled long table with absent rows and missing values.

    Columns a, b and c depend on a Markov chain, y, yes and k follow two classes of curves, and x is a covariate.
    """
    n_subjects, n_waves = shape = (400, 4)
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n_subjects, 1))
    curve_classes = rng.random((n_subjects, 1)) < 0.35
    states = np.empty(shape, dtype=int)
    states[:, 0] = rng.random(n_subjects) < special.expit(x[:, 0] - 0.6)
    for wave in range(1, n_waves):
        states[:, wave] = rng.random(n_subjects) < TRANSITIONS[states[:, wave - 1], 1]
    waves = np.arange(n_waves)
    random_effects = rng.normal(0, 0.7, (n_subjects, 1)) + rng.normal(0, 0.3, (n_subjects, 1)) * waves
    columns = {
        "id": np.arange(n_subjects)[:, None] + 1000,
        "wave": 7 + 2 * waves,
        "x": x,
        "a": rng.random(shape) < 0.15 + 0.7 * states,
        "b": rng.random(shape) < 0.2 + 0.6 * states,
        "c": rng.normal(2.0 * states),
        "y": 10 + curve_classes * (2 + waves) + random_effects + rng.normal(0, 0.8, shape),
        "yes": rng.random(shape) < special.expit(curve_classes * waves - 1),
        "k": rng.poisson(np.exp(curve_classes * 0.4 * waves)),
    }
    table = pd.DataFrame(
        {name: np.broadcast_to(values, shape).ravel() for name, values in columns.items()}, dtype=float
    )
    table[["a", "c", "y"]] = table[["a", "c", "y"]].mask(rng.random((len(table), 3)) < 0.1)
    return table.sample(frac=0.85, random_state=0).reset_index(drop=True)


@cache
def fit_case(name):
    """Return the two-class model of ``CASES[name]``, and its training table."""
    columns, settings = CASES[name]
    X = make_panel()[["id", "wave", *columns.split()]]
    if name in TRANSITION_CASES:
        return gm.LatentTransition(2, n_init=3, covariance_type="diag", **LONG_SETTINGS, **settings).fit(X), X
    return gm.GrowthMixture(2, n_init=3, **LONG_SETTINGS, **settings).fit(X), X


def get_parameter_values(model, parameter, **labels):
    """Return the values of `parameter` in the rows of the parameter table that match `labels`, one row per class."""
    rows = model.parameter_table()
    for name, label in {"parameter": parameter, **labels}.items():
        rows = rows[rows[name] == label]
    return rows["value"].to_numpy().reshape(model.n_components_, -1)


def make_markov_sequences(n_subjects, n_steps):
    """Return a long table with two well-separated classes, and a probability of 0.1 of switching at each step."""
    rng = np.random.default_rng(0)
    states = (rng.random((n_subjects, n_steps)) < [0.5, *[0.1] * (n_steps - 1)]).cumsum(axis=1) % 2
    ids, waves = np.indices(states.shape)
    return pd.DataFrame({"id": ids.ravel(), "wave": waves.ravel(), "y": rng.normal(4 * states).ravel()})
