"""Compare the Gaussian, categorical and Poisson families with reference implementations."""

import numpy as np
import polars as pl
import pytest
from scipy import stats
from scipy.special import logsumexp, softmax

import gapmix as gm
from gapmix.mixture.em.passes import TablePass
from tests.helpers import (
    COVARIANCE_TYPES,
    compute_reference_log_joint,
    condition_gaussian,
    extract_gaussian_parameters,
    make_mixed_table,
    make_problem,
    make_starts,
)


@pytest.mark.slow
@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
@pytest.mark.parametrize(("missing_rate", "n_numeric"), [(0.0, 1), (0.0, 19), (0.2, 5), (0.7, 14)])
def test_add_log_density_matches_reference(covariance_type, missing_rate, n_numeric):
    n_rows = 203
    frame, types, _ = make_mixed_table(n_rows, missing_rate, n_numeric=n_numeric)
    problem = make_problem(frame, types, covariance_type)
    batch, rows = make_starts(problem, 4), slice(0, len(problem.table.weights))
    log_joint = TablePass(problem.model, batch, problem.table).open_chunk(rows).compute_log_joint()
    log_joint += problem.model.compute_log_constants(problem.table, rows)
    for start in (0, 3):
        expected = compute_reference_log_joint(problem, batch, start)
        np.testing.assert_allclose(log_joint[3 * start : 3 * start + 3, :n_rows].T, expected, atol=1e-9)


def compute_full_moments(values, weights, previous_mean, previous_covariance):
    """Return one component's mean and covariance after an EM step with conditional imputation."""
    conditioned = [condition_gaussian(row, previous_mean, previous_covariance) for row in values]
    imputed, conditional_covariances = map(np.array, zip(*conditioned, strict=True))
    mean = weights @ imputed / weights.sum()
    scatter = (imputed - mean).T * weights @ (imputed - mean) + np.tensordot(weights, conditional_covariances, 1)
    return mean, scatter / weights.sum()


def compute_diagonal_moments(values, weights, spherical_scales=None):
    """Return one component's mean and diagonal covariance, which is spherical in the units of any `spherical_scales`."""
    observed_weights = weights @ ~np.isnan(values)
    mean = weights @ np.nan_to_num(values) / observed_weights
    scatter = weights @ np.nan_to_num(values - mean) ** 2
    if spherical_scales is None:
        return mean, np.diag(scatter / observed_weights)
    return mean, np.diag(scatter @ spherical_scales**2 / observed_weights.sum() / spherical_scales**2)


