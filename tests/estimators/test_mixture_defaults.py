"""The default priors, variance floors and type detection of the mixture estimators do not distort easy tables."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import adjusted_rand_score

import gapmix as gm

LABELS = np.arange(300) % 3


def make_distant_classes():
    """Return one column of three classes with unit variance and the means 0, 10 and 1000."""
    return np.random.default_rng(0).normal(np.array([0, 10, 1000])[LABELS], 1)[:, None]


def test_variance_prior_is_not_inflated_by_distances_between_classes():
    X = make_distant_classes()
    model = gm.Mixture(random_state=0).fit(X)
    assert adjusted_rand_score(LABELS, model.predict(X)) == 1
    np.testing.assert_allclose(model.covariances_, 1, atol=0.4)
    assert gm.MixtureClassifier(random_state=0).fit(X, LABELS).predict_proba([[0.0]])[0, 0] > 0.999


def test_naive_bayes_variances_are_unaffected_by_a_singleton_class():
    X = make_distant_classes()
    model = gm.NaiveBayes().fit(np.vstack([X, [[500]]]), [*LABELS, 3])
    np.testing.assert_allclose(model.var_[:3, 0], [X[k == LABELS].var() for k in range(3)])


def test_variance_floor_of_small_skewed_values_does_not_apply_to_large_ones():
    rng = np.random.default_rng(0)
    y = np.repeat([0, 1, 2], [900, 50, 50])
    X = np.concatenate([rng.geometric(0.15, 900), rng.normal(1000, 10, 50), rng.normal(1100, 10, 50)]).round()[:, None]
    np.testing.assert_allclose(np.sqrt(gm.NaiveBayes(column_types="skewed").fit(X, y).var_[1:]), 10, rtol=0.3)


def test_maximum_likelihood_retains_a_real_class_with_a_constant_column():
    rng = np.random.default_rng(0)
    y = np.arange(300) < 60
    X = np.column_stack([rng.normal(6 * y, 1), np.where(y, 0, rng.normal(size=300))])
    model = gm.Mixture(2, covariance_type="diag", column_types="numeric", prior_strength=0, random_state=0)
    assert adjusted_rand_score(y, model.fit_predict(X)) == 1


def test_spherical_variance_excludes_a_constant_column():
    X = np.column_stack([np.random.default_rng(0).normal(8 * LABELS[:, None], 1, (300, 2)), np.full(300, 20240101.5)])
    assert adjusted_rand_score(LABELS, gm.Mixture(3, covariance_type="spherical", random_state=0).fit_predict(X)) == 1


def test_naive_bayes_applies_var_smoothing_during_em():
    rng = np.random.default_rng(0)
    y = np.arange(600) % 2
    X = np.column_stack([rng.normal(4 * y, 1), rng.random((600, 3)) < 0.3])
    model = gm.NaiveBayes(column_types="numeric", var_smoothing=0.1, unlabeled_weight=1)
    assert model.fit(X, np.where(np.arange(600) < 20, y, np.nan)).score(X, y) > 0.95


def test_naive_bayes_partial_fit_on_small_batches_matches_fit():
    X = np.append([0, 100], np.random.default_rng(0).normal(4900 + 300 * LABELS, 50)[2:]).round()[:, None]
    model = gm.NaiveBayes()
    for rows in np.split(np.arange(300), [1, 2, 10, 20]):
        model.partial_fit(X[rows], LABELS[rows])
    np.testing.assert_allclose(model.var_, gm.NaiveBayes(column_types="numeric").fit(X, LABELS).var_)


@pytest.mark.slow
def test_mixture_never_treats_normalized_weights_as_row_counts():
    X, weights = make_distant_classes(), np.full(300, 1 / 300)
    model = gm.Mixture(random_state=0).fit(X, sample_weight=weights)
    assert model.log_likelihood_ == pytest.approx(gm.Mixture(random_state=0).fit(X).log_likelihood_)
    with pytest.raises(gm.InputError, match="mean of 1"):
        gm.Mixture(weight_type="frequency").fit(X, sample_weight=weights)


def test_naive_bayes_matches_pandas_priors_and_labels_by_name(penguins):
    table = penguins.to_pandas().dropna()
    X = table[["bill_length_mm", "bill_depth_mm"]]
    priors = table["species"].value_counts(normalize=True)
    model = gm.NaiveBayes(class_prior=priors).fit(X, table["species"])
    np.testing.assert_allclose(model.class_prior_, priors.sort_index())
    intervals = pd.qcut(table["bill_length_mm"], 3)
    assert (gm.NaiveBayes().fit(X, intervals).predict(X) == intervals).mean() > 0.9


def test_mixture_reads_distinct_values_of_a_frequency_table_as_categorical():
    X = [[f"city {index}", "ab"[index % 2]] for index in range(40)]
    assert gm.Mixture(1).fit(X, sample_weight=[10] * 40).schema_.types[0] == "categorical"


def test_probability_parses_a_given_row_like_the_training_table():
    rng = np.random.default_rng(0)
    values = rng.normal(size=300)
    table = pd.DataFrame({"a": np.where(np.arange(300) % 20, values, -999), "b": values + rng.normal(size=300)})
    table["box"] = np.where(rng.random(300) < 0.4, "x", None)
    with pytest.warns(gm.GapmixWarning, match="-999"):
        model = gm.Mixture(2, covariance_type="full", random_state=0).fit(table)
    row = pd.DataFrame({"a": [-999], "box": [None]})
    assert float(model.probability("b > 0", given=row)) == float(model.probability("b > 0", given="box != 'x'"))
    with pytest.raises(gm.InputError, match="4 cells, but the model has 3"):
        model.probability("b > 0", given=[7, 1.0, None, "x"])


@pytest.mark.parametrize("currency", ["EUR ", "€", "R$ ", "$"])
def test_mixture_rejects_prices_with_an_ambiguous_thousands_separator(currency):
    cells = [f"{currency}{number:,}".replace(",", ".") for number in range(700, 2000, 50)]
    with pytest.raises(gm.InputError, match="thousands separator"):
        gm.Mixture(1).fit({"rent": cells})
