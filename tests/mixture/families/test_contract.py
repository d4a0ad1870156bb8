"""Tests that every registered family must pass, also run on a family defined outside the package."""

from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np
import polars as pl
import pytest
from scipy import stats

import gapmix as gm
from gapmix.cli import main
from gapmix.data.adapters.factory import open_table
from gapmix.data.column_types import COLUMN_TYPES, MISSING, MULTINOMIAL, NUMBERS
from gapmix.data.encoding.encoder import encode_table
from gapmix.data.partitioning.dataset import Dataset
from gapmix.mixture.em.driver import StoppingCriteria, run_em
from gapmix.mixture.em.passes import PassChunk, map_posterior
from gapmix.mixture.em.problem import EMProblem
from gapmix.mixture.families.registry import FAMILIES, GAUSSIAN_FAMILIES
from gapmix.mixture.model import MixtureModel
from gapmix.mixture.parameterization import ModelParameterization
from gapmix.mixture.submodel import MixturePrior
from gapmix.utils.arrays import map_arrays
from tests.helpers import assert_all_close
from tests.mixture.families import geometric

N_ROWS = 600
N_SAMPLES = 40_000
N_GRID_POINTS = 20_000
COLUMN_NAMES = ["a", "b", "c"]


class FamilyCase(NamedTuple):
    column_type: str
    covariance_type: str = "diag"
    missing: str = "ignorable"

    @property
    def block_name(self):
        return MISSING if self.missing == "informative" else COLUMN_TYPES[self.column_type].block


CASES = [
    *(FamilyCase(name) for name, column_type in COLUMN_TYPES.items() if column_type.block not in (None, NUMBERS)),
    *(
        FamilyCase(name, covariance_type)
        for name, column_type in COLUMN_TYPES.items()
        if column_type.block == NUMBERS
        for covariance_type in GAUSSIAN_FAMILIES
    ),
    FamilyCase("censored", covariance_type="tied_diag"),
    FamilyCase("discrete", missing="informative"),
    FamilyCase("geometric"),
]


@pytest.fixture(autouse=True)
def external_family(monkeypatch):
    geometric.register_family(monkeypatch)


@pytest.fixture(params=CASES, ids=lambda case: "-".join(case))
def case(request):
    return request.param


