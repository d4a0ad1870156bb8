"""Queries on mixtures: closed forms, sampling, and their agreement."""

import numpy as np
import polars as pl
import pytest
from scipy import stats

import gapmix as gm
from benchmarks.query_datasets import sample_predicate
from tests.helpers import make_mixed_table


@pytest.fixture(scope="module", params=["joint", "full", "diag", "classifier"])
def model(request):
    table, _, classes = make_mixed_table(500, 0.05, n_numeric=3)
    rng = np.random.default_rng(0)
    gain = rng.lognormal(classes, 1).round(2)
    gain[rng.random(500) >= 0.5] = 0.0
    table = table.drop("c1", "c3").with_columns(
        pl.col("x1").mul(3).round(), pl.col("x2").exp().round(1), gain=gain, kids=rng.poisson(classes)
    )
    params = {"column_types": {"n0": "count"}, "random_state": 0}
    if request.param == "classifier":
        return gm.MixtureClassifier(2, **params).fit(table, pl.Series("label", np.array(list("uvw"))[classes]))
    if request.param == "joint":
        return gm.JointModel(4, n_components=[3, 8], **params).fit(table)
    return gm.Mixture(3, covariance_type=request.param, n_init=2, **params).fit(table)


@pytest.fixture(scope="module")
def correlated_table():
    values = np.random.default_rng(0).multivariate_normal([0, 0, 0], [[1, 0.8, 0], [0.8, 1, 0], [0, 0, 1]], 3000)
    return pl.DataFrame(values, ["x", "y", "z"])


@pytest.mark.slow
def test_exact_results_match_samples_and_probability_axioms(model):
    sample = model.sample(200_000, random_state=1)
    rng = np.random.default_rng(0)
    n_exact = 0
    for _ in range(40):
        names = rng.choice(sample.columns, 3).tolist()
        event, included, excluded = (sample_predicate(sample[name].head(100), rng) for name in names)
        given = f"{included.text} or not {excluded.text}"
        rows = sample.filter(included.expression | ~excluded.expression)
        if len(rows) < 1000:
            continue
        probability = model.probability(event.text, given)
        tolerance = 4.5 * (0.5 / len(rows) ** 0.5 + probability.std_error)
        assert probability.value == pytest.approx(rows.select(event.expression.mean()).item(), abs=tolerance)
        mean = model.expectation("2 * x1 - gain + x0 / 3", given)
        values = 2 * rows["x1"] - rows["gain"] + rows["x0"] / 3
        assert mean.value == pytest.approx(values.mean(), abs=4.5 * (values.std() / len(rows) ** 0.5 + mean.std_error))
        assert probability.support == pytest.approx(500 * len(rows) / 200_000, abs=5)
        if probability.method == "exact":
            n_exact += 1
            assert probability.value + model.probability(f"not ({event.text})", given).value == pytest.approx(1)
            joint_probability = model.probability(f"{event.text} and ({given})").value
            assert probability.value * model.probability(given).value == pytest.approx(joint_probability, abs=1e-12)
    assert n_exact > 30


@pytest.mark.slow
@pytest.mark.parametrize(
    "given",
    [
        "x0 > 1 and c2 in ('a', 'b')",
        "x0 > 0 and -3 < x1 <= 6",
        "x0 < 2 and x1 > -9 and x2 between 0.3 and 9",
        "x0 * x1 > 2 and kids = 1",
        "kids + n0 > 5 or gain > 3",
        "x1 = 3",
    ],
)
def test_conditional_sample_and_distribution_match_filtered_sample(model, given):
    condition = pl.sql_expr(given.replace("-3 < x1 <= 6", "x1 > -3 and x1 <= 6"))
    conditional = model.sample(4000, given)
    filtered = model.sample(300_000, random_state=1).filter(condition)
    assert conditional.filter(condition).height == 4000
    assert conditional.schema == filtered.schema
    for name in ("x0", "x1", "x2", "gain", "n0"):
        assert stats.ks_2samp(conditional[name], filtered[name]).pvalue > 1e-4
    tolerance = 2.5 / min(len(filtered), 50_000) ** 0.5
    levels = model.distribution("c2", given)
    expected = [(filtered["c2"] == level).mean() for level in levels["level"]]
    np.testing.assert_allclose(levels["probability"], expected, atol=tolerance)
    bins = model.distribution("x0", given)
    expected = [filtered["x0"].is_between(low, high, "left").mean() for low, high in bins["low", "high"].rows()]
    np.testing.assert_allclose(bins["probability"], expected, atol=tolerance)


