"""Log-densities and point imputations of the default `JointModel`."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

from tests.autoregressive.customers import fit_joint_model


def test_score_samples_marginalizes_missing_value():
    rng = np.random.default_rng(0)
    a = rng.integers(0, 3, 1000)
    model = fit_joint_model(pl.DataFrame({"a": a, "b": np.where(rng.random(1000) < 0.3, (a + 1) % 3, a)}))
    joint = np.exp(model.score_samples(pl.DataFrame({"a": np.repeat(range(3), 3), "b": np.tile(range(3), 3)})))
    assert joint.sum() == pytest.approx(1, abs=1e-5)
    marginal = np.exp(model.score_samples(pl.DataFrame({"a": [None] * 3, "b": range(3)})))
    np.testing.assert_allclose(marginal, joint.reshape(3, 3).sum(axis=0), atol=0.05)


def test_score_samples_integrates_to_one_in_original_units():
    model = fit_joint_model(np.random.default_rng(0).lognormal(size=(500, 1)))
    grid = np.append(np.linspace(-3, 3, 60_000, endpoint=False), np.linspace(3, 300, 30_000))
    assert np.trapezoid(np.exp(model.score_samples(grid[:, None])), grid) == pytest.approx(1, abs=2e-3)


def test_impute_uses_value_near_mean_for_discrete_numeric_column():
    rng = np.random.default_rng(0)
    income = rng.choice([2500.0, 7500, 35_000, 75_000, 200_000], 2000, p=[0.4, 0.15, 0.15, 0.15, 0.15])
    table = pd.DataFrame({"income": np.where(rng.random(2000) < 0.2, np.nan, income), "x": rng.normal(size=2000)})
    imputed = fit_joint_model(table).impute(table)["income"][table["income"].isna()]
    assert imputed.mean() == pytest.approx(income.mean(), rel=0.2)
