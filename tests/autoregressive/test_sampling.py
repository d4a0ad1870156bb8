"""Synthetic data from the default `JointModel`."""

import numpy as np
import polars as pl
import pytest

import gapmix as gm
from gapmix.autoregressive import conditioning
from tests.autoregressive.customers import fit_joint_model


def test_sample_preserves_proportion_of_rare_level():
    rng = np.random.default_rng(0)
    table = pl.DataFrame(rng.normal(size=(3000, 5))).with_columns(rare=rng.random(3000) < 0.02)
    assert fit_joint_model(table).sample(200_000)["rare"].mean() == pytest.approx(table["rare"].mean(), rel=0.07)


def test_sample_is_about_as_close_to_holdout_rows_as_to_training_rows():
    rng = np.random.default_rng(0)
    training, holdout = rng.normal(size=(2, 1000, 5)) @ rng.normal(size=(5, 5))
    sample = fit_joint_model(training).sample(2000)
    training_distances = np.abs(sample[:, None] - training).sum(axis=2).min(axis=1)
    holdout_distances = np.abs(sample[:, None] - holdout).sum(axis=2).min(axis=1)
    assert (training_distances < holdout_distances).mean() < 0.6


def test_sample_treats_mostly_integer_column_as_rounded_not_discrete():
    ages = np.append(np.tile(np.delete(np.arange(1.0, 71), 40), 20), np.repeat([0.17, 0.42, 0.75], 4))
    model = fit_joint_model(pl.DataFrame({"age": ages, "x": np.random.default_rng(0).normal(size=len(ages))}))
    assert model.expectation("x", "age = 41").value == pytest.approx(0, abs=0.5)
    sampled_ages = model.sample(2000)["age"]
    assert (sampled_ages == sampled_ages.round()).mean() > 0.9


def test_sample_respects_natural_bounds():
    rng = np.random.default_rng(0)
    table = pl.DataFrame(
        {
            "income": rng.lognormal(10, 1, 500),
            "score": rng.normal(80, 15, 500).clip(0, 100).round(),
            "proportion": rng.beta(3, 1, 500),
            "loss": -rng.exponential(size=500),
        }
    )
    model = gm.JointModel(4, random_state=0).fit(table)
    sample = model.sample(100_000)
    assert sample["income"].min() > 0
    assert sample["score"].max() == 100
    assert sample["proportion"].max() <= 1
    assert sample["loss"].max() <= 0
    assert model.probability("income <= 0 or score > 100 or proportion > 1").value == 0
    assert model.probability("score = 100").value == pytest.approx((sample["score"] == 100).mean(), abs=0.004)


@pytest.fixture(scope="module")
def titanic_model(data_directory):
    return fit_joint_model(gm.read_table(data_directory / "titanic.csv"))


def test_queries_on_titanic_respect_bounds_and_warn_of_low_support(titanic_model):
    sample = titanic_model.sample(50_000)
    assert titanic_model.probability("fare < 0").value == 0 <= sample["fare"].min()
    assert sample["sibsp"].dtype == pl.Int64
    low_support_result = titanic_model.probability("survived = 1", given="sex = 'female' and age > 60")
    assert low_support_result.caution
    assert low_support_result.caution in str(low_support_result)
    assert titanic_model.probability("survived = 1", method="sample").n_samples == 100_000


def test_sample_needs_bounded_proposals_for_very_rare_condition(titanic_model, monkeypatch):
    rare_condition = "age > 85 and fare > 600 and sibsp = 8"
    assert 0 < titanic_model.probability(rare_condition).value < 1e-8
    batch_sizes = []
    sample_particles = conditioning.sample_particles

    def record_batch_size(model, member, n_rows, *arguments):
        batch_sizes.append(n_rows)
        return sample_particles(model, member, n_rows, *arguments)

    monkeypatch.setattr(conditioning, "sample_particles", record_batch_size)
    for given, max_proposals_per_row in [(rare_condition, 60), ("age > 20 and fare > 10 and sibsp = 0", 10)]:
        batch_sizes.clear()
        assert titanic_model.sample(20_000, given).filter(pl.sql_expr(given)).height == 20_000
        assert 20_000 <= sum(batch_sizes) < max_proposals_per_row * 20_000
