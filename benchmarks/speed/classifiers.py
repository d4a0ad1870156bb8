"""Timed cases for naive Bayes and k-means."""

import numpy as np
from sklearn.cluster import KMeans
from sklearn.naive_bayes import CategoricalNB

import gapmix as gm
from benchmarks.harness import Comparison, TimedCall, register_case
from benchmarks.synthetic import generate_blobs, generate_latent_classes


@register_case("naive_bayes")
def compare_naive_bayes():
    X, y = generate_latent_classes(1_000_000, 30, 4, 8)
    model, peer = gm.NaiveBayes(column_types="categorical"), CategoricalNB()

    def score_model(fitted):
        return fitted.score(X[:50_000], y[:50_000])

    def score_labels(labels):
        return float((labels == y).mean())

    yield Comparison(
        TimedCall("gapmix", lambda: model.fit(X, y), score_model),
        [TimedCall("scikit-learn", lambda: peer.fit(X, y), score_model, target_speedup=50)],
        label="fit",
    )
    yield Comparison(
        TimedCall("gapmix", lambda: model.predict(X), score_labels),
        [TimedCall("scikit-learn", lambda: peer.predict(X), score_labels, target_speedup=40)],
        label="predict",
    )


def build_kmeans_comparison(label, X):
    """Compare 30 iterations of k-means from the same 32 initial centers."""
    import faiss

    initial_centers = X[:32].copy()
    X_float32 = X.astype(np.float32)

    def fit_faiss():
        model = faiss.Kmeans(16, 32, niter=30, max_points_per_centroid=len(X))
        model.train(X_float32, init_centroids=initial_centers.astype(np.float32))
        return model.index.search(X_float32, 1)[0]

    def make_fit_call(name, estimator_class, **options):
        model = estimator_class(32, init=initial_centers, n_init=1, max_iter=30, tol=0)
        return TimedCall(name, lambda: model.fit(X), lambda fitted: -fitted.inertia_ / len(X), **options)

    peers = [
        make_fit_call("scikit-learn", KMeans, target_speedup=6),
        TimedCall("faiss", fit_faiss, lambda squared_distances: -float(squared_distances.mean(dtype=float))),
    ]
    return Comparison(make_fit_call("gapmix", gm.KMeans), peers, tolerance=1e-3, label=label)


@register_case("k_means")
def compare_kmeans():
    for label, n_classes in (("clustered", 32), ("no clusters", 1)):
        yield build_kmeans_comparison(label, generate_blobs(1_000_000, 16, n_classes)[0])
