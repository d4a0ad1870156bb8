"""Factorize batches of covariance matrices, and compare them with their variance floors."""

from typing import NamedTuple

import numpy as np

from gapmix.jit import replay
from gapmix.mixture.families import full_kernels
from gapmix.utils.typing import BoolArray, FloatArray

# The minimum variance in any direction, relative to the diagonal. It keeps the covariance of two identical columns
# invertible in float64.
_MIN_RELATIVE_VARIANCE = 1e-9


class CholeskyFactorization(NamedTuple):
    """Cholesky factors and their inverses.

    `below_floor` flags the covariances that do not exceed their floors, whose factors are invalid. It is None if there
    are none.
    """

    factors: FloatArray
    whiteners: FloatArray
    below_floor: BoolArray | None


def compute_invertible_floors(covariances: FloatArray, floors: FloatArray) -> FloatArray:
    """Return `floors`, increased where necessary so that any of the `covariances` that exceeds them is invertible."""
    relative_floors = replay.multiply(covariances.diagonal(axis1=-2, axis2=-1), np.array([_MIN_RELATIVE_VARIANCE]))
    return replay.maximum(floors, relative_floors)


def compute_gram_matrices(matrices: FloatArray) -> FloatArray:
    """Return ``matrices @ matrices.mT`` for an array of shape (n_matrices, n, n). The computation is replayable."""
    products = np.empty(matrices.shape)
    replay.call_kernel(full_kernels.multiply_by_transpose, matrices, products)
    return products


def factorize_covariances(covariances: FloatArray, floors: FloatArray) -> CholeskyFactorization:
    """Factorize `covariances` (..., n, n), and test whether each exceeds the diagonal matrix of `floors` (..., n)."""
    n_columns = floors.shape[-1]
    factors, whiteners = replay.allocate_zeros((2, covariances.size // n_columns**2, n_columns, n_columns))
    below_floor = np.zeros(covariances.shape[:-2], dtype=np.bool_)
    is_any_below = replay.call_kernel(
        full_kernels.factorize_covariances,
        np.ascontiguousarray(covariances).reshape(-1, n_columns, n_columns),
        np.ascontiguousarray(floors).reshape(-1, n_columns),
        factors,
        whiteners,
        below_floor.ravel(),
    )
    return CholeskyFactorization(
        factors.reshape(covariances.shape), whiteners.reshape(covariances.shape), below_floor if is_any_below else None
    )


def solve_floor_eigenproblem(covariances: FloatArray, floors: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Solve the generalized eigenproblem of ``diag(floors)`` relative to ``covariances + diag(floors)``.

    Using the sum as the reference stays accurate when the floors differ by many orders of magnitude.

    Returns
    -------
    directions : ndarray of shape (..., n, n)
        The columns satisfy ``directions @ directions.mT == covariances + diag(floors)``.
    floor_fractions : ndarray of shape (..., n)
        The fraction of that sum in each direction that is due to the floor. Above 1/2, the covariance is below it.
    """
    # An absolute minimum is needed too: a floor that shrank with a component's variances would reward degeneracy.
    floors = np.maximum(compute_invertible_floors(covariances, floors), _MIN_RELATIVE_VARIANCE)
    variances = covariances.diagonal(axis1=-2, axis2=-1)
    scales = np.sqrt(np.abs(variances) + floors)[..., None]
    scaled_sum = covariances / scales / scales.mT + np.eye(floors.shape[-1]) * (floors[..., None] / scales**2)
    eigenvalues, eigenvectors = np.linalg.eigh(scaled_sum)
    sds = np.sqrt(np.maximum(eigenvalues, 1e-3 * _MIN_RELATIVE_VARIANCE))[..., None, :]
    whitened_floors = np.sqrt(floors)[..., None] / scales * eigenvectors / sds
    floor_fractions, rotation = np.linalg.eigh(whitened_floors.mT @ whitened_floors)
    return (scales * eigenvectors * sds) @ rotation, np.minimum(floor_fractions, 1.0)