def test_queries_match_multivariate_normal_closed_forms():
    X = np.random.default_rng(0).multivariate_normal([0, 1, 2], [[1, 0.8, 0.3], [0.8, 2, -0.5], [0.3, -0.5, 1]], 500)
    model = gm.Mixture(1, covariance_type="full").fit(X)
    mean, covariance = model.means_[0], model.covariances_[0]
    coefficient = covariance[0, 1] / covariance[0, 0]
    conditional = stats.norm(
        mean[1] + coefficient * (1.5 - mean[0]), np.sqrt(covariance[1, 1] - coefficient * covariance[0, 1])
    )
    for given in ("x0 = 1.5", {0: 1.5}, np.array([1.5, np.nan, np.nan])):
        assert model.probability("x1 > 2", given).value == pytest.approx(conditional.sf(2))
        assert model.expectation("x1", given).value == pytest.approx(conditional.mean())
    sample = model.sample(3000, "x0 = 1.5", random_state=0)
    assert (sample[:, 0] == 1.5).all()
    assert stats.kstest(sample[:, 1], conditional.cdf).pvalue > 1e-3
    assert model.probability("x0 = 1.5").value == 0
    rectangle_probability = stats.multivariate_normal.cdf([0.3, 2], mean[:2], covariance[:2, :2])
    assert model.probability("x0 < 0.3 and x1 < 2").value == pytest.approx(rectangle_probability)
    tail_probability = stats.norm.sf(7, mean[0], covariance[0, 0] ** 0.5)
    assert model.probability("x0 > 7").value == pytest.approx(tail_probability, rel=1e-9)


def test_expectation_of_wide_integer_column_is_not_rounded(correlated_table):
    model = gm.Mixture(1).fit(correlated_table.select(x=(500 + 30 * pl.col("x")).round()))
    assert model.expectation("x").value == pytest.approx(model.means_.item(), abs=1e-3)


def test_probability_given_censored_value_ignores_vacuous_conjunct(correlated_table):
    model = gm.Mixture(1, covariance_type="full").fit(
        correlated_table.with_columns(x=(7 + 5 * pl.col("x")).round().clip(0))
    )
    result = model.probability("y > -1 and z > -100", "x = 0", random_state=0)
    assert result.value == pytest.approx(model.probability("y > -1", "x = 0").value, abs=0.008)


@pytest.mark.parametrize("vacuous_conjunct", ["", " and z > -100"])
def test_sampler_weights_union_of_correlated_boxes_by_probability(correlated_table, vacuous_conjunct):
    model = gm.Mixture(1, covariance_type="full").fit(correlated_table)
    given = "(x > 0 and y < 0{}) or x < -1.5"
    sampled = model.probability("x > 0", given.format(vacuous_conjunct), method="sample", random_state=0)
    assert sampled.value == pytest.approx(model.probability("x > 0", given.format("")).value, abs=0.006)


def test_probability_and_complement_sum_to_one_in_far_tail(correlated_table):
    model = gm.Mixture(1, covariance_type="full", random_state=0).fit(correlated_table)
    above, below = (model.probability(event, "x > 9").value for event in ("y > 7", "y <= 7"))
    assert 0.5 < above < 0.85
    assert above + below == pytest.approx(1, abs=0.01)


def test_queries_preserve_rare_values_of_column_with_point_masses():
    rng = np.random.default_rng(0)
    hours = np.append(np.where(rng.random(5000) < 0.5, 40, 5 * rng.integers(1, 20, 5000)), [47, 47])
    model = gm.JointModel(2, n_components=2, random_state=0).fit(
        pl.DataFrame({"hours": hours, "x": rng.normal(size=5002)})
    )
    assert model.probability("hours = 47").value == pytest.approx(2 / 5002, rel=0.05)
    for value in (47, 48):
        assert model.probability(f"hours = {value}", f"hours = {value}").value == 1
        assert set(model.sample(20, f"hours = {value}")["hours"]) == {value}


def test_probability_treats_not_equal_as_false_for_undefined_value():
    model = gm.Mixture(1).fit(pl.DataFrame({"a": np.linspace(-2, 2, 100)}))
    assert float(model.probability("log(a) != 0", random_state=0)) == pytest.approx(0.5, abs=0.01)
