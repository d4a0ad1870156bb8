import numpy as np
from sklearn.linear_model import Ridge

from gapmix.linear.ridge import solve_ridge


def test_solve_ridge_matches_scikit_learn_with_unpenalized_intercept():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(30, 3)), rng.normal(size=30)
    inputs = np.column_stack([X, np.ones(30)])
    expected = Ridge(alpha=2.0).fit(X, y)
    coefficients = solve_ridge(inputs.T @ inputs, inputs.T @ y, np.array([2.0, 2.0, 2.0, 0.0]))
    np.testing.assert_allclose(coefficients, [*expected.coef_, expected.intercept_])


def test_solve_ridge_broadcasts_scalar_penalty_over_batch():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(2, 30, 3)), rng.normal(size=(2, 30, 1))
    expected = [Ridge(alpha=0.5, fit_intercept=False).fit(X[index], y[index, :, 0]).coef_ for index in range(2)]
    np.testing.assert_allclose(solve_ridge(X.mT @ X, X.mT @ y, 0.5)[..., 0], expected)
