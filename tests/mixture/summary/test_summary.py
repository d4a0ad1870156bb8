"""The content and the warnings of `Mixture.summary`."""

import numpy as np
import polars as pl
import pytest

import gapmix as gm
from gapmix.mixture.summary.sections import SectionKey
from tests.mixture.tables import format_summary, make_three_classes


def test_summary_uses_column_names_and_escapes_levels(penguins):
    table = penguins.drop("year").with_columns(pl.col("species").replace("Gentoo", "<b>\x1b[2JGentoo"))
    summary = gm.Mixture(3, random_state=0).fit(table).summary()
    assert "species is Adelie" in str(summary)
    assert "flipper_length_mm is high (mean 217" in " ".join(str(summary).split())
    assert "\x1b" not in str(summary)
    assert "<b>" not in summary._repr_html_()
    keys = [section.key for section in summary.sections]
    assert (keys[0], keys[-1]) == (SectionKey.FIT, SectionKey.PROFILES)


def test_summary_shows_enough_digits_to_distinguish_means():
    longitude = -121.3 + np.repeat([0, 0.2], 200) + np.random.default_rng(0).normal(0, 0.02, 400)
    model = gm.Mixture(2, random_state=0).fit(pl.DataFrame({"longitude": longitude}))
    assert "-121.1 vs. -121.2" in format_summary(model)


@pytest.mark.slow
def test_summary_warns_of_single_column_classes_and_tiny_classes():
    X = np.random.default_rng(0).normal(size=(2000, 3))
    X[:1000, 1] += 12
    assert "Classes 0, 1 only restate one column, 1" in format_summary(gm.Mixture(random_state=0).fit(X))
    X[:15] += 30
    assert "Class 2 is tiny" in format_summary(gm.Mixture(3, random_state=0).fit(X))


def test_summary_warns_of_near_duplicate_classes():
    X, labels = make_three_classes()
    split_labels = np.where((labels == 0) & (np.arange(600) % 2 == 0), 3, labels)
    with pytest.warns(gm.GapmixWarning, match="max_iter"):
        model = gm.Mixture(init=split_labels, covariance_type="tied_diag", max_iter=1).fit(X)
    assert "Classes 2 and 3 are near duplicates" in format_summary(model)


def test_summary_warns_of_classes_along_one_continuum():
    rng = np.random.default_rng(0)
    ratings = (rng.normal(size=(500, 1)) + rng.normal(size=(500, 4)) + 3).round().clip(1, 5)
    assert "one continuum" in format_summary(gm.Mixture(random_state=0).fit(ratings))


@pytest.mark.parametrize(("n_items", "n_components"), [(2, 2), (4, 3)])
def test_fit_warns_of_an_unidentified_model(n_items, n_components):
    responses = np.random.default_rng(0).random((500, n_items)) < np.repeat([0.2, 0.8], 250)[:, None]
    with pytest.warns(gm.GapmixWarning, match="not identified"):
        gm.Mixture(n_components, random_state=0).fit(responses)