@pytest.mark.slow
@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
@pytest.mark.parametrize(("missing_rate", "n_numeric"), [(0.0, 6), (0.25, 5)])
def test_run_m_step_matches_reference(covariance_type, missing_rate, n_numeric):
    n_rows, start = 700, 3
    frame, types, _ = make_mixed_table(n_rows, missing_rate, n_numeric=n_numeric)
    row_weights = np.random.default_rng(0).uniform(0.5, 2, n_rows)
    problem = make_problem(frame, types, covariance_type, prior_strength=0, weights=row_weights)
    batch, table, families = make_starts(problem, 4), problem.table, problem.model.families
    mixing, categorical, gaussian, poisson = problem.run_em_step(batch)[0].values()
    posterior = softmax(compute_reference_log_joint(problem, batch, start), axis=1) * table.weights[:n_rows, None]
    mixing_weights = posterior.sum(axis=0) / posterior.sum()
    np.testing.assert_allclose(mixing.mixing_weights[start], mixing_weights)

    by_column = families["levels"].split_by_column(categorical.probabilities[start])
    for codes, probabilities in zip(table.blocks["levels"].values, by_column, strict=True):
        level_counts = posterior.T @ np.eye(probabilities.shape[1] + 1)[codes[:n_rows], 1:]
        np.testing.assert_allclose(probabilities, level_counts / level_counts.sum(axis=1, keepdims=True), atol=1e-12)

    counts = table.blocks["count"].values[:, :n_rows].T
    expected_rates = posterior.T @ np.nan_to_num(counts) / (posterior.T @ ~np.isnan(counts))
    np.testing.assert_allclose(poisson.rates[start], expected_rates)

    values = table.blocks["numbers"].values[:, :n_rows].T
    if covariance_type in ("full", "tied"):
        previous = zip(posterior.T, *extract_gaussian_parameters(batch["numbers"], start), strict=True)
        moments = [compute_full_moments(values, *arguments) for arguments in previous]
    else:
        scales = families["numbers"].scaling.scale if covariance_type == "spherical" else None
        moments = [compute_diagonal_moments(values, weights, scales) for weights in posterior.T]
    expected_means, expected_covariances = map(np.array, zip(*moments, strict=True))
    if covariance_type == "tied":
        expected_covariances[:] = np.tensordot(mixing_weights, expected_covariances, 1)
    means, covariances = extract_gaussian_parameters(gaussian, start)
    np.testing.assert_allclose(means, expected_means, atol=1e-10)
    np.testing.assert_allclose(covariances, expected_covariances, atol=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("level_counts", [[2] * 40, [4] * 9, [1, 300, 2, 17, 3, 3, 1, 60]])
@pytest.mark.parametrize("missing_rate", [0.0, 0.1])
def test_packed_categorical_kernels_match_reference(level_counts, missing_rate):
    rng = np.random.default_rng(0)
    n_rows = 20_001
    shape = (n_rows, len(level_counts))
    cells = np.where(rng.random(shape) < missing_rate, np.nan, rng.integers(level_counts, size=shape))
    problem = make_problem(cells, "categorical", n_components=11)
    batch = make_starts(problem, 1)
    log_joint, result = compute_reference_log_joint(problem, batch), problem.run_e_step(batch)
    np.testing.assert_allclose(result.log_likelihood, logsumexp(log_joint, axis=1).sum())
    columns = zip(level_counts, problem.table.blocks["levels"].values, strict=True)
    one_hot = np.hstack([np.eye(n_levels + 1)[codes[:n_rows], 1:] for n_levels, codes in columns])
    np.testing.assert_allclose(result.statistics["levels"].counts[0], softmax(log_joint, axis=1).T @ one_hot, atol=1e-8)


@pytest.mark.parametrize("covariance_type", ["full", "diag"])
def test_impute_returns_conditional_means_and_modes(covariance_type):
    frame, types, _ = make_mixed_table(150, 0.3)
    model = gm.Mixture(3, covariance_type=covariance_type, column_types=types, n_init=2, random_state=0).fit(frame)
    imputed, posterior = model.impute(frame), model.predict_proba(frame)

    covariances = model.covariances_ if covariance_type == "full" else [np.diag(row) for row in model.covariances_]
    conditional_means = [
        [
            condition_gaussian(row, mean, covariance)[0]
            for mean, covariance in zip(model.means_, covariances, strict=True)
        ]
        for row in frame[:, :5].to_numpy()
    ]
    expected_values = np.einsum("rk,rkc->rc", posterior, conditional_means)
    np.testing.assert_allclose(imputed[:, :5].to_numpy(), expected_values, atol=1e-9)

    parameters = model.parameter_table()
    probabilities = posterior @ parameters.filter(column="c2")["value"].to_numpy().reshape(3, -1)
    modes = np.array(model.schema_["c2"].levels)[probabilities.argmax(axis=1)]
    assert imputed["c2"].equals(frame["c2"].fill_null(pl.Series(modes)))
    rates = posterior @ parameters.filter(column="n1")["value"].to_numpy()
    assert imputed["n1"].equals(frame["n1"].fill_null(pl.Series(np.rint(rates).astype(int))))


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
def test_sample_matches_density_of_mixed_table(covariance_type):
    n_samples = 40_000
    frame, types, _ = make_mixed_table(400, 0.0, n_numeric=3)
    frame, types = frame.with_columns(pl.col("x2").truediv(3).exp()), types | {"x2": "skewed"}
    model = gm.Mixture(3, covariance_type=covariance_type, column_types=types, n_init=2, random_state=0).fit(frame)
    samples = model.sample(n_samples)

    def compute_marginal_density(name, values):
        return np.exp(model.score_samples(samples.clear(len(values)).with_columns(pl.Series(name, values))))

    for name in ("x0", "x2"):
        grid = np.unique(np.quantile(samples[name], np.linspace(0, 1, 4001)))
        density = compute_marginal_density(name, grid)
        cdf = np.append(0, np.cumsum(np.diff(grid) * (density[1:] + density[:-1]) / 2))
        cumulative_counts = np.searchsorted(np.sort(samples[name]), grid, "right")
        # Samples below the lower limit are clipped to it, so the first count is subtracted.
        assert np.abs(cdf - (cumulative_counts - cumulative_counts[0]) / n_samples).max() < 0.012
    for name in ("c2", "n0"):
        values, counts = samples[name].value_counts().filter(pl.col("count") > 20).get_columns()
        expected = n_samples * compute_marginal_density(name, values)
        assert stats.chi2.sf(((counts.to_numpy() - expected) ** 2 / expected).sum(), len(values)) > 1e-4

    # A likelihood ratio test against a refit on the samples checks the joint distribution.
    refit = gm.Mixture(init=model, prior_strength=0).fit(samples)
    likelihood_ratio = 2 * (refit.log_likelihood_ - model.score_samples(samples).sum())
    assert 0 <= likelihood_ratio < stats.chi2.isf(1e-4, model.n_parameters_)


def test_skewed_column_is_lognormal_in_original_units():
    values = np.random.default_rng(0).lognormal(3, 1, (2000, 1))
    model = gm.Mixture(1, prior_strength=0).fit(values)
    expected = stats.lognorm(np.log(values).std(), scale=np.exp(np.log(values).mean()))
    assert model.schema_.types == {0: "skewed"}
    np.testing.assert_allclose(model.score_samples(values), expected.logpdf(values[:, 0]))
    np.testing.assert_allclose([model.means_.item(), model.covariances_.item()], [expected.mean(), expected.var()])
    np.testing.assert_allclose(model.impute([[np.nan]]), expected.mean())
    assert np.isfinite(model.score_samples([[0.0], [-5.0]])).all()


@pytest.mark.parametrize("covariance_type", ["full", "diag"])
def test_gaussian_fit_is_accurate_for_narrow_distant_component(covariance_type):
    rng = np.random.default_rng(0)
    distant_rows = 1e6 + 1e-3 * rng.normal(size=(200, 2))
    X = np.vstack([rng.normal(size=(300, 2)), distant_rows])
    model = gm.Mixture(2, covariance_type=covariance_type, prior_strength=0, random_state=0).fit(X)
    expected = np.cov(distant_rows.T, bias=True) if covariance_type == "full" else distant_rows.var(axis=0)
    np.testing.assert_allclose(model.covariances_[1], expected, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:.*duplicates of each other:gapmix.GapmixWarning")
@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
def test_gaussian_fit_applies_rounding_variance_floor(covariance_type):
    resolutions = np.array([0.5, 10])
    values = np.random.default_rng(0).integers(3, size=(300, 2)) * resolutions
    model = gm.Mixture(
        9, covariance_type=covariance_type, column_types="numeric", prior_strength=0, init=values.sum(axis=1)
    )
    with pytest.warns(gm.GapmixWarning, match="degenerate"):
        model.fit(values)
    floors = resolutions**2 / 12
    if covariance_type == "spherical":  # The larger floor applies, so components may span the narrow column.
        assert (model.covariances_ >= floors[1] * (1 - 1e-9)).all()
        return
    expected = {"full": [np.diag(floors)] * 9, "tied": np.diag(floors), "diag": [floors] * 9}[covariance_type]
    tolerance = 0.01 * floors[0] if covariance_type == "diag" else 0.1
    np.testing.assert_allclose(model.covariances_, expected, atol=tolerance, rtol=0.05)
