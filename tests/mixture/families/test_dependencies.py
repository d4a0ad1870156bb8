"""Tests of associations, direct effects and observed groups."""

from functools import cache
from itertools import product

import numpy as np
import pandas as pd
import polars as pl
import pytest

import gapmix as gm
from gapmix import analysis
from gapmix.analysis.latent_class.context import InferenceContext
from gapmix.data.adapters.factory import open_table
from gapmix.mixture.em.driver import StoppingCriteria, run_em
from gapmix.mixture.parameterization import ModelParameterization
from tests.mixture.families.survey import LEVEL_COUNTS, make_survey

MODEL_PARAMS = {
    "one_association": {"associations": [("a", "b")], "covariates": ["g", "x"]},
    "overlapping_associations": {"associations": [("a", "b"), ("c", "b")], "covariates": ["g", "x"]},
    "common_associations": {
        "associations": [("a", "b"), ("d", "e")],
        "association_type": "common",
        "covariates": ["g", "x"],
    },
    "common_effects": {"direct_effects": {"a": "x", "d": ["g", "x"]}},
    "effects_by_class": {"direct_effects": {"d": ["g", "x"]}, "direct_effect_type": "by_class"},
    "groups": {"groups": "g", "invariant": False, "covariates": ["x"]},
    "combined": {"groups": "g", "invariant": ["c", "d"], "associations": [("a", "b")], "direct_effects": {"d": "x"}},
}


@cache
def fit_mixture(name):
    return gm.Mixture(2, n_init=6, random_state=0, **MODEL_PARAMS[name]).fit(make_survey())


@pytest.fixture(params=MODEL_PARAMS)
def model(request):
    return fit_mixture(request.param)


def enumerate_response_patterns(model):
    """Return every response pattern at the covariates g = 'v' and x = 3, and its probability."""
    rows = pl.DataFrame(list(product(*map(range, LEVEL_COUNTS.values()))), list(LEVEL_COUNTS), orient="row")
    rows = rows.with_columns(g=pl.lit("v"), x=3.0)
    return rows, np.exp(model.score_samples(rows))


@pytest.mark.slow
def test_score_samples_and_impute_match_enumeration(model):
    rows, probabilities = enumerate_response_patterns(model)
    assert probabilities.sum() == pytest.approx(1)
    incomplete_row = rows.head(1).with_columns(b=pl.lit(None, pl.Int64), d=pl.lit(None, pl.Int64))
    is_compatible = (rows["a"] == 0) & (rows["c"] == 0) & (rows["e"] == 0)
    compatible_probabilities = np.where(is_compatible, probabilities, 0.0)
    assert np.exp(model.score_samples(incomplete_row)) == pytest.approx(compatible_probabilities.sum())
    imputed = model.impute(incomplete_row)
    for name in ("b", "d"):
        assert imputed[name][0] == np.bincount(rows[name], compatible_probabilities).argmax()


def test_queries_and_samples_match_enumeration(model):
    rows, probabilities = enumerate_response_patterns(model)
    event, given = "a = 1 and b > 0 and d < 2", "g = 'v' and x = 3"
    expected = probabilities[(rows["a"] == 1) & (rows["b"] > 0) & (rows["d"] < 2)].sum()
    assert model.probability(event, given=given, method="exact").value == pytest.approx(expected)
    expected_mean = np.average(rows["b"], weights=np.where(rows["a"] == 1, probabilities, 0.0))
    assert model.expectation("b", given=f"{given} and a = 1").value == pytest.approx(expected_mean)
    samples = model.sample(20_000, given=given)
    assert len(samples.filter(pl.sql_expr(event))) / len(samples) == pytest.approx(expected, abs=0.015)


def test_fit_converges_monotonically_to_stationary_point(model):
    context = InferenceContext.from_model(model, open_table(make_survey()), None)
    parameterization = ModelParameterization(context.problem, context.parameters)
    gradient = parameterization.compute_jacobian(lambda batch: context.problem.run_e_step(batch).objective[:, None])
    assert (np.diff(model.history_) > -1e-7).all()
    assert parameterization.n_parameters == model.n_parameters_
    assert np.abs(gradient).max() < 0.05


