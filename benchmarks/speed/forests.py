"""Timed cases for random forests, with equal parameters in all libraries and scores on held-out rows."""

from functools import partial
from importlib import import_module

import numpy as np
from sklearn import ensemble
from sklearn.datasets import make_classification, make_friedman1

import gapmix as gm
from benchmarks import datasets
from benchmarks.harness import Comparison, TimedCall, build_installed_peers, register_case

ACCURACY_TOLERANCE = 0.003


def make_fit_call(name, model, data, target_speedup=2.0, tree_fraction=1.0):
    """Return a timed fit of 100 trees to `data`, which is (X, y, X_test, y_test).

    With `tree_fraction` below 1, fewer trees are grown, the time is scaled up, and the result is not scored.
    """
    X, y, X_test, y_test = data
    model.set_params(n_estimators=round(100 * tree_fraction), n_jobs=-1, random_state=0)
    return TimedCall(
        name,
        lambda: model.fit(X, y),
        score=(lambda fitted: fitted.score(X_test, y_test)) if tree_fraction == 1 else None,
        target_speedup=target_speedup,
        time_multiplier=1 / tree_fraction,
    )


def split_rows(X, y, n_train):
    return X[:n_train], y[:n_train], X[n_train:], y[n_train:]


@register_case("forest_classes")
def compare_forest_classifiers():
    X, y = make_classification(120_000, 30, n_informative=15, n_classes=6, random_state=0)
    data = split_rows(X, y, 100_000)
    model, sklearn_model = gm.RandomForestClassifier(criterion="gini"), ensemble.RandomForestClassifier()
    intelex_models = build_installed_peers(lambda: import_module("sklearnex.ensemble").RandomForestClassifier())
    peers = [make_fit_call("scikit-learn", sklearn_model, data, target_speedup=22)]
    peers += [make_fit_call("intelex", peer, data, target_speedup=5) for peer in intelex_models]
    yield Comparison(make_fit_call("gapmix", model, data), peers, ACCURACY_TOLERANCE, "fit")
    entropy_call = make_fit_call("gapmix", gm.RandomForestClassifier(), data)
    yield Comparison(entropy_call, peers[-1:], ACCURACY_TOLERANCE, "fit, our entropy")
    fastest_model = [sklearn_model, *intelex_models][-1]
    for label, rows, name, peer, target_speedup in (
        ("predict", X[100_000:], peers[-1].name, fastest_model, 2),
        ("one row", X[:1], "scikit-learn", sklearn_model, 20),
    ):
        yield Comparison(
            TimedCall("gapmix", partial(model.predict, rows)),
            [TimedCall(name, partial(peer.predict, rows), target_speedup=target_speedup)],
            label=label,
        )


@register_case("forest_regression")
def compare_forest_regressors():
    data = split_rows(*make_friedman1(120_000, 30, noise=1.0, random_state=0), 100_000)
    peer = make_fit_call("scikit-learn", ensemble.RandomForestRegressor(), data, target_speedup=5, tree_fraction=0.1)
    return Comparison(make_fit_call("gapmix", gm.RandomForestRegressor(), data), [peer])


@register_case("forest_mnist")
def compare_forests_on_mnist():
    data = datasets.load_mnist()
    peer = make_fit_call("scikit-learn", ensemble.RandomForestClassifier(), data, target_speedup=6)
    return Comparison(make_fit_call("gapmix", gm.RandomForestClassifier(), data), [peer], ACCURACY_TOLERANCE)


@register_case("forest_adult")
def compare_forests_on_adult():
    X, y = datasets.load_labeled_table("adult.csv.gz")
    n_train = 32_561
    encoded_data = split_rows(datasets.encode_ordinal(X), np.unique(y, return_inverse=True)[1], n_train)
    peer = make_fit_call("scikit-learn", ensemble.RandomForestClassifier(), encoded_data, target_speedup=6)
    candidate = make_fit_call("gapmix", gm.RandomForestClassifier(), split_rows(X, y, n_train))
    return Comparison(candidate, [peer], ACCURACY_TOLERANCE)
