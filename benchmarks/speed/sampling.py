"""Timed cases for Monte Carlo estimation and for sampling from a mixture."""

from functools import partial

import numpy as np
from sklearn.mixture import GaussianMixture

import gapmix as gm
from benchmarks.harness import Comparison, TimedCall, register_case
from benchmarks.synthetic import generate_blobs
from examples.monte_carlo import estimate_beta_tail, estimate_two_dice


@register_case("monte_carlo")
def compare_monte_carlo():
    rng = np.random.default_rng(0)
    n = 10**8
    for label, estimator, numpy_estimator in (
        ("two dice", estimate_two_dice, lambda: np.mean(rng.integers(1, 7, n) + rng.integers(1, 7, n) == 7)),
        ("Beta tail", estimate_beta_tail, lambda: np.mean(rng.beta(8, 4, n) > 0.7)),
    ):
        candidate = TimedCall("gapmix", partial(estimator, n=n), float)
        yield Comparison(candidate, [TimedCall("NumPy", numpy_estimator, float)], tolerance=0.0005, label=label)


@register_case("sample_gaussian")
def compare_gaussian_sampling():
    X, _ = generate_blobs(5000, 16, 10)
    model = gm.Mixture(10, covariance_type="full", n_init=1).fit(X)
    peer = GaussianMixture(10).fit(X)
    return Comparison(
        TimedCall("gapmix", lambda: model.sample(10**6), np.std),
        [TimedCall("scikit-learn", lambda: peer.sample(10**6)[0], np.std, target_speedup=3)],
        tolerance=0.01,
    )
