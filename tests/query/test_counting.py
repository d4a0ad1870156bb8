"""Queries that are evaluated by counting the rows of a table."""

import numpy as np
import polars as pl
import pytest
from sklearn.exceptions import NotFittedError

import gapmix as gm
from gapmix.data.adapters.factory import open_table
from gapmix.query.counting import EmpiricalMean, match_rows


@pytest.fixture(scope="module")
def model(penguins):
    return gm.Mixture(1).fit(penguins)


@pytest.mark.parametrize("convert", [pl.DataFrame.clone, pl.DataFrame.to_pandas, pl.DataFrame.to_arrow])
@pytest.mark.parametrize("event", ["sex = 'female'", {"sex": "female"}])
def test_compute_empirical_mean_counts_complete_matching_rows(model, penguins, convert, event):
    rows = penguins.filter(pl.col("body_mass_g") > 4000).drop_nulls("sex")
    result = model.compute_empirical_mean(convert(penguins), event, "body_mass_g > 4000")
    assert result.n_rows == len(rows) < (penguins["body_mass_g"] > 4000).sum()
    assert result.value == pytest.approx((rows["sex"] == "female").mean())


def test_compute_empirical_mean_weights_expression(model, penguins):
    weights = np.random.default_rng(0).integers(0, 4, len(penguins))
    rows = penguins.with_columns(weight=weights).filter(species="Adelie").drop_nulls("bill_length_mm")
    value, n_rows = model.compute_empirical_mean(
        penguins, "bill_length_mm / bill_depth_mm", {"species": "Adelie"}, sample_weight=weights
    )
    assert n_rows == rows["weight"].sum()
    assert value == pytest.approx(np.average(rows["bill_length_mm"] / rows["bill_depth_mm"], weights=rows["weight"]))


def test_compute_empirical_mean_is_nan_without_matching_rows(model, penguins):
    value, n_rows = model.compute_empirical_mean(penguins, "body_mass_g", "body_mass_g > 1e6")
    assert np.isnan(value)
    assert n_rows == 0


def test_empirical_mean_displays_rounded_value_and_row_count():
    assert repr(EmpiricalMean(1 / 3, 1200.0)) == "0.33333 (matching rows: 1,200)"
    assert repr(EmpiricalMean(np.nan, 0.0)) == "no matching rows"
    assert "0.33333" in EmpiricalMean(1 / 3, 1200.0)._repr_html_()


def test_match_rows_accepts_level_that_only_schema_has(model, penguins):
    adelie = penguins.filter(species="Adelie")
    assert not match_rows(open_table(adelie), "species = 'Gentoo'", model.schema_).any()


def test_compute_empirical_mean_reads_label_of_classifier(penguins):
    classifier = gm.NaiveBayes().fit(penguins.drop("species"), penguins["species"])
    result = classifier.compute_empirical_mean(penguins, "species = 'Adelie'")
    assert result == pytest.approx((152 / 344, 344))


def test_compute_empirical_mean_rejects_invalid_arguments(model, penguins):
    with pytest.raises(NotFittedError):
        gm.JointModel().compute_empirical_mean(penguins, "body_mass_g")
    with pytest.raises(gm.InputError, match="body_mass_g"):
        model.compute_empirical_mean(penguins.drop("body_mass_g"), "body_mass_g")
    with pytest.raises(gm.InputError, match="sample_weight"):
        model.compute_empirical_mean(penguins, "body_mass_g", sample_weight=[1, 2])


@pytest.mark.parametrize("given", ["sex != 'male'", "not sex = 'male'"])
def test_match_rows_excludes_missing_values(penguins, given):
    expected = (penguins["sex"] == "female").fill_null(False).to_numpy()
    np.testing.assert_array_equal(match_rows(open_table(penguins), given), expected)
