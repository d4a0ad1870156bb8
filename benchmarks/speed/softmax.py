"""Timed cases for softmax regression and the neural network."""

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder

import gapmix as gm
from benchmarks.datasets import load_mnist
from benchmarks.harness import Comparison, TimedCall, register_case
from benchmarks.synthetic import generate_latent_classes


def make_fit_call(name, model, X, y, target_speedup=2.0):
    """Return a timed fit that is scored by its penalized log-likelihood."""

    def compute_penalized_log_likelihood(fitted):
        coefficients = (fitted[-1] if isinstance(fitted, Pipeline) else fitted).coef_
        return -log_loss(y, fitted.predict_proba(X), normalize=False) - 0.5 * np.sum(coefficients**2)

    return TimedCall(name, lambda: model.fit(X, y), compute_penalized_log_likelihood, target_speedup)


@register_case("softmax_levels")
def compare_softmax_on_categories():
    X, y = generate_latent_classes(200_000, 30, 12, 8)
    peer = make_pipeline(OneHotEncoder(), LogisticRegression(max_iter=5000, tol=1e-6))
    return Comparison(
        make_fit_call("gapmix", gm.SoftmaxRegression(column_types="categorical"), X, y),
        [make_fit_call("scikit-learn", peer, X, y, target_speedup=20)],
    )


@register_case("softmax_mnist")
def compare_softmax_on_mnist():
    X, y, _, _ = load_mnist()
    X = X / 255
    peer = LogisticRegression(max_iter=5000, tol=1e-5)
    return Comparison(
        make_fit_call("gapmix", gm.SoftmaxRegression(), X, y),
        [make_fit_call("scikit-learn", peer, X, y, target_speedup=3)],
    )


@register_case("network_mnist")
def compare_networks_on_mnist():
    X, y, X_test, y_test = load_mnist()
    X, X_test = X / 255, X_test / 255
    model = gm.NeuralNetClassifier(random_state=0)
    peer = MLPClassifier(early_stopping=True, n_iter_no_change=2, random_state=0)

    def score_model(fitted):
        return fitted.score(X_test, y_test)

    return Comparison(
        TimedCall("gapmix", lambda: model.fit(X, y), score_model),
        [TimedCall("scikit-learn", lambda: peer.fit(X, y), score_model)],
        tolerance=0.001,
    )
