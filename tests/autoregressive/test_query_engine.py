"""Queries on the default `JointModel`, checked against populations with known distributions."""

import pickle

import numpy as np
import polars as pl
import pytest
from scipy import stats

import gapmix as gm
from tests.autoregressive.customers import fit_joint_model, get_customer_model, make_customer_table


def evaluate_event(table, event, given):
    """Return the Boolean value of `event` in the rows of `table` that satisfy `given`."""
    return table.filter(pl.sql_expr(given)).select(pl.sql_expr(event)).to_series()


def test_probability_preserves_threshold_effect_in_few_rows():
    expected = evaluate_event(make_customer_table(), "audited", "bonus > 500").mean()
    assert get_customer_model().probability("audited", "bonus > 500").value == pytest.approx(expected, abs=0.06)


@pytest.mark.slow
def test_intervals_cover_population_value_and_match_wilson_width():
    population = make_customer_table(200_000, seed=99)
    queries = [
        ("audited", "bonus > 300"),
        ("purchases > 3", "age < 30"),
        ("wage > 2000", "band = 'old' and county = 'A'"),
        ("bmi > 25", "height > 1.85"),
    ]
    is_covered = []
    width_ratios = []
    for seed in range(12):
        table = make_customer_table(400, seed)
        model = gm.JointModel(8, random_state=seed).fit(table)
        for event, given in queries:
            probability = model.probability(event, given)
            true_probability = evaluate_event(population, event, given).mean()
            is_covered.append(probability.interval[0] <= true_probability <= probability.interval[1])
            mean_visits = model.expectation("visits", given)
            is_covered.append(mean_visits.interval[0] <= 4 <= mean_visits.interval[1])
            outcomes = evaluate_event(table, event, given)
            wilson_interval = stats.binomtest(outcomes.sum(), len(outcomes)).proportion_ci(method="wilson")
            width_ratios.append(np.ptp(probability.interval) / np.ptp(wilson_interval))
            assert probability.simulation_error < probability.std_error / 3
    assert np.mean(is_covered) >= 0.9
    assert np.median(width_ratios) <= 1.1


@pytest.mark.slow
def test_probability_is_repeatable_across_calls_and_copies(penguins, tmp_path):
    model = gm.JointModel().fit(penguins)
    gm.save(model, tmp_path / "model.gapmix")
    copies = [model, gm.load(tmp_path / "model.gapmix"), pickle.loads(pickle.dumps(model)).set_params(n_jobs=1)]
    for given in ("island = 'Dream'", "bill_length_mm = 44.5 and body_mass_g > 5500"):
        assert len({copy.probability("sex = 'male'", given).value for copy in 2 * copies}) == 1
        probabilities = [model.probability(f"sex = '{sex}'", given).value for sex in ("female", "male")]
        assert model.distribution("sex", given)["probability"].to_list() == pytest.approx(probabilities)
    mean_text = str(model.expectation("body_mass_g"))
    assert "95% CI" in mean_text
    assert "simulation" not in mean_text


@pytest.mark.slow
@pytest.mark.parametrize("given", ["x > 2.4", "x = 1.234", "(x > 2.5 and z > 0) or x < -2.8"])
def test_expectation_matches_population_under_rare_condition(given):
    x, noise, z = np.random.default_rng(0).normal(size=(3, 5000))
    model = fit_joint_model(pl.DataFrame({"x": x, "y": x + noise / 2, "z": z}))
    sample = model.sample(4000, given)
    assert sample.filter(pl.sql_expr(given)).height == 4000
    assert (sample["y"] - sample["x"]).std() < 0.8
    mean = model.expectation("y - x", given).value
    assert abs(mean) < 0.3
    assert model.expectation("y - x", given, n=5000).value == pytest.approx(mean, abs=0.1)


def test_expectation_is_unbiased_when_missing_at_random():
    x, noise, selection_noise = np.random.default_rng(0).normal(size=(3, 4000))
    model = fit_joint_model(pl.DataFrame({"x": x, "y": np.where(x + selection_noise > 0.5, np.nan, x + noise / 2)}))
    assert model.expectation("y").value == pytest.approx(0, abs=0.07)


def test_std_error_does_not_shrink_with_survey_weights(penguins):
    weights = np.random.default_rng(0).uniform(500, 1500, len(penguins))
    unweighted_error = fit_joint_model(penguins).probability("sex = 'male'").std_error
    weighted_error = fit_joint_model(penguins, weights).probability("sex = 'male'").std_error
    assert unweighted_error < weighted_error < 1.2 * unweighted_error


def test_std_error_uses_weights_of_matching_rows():
    rng = np.random.default_rng(0)
    stratum = np.repeat(["city", "country"], [1900, 100])
    weights = np.where(stratum == "city", 1.0, 30.0) * rng.uniform(0.9, 1.1, 2000)
    model = fit_joint_model(pl.DataFrame({"stratum": stratum, "y": rng.normal(size=2000)}), weights)
    for name, n_rows in (("city", 1900), ("country", 100)):
        assert model.expectation("y", {"stratum": name}).std_error == pytest.approx(n_rows**-0.5, rel=0.2)


def test_fit_rescales_weights_that_sum_to_one(penguins):
    weights = np.full(len(penguins), 1 / len(penguins))
    model = gm.JointModel(4, random_state=0).fit(penguins, sample_weight=weights)
    assert model.probability("species = 'Gentoo'", "body_mass_g > 5000").value > 0.9
    with pytest.raises(gm.InputError, match=r"sample_weight|weight_type"):
        gm.Mixture(2, weight_type="frequency").fit(penguins, sample_weight=weights)


def test_probability_includes_skipped_rows_if_event_names_skip_input():
    table = make_customer_table()
    model = get_customer_model()
    p_old_spouse = (table["spouse_age"] > 60).sum() / len(table)
    p_unmarried = (table["married"] == "no").mean()
    for event, expected in [
        ("married = 'no' or spouse_age > 60", p_unmarried + p_old_spouse),
        ("married = 'yes' and spouse_age > 60", p_old_spouse),
        ("spouse_age > 60", p_old_spouse / (1 - p_unmarried)),
    ]:
        assert model.probability(event).value == pytest.approx(expected, abs=0.02)


def test_expectation_of_binary_column_has_proportion_interval():
    model = get_customer_model()
    low, high = model.expectation("audited", "bonus > 1000").interval
    assert (low, high) == model.probability("audited", "bonus > 1000").interval
    assert low < 0.99 < high <= 1


def test_support_is_near_zero_outside_training_range():
    model = get_customer_model()
    assert model.expectation("age", "wage = 1e6").support < 0.1
    n_zero_bonuses = (make_customer_table()["bonus"] == 0).sum()
    assert model.expectation("age", "bonus = 0").support == pytest.approx(n_zero_bonuses, rel=0.1)


def test_interval_includes_zero_for_unobserved_event():
    x = np.random.default_rng(0).normal(size=60)
    result = fit_joint_model(pl.DataFrame({"x": x, "y": x + np.sin(9 * x) / 2})).probability("y > 0.7", given="x < 0")
    assert result.interval[0] == 0 < result.value
