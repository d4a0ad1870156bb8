"""Behavior that `LatentTransition` and `GrowthMixture` have in common, and the detection of subjects elsewhere."""

import json

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import clone
from sklearn.utils.estimator_checks import parametrize_with_checks

import gapmix as gm
from gapmix import analysis
from gapmix.data.adapters.factory import open_table
from gapmix.mixture.em.driver import StoppingCriteria, run_em
from gapmix.mixture.parameterization import ModelParameterization
from tests.estimators.panel_cases import (
    CASES,
    GROWTH_CASES,
    LONG_SETTINGS,
    fit_case,
    make_markov_sequences,
    make_panel,
)


@pytest.mark.parametrize("name", CASES)
def test_em_converges_to_a_zero_gradient_that_matches_finite_differences(name):
    model, X = fit_case(name)
    record = model.get_fit_record()
    problem = record.make_problem(record.encoder.encode_table(open_table(X)).select_unit_results())

    def compute_objective(parameters):
        return problem.run_e_step(parameters).objective[:, None]

    assert (np.diff(model.history_) > -1e-7).all()
    at_optimum = ModelParameterization(problem, record.mixture.parameters)
    assert at_optimum.n_parameters == model.n_parameters_
    assert np.abs(at_optimum.compute_jacobian(compute_objective)).max() < 0.05

    subset_problem = problem.with_table(problem.table.take_units(np.arange(150)))
    point = run_em(subset_problem, record.mixture.parameters, StoppingCriteria(max_iter=2, tol=0.0)).parameters
    at_point = ModelParameterization(problem, point)
    statistics = problem.run_e_step(point).statistics
    gradient = np.hstack(
        [local.compute_gradient(statistics[key], point[key]) for key, local in at_point.parameterizations.items()]
    )
    np.testing.assert_allclose(gradient[0], at_point.compute_jacobian(compute_objective)[:, 0], rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("name", CASES)
def test_saved_model_reproduces_predictions_and_a_single_threaded_refit(name, tmp_path):
    model, X = fit_case(name)
    gm.save(model, tmp_path / "model.gapmix")
    loaded = gm.load(tmp_path / "model.gapmix")
    np.testing.assert_array_equal(loaded.predict_proba(X), model.predict_proba(X))
    assert str(loaded.summary()) == str(model.summary())
    assert loaded.set_params(n_jobs=1).fit(X).log_likelihood_ == model.log_likelihood_


@pytest.mark.parametrize("name", CASES)
def test_standard_errors_and_manuscript_tables_support_panel_models(name):
    model, X = fit_case(name)
    errors = analysis.standard_errors(model, X)
    assert ((errors["low"] <= errors["value"]) & (errors["value"] <= errors["high"])).all()
    assert "Class profiles" in str(gm.manuscript_tables(model, X))


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_sample_can_be_refitted_to_the_same_parameters(name):
    model, X = fit_case(name)
    samples = model.sample(6000, {"x": 0.5} if "x" in X else None)
    refitted = clone(model).set_params(covariates=None).fit(samples.drop(columns="x", errors="ignore"))
    if name in GROWTH_CASES:
        np.testing.assert_allclose(refitted.curves([7, 13]), model.curves([7, 13]), atol=0.15)
    elif "x" not in X:
        np.testing.assert_allclose(refitted.transitions_, model.transitions_, atol=0.04)


@pytest.mark.parametrize("name", ["by step", "slopes"])
@pytest.mark.parametrize(
    "make_lazy",
    [lambda X: pl.from_pandas(X).lazy(), lambda X: dd.from_pandas(X, npartitions=3)],
    ids=["polars", "dask"],
)
def test_fit_on_partitions_matches_fit_in_memory(name, make_lazy, monkeypatch):
    monkeypatch.setattr("gapmix.data.partitioning.partition.BATCH_ROWS", 100)
    monkeypatch.setattr("gapmix.data.partitioning.sampling.SAMPLE_ROWS", 700)
    template, X = fit_case(name)
    expected, model = (clone(template).set_params(prior_strength=0).fit(table) for table in (X, make_lazy(X)))
    assert (model.log_likelihood_, model.n_samples_) == pytest.approx((expected.log_likelihood_, expected.n_samples_))


@pytest.mark.parametrize(
    ("estimator", "columns", "prediction_shape"),
    [(gm.LatentTransition, ["a", "b"], (4,)), (gm.GrowthMixture, ["y"], ())],
)
def test_fit_on_a_wide_table_matches_fit_on_a_long_table(estimator, columns, prediction_shape):
    long = make_panel()[["id", "wave", *columns]]
    wide = long.pivot(index="id", columns="wave")
    wide.columns = [f"{name}_{wave:.0f}" for name, wave in wide.columns]
    model = estimator(2, n_init=3, random_state=0).fit(wide)
    expected = estimator(2, n_init=3, **LONG_SETTINGS).fit(long)
    assert model.log_likelihood_ == pytest.approx(expected.log_likelihood_, abs=1e-4)
    assert model.predict(wide).shape == (len(wide), *prediction_shape)
    assert list(model.sample(3)) == list(wide)


@pytest.mark.slow
def test_compare_fits_panel_models():
    _, X = fit_case("stationary")
    table = analysis.compare(X, [1, 2], covariance_type="diag", blrt=3, n_init=10, **LONG_SETTINGS)
    assert table["lmr_p"][1] < 1e-6
    assert table["blrt_p_value"][1] == 0.25
    _, X = fit_case("slopes")
    assert analysis.compare(X, [1, 2], random="slope", **LONG_SETTINGS)["n_parameters"].tolist() == [6, 13]


def test_three_step_uses_subjects_as_units():
    model, X = fit_case("stationary")
    for method in ("ml", "two_step"):
        estimate = analysis.three_step(model, X, covariates=make_panel()["x"], method=method).covariates.iloc[1]
        assert abs(estimate["coefficient"] - 1) < 2 * estimate["std_error"] < 0.5
    with pytest.raises(gm.InputError, match="one value for each subject"):
        analysis.three_step(model, X, outcomes=make_panel()["y"])


def test_standard_errors_cluster_by_a_repeated_identifier():
    X = make_panel()[["id", "x", "y"]]
    with pytest.warns(gm.GapmixWarning, match="'id'"):
        model = gm.Mixture(1, random_state=0).fit(X)
    assert "LatentTransition" in str(model.summary())
    default_error, clustered_error, unclustered_error = (
        analysis.standard_errors(model, X, cluster=cluster)["std_error"][1] for cluster in (None, X["id"], False)
    )
    assert default_error == pytest.approx(clustered_error)
    assert default_error > 1.7 * unclustered_error


@pytest.mark.slow
def test_classify_command_holds_out_entire_subjects(run_command):
    X = make_panel()[["id", "x", "y"]]
    X.assign(label=X["id"] * 7919 % 11 < 5).to_csv("table.csv", index=False)
    result = run_command("classify", "table.csv", "--target", "label", "--method", "forest", "--json")
    assert result.status == 0
    assert json.loads(result.out)["scores"][0]["accuracy"] < 0.58


def test_mixture_detects_a_subject_column_by_one_row_per_time():
    table = make_markov_sequences(40, 6).rename(columns={"id": "chick"}).sample(frac=0.9, random_state=0)
    with pytest.warns(gm.GapmixWarning, match="'chick'"):
        assert gm.Mixture(1).fit(table).schema_["chick"].type == "ignore"
    shuffled = table.assign(chick=np.random.default_rng(0).permutation(table["chick"]))
    assert gm.Mixture(1).fit(shuffled).schema_["chick"].type != "ignore"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        ("--columns a,b,c --no-stationary --covariates x", "transitions between waves"),
        ("--columns y,yes --growth --random slope", "curve of yes"),
    ],
)
def test_fit_and_predict_commands_support_panel_models(options, expected_text, tmp_path, run_command):
    make_panel().to_csv("panel.csv", index=False)
    command = "fit panel.csv --subject id --time wave -k 1-2 --starts 4 --ml --standard-errors"
    outputs = "--report report.html --assign assigned.csv --save model.gapmix"
    assert run_command(*command.split(), *outputs.split(), *options.split()).status == 0
    assert expected_text in (tmp_path / "report.html").read_text()
    assert run_command("predict", "model.gapmix", "panel.csv", "-o", "predicted.csv").status == 0
    assert pd.read_csv("assigned.csv")["class"].equals(pd.read_csv("predicted.csv")["class"])


# The checks fit tiny random tables.
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:EM had not converged:gapmix.GapmixWarning")
@pytest.mark.filterwarnings("ignore:The model is not identified:gapmix.GapmixWarning")
@pytest.mark.filterwarnings("ignore:Class.* degenerate:gapmix.GapmixWarning")
@parametrize_with_checks(
    [estimator(2, n_init=2, max_iter=50, random_state=0) for estimator in (gm.LatentTransition, gm.GrowthMixture)],
    expected_failed_checks=lambda _: {"check_sample_weight_equivalence_on_dense_data": "starts use random rows"},
)
def test_panel_estimators_pass_scikit_learn_checks(estimator, check):
    check(estimator)
