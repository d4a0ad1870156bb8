import numpy as np
import pytest
from scipy.special import logsumexp, softmax

from gapmix.jit.softmax_kernels import argmax_classes, normalize_scores


@pytest.mark.parametrize("n_classes", [1, 2, 7])
@pytest.mark.parametrize("hard", [False, True])
def test_normalize_scores_matches_scipy(n_classes, hard):
    rng = np.random.default_rng(0)
    scores, weights = rng.normal(size=(3, n_classes, 40)).round(1) * 50 - 1e4, rng.random(40)
    buffer, log_sums, totals = scores.reshape(-1, 40).copy(), np.empty((3, 40)), np.empty(3)
    normalize_scores(buffer, n_classes, weights, hard, log_sums, totals)
    is_argmax = np.arange(n_classes)[:, None] == scores.argmax(axis=1)[:, None]
    expected_posterior = is_argmax if hard else softmax(scores, 1)
    expected_log_sums = scores.max(axis=1) if hard else logsumexp(scores, axis=1)
    np.testing.assert_allclose(buffer.reshape(scores.shape), expected_posterior * weights, atol=1e-13)
    np.testing.assert_allclose(log_sums, expected_log_sums, rtol=1e-14)
    np.testing.assert_allclose(totals, expected_log_sums @ weights, rtol=1e-13)


def test_argmax_classes_returns_first_index_of_ties():
    scores = np.random.default_rng(0).integers(3, size=(8, 64)).astype(float)
    assert argmax_classes(scores[:5]).tolist() == scores[:5].argmax(axis=0).tolist()
