"""Compare the negative binomial family with flexmix, statsmodels and SciPy."""

import json

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from scipy import optimize, special, stats

import gapmix as gm


def fit_one_component(counts, **params):
    model = gm.Mixture(1, column_types="negative_binomial", prior_strength=0, **params)
    return model.fit(np.asarray(counts)[:, None])


def get_parameter(model, name):
    """Return the values of the parameter `name`, of shape (n_components, n_columns)."""
    return model.parameter_table().filter(parameter=name)["value"].to_numpy().reshape(model.n_components_, -1)


def make_reference_distribution(means, sizes):
    return stats.nbinom(sizes, sizes / (sizes + means))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nmes_negative_binomial_K2", "nmes_visits_negative_binomial_K2"])
def test_fit_matches_flexmix(name, data_directory):
    expected = json.loads((data_directory / "classes" / "reference.json").read_text())["count_classes"][name]
    X = gm.read_table(data_directory / "classes" / expected["file"]).select(expected["columns"])
    model = gm.Mixture(2, column_types="negative_binomial", prior_strength=0, random_state=0).fit(X)
    assert model.n_parameters_ == expected["n_params"]
    assert model.log_likelihood_ == pytest.approx(expected["loglik"], abs=0.01)
    np.testing.assert_allclose(model.weights_, expected["class_shares"], atol=1e-3)
    np.testing.assert_allclose(get_parameter(model, "mean"), expected["means"], rtol=0.01)
    np.testing.assert_allclose(
        get_parameter(model, "size").clip(max=1e6), np.clip(expected["sizes"], 0, 1e6), rtol=0.01
    )
    errors = gm.analysis.standard_errors(model, X).filter(parameter="size")
    assert errors["boundary"].to_list() == (np.ravel(expected["sizes"]) > 1e6).tolist()
    assert errors["std_error"].is_finite().all()


@pytest.mark.parametrize(("mean", "size"), [(0.3, 0.05), (4, 2), (40, 0.3), (700, 50), (1e6, 3), (1e9, 1e4)])
def test_run_m_step_reaches_maximum_for_small_and_large_counts(mean, size):
    counts = np.random.default_rng(0).negative_binomial(size, size / (size + mean), 3000)
    model = fit_one_component(counts, max_iter=1, tol=0)

    def compute_log_pmf(size):
        return stats.nbinom.logpmf(counts, size, size / (size + counts.mean()))

    optimum = optimize.minimize_scalar(
        lambda log_size: -compute_log_pmf(np.exp(log_size)).sum(), np.log([size / 2, size])
    )
    fitted_size = get_parameter(model, "size").item()
    assert get_parameter(model, "mean").item() == pytest.approx(counts.mean(), rel=1e-9)
    assert fitted_size == pytest.approx(np.exp(optimum.x), rel=1e-3 if mean > 1e6 else 1e-4)
    log_densities = model.score_samples(counts[:, None])
    np.testing.assert_allclose(log_densities, compute_log_pmf(fitted_size), atol=1e-10 + 1e-13 * counts.max())


@pytest.mark.parametrize("mean", [2, 5000])
def test_fit_reaches_poisson_limit_for_underdispersed_counts(mean):
    counts = np.random.default_rng(0).binomial(2 * mean, 0.5, 2000)
    expected = stats.poisson.logpmf(counts, counts.mean()).sum()
    assert fit_one_component(counts).log_likelihood_ == pytest.approx(expected, abs=1e-3)


def test_standard_errors_match_statsmodels():
    counts = np.random.default_rng(0).negative_binomial(1.5, 0.05, 800)
    reference = sm.NegativeBinomial(counts, np.ones(800)).fit(method="newton", disp=False)
    errors = gm.analysis.standard_errors(fit_one_component(counts), counts[:, None], method="information")[1:]
    expected = reference.bse / [1, reference.params[1]]
    np.testing.assert_allclose(errors["std_error"] / errors["value"], expected, rtol=1e-4)


def test_queries_are_exact_for_heavy_tail():
    model = fit_one_component(np.random.default_rng(0).negative_binomial(0.02, 0.001, 5000))
    mean, size = get_parameter(model, "mean").item(), get_parameter(model, "size").item()
    assert model.expectation("x0").value == pytest.approx(mean, rel=1e-9)
    assert model.probability("x0 > 5000").value == pytest.approx(make_reference_distribution(mean, size).sf(5000))


def test_probability_uses_sampling_if_support_is_too_large():
    model = fit_one_component(np.random.default_rng(0).negative_binomial(0.01, 1e-7, 5000))
    reference = make_reference_distribution(get_parameter(model, "mean").item(), get_parameter(model, "size").item())
    estimate = model.probability("x0 > 5000", random_state=0)
    assert estimate.value == pytest.approx(reference.sf(5000), abs=4 * estimate.std_error)


def test_partial_fit_matches_fit_when_counts_grow():
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=900)
    means = (1 + 9 * y) * 30.0 ** (np.arange(900) // 300)
    X = pl.DataFrame({"n": rng.negative_binomial(2, 2 / (2 + means))})
    incremental = gm.NaiveBayes(column_types="negative_binomial")
    for rows in np.split(np.arange(900), 3):
        incremental.partial_fit(X[rows], y[rows])
    expected = gm.NaiveBayes(column_types="negative_binomial").fit(X, y).predict_proba(X)
    np.testing.assert_allclose(incremental.predict_proba(X), expected, atol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("count", [3, 2500])
def test_queries_condition_on_any_count(count):
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=600)
    X = pl.DataFrame({"n": rng.negative_binomial(2, 0.3, 600) + y, "m": rng.negative_binomial(2, 0.5 - 0.3 * y)})
    model = gm.Mixture(2, column_types="negative_binomial", random_state=0).fit(X)
    means, sizes = get_parameter(model, "mean"), get_parameter(model, "size")
    log_joint = np.log(model.weights_) + make_reference_distribution(means[:, 0], sizes[:, 0]).logpmf(count)
    assert model.expectation("m", f"n = {count}").value == pytest.approx(special.softmax(log_joint) @ means[:, 1])
    assert model.sample(3, f"n = {count}")["n"].to_list() == [count] * 3
