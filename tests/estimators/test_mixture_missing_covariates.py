"""Tests of predictions and queries of a `Mixture` whose covariates have missing values."""

import numpy as np
import polars as pl
import pytest
from scipy.special import expit, softmax

import gapmix as gm
from benchmarks.latent_inference import generate_latent_class_data


def test_mixture_uses_mean_weights_for_missing_covariates_and_requires_them_in_queries(tmp_path):
    items, covariate, outcome, _ = generate_latent_class_data(1000, 0)
    table = pl.DataFrame(items).with_columns(
        z=pl.Series(covariate).scatter(range(30), None), side=np.where(outcome > 0, "r", "l")
    )
    with pytest.warns(gm.GapmixWarning, match="30 rows .* covariate"):
        model = gm.Mixture(2, covariates=["z", "side"], n_init=3, random_state=0).fit(table)
    gm.save(model, tmp_path / "model.gapmix")
    model = gm.load(tmp_path / "model.gapmix")
    assert "30 rows" in str(model.summary())

    parameters = model.parameter_table()
    probabilities = parameters.filter(parameter="probability", level="1")["value"].to_numpy().reshape(2, -1)
    log_likelihoods = items[:30] @ np.log(probabilities.T) + (1 - items[:30]) @ np.log(1 - probabilities.T)
    expected = softmax(np.log(model.weights_) + log_likelihoods, axis=1)
    np.testing.assert_allclose(model.predict_proba(table)[:30], expected)

    weight = expit(parameters.filter(parameter="coefficient", component=1)["value"].to_numpy() @ [1, 1.5, 1])
    estimate = model.probability("column_0 = 1", "z = 1.5 and side = 'r'")
    assert estimate.value == pytest.approx([1 - weight, weight] @ probabilities[:, 0])
    assert model.sample(5, {"z": 1.5, "side": "r"})["z", "side"].unique().rows() == [(1.5, "r")]
    with pytest.raises(gm.InputError, match="'z', 'side'"):
        model.sample(5)
