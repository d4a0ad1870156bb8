"""Solve the normal equations of a ridge regression."""

import numpy as np

from gapmix.utils.typing import FloatArray


def add_ridge_penalty(gram: FloatArray, penalties: FloatArray | float) -> FloatArray:
    """Return `gram` (..., n_terms, n_terms) plus a diagonal of `penalties`, which is a scalar or (n_terms,)."""
    return gram + np.diag(np.broadcast_to(penalties, gram.shape[-1]))


def solve_ridge(gram: FloatArray, right_hand_side: FloatArray, penalties: FloatArray | float) -> FloatArray:
    """Return the coefficients that solve ``(gram + diag(penalties)) @ coefficients = right_hand_side``.

    Parameters
    ----------
    gram : ndarray of shape (..., n_terms, n_terms)
        The weighted cross-products of the terms, ``X.T @ W @ X``.
    right_hand_side : ndarray of shape (n_terms,) or (..., n_terms, n_outputs)
        The weighted cross-products of the terms with the targets, ``X.T @ W @ y``.
    penalties : float or ndarray of shape (n_terms,)
        The L2 penalty on each coefficient. Use 0 for an intercept.

    Returns
    -------
    ndarray of the shape of `right_hand_side`
    """
    return np.linalg.solve(add_ridge_penalty(gram, penalties), right_hand_side)