@cache
def make_table(case):
    """Return three columns of the case's type with missing values, the frequency weights, and each row's class."""
    rng = np.random.default_rng(0)
    classes = rng.choice(2, N_ROWS, p=[0.6, 0.4])
    if case.block_name == NUMBERS:
        cells = rng.normal(size=(N_ROWS, 3)) + rng.normal(size=(N_ROWS, 1)) / 2 + 3 * classes[:, None]
        cells = np.exp(cells / 8 + 1) if case.column_type == "skewed" else cells * [1, 1.5, 0.7]
    elif case.column_type == "censored":
        cells = np.clip(rng.normal(size=(N_ROWS, 3)) + 2.5 * classes[:, None], [-0.5, -0.5, -9], [9, 3, 3])
    else:
        cells = rng.negative_binomial(3, 3 / (3 + np.array([[1, 3, 0.6], [7, 25, 3]])[classes])).astype(float)
        if case.column_type in ("categorical", "discrete", "ordinal"):
            cells = np.minimum(cells // [2, 8, 1], 3)
    missing_rates = 0.03 if case.block_name == MULTINOMIAL else 0.1 + 0.1 * classes[:, None]
    cells[rng.random(cells.shape) < missing_rates] = np.nan
    return pl.DataFrame(cells, COLUMN_NAMES, nan_to_null=True), rng.integers(1, 4, N_ROWS).astype(float), classes


def make_estimator(case, **params):
    defaults = {"covariance_type": case.covariance_type, "missing": case.missing, "n_init": 3, "random_state": 0}
    return gm.Mixture(2, column_types=case.column_type, weight_type="frequency", **defaults | params)


@cache
def fit_mixture(case, prior_strength=1.0):
    X, weights, _ = make_table(case)
    return make_estimator(case, prior_strength=prior_strength, tol=1e-14).fit(X, sample_weight=weights)


def build_problem(case, prior_strength=1.0):
    """Return the EM problem that `fit_mixture` solves, and the fitted parameters."""
    X, weights, _ = make_table(case)
    mixture = fit_mixture(case, prior_strength)._mixture
    prior = MixturePrior.from_strength(prior_strength, 2)
    model = MixtureModel.from_schema(mixture.schema, 2, mixture.covariance_type, prior)
    return EMProblem(model, Dataset(encode_table(open_table(X), mixture.schema, weights))), mixture.parameters


def make_rows(**columns):
    """Return a table with the given `columns`, in which all other columns are missing."""
    n_rows = len(next(iter(columns.values())))
    return pl.DataFrame({name: columns.get(name, np.full(n_rows, np.nan)) for name in COLUMN_NAMES}).cast(pl.Float64)


def compute_grid_masses(model, name, **fixed_values):
    """Return a grid over the support of column `name`, and each point's probability mass according to `score_samples`."""
    column = model.schema_[name]
    widths = 1.0
    if column.levels:
        values = np.array(column.levels) if column.is_categorical else column.coding.level_values[:, 0]
    elif column.type == "censored":
        low, high = np.clip(column.coding.limits, -15, 15)
        midpoints = low + (high - low) * (np.arange(N_GRID_POINTS) + 0.5) / N_GRID_POINTS
        values = np.concatenate([[low], midpoints, [high]])
        widths = np.where(np.isin(values, [low, high]), 1.0, (high - low) / N_GRID_POINTS)  # Bounds are point masses.
    elif column.type in ("numeric", "skewed"):
        values = column.coding.from_standard(np.linspace(-9, 9, N_GRID_POINTS + 1))
        widths = np.gradient(values)
    else:
        values = np.arange(2000.0)
    rows = make_rows(**{name: values}, **{other: np.full(len(values), value) for other, value in fixed_values.items()})
    return values, np.exp(model.score_samples(rows)) * widths


def test_cases_cover_every_registered_family():
    assert {case.block_name for case in CASES} == {*FAMILIES, NUMBERS}


def test_score_samples_integrates_to_one(case):
    model = fit_mixture(case)
    if case.block_name == MULTINOMIAL:  # The density is conditional on the row total.
        rows = [(a, b, 6 - a - b) for a in range(7) for b in range(7 - a)]
    elif case.block_name == MISSING:  # The sum includes every missingness pattern.
        rows = list(product([None, 0, 1, 2, 3], repeat=3))
    else:
        totals = [compute_grid_masses(model, name)[1].sum() for name in COLUMN_NAMES]
        assert totals == pytest.approx([1, 1, 1], abs=1e-6)
        return
    assert np.exp(model.score_samples(pl.DataFrame(rows, COLUMN_NAMES, orient="row"))).sum() == pytest.approx(1)


def test_score_samples_marginalizes_missing_values(case):
    model = fit_mixture(case)
    if case.block_name == MISSING:
        pytest.skip("with informative missingness, a missing value is an observation")
    if case.block_name == MULTINOMIAL:
        probabilities = model._mixture.parameters[MULTINOMIAL].word_probabilities[0][:, :2]
        renormalized = probabilities / probabilities.sum(axis=1, keepdims=True)
        expected = model.weights_ @ stats.multinomial.pmf([2, 3], 5, renormalized)
        assert np.exp(model.score_samples(make_rows(a=[2], b=[3]))) == pytest.approx(expected)
        return
    a, c = make_table(case)[0].drop_nulls().select("a", "c").row(0)
    marginal_density = np.exp(model.score_samples(make_rows(a=[a], c=[c]))[0])
    assert compute_grid_masses(model, "b", a=a, c=c)[1].sum() == pytest.approx(marginal_density)
    assert model.score_samples(make_rows(a=[np.nan])) == pytest.approx(0, abs=1e-12)


@pytest.mark.slow
def test_queries_and_samples_match_density(case):
    model, X = fit_mixture(case), make_table(case)[0]
    a_cutoff, b_cutoff = float(X["a"].quantile(0.6, "lower")), float(X["b"].quantile(0.7, "lower"))
    samples = model.sample(N_SAMPLES)
    for event in (f"a > {a_cutoff}", f"a <= {a_cutoff} and b >= {b_cutoff}"):
        expected_count = N_SAMPLES * model.probability(event, method="exact").value
        filtered_samples = samples.filter(pl.sql_expr(event))
        assert len(filtered_samples) == pytest.approx(expected_count, abs=4.5 * expected_count**0.5)
        conditional_samples = model.sample(N_SAMPLES, given=event)
        assert len(conditional_samples.filter(pl.sql_expr(event))) == N_SAMPLES
        expected_mean = model.expectation("c", given=event, n=10 * N_SAMPLES).value
        for values in (conditional_samples["c"], filtered_samples["c"]):
            assert values.mean() == pytest.approx(expected_mean, abs=4.5 * values.std() / len(values) ** 0.5)
    if case.block_name in (MULTINOMIAL, MISSING):
        return

    grid, masses = compute_grid_masses(model, "b")
    sampled_values = samples["b"].to_numpy()
    is_binned = case.column_type == "heaped"  # Such a column has a density only for its bins.
    if is_binned:
        sampled_values = grid[model.schema_["b"].coding.encode_values(sampled_values) - 1]
    empirical_cdf = np.searchsorted(np.sort(sampled_values), grid, "right") / N_SAMPLES
    assert np.abs(empirical_cdf - masses.cumsum()).max() < 0.01
    if not is_binned:
        assert model.expectation("b").value == pytest.approx(grid @ masses, rel=1e-4)
        assert model.probability(f"b > {b_cutoff}").value == pytest.approx(masses[grid > b_cutoff].sum(), abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("prior_strength", [0.0, 3.0])
def test_run_m_step_maximizes_expected_log_posterior(case, prior_strength):
    X, weights, classes = make_table(case)
    posterior = np.array([0.8 - 0.7 * classes, 0.2 + 0.7 * classes]) * weights
    problem, _ = build_problem(case, prior_strength)
    if any(family.should_iterate_m_step(problem.table) for family in problem.model.families.values()):
        is_complete = ~np.isnan(X.to_numpy()).any(axis=1)
        problem = problem.with_table(problem.table.take_units(np.flatnonzero(is_complete)))
        posterior = posterior[:, is_complete]
    padded_posterior = np.zeros((2, len(problem.table.weights)))
    padded_posterior[:, : posterior.shape[1]] = posterior

    def write_posterior(rows, out):
        np.copyto(out, padded_posterior[:, rows])

    def compute_expected_log_posterior(batch):
        log_joint = map_posterior(problem.model, batch, problem.table, PassChunk.compute_log_joint, (2,))
        result = problem.run_e_step(batch)
        return (log_joint.T * posterior).sum() + (result.objective - result.log_likelihood)[0]

    optimum = problem.model.make_pooled_parameters(1)
    n_iter = 300 if case.column_type == "censored" else 1  # Censored values are latent too.
    for _ in range(n_iter):
        optimum = problem.model.run_m_step(problem.gather_statistics(optimum, write_posterior), optimum)

    name = case.block_name
    statistics = problem.run_e_step(optimum).statistics[name]
    local = problem.model.families[name].build_parameterization(optimum[name], statistics)
    maximum = compute_expected_log_posterior(optimum)
    for offset in 1e-3 * np.vstack([np.eye(local.n_parameters), -np.eye(local.n_parameters)]):
        assert compute_expected_log_posterior(optimum | {name: local.apply_offsets(offset[None])}) < maximum


@pytest.mark.slow
def test_compute_gradient_matches_finite_differences(case):
    problem, optimum = build_problem(case, prior_strength=3.0)
    # An M-step on a subset of the rows moves the parameters away from the optimum.
    subset_rows = np.flatnonzero(make_table(FamilyCase("count"))[1] > 1)[:80]
    subset_statistics = problem.with_table(problem.table.take_units(subset_rows)).run_e_step(optimum).statistics
    point = run_em(problem, problem.model.run_m_step(subset_statistics, optimum), StoppingCriteria(1, 0.0)).parameters

    parameterization = ModelParameterization(problem, point)
    numerical = parameterization.compute_jacobian(lambda batch: problem.run_e_step(batch).objective[:, None])[:, 0]
    statistics = problem.run_e_step(point).statistics
    pairs = parameterization.parameterizations.items()
    analytical = np.hstack([local.compute_gradient(statistics[name], point[name]) for name, local in pairs])
    assert parameterization.n_parameters == problem.model.n_parameters
    assert np.abs(numerical).max() > 1
    np.testing.assert_allclose(analytical[0], numerical, rtol=1e-5, atol=1e-4)


def test_compute_statistics_is_additive_over_rows(case):
    problem, batch = build_problem(case)
    row_subsets = np.split(np.random.default_rng(0).permutation(N_ROWS), [1, 14, 300])
    results = [problem.with_table(problem.table.take_units(rows)).run_e_step(batch)[1:] for rows in row_subsets]
    assert_all_close(map_arrays(lambda *arrays: sum(arrays), *results), problem.run_e_step(batch)[1:], 1e-8)


def test_fit_is_the_same_for_weighted_repeated_and_lazy_rows(case, monkeypatch):
    X, weights, _ = make_table(case)
    model = make_estimator(case, init=fit_mixture(case), prior_strength=3.0, max_iter=5, tol=0)
    monkeypatch.setattr("gapmix.data.partitioning.partition.BATCH_ROWS", 250)
    monkeypatch.setattr("gapmix.estimators.base.SAMPLE_ROWS", 200)
    expected = model.fit(X, sample_weight=weights).log_likelihood_
    repeated_rows = X[np.arange(N_ROWS).repeat(weights.astype(int))]
    assert model.fit(repeated_rows).log_likelihood_ == pytest.approx(expected, rel=1e-9)
    assert model.fit(X.lazy(), sample_weight=weights).log_likelihood_ == pytest.approx(expected, rel=1e-9)


def test_save_and_load_preserve_results(case, tmp_path):
    X, weights, classes = make_table(case)
    naive_bayes = gm.NaiveBayes(column_types=case.column_type, missing=case.missing).fit(X, classes, weights)
    for model in (fit_mixture(case), naive_bayes):
        gm.save(model, tmp_path / "model.gapmix")
        loaded = gm.load(tmp_path / "model.gapmix")
        np.testing.assert_array_equal(loaded.score_samples(X), model.score_samples(X))
        assert loaded.sample(50).equals(model.sample(50))
        assert str(loaded.summary()) == str(model.summary())


def test_standard_errors_cover_every_column(case):
    X, weights, _ = make_table(case)
    errors = gm.analysis.standard_errors(fit_mixture(case), X, weights).filter(~pl.col("boundary"))
    assert set(errors["column"]) >= set(COLUMN_NAMES)
    errors = errors.filter((pl.col("parameter") != "location") | (pl.col("component") > 0))  # The reference is fixed.
    assert ((errors["low"] < errors["value"]) & (errors["value"] < errors["high"])).all()


@pytest.mark.slow
def test_impute_replaces_only_missing_values(case):
    X, _, _ = make_table(case)
    imputer = gm.Imputer("mixture", column_types=case.column_type, random_state=0)
    for imputed in (fit_mixture(case).impute(X), imputer.fit_transform(X)):
        assert imputed.null_count().row(0) == (0, 0, 0)
        assert all(imputed[name].filter(X[name].is_not_null()).equals(X[name].drop_nulls()) for name in COLUMN_NAMES)


@pytest.mark.slow
def test_fit_command_writes_report(case, tmp_path):
    make_table(case)[0].write_csv(tmp_path / "table.csv")
    command = ["fit", str(tmp_path / "table.csv"), "-k", "2", "--starts", "3", "--types", case.column_type]
    assert main([*command, "--covariance", case.covariance_type, "--report", str(tmp_path / "report.html")]) == 0
    assert "Class 1" in (tmp_path / "report.html").read_text()
