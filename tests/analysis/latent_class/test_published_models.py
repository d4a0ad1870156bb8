"""Compare latent class analyses with published results from Mplus and R."""

from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import linear_sum_assignment

import gapmix as gm
from gapmix import analysis
from tests.analysis.reference_models import REFERENCE, assert_same_fit, load_reference_table, parametrize_references

COVARIANCE_TYPES = {
    "equal-diagonal": "tied_diag",
    "varying-diagonal": "diag",
    "equal-full": "tied",
    "varying-full": "full",
}
MPLUS_SECTIONS = ("enumeration", "polytomous", "survey_weights", "mixed_items", "latent_profiles", "covariates")
# Mplus stopped before a probability converged to 0 or 1, and the standard errors depend on where it stopped.
UNCONVERGED_MODELS = ("crdc_K4", "lsay_anxiety_K4")

pytestmark = pytest.mark.skipif(not REFERENCE, reason="GAPMIX_DATA does not name the data directory")
tolerate_missing_covariates = pytest.mark.filterwarnings("ignore:.*rows lack a covariate:gapmix.GapmixWarning")


class MplusCase(NamedTuple):
    entry: dict
    model: gm.Mixture
    X: pd.DataFrame
    weights: pd.Series | None
    params: dict


def fit_reference_model(entry, X, weights=None, column_types="categorical", **params):
    model = gm.Mixture(entry["K"], prior_strength=0, random_state=0, column_types=column_types, **params)
    return model.fit(X, sample_weight=weights)


@cache
def fit_mplus_case(section, name):
    entry = REFERENCE[section][name]
    table = load_reference_table(entry)
    X = table[entry["categorical"] + entry["numeric"] + entry["covariates"]]
    weights = table[entry["weight"]] if entry["weight"] else None
    params = {
        "column_types": dict.fromkeys(entry["categorical"], "categorical") | dict.fromkeys(entry["numeric"], "numeric"),
        "covariance_type": COVARIANCE_TYPES.get(entry["covariance"], "auto"),
        "covariates": entry["covariates"],
    }
    return MplusCase(entry, fit_reference_model(entry, X, weights, **params), X, weights, params)


def match_classes(model, reference_weights):
    """Return the model's class index for each reference class, matched by mixing weight."""
    return linear_sum_assignment(np.subtract.outer(reference_weights, model.weights_) ** 2)[1]


@pytest.mark.slow
@tolerate_missing_covariates
@parametrize_references(*MPLUS_SECTIONS)
def test_standard_errors_match_mplus(section, name):
    entry, model, X, weights, _ = fit_mplus_case(section, name)
    assert model.n_parameters_ == entry["n_params"]
    # Mplus scales the weights to a total that includes the rows of weight 0.
    assert model.log_likelihood_ * entry["n"] / model.n_samples_ == pytest.approx(entry["loglik"], abs=0.01)
    result = analysis.standard_errors(model, X, weights).fillna({"level": ""})
    result = result.set_index(["component", "column", "parameter", "level"]).sort_index()
    class_order = match_classes(model, entry["class_shares"])
    actual, expected = [], []
    for column, item in (entry["item_probs"] or {}).items():
        for component, class_errors in zip(class_order, item["se"], strict=True):
            actual += [
                result.loc[component, column, "probability", str(level)]["std_error"] for level in item["levels"]
            ]
            expected += class_errors
    for parameter in entry["parameters"] or ():
        if parameter["kind"] == "mean":
            actual.append(result.loc[class_order[parameter["class"] - 1], parameter["of"], "mean", ""]["std_error"])
            expected.append(parameter["se"])
        elif parameter["kind"] == "variance":
            row = result.loc[class_order[parameter["class"] - 1], parameter["of"], "sd", ""]
            actual.append(2 * row["value"] * row["std_error"])
            expected.append(parameter["se"])
    is_close = np.isclose(actual, expected, rtol=0.02, atol=6e-4)
    assert is_close.size
    assert is_close.mean() > 0.6 if name in UNCONVERGED_MODELS else is_close.all()


@tolerate_missing_covariates
def test_odds_ratios_match_mplus():
    entry, model, X, *_ = fit_mplus_case("covariates", "lsay_grade7_K4")
    class_order = match_classes(model, entry["class_shares"])
    odds = analysis.odds_ratios(model, X, reference_class=int(class_order[-1])).set_index(["component", "column"])
    rows = [row for row in entry["parameters"] if row["kind"] == "class_logit_slope"]
    actual = odds.loc[[(class_order[row["class"] - 1], row["with"]) for row in rows], ["coefficient", "std_error"]]
    np.testing.assert_allclose(actual, [(row["estimate"], row["se"]) for row in rows], rtol=0.02, atol=1e-3)


