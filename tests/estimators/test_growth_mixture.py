"""`GrowthMixture` against explicit likelihoods, simulated curves and published fits."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import gapmix as gm
from gapmix import analysis
from tests.analysis.reference_models import REFERENCE, assert_same_fit, load_reference_table, parametrize_references
from tests.estimators.panel_cases import (
    GROWTH_CASES,
    LONG_SETTINGS,
    fit_case,
    get_parameter_values,
    make_markov_sequences,
    make_panel,
)


def make_steep_trends():
    """Return a long table of lines with a mean slope of 40, a slope SD of 0.2 and a residual SD of 0.3."""
    rng = np.random.default_rng(0)
    y = rng.normal(0, 1, (300, 1)) + rng.normal(40, 0.2, (300, 1)) * np.arange(5) + rng.normal(0, 0.3, (300, 5))
    return make_markov_sequences(300, 5).assign(y=y.ravel())


def compute_marginal_covariance(model, component, times):
    """Return the covariance of a subject's normal outcome at `times`, with its random effects integrated out."""

    def get_value(parameter):
        return get_parameter_values(model, parameter)[component]

    covariance = np.diag(np.broadcast_to(get_value("sd"), 4)[((times - 7) // 2).astype(int)] ** 2)
    if model.random is not None:
        covariance += get_value("intercept_sd") ** 2
    if model.random == "slope":
        cross_covariance = get_value("intercept_sd") * get_value("slope_sd") * get_value("intercept_slope_correlation")
        covariance += cross_covariance * np.add.outer(times, times) + get_value("slope_sd") ** 2 * np.outer(
            times, times
        )
    return covariance


@pytest.mark.slow
@pytest.mark.parametrize("name", GROWTH_CASES)
def test_growth_mixture_matches_the_explicit_likelihood(name):
    model, X = fit_case(name)
    X = X[X["id"] < 1060]
    has_discrete_outcomes = "yes" in X
    log_likelihood = n_subjects = 0
    for _, rows in X.groupby("id"):
        if "x" in X:
            log_joint = special.log_softmax(get_parameter_values(model, "coefficient") @ [1, rows["x"].iloc[0]])
        else:
            log_joint = np.log(model.weights_)
        observed = rows.dropna()
        for k in range(2):
            curves = [np.polynomial.polynomial.polyval(rows["wave"], row) for row in model.coefficients_[k]]
            if has_discrete_outcomes:
                log_joint[k] += stats.bernoulli.logpmf(rows["yes"], special.expit(curves[1])).sum()
                log_joint[k] += stats.poisson.logpmf(rows["k"], np.exp(curves[2])).sum()
            if len(observed):
                covariance = compute_marginal_covariance(model, k, observed["wave"].to_numpy())
                log_joint[k] += stats.multivariate_normal.logpdf(observed["y"], curves[0][observed.index], covariance)
        log_likelihood += special.logsumexp(log_joint)
        if has_discrete_outcomes or len(observed):
            n_subjects += 1
    assert model.score(X) * n_subjects == pytest.approx(log_likelihood)


@pytest.mark.slow
def test_growth_mixture_selects_two_classes():
    X = make_panel()[["id", "wave", "y", "k"]]
    assert gm.GrowthMixture(random="slope", **LONG_SETTINGS).fit(X).n_components_ == 2


def test_growth_mixture_estimates_small_variances_under_a_steep_trend():
    table = make_steep_trends()
    model = gm.GrowthMixture(1, random="slope", **LONG_SETTINGS).fit(table)
    errors = analysis.standard_errors(model, table).set_index("parameter")
    assert errors["value"]["sd"] == pytest.approx(0.3, rel=0.05)
    # A subject's least-squares slope has the variance 0.2² + 0.3² / 10 = 0.049.
    assert errors["std_error"]["slope_sd"] == pytest.approx(0.049 * np.sqrt(2 / 300) / 0.4, rel=0.2)


def test_growth_mixture_accepts_dates_years_and_pivoted_labels_as_times():
    table = make_steep_trends()
    dates = pd.Timestamp("2020-01-01") + pd.to_timedelta(table["wave"], "D")
    expected, dated, yearly = (
        gm.GrowthMixture(1, **LONG_SETTINGS).fit(table.assign(wave=times))
        for times in (table["wave"], dates, table["wave"] + 1990)
    )
    np.testing.assert_allclose([dated.coefficients_, yearly.coefficients_], [expected.coefficients_] * 2, atol=1e-7)
    np.testing.assert_allclose(dated.curves(dates[:2]), expected.curves([0, 1]), atol=1e-7)
    assert "at 2020-01-05" in str(dated.summary())
    assert dated.score(dated.sample(300)) == pytest.approx(expected.score(table), abs=0.5)
    wide = table.assign(wave=8 + 2 * table["wave"]).pivot(index="id", columns="wave", values="y")
    for X in (wide, wide.rename(columns=str)):
        assert gm.GrowthMixture(1).fit(X).coefficients_[0, 0, 1] == pytest.approx(expected.coefficients_[0, 0, 1] / 2)


@pytest.mark.slow
@parametrize_references("growth_classes", "growth_mixtures")
def test_growth_mixture_matches_flexmix_and_mplus(section, name):
    entry = REFERENCE[section][name]
    X, settings = load_reference_table(entry), {"waves": [f"sci{grade}" for grade in range(7, 13)]}
    if name.startswith("ohio"):
        X, settings = X.drop(columns="smoke"), {"subject": "id", "time": "age"}
    if section == "growth_mixtures":
        settings |= {"random": "slope", "variance_by_wave": True}
    model = gm.GrowthMixture(entry["K"], prior_strength=0, random_state=0, **settings).fit(X)
    if section == "growth_mixtures" and entry["K"] > 1:  # Mplus constrains two variances that are free here
        assert model.n_parameters_ == 12 * entry["K"] - 1
        assert model.log_likelihood_ > entry["loglik"]
        return
    assert_same_fit(model, entry)
    if section == "growth_classes":
        np.testing.assert_allclose(model.coefficients_[:, 0], entry["coefficients"], atol=5e-3)