def test_compute_gradient_matches_finite_differences(model):
    context = InferenceContext.from_model(model, open_table(make_survey()), None)
    problem = context.problem
    subset_problem = problem.with_table(problem.table.take_units(np.arange(400)))
    point = run_em(subset_problem, context.parameters, StoppingCriteria(2, 0.0)).parameters
    parameterization = ModelParameterization(problem, point)
    statistics = problem.run_e_step(point).statistics
    pairs = parameterization.parameterizations.items()
    analytical = np.hstack([local.compute_gradient(statistics[name], point[name]) for name, local in pairs])
    numerical = parameterization.compute_jacobian(lambda batch: problem.run_e_step(batch).objective[:, None])
    np.testing.assert_allclose(analytical[0], numerical[:, 0], rtol=1e-5, atol=1e-4)


def test_save_and_load_preserve_results(model, tmp_path):
    gm.save(model, tmp_path / "model.gapmix")
    loaded = gm.load(tmp_path / "model.gapmix")
    np.testing.assert_array_equal(loaded.predict_proba(make_survey()), model.predict_proba(make_survey()))
    assert str(loaded.summary()) == str(model.summary())


@pytest.mark.slow
def test_analyses_and_imputation_support_dependencies(model):
    X = make_survey()
    errors = analysis.standard_errors(model, X)
    assert ((errors["low"] <= errors["value"]) & (errors["value"] <= errors["high"])).all()
    assert analysis.bivariate_residuals(model, X)["residual"].is_finite().all()
    assert model.impute(X).null_count().sum_horizontal()[0] == 0
    assert "Class profiles" in str(gm.manuscript_tables(model, X))


@pytest.mark.slow
def test_bivariate_residuals_suggest_omitted_dependencies():
    X = make_survey()
    residuals = analysis.bivariate_residuals(gm.Mixture(2, covariates=["g", "x"], random_state=0).fit(X), X)
    expected = {"add associations=[('a', 'b')], or fit one more class", "add direct_effects={'d': ['x']}"}
    assert expected <= set(residuals["remedy"].head(5))


@pytest.mark.slow
def test_compare_bootstrap_simulates_direct_effects():
    X = make_survey().head(400)
    table = analysis.compare(X, 2, blrt=5, n_init=10, random_state=0, **MODEL_PARAMS["common_effects"])
    assert table["blrt_p_value"][0] == pytest.approx(1 / 6)


@pytest.mark.slow
@pytest.mark.parametrize("covariance_type", ["full", "tied_diag"])
def test_noninvariant_groups_equal_separate_fits_with_aligned_classes(penguins, covariance_type):
    X = penguins.drop_nulls().select("sex", "bill_length_mm", "bill_depth_mm", "flipper_length_mm")
    params = {"covariance_type": covariance_type, "prior_strength": 0, "random_state": 0, "column_types": "numeric"}
    model = gm.Mixture(3, groups="sex", invariant=False, **params).fit(X)
    separate_fits = [gm.Mixture(3, **params).fit(group.drop("sex")) for group in X.partition_by("sex")]
    assert model.log_likelihood_ == pytest.approx(sum(fit.log_likelihood_ for fit in separate_fits), abs=1e-3)
    assert model.n_parameters_ == sum(fit.n_parameters_ for fit in separate_fits)
    assert pd.crosstab(model.predict(X), penguins.drop_nulls()["species"].to_numpy()).max().sum() > 0.95 * len(X)
    assert "in group male" in str(model.summary())


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"associations": ("a", "b")}, "pairs"),
        ({"associations": [("a", "x")]}, "covariance_type"),
        ({"associations": [("a", "bb")]}, "Unknown column"),
        ({"associations": [("a", "b")], "direct_effects": {"a": "x"}}, "both"),
        ({"direct_effects": ["a"]}, "must be a dict"),
        ({"invariant": False}, "(needs|requires) groups"),
        ({"groups": "g", "invariant": ["a"], "associations": [("a", "b")]}, "invariant"),
    ],
)
def test_fit_rejects_invalid_dependencies(params, message):
    with pytest.raises(gm.InputError, match=message):
        gm.Mixture(2, **params).fit(make_survey())


def test_column_unobserved_in_one_group_must_be_invariant():
    X = make_survey().drop("x").with_columns(e=pl.when(pl.col("g") == "u").then("e"))
    with pytest.raises(gm.InputError, match=r"'e' .* in group 'v'"):
        gm.Mixture(2, groups="g", invariant=False).fit(X)
    result = analysis.invariance_test(gm.Mixture(2, groups="g", n_init=3, random_state=0).fit(X), X)
    assert result["freed"].to_list() == ["(all)", *"abcd"]
