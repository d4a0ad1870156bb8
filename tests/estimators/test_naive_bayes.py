"""Tests of `NaiveBayes`, against scikit-learn and direct computations."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse, stats
from scipy.special import softmax
from sklearn import naive_bayes
from sklearn.metrics import adjusted_rand_score

import gapmix as gm
from tests.helpers import make_mixed_table


class LabeledFeatures(NamedTuple):
    """The labels of 600 rows in three classes, and one feature matrix of each type."""

    y: np.ndarray
    levels: np.ndarray
    counts: np.ndarray
    numbers: np.ndarray
    indicators: np.ndarray


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=600)
    return LabeledFeatures(
        y=y,
        levels=rng.integers(3, size=(600, 6)) + np.where(rng.random((600, 6)) < 0.5, y[:, None], 0),
        counts=rng.poisson(rng.gamma(0.3, 2, (3, 40))[y]),
        numbers=rng.normal(y[:, None], 1, (600, 4)),
        indicators=(rng.random((600, 4)) < 0.05 + y[:, None] / 9).astype(float),
    )


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize(
    ("reference", "select_features", "column_type"),
    [
        (naive_bayes.CategoricalNB(alpha=0.5), lambda data: data.levels, "categorical"),
        (naive_bayes.CategoricalNB(fit_prior=False), lambda data: data.levels, None),
        (naive_bayes.BernoulliNB(alpha=2.0), lambda data: data.levels > 1, "categorical"),
        (naive_bayes.BernoulliNB(), lambda data: sparse.csr_array(data.levels > 1), "categorical"),
        (naive_bayes.MultinomialNB(class_prior=[0.7, 0.2, 0.1]), lambda data: data.counts, "multinomial"),
        (naive_bayes.MultinomialNB(alpha=0.1), lambda data: sparse.csc_matrix(data.counts * 0.37), None),
        (naive_bayes.MultinomialNB(), lambda data: pd.DataFrame(data.counts), "multinomial"),
        (naive_bayes.GaussianNB(), lambda data: data.numbers * [1, 10, 100, 1], "numeric"),
        (naive_bayes.GaussianNB(var_smoothing=0.0), lambda data: data.indicators, "numeric"),
    ],
)
def test_predict_proba_matches_scikit_learn(data, reference, select_features, column_type, is_weighted):
    X = select_features(data)
    weights = np.random.default_rng(1).uniform(0.5, 2, 600) if is_weighted else None
    params = {name: value for name, value in reference.get_params().items() if name in gm.NaiveBayes().get_params()}
    model = gm.NaiveBayes(column_types=column_type, **params).fit(X, data.y, weights)
    reference.fit(X, data.y, weights)
    np.testing.assert_allclose(
        model.predict_log_proba(X), reference.predict_log_proba(X), atol=1e-5 if is_weighted else 1e-9
    )
    np.testing.assert_allclose(model.predict_proba(X), reference.predict_proba(X), atol=1e-6)
    np.testing.assert_allclose(model.class_count_, reference.class_count_)
    if not isinstance(reference, naive_bayes.BernoulliNB):  # Its feature_log_prob_ has only one of the two levels.
        for name in {"theta_", "var_", "feature_log_prob_"} & set(vars(reference)):
            np.testing.assert_allclose(getattr(model, name), getattr(reference, name), rtol=1e-6)


def test_default_matches_gaussian_naive_bayes_for_large_classes(data):
    X, y = data.numbers, data.y
    expected = naive_bayes.GaussianNB().fit(X, y).predict_proba(X)
    np.testing.assert_allclose(gm.NaiveBayes().fit(X, y).predict_proba(X), expected, atol=1e-7)


def test_predict_proba_matches_direct_computation_for_incomplete_mixed_columns():
    table, column_types, y = make_mixed_table(300, n_numeric=2)
    log_joint = np.tile(np.log(np.bincount(y) / 300), (300, 1))
    for name, column in table.to_pandas().items():
        for label, class_values in column.groupby(y):
            if column_types[name] == "numeric":
                log_densities = stats.norm.logpdf(column, class_values.mean(), class_values.std(ddof=0))
            elif column_types[name] == "count":
                rate = (class_values.sum() + column.mean()) / (class_values.count() + 1)
                log_densities = stats.poisson.logpmf(column, rate)
            else:
                level_counts = column.map(class_values.value_counts()).fillna(0)
                log_densities = np.log((level_counts + 1) / (class_values.count() + column.nunique()))
            log_joint[:, label] += np.where(column.isna(), 0, log_densities)
    model = gm.NaiveBayes(column_types=column_types).fit(table, y)
    np.testing.assert_allclose(model.predict_proba(table), softmax(log_joint, axis=1), atol=1e-10)


def test_fit_marginalizes_missing_word_count():
    true_probabilities = np.array([0.5, 0.3, 0.2])
    X = np.random.default_rng(0).multinomial(30, true_probabilities, 4000).astype(float)
    X[:3000, 0] = np.nan
    model = gm.NaiveBayes(column_types="multinomial", tol=1e-9).fit(X, np.zeros(4000))
    probabilities = np.exp(model.feature_log_prob_[0])
    np.testing.assert_allclose(probabilities, true_probabilities, atol=0.01)
    expected = [
        stats.binom.logpmf(4, 10, probabilities[1] / probabilities[1:].sum()),
        stats.multinomial.logpmf([1, 4, 6], 11, probabilities),
    ]
    np.testing.assert_allclose(model.score_samples([[np.nan, 4, 6], [1, 4, 6]]), expected)
    assert model.impute([[np.nan, 4, 6]]).tolist() == [[10, 4, 6]]
    sampled_counts = model.sample(20_000)[:, :3]
    np.testing.assert_allclose(
        sampled_counts.mean(axis=0) / sampled_counts.sum(axis=1).mean(), probabilities, atol=0.01
    )


def test_multinomial_mixture_recovers_topics(data):
    clusters = gm.Mixture(column_types="multinomial", random_state=0).fit_predict(sparse.csr_array(data.counts))
    assert adjusted_rand_score(data.y, clusters) > 0.98


@pytest.mark.parametrize("batch_ends", [[150], [1, 2, 5, 100, 299]])
def test_partial_fit_matches_fit_with_new_levels_and_classes(batch_ends):
    table, column_types, y = make_mixed_table(300)
    has_missing = table.select(pl.any_horizontal(pl.all().is_null())).to_series()
    order = np.lexsort((table["c2"].fill_null("z"), has_missing, -y))
    table, y = table[order], y[order]
    model = gm.NaiveBayes(column_types=column_types)
    for rows in np.split(np.arange(300), batch_ends):
        model.partial_fit(table[rows], y[rows])
    expected = gm.NaiveBayes(column_types=column_types).fit(table, y).predict_proba(table)
    np.testing.assert_allclose(model.predict_proba(table), expected, atol=1e-9)


def test_partial_fit_continues_from_fit_with_unlabeled_rows(data):
    X = sparse.csr_array(data.counts)
    model = gm.NaiveBayes(unlabeled_weight=0.5).fit(X[:300], data.y[:300])
    labeled_counts = np.eye(3)[data.y[:300]].T @ data.counts[:300]
    expected_counts = 0.5 * model.predict_proba(X[300:]).T @ data.counts[300:] + labeled_counts + 1
    model.partial_fit(X[300:], [None] * 300)
    np.testing.assert_allclose(
        np.exp(model.feature_log_prob_), expected_counts / expected_counts.sum(axis=1, keepdims=True)
    )


@pytest.mark.parametrize("missing", ["ignorable", "informative"])
def test_contributions_sum_to_log_odds(data, missing):
    table, column_types, y = make_mixed_table(300, 0.3)
    table = table.with_columns(w1=data.counts[:300, 0] + 1, w2=data.counts[:300, 1] + 2)
    column_types |= {"w1": "multinomial", "w2": "multinomial"}
    model = gm.NaiveBayes(column_types=column_types, missing=missing).fit(table, y)
    row = table[3]
    contributions = model.contributions(row, label=2, against=0)
    log_probabilities = model.predict_log_proba(row)[0]
    assert contributions["log_odds"].sum() == pytest.approx(log_probabilities[2] - log_probabilities[0])
    assert contributions.height == table.width + 1
    if missing == "ignorable":
        missing_names = [name for name in table.columns if row[0, name] is None]
        assert contributions.filter(pl.col("column").is_in(missing_names))["log_odds"].abs().max() < 1e-12
    assert model.contributions(row)["label"][0] == model.predict(row)[0]


@pytest.mark.parametrize("missing", ["ignorable", "informative"])
@pytest.mark.parametrize(("n_rows", "has_words"), [(3, False), (40, False), (20, True)])
def test_explain_matches_contributions_of_each_row(data, missing, n_rows, has_words):
    table, column_types, y = make_mixed_table(300, 0.3)
    table = table.with_columns(key=np.arange(300))
    column_types |= {"key": "ignore"}
    if has_words:
        table = table.with_columns(w1=data.counts[:300, 0] + 1, w2=data.counts[:300, 1] + 2)
        column_types |= {"w1": "multinomial", "w2": "multinomial"}
    model = gm.NaiveBayes(column_types=column_types, missing=missing).fit(table, y)
    explanations = model.explain(table.head(n_rows), n_reasons=table.width)
    for row, explanation in enumerate(explanations.iter_rows(named=True)):
        terms = model.contributions(table[row]).drop_nulls("column").filter(pl.col("log_odds") > 1e-12)
        reasons = {
            explanation[f"column_{rank}"]: explanation[f"contribution_{rank}"] for rank in range(1, table.width + 1)
        }
        reasons.pop(None)
        assert reasons == pytest.approx(dict(terms["column", "log_odds"].rows()))


def test_sample_conditions_on_label(penguins):
    model = gm.NaiveBayes().fit(penguins.drop("species"), penguins["species"])
    sample = model.sample(4000, given={"species": "Gentoo"})
    assert sample["species"].unique().to_list() == ["Gentoo"]
    assert sample["body_mass_g"].mean() == pytest.approx(5076, abs=30)
    assert (model.sample(4000)["species"] == "Adelie").mean() == pytest.approx(152 / 344, abs=0.03)


def test_summary_and_parameter_table_name_classes(penguins):
    model = gm.NaiveBayes().fit(penguins.drop("species"), penguins["species"])
    assert "Gentoo (36.0%)" in str(model.summary())
    mean = model.parameter_table().filter(pl.col("class") == "Gentoo", column="body_mass_g", parameter="mean")
    assert mean["value"].item() == pytest.approx(5076.016, abs=0.01)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Levels not seen in fitting:gapmix.GapmixWarning")
def test_score_matches_reference_on_mnist_and_newsgroups(mnist, newsgroups, reference):
    X, y = mnist
    model = gm.NaiveBayes().fit(X[:60_000] > 127, y[:60_000])
    assert model.score(X[60_000:] > 127, y[60_000:]) == pytest.approx(0.843, abs=0.001)
    X, y, is_training = newsgroups
    model = gm.NaiveBayes().fit(X[is_training], y[is_training])
    assert model.score(X[~is_training], y[~is_training]) == reference["naive_bayes"]["newsgroups"]["test_accuracy"]
