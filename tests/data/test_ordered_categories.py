"""Results follow the order of the input's categories, and the fitted distribution does not depend on that order."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import gapmix as gm

RATINGS = ["low", "medium", "high"]
N_ROWS = 600


@pytest.fixture
def text_table():
    rng = np.random.default_rng(0)
    ranks = rng.choice(3, N_ROWS, p=[0.5, 0.3, 0.2])
    noise = rng.normal(size=N_ROWS)
    is_shifted = rng.random(N_ROWS) < 0.2 + 0.3 * ranks
    return pd.DataFrame({"rating": np.array(RATINGS)[ranks], "x": noise + np.where(is_shifted, 4, 0)})


@pytest.fixture
def ordered_table(text_table):
    return text_table.astype({"rating": pd.CategoricalDtype(RATINGS, ordered=True)})


@pytest.fixture
def proportions(text_table):
    return text_table["rating"].value_counts(normalize=True)[RATINGS].to_numpy()


@pytest.mark.parametrize("container", ["pandas", "polars"])
def test_probability_compares_levels_in_category_order(container, text_table, ordered_table, proportions):
    table = ordered_table if container == "pandas" else pl.from_pandas(text_table).cast({"rating": pl.Enum(RATINGS)})
    model = gm.Mixture(1, prior_strength=0).fit(table)
    distribution = model.distribution("rating")
    assert list(distribution["level"]) == RATINGS
    np.testing.assert_allclose(distribution["probability"], proportions)
    for event, level_indices in {
        "rating >= 'medium'": [1, 2],
        "rating < 'high'": [0, 1],
        "'medium' < rating": [2],
        "rating between 'low' and 'medium'": [0, 1],
        "rating > 'high'": [],
    }.items():
        assert float(model.probability(event)) == pytest.approx(proportions[level_indices].sum())
    with pytest.raises(gm.InputError, match="level of 'rating'"):
        model.probability("rating > 'hihg'")


def test_probability_compares_ordinal_text_levels(text_table, proportions):
    model = gm.Mixture(1, prior_strength=0, column_types={"rating": "ordinal"}).fit(text_table)
    assert float(model.probability("rating >= 'medium'")) == pytest.approx(proportions[1:].sum(), abs=1e-6)


def test_standard_errors_lists_levels_in_category_order(ordered_table, proportions):
    model = gm.Mixture(1, prior_strength=0).fit(ordered_table)
    result = gm.analysis.standard_errors(model, ordered_table).query("column == 'rating'")
    assert list(result["level"]) == RATINGS
    expected = [proportions, np.sqrt(proportions * (1 - proportions) / N_ROWS)]
    np.testing.assert_allclose(result[["value", "std_error"]].T, expected, 1e-4)


def test_coefficient_table_uses_the_first_category_as_reference(ordered_table):
    y = ordered_table["x"] > 2
    result = gm.SoftmaxRegression(0).fit(ordered_table[["rating"]], y).coefficient_table()
    rates = y.groupby(ordered_table["rating"]).mean().to_numpy()
    logits = np.log(rates / (1 - rates))
    assert list(result["level"][1:]) == RATINGS[1:]
    np.testing.assert_allclose(result["coefficient"][1:], logits[1:] - logits[0], 1e-5)


@pytest.mark.slow
def test_odds_ratios_uses_the_first_category_as_reference(text_table, ordered_table):
    ordered_model, text_model = (
        gm.Mixture(2, covariates=["rating"], prior_strength=0, random_state=0).fit(table)
        for table in (ordered_table, text_table)
    )
    result = gm.analysis.odds_ratios(ordered_model, ordered_table)
    versus_high = gm.analysis.odds_ratios(text_model, text_table)["coefficient"]
    assert list(result["level"][1:]) == RATINGS[1:]
    np.testing.assert_allclose(result["coefficient"][1:], [versus_high[2] - versus_high[1], -versus_high[1]], 1e-2)
    means = [float(model.expectation("x", given={"rating": "high"})) for model in (ordered_model, text_model)]
    assert means[0] == pytest.approx(means[1], rel=1e-3)


def test_imputer_delta_shifts_toward_the_second_category():
    table = pd.DataFrame({"sex": pd.Categorical(["male", "female", None] * 20, ["male", "female"])})
    assert (gm.Imputer("simple", delta={"sex": 10}).fit_transform(table).sex[2::3] == "female").all()


def test_mixture_init_is_invariant_to_category_order(text_table, ordered_table):
    model = gm.Mixture(2, covariates=["rating"], random_state=0).fit(ordered_table)
    refitted = gm.Mixture(2, covariates=["rating"], init=model, max_iter=1, tol=0).fit(text_table)
    assert refitted.log_likelihood_ == pytest.approx(model.log_likelihood_, abs=0.01)
