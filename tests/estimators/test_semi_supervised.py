"""Generative classifiers: mixtures per class, unlabeled rows, and informative missingness."""

import numpy as np
import polars as pl
import pytest
from scipy import stats
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis

import gapmix as gm
from gapmix.utils.resampling import assign_folds

GENERATIVE_CLASSIFIERS = [gm.NaiveBayes, gm.MixtureClassifier]


def make_two_classes(n_rows, seed=0, distance=1.0, n_columns=6):
    """Return rows of two spherical normal classes whose means differ by `distance` in each column, and their labels."""
    rng = np.random.default_rng(seed)
    y = rng.integers(2, size=n_rows)
    return rng.normal(distance * y[:, None], 1, (n_rows, n_columns)), y


def mask_labels(y, n_labeled):
    """Return `y` with NaN after its first `n_labeled` entries."""
    return np.where(np.arange(len(y)) < n_labeled, y, np.nan)


@pytest.mark.parametrize(
    ("covariance_type", "reference"),
    [("tied", LinearDiscriminantAnalysis(solver="lsqr")), ("full", QuadraticDiscriminantAnalysis())],
)
def test_mixture_classifier_with_one_component_matches_discriminant_analysis(covariance_type, reference):
    X, y = make_two_classes(3000)
    model = gm.MixtureClassifier(1, covariance_type=covariance_type, prior_strength=0).fit(X, y)
    np.testing.assert_allclose(model.predict_proba(X), reference.fit(X, y).predict_proba(X), atol=2e-3)


def test_mixture_classifier_separates_multimodal_classes():
    rng = np.random.default_rng(0)
    corners = rng.integers(2, size=(800, 2))
    X = rng.normal(6 * corners)
    y = np.array(["same", "other"])[corners.sum(axis=1) % 2]
    model = gm.MixtureClassifier(random_state=0).fit(X, y)
    assert model.n_components_.tolist() == [2, 2]
    assert model.component_classes.tolist() == [0, 0, 1, 1]
    assert model.score(X, y) > 0.98
    assert gm.NaiveBayes().fit(X, y).score(X, y) < 0.7
    assert gm.MixtureClassifier({"same": 3, "other": 1}, random_state=0).fit(X, y).n_components_.tolist() == [1, 3]
    assert "same (2)" in str(model.summary())


@pytest.mark.parametrize("hard", [False, True])
def test_naive_bayes_fit_is_fixed_point_of_semi_supervised_em(hard):
    X, y = make_two_classes(600, n_columns=2)
    model = gm.NaiveBayes(unlabeled_weight=0.3, hard=hard, tol=1e-13).fit(X, mask_labels(y, 100))
    joint = model.class_prior_ * stats.norm.pdf(X[:, None], model.theta_, np.sqrt(model.var_)).prod(axis=2)
    posterior = np.eye(2)[joint.argmax(axis=1)] if hard else joint / joint.sum(axis=1, keepdims=True)
    weights = np.vstack([np.eye(2)[y[:100]], 0.3 * posterior[100:]])
    np.testing.assert_allclose(model.theta_, weights.T @ X / weights.sum(axis=0)[:, None], atol=1e-6)
    np.testing.assert_allclose(model.class_prior_, weights.sum(axis=0) / weights.sum(), atol=1e-6)
    assert model.transduction_.tolist() == [*y[:100], *joint[100:].argmax(axis=1)]


@pytest.mark.parametrize("classifier_class", GENERATIVE_CLASSIFIERS)
def test_fit_treats_minus_one_as_class_unless_unlabeled_is_set(classifier_class):
    X, y = make_two_classes(300)
    y_sentinel = np.where(np.arange(300) % 3, -1, y)
    y_missing = pl.Series(y_sentinel).replace(-1, None)
    assert classifier_class(random_state=0).fit(X, y_sentinel).classes_.tolist() == [-1, 0, 1]
    model = classifier_class(unlabeled=-1, random_state=0).fit(X, y_sentinel)
    reference = classifier_class(random_state=0).fit(X, y_missing)
    np.testing.assert_array_equal(model.predict_proba(X), reference.predict_proba(X))
    assert model.score(X, y_sentinel) == reference.score(X, y_missing) == (model.predict(X) == y)[::3].mean()
    with pytest.raises(gm.InputError, match="label"):
        classifier_class().fit(X, [None] * 300)


def test_naive_bayes_uses_unlabeled_rows_that_improve_accuracy():
    X, y = make_two_classes(3000, distance=0.3, n_columns=100)
    labels = mask_labels(y, 60)
    supervised_accuracy = gm.NaiveBayes(unlabeled_weight=0).fit(X, labels).score(X, y)
    assert gm.NaiveBayes().fit(X, labels).score(X, y) > supervised_accuracy + 0.05


def test_naive_bayes_ignores_unlabeled_rows_with_irrelevant_clusters():
    X, y = make_two_classes(3000, distance=2, n_columns=2)
    irrelevant_columns, _ = make_two_classes(3000, seed=1, distance=4, n_columns=10)
    assert gm.NaiveBayes().fit(np.hstack([X, irrelevant_columns]), mask_labels(y, 60)).unlabeled_weight_ == 0


@pytest.mark.parametrize("classifier_class", GENERATIVE_CLASSIFIERS)
def test_fit_recovers_class_prior_under_informative_labeling(classifier_class):
    X, y = make_two_classes(8000, distance=0.8, n_columns=3)
    labels = np.where(np.random.default_rng(1).random(8000) < np.where(y, 0.05, 0.6), y, np.nan)
    model = classifier_class(missing="informative", random_state=0).fit(X, labels)
    assert model.class_prior_[1] == pytest.approx(0.5, abs=0.03)
    np.testing.assert_allclose(model.labeling_rate_, [0.6, 0.05], atol=0.03)
    assert classifier_class(random_state=0).fit(X, labels).class_prior_[1] < 0.35
    assert "ignorable" in str(model.summary())
    assert (model.transduction_ == y).mean() > (model.predict(X) == y).mean()
    with pytest.raises(gm.InputError, match="unlabeled_weight must be 1"):
        classifier_class(missing="informative", unlabeled_weight=0.5).fit(X, labels)


@pytest.mark.slow
def test_mixture_recovers_informative_missing_rates():
    X, y = make_two_classes(6000, distance=1.5, n_columns=3)
    X[np.random.default_rng(1).random(X.shape) < np.where(y[:, None], 0.6, 0.1)] = np.nan
    model = gm.Mixture(2, covariance_type="diag", missing="informative", random_state=0).fit(X)
    rates = model.parameter_table().filter(parameter="missing")["value"].to_numpy().reshape(2, 3)
    np.testing.assert_allclose(np.sort(rates, axis=0), [[0.1] * 3, [0.6] * 3], atol=0.03)
    assert model.n_parameters_ == 1 + 12 + 6
    assert model.predict_proba([[np.nan] * 3]).max() > 0.98
    assert "ignorable" in str(model.summary())
    assert not np.isnan(model.impute(X)).any()


def test_assign_folds_balances_classes_and_skips_unlabeled_rows():
    labels = np.repeat([0, 1, -1, 2], [50, 7, 20, 3])
    folds = assign_folds(5, np.random.default_rng(0), strata=labels)
    assert ((folds == -1) == (labels == -1)).all()
    assert all(np.ptp(np.bincount(folds[labels == label], minlength=5)) <= 1 for label in range(3))