@pytest.mark.slow
@tolerate_missing_covariates
@parametrize_references(*MPLUS_SECTIONS, required_key="tech11")
def test_compare_matches_mplus_likelihood_ratio_tests(section, name):
    entry, model, X, weights, params = fit_mplus_case(section, name)
    row = analysis.compare(X, entry["K"], sample_weight=weights, random_state=0, **params).iloc[0]
    scale = entry["n"] / model.n_samples_
    expected = entry["tech11"]
    assert row["scaling_correction"] * scale == pytest.approx(entry["scaling_correction"], rel=0.06)
    assert row["vlmr_statistic"] * scale == pytest.approx(expected["twice_difference"], abs=0.03)
    assert [row["vlmr_p"], row["lmr_p"]] == pytest.approx([expected["vlmr_p"], expected["lmr_p"]], abs=0.002, rel=0.03)


@parametrize_references("equal_diagonal")
def test_mixture_with_equal_variances_matches_mclust(section, name):
    entry = REFERENCE[section][name]
    X = load_reference_table(entry)[entry["numeric"]].dropna()
    model = fit_reference_model(entry, X, column_types="numeric", covariance_type="tied_diag")
    assert_same_fit(model, entry)
    np.testing.assert_allclose(model.covariances_, entry["variances"], rtol=1e-3)


@pytest.mark.slow
@parametrize_references("known_groups")
def test_mixture_with_known_groups_matches_polca(section, name):
    entry = REFERENCE[section][name]
    X = load_reference_table(entry)[[*entry["items"], entry["group"]]]
    model = fit_reference_model(entry, X, groups=entry["group"], invariant=entry["invariant"])
    assert_same_fit(model, entry)
    mixing_weights = model.parameter_table().query("parameter == 'share'")
    for group in entry["groups"]:
        actual = mixing_weights["value"][mixing_weights["group"] == str(group["level"])]
        assert sorted(actual) == pytest.approx(sorted(group["class_shares"]), abs=2e-3)


@pytest.mark.slow
def test_invariance_test_matches_likelihood_ratio_of_polca_fits():
    unrestricted = REFERENCE["known_groups"]["lsay_anxiety_free_K3"]
    restricted = REFERENCE["known_groups"]["lsay_anxiety_invariant_K3"]
    X = load_reference_table(restricted)[[*restricted["items"], "female"]]
    result = analysis.invariance_test(fit_reference_model(restricted, X, groups="female", n_init=6), X)
    assert result["df"].tolist() == [15, 3, 3, 3, 3, 3]
    assert result["chi_squared"][0] == pytest.approx(2 * (unrestricted["loglik"] - restricted["loglik"]), abs=0.02)


@parametrize_references("residual_association")
def test_mixture_with_associations_matches_r(section, name):
    entry = REFERENCE[section][name]
    X = load_reference_table(entry)[entry["items"]].dropna()
    pair, association_type = tuple(entry["pair"]), entry["association"].replace(" ", "_")
    model = fit_reference_model(entry, X, associations=[pair], association_type=association_type)
    assert_same_fit(model, entry)
    joint_probabilities = model.parameter_table().query("parameter == 'joint_probability'")["value"]
    np.testing.assert_allclose(joint_probabilities, np.ravel(entry["pair_probs"]), atol=5e-4)
    largest_residual = analysis.bivariate_residuals(fit_reference_model(entry, X), X).iloc[0]
    assert f"associations=[{pair}]" in largest_residual["remedy"]


@pytest.mark.slow
@parametrize_references("direct_effects")
def test_mixture_with_direct_effects_matches_flexmix(section, name):
    entry = REFERENCE[section][name]
    X = load_reference_table(entry)[[*entry["items"], entry["covariate"]]].dropna()
    effects = {entry["affected_item"]: [entry["covariate"]]}
    effect_type = "common" if entry["uniform"] else "by_class"
    model = fit_reference_model(entry, X, direct_effects=effects, direct_effect_type=effect_type)
    assert_same_fit(model, entry)
    coefficients = model.parameter_table().query("parameter == 'direct_effect'")["value"]
    np.testing.assert_allclose(coefficients, entry["item_slopes"], atol=5e-3)


