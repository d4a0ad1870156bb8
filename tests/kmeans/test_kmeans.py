"""`KMeans` against scikit-learn, hard EM and explicit one-hot encoding."""

import numpy as np
import pandas as pd
import pytest
from sklearn import cluster
from sklearn.metrics import adjusted_rand_score

import gapmix as gm
from tests.helpers import make_mixed_table, make_problem


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(500, 1), (3000, 7), (40_000, 16)])
@pytest.mark.parametrize("tol", [0, 1e-4])
def test_kmeans_matches_scikit_learn_from_the_same_centers(shape, tol):
    rng = np.random.default_rng(0)
    X, weights = rng.normal(size=shape) + 100, rng.uniform(0.5, 2, shape[0])
    centers = np.vstack([X[:9], X[0] + 50])  # the last cluster starts empty
    model, expected = (
        estimator(10, init=centers, n_init=1, max_iter=40, tol=tol).fit(X, sample_weight=weights)
        for estimator in (gm.KMeans, cluster.KMeans)
    )
    assert model.labels_.tolist() == expected.labels_.tolist() == model.predict(X).tolist()
    np.testing.assert_allclose(model.cluster_centers_, expected.cluster_centers_)
    np.testing.assert_allclose(model.transform(X), expected.transform(X), atol=1e-6)
    assert model.inertia_ == pytest.approx(expected.inertia_) == -model.score(X, sample_weight=weights)


@pytest.mark.parametrize("missing_rate", [0.0, 0.2])
def test_kmeans_matches_hard_em_with_equal_weights_and_identity_covariance(missing_rate):
    X = make_mixed_table(400, missing_rate, separation=0.7)[0][:, :5].to_numpy()
    centers = np.nan_to_num(X[:4])
    problem = make_problem(X, "numeric", "diag", prior_strength=0, n_components=4, hard=True)
    pooled = problem.model.make_pooled_parameters(1)
    column_means, scales = np.nanmean(X, axis=0), problem.model.families["numbers"].scaling.scale
    variances = np.ones((1, 4, 5)) / scales**2
    means = ((centers - column_means) / scales)[None]
    for _ in range(6):
        parameters = pooled | {"numbers": pooled["numbers"]._replace(means=means, variances=variances)}
        next_parameters, _ = problem.run_em_step(parameters)
        means = next_parameters["numbers"].means
    model = gm.KMeans(4, init=centers, max_iter=6, tol=0).fit(X)
    np.testing.assert_allclose(model.cluster_centers_, means[0] * scales + column_means)


def test_kmeans_treats_categories_as_one_hot_and_skips_missing_values():
    table = make_mixed_table(500, 0.15, n_numeric=2, separation=0.5)[0].to_pandas().drop(columns=["n0", "n1"])
    indicators = [
        pd.get_dummies(table[name], prefix=name, prefix_sep="=", dtype=float).mask(table[name].isna())
        for name in table.columns[2:]
    ]
    one_hot = pd.concat([table[["x0", "x1"]], *indicators], axis=1)
    model = gm.KMeans(5, tol=0, random_state=0).fit(table)
    squared_distances = np.nansum((one_hot.to_numpy()[:, None] - model.cluster_centers_) ** 2, axis=2)
    assert model.center_names_ == list(one_hot.columns)
    assert model.labels_.tolist() == squared_distances.argmin(axis=1).tolist()
    np.testing.assert_allclose(model.transform(table) ** 2, squared_distances, atol=1e-12)
    np.testing.assert_allclose(model.cluster_centers_, one_hot.groupby(model.labels_).mean(), atol=1e-12)


def test_kmeans_separates_close_clusters_far_from_the_origin():
    rng = np.random.default_rng(0)
    labels = rng.integers(6, size=30_000)
    X = np.array([0, 0.01, 0.02, 1e7, 1e7 + 0.01, -1e7])[labels, None] + 1e-4 * rng.normal(size=(30_000, 2))
    assert adjusted_rand_score(labels, gm.KMeans(6, random_state=0).fit_predict(X)) == 1


def test_kmeans_does_not_overflow_on_huge_values():
    labels = np.arange(300) % 3
    X = np.random.default_rng(0).normal(np.array([0, 10, 1000])[labels], 1)[:, None].repeat(30, axis=1) * 1e110
    assert adjusted_rand_score(labels, gm.KMeans(3, random_state=0).fit_predict(X)) == 1


def test_kmeans_matches_the_columns_of_an_init_frame_by_name(penguins):
    table = penguins.to_pandas().dropna()
    X = table[["bill_length_mm", "bill_depth_mm"]]
    reversed_model, model = (gm.KMeans(2, init=X.iloc[:2, ::step], max_iter=1).fit(X) for step in (-1, 1))
    np.testing.assert_array_equal(reversed_model.labels_, model.labels_)
    assert gm.KMeans(2, init=table.iloc[[0, 200]]).fit(table).labels_[[0, 200]].tolist() == [0, 1]


def test_kmeans_warns_of_too_few_distinct_rows():
    with pytest.warns(gm.GapmixWarning, match="Only 2 of the 4"):
        assert gm.KMeans(4, random_state=0).fit([[0.0], [1.0]] * 10).inertia_ == 0
