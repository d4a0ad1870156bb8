"""Tests of the damped Newton step."""

import numpy as np
import pytest
import statsmodels.api as sm
from scipy.special import expit, log_expit

from gapmix.linear.newton import compute_newton_step, damp_newton_step


def make_logistic_data():
    rng = np.random.default_rng(0)
    terms = np.column_stack([np.ones(300), rng.normal(size=(300, 2))])
    return terms, rng.random(300) < expit(terms @ [0.5, 1.0, -2.0])


def compute_logistic_step(terms, y, coefficients, max_length):
    probabilities = expit(terms @ coefficients)
    return compute_newton_step(
        terms.T @ (y - probabilities),
        terms.T * (probabilities * (1 - probabilities)) @ terms,
        measure_step=lambda step: np.abs(terms @ step).max(),
        max_length=max_length,
    )


@pytest.mark.parametrize("max_length", [None, 3.0])
def test_compute_newton_step_converges_from_distant_start(max_length):
    terms, y = make_logistic_data()
    coefficients = np.array([6.0, -5.0, 5.0])  # An undamped iteration diverges from here.
    log_likelihoods = []
    for _ in range(60):
        coefficients += compute_logistic_step(terms, y, coefficients, max_length)
        log_likelihoods.append(log_expit(np.where(y, 1, -1) * (terms @ coefficients)).sum())
    assert np.diff(log_likelihoods).min() > -1e-9
    np.testing.assert_allclose(coefficients, sm.Logit(y, terms).fit(disp=False).params, rtol=1e-7)


def test_compute_newton_step_solves_batch_with_separate_ridges():
    rng = np.random.default_rng(0)
    factors, gradients = rng.normal(size=(3, 4, 2)), rng.normal(size=(3, 4))
    information, ridges = factors @ factors.mT, np.array([0.1, 1.0, 10.0])[:, None, None]
    steps = compute_newton_step(gradients, information, measure_step=lambda step: 0.0, ridge=ridges)
    np.testing.assert_allclose(np.matvec(information + ridges * np.eye(4), steps), gradients)


def test_damp_newton_step_shortens_only_steps_above_max_length():
    steps = np.array([[0.0, 0.0], [0.3, 0.4], [6.0, 8.0]])
    damped = damp_newton_step(steps, np.linalg.norm(steps, axis=1, keepdims=True), max_length=2.0)
    np.testing.assert_allclose(damped, [[0.0, 0.0], [0.3, 0.4], [1.2, 1.6]])