@pytest.mark.slow
@parametrize_references("survey_design")
def test_standard_errors_of_one_class_match_survey_package(section, name):
    entry = REFERENCE[section][name]
    table = load_reference_table(entry)
    weights = table[entry["weight"]]
    design = {key: table[entry[key]] for key in ("cluster", "strata") if entry[key]}
    for expected in entry["estimates"]:
        X = table[[expected["column"]]]
        is_numeric = expected["level"] is None
        model = fit_reference_model({"K": 1}, X, weights, column_types="numeric" if is_numeric else "categorical")
        result = analysis.standard_errors(model, X, weights, **design)
        is_selected = result["parameter"] == "mean" if is_numeric else result["level"] == str(expected["level"])
        actual = result.loc[is_selected, ["value", "std_error"]].iloc[0].tolist()
        assert actual == pytest.approx([expected["estimate"], expected["se"]], rel=1e-5)


@pytest.mark.slow
def test_standard_errors_of_two_classes_match_design_based_reference():
    entry = REFERENCE["survey_design_classes"]["els_K2"]
    table = load_reference_table(entry)
    X, weights = table[entry["items"]], table[entry["weight"]]
    model = fit_reference_model(entry, X, weights)
    design = {"cluster": table[entry["cluster"]], "strata": table[entry["strata"]]}

    def compute_item_errors(**options):
        return analysis.standard_errors(model, X, weights, **options).query("level == '1'")["std_error"]

    np.testing.assert_allclose(compute_item_errors(), np.ravel(entry["weights_only"]["prob_se"]), rtol=2e-3)
    design_errors = compute_item_errors(**design)
    np.testing.assert_allclose(design_errors, np.ravel(entry["strata_and_clusters"]["prob_se"]), rtol=2e-3)
    bootstrap_errors = compute_item_errors(method="bootstrap", n_bootstrap=100, random_state=0, **design)
    assert (bootstrap_errors / design_errors).mean() == pytest.approx(1, abs=0.08)


def fit_first_step(name):
    entry = REFERENCE["three_step"][name]
    table = load_reference_table(entry)
    model = fit_reference_model(entry, table[entry["items"]])
    return entry, table, model, match_classes(model, entry["step1"]["class_shares"])


def get_reference_estimates(entry, parameter_type, column=None):
    """Return the published estimates and standard errors of one parameter, by class."""
    rows = [row for row in entry["parameters"] if row["kind"] == parameter_type and row.get("of") == column]
    return np.transpose([(row["estimate"], row["se"]) for row in sorted(rows, key=lambda row: row["class"])])


@tolerate_missing_covariates
@pytest.mark.parametrize("name", ["lsay_math_covariate", "lsay_anxiety_bch"])
def test_three_step_covariates_match_mplus_with_larger_errors(name):
    entry, table, model, class_order = fit_first_step(name)
    result = analysis.three_step(
        model,
        table[entry["items"]],
        covariates=table[entry["covariates"]],
        method=entry["method"].lower(),
        reference_class=int(class_order[-1]),
    )
    actual = result.covariates.query("column != '(intercept)'").set_index("component").loc[class_order[:-1]]
    estimates, std_errors = get_reference_estimates(entry, "class_logit_slope")
    np.testing.assert_allclose(actual["coefficient"], estimates, atol=3e-3)
    assert (actual["std_error"] > std_errors - 5e-4).all()
    assert result.n_left_out == entry["step1"]["n"] - entry["n"]


def test_three_step_outcomes_match_mplus_with_larger_errors():
    entry, table, model, class_order = fit_first_step("lsay_math_outcome")
    result = analysis.three_step(model, table[entry["items"]], outcomes=table["math_irt"], method="ml")
    actual = result.outcomes.loc[class_order]
    estimates, std_errors = get_reference_estimates(entry, "mean", "math_irt")
    np.testing.assert_allclose(actual["mean"], estimates, atol=0.02)
    assert (actual["std_error"] > std_errors - 5e-4).all()


def test_three_step_adjusted_outcomes_match_mplus():
    entry, table, model, class_order = fit_first_step("lsay_anxiety_bch")
    result = analysis.three_step(
        model, table[entry["items"]], covariates=table["female"], outcomes=table["mathirt"], adjust="by_class"
    )
    # Mplus fits a second outcome jointly with this one, which is slightly informative about its missing values.
    estimates, std_errors = get_reference_estimates(entry, "slope", "mathirt")
    assert (np.abs(result.slopes.loc[class_order]["slope"] - estimates) < 0.15 * std_errors).all()
