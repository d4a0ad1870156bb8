"""Formulas and samplers that the distributions share with the mixture families and the classifiers."""

import numpy as np
lazy from scipy.special import gammaln, stdtr, stdtrit

from gapmix.distributions import sampling_kernels
from gapmix.jit.alignment import pad_to_vector_width
from gapmix.parallel.threads import make_slices
from gapmix.utils.typing import FloatArray, IntArray

_MIN_DENOMINATOR = 1e-200
_MIN_HESSIAN_DIAGONAL = 1e-250
_EIGENVALUE_ROUNDOFF = 2e-15  # per dimension, for a matrix with a unit diagonal


def divide_with_fallback(numerator: FloatArray, denominator: FloatArray, fallback: FloatArray | float) -> FloatArray:
    """Return ``numerator / denominator``, and `fallback` where the non-negative `denominator` is numerically 0."""
    is_positive = denominator > _MIN_DENOMINATOR
    if is_positive.all():
        return numerator / denominator
    return np.where(is_positive, numerator / np.where(is_positive, denominator, 1.0), fallback)


def sample_indices_by_row(probabilities: FloatArray, rows: IntArray, rng: np.random.Generator) -> IntArray:
    """Sample one index from the distribution ``probabilities[row]`` for each entry of `rows`."""
    indices = np.empty(len(rows), dtype=np.int64)
    cumulative = np.ascontiguousarray(probabilities).cumsum(axis=1)
    sampling_kernels.invert_cdf(cumulative, np.ascontiguousarray(rows, dtype=np.int64), rng.random(len(rows)), indices)
    return indices


def sample_indices(weights: FloatArray, size: int, rng: np.random.Generator) -> IntArray:
    """Sample `size` indices with replacement, with probabilities proportional to `weights`."""
    return sample_indices_by_row(weights[None], np.zeros(size, dtype=np.intp), rng)


def sample_standard_normal(n_rows: int, n_columns: int, rng: np.random.Generator) -> FloatArray:
    """Sample a matrix of standard normal variates, about twice as fast as `Generator.standard_normal`."""
    size = n_rows * n_columns
    values = rng.random(2 * pad_to_vector_width((size + 1) // 2))
    sampling_kernels.transform_to_normal(values)
    return values[:size].reshape(n_rows, n_columns)


def compute_posterior_mode(
    counts: FloatArray,
    pseudo_counts: FloatArray | float,
    sizes: IntArray | None = None,
    fallback: FloatArray | float = 0.0,
) -> FloatArray:
    """Return the Dirichlet posterior mode, ``counts + pseudo_counts`` normalized along the last axis.

    `pseudo_counts` is the prior concentration minus 1. `sizes` splits the last axis into several distributions. A
    distribution whose total is 0 gets `fallback`.
    """
    smoothed = counts + pseudo_counts
    if sizes is None:
        return divide_with_fallback(smoothed, smoothed.sum(axis=-1, keepdims=True), fallback)
    totals = np.add.reduceat(smoothed, sizes.cumsum() - sizes, axis=-1)
    return divide_with_fallback(smoothed, totals.repeat(sizes, axis=-1), fallback)


def log_factorial(counts: FloatArray) -> FloatArray:
    """Return log(n!) for each of `counts`, which may be fractional."""
    return gammaln(counts + 1.0)


def compute_wald_columns(
    estimates: FloatArray, errors: FloatArray, level: float, as_odds: bool = False, df: FloatArray | float = np.inf
) -> dict[str, FloatArray]:
    """Return result columns with Wald tests against 0 and confidence intervals. `as_odds` reports odds ratios."""
    half_width = stdtrit(df, (1 + level) / 2) * errors
    with np.errstate(over="ignore", divide="ignore", invalid="ignore"):
        columns = {"std_error": errors, "z": estimates / errors, "p_value": 2 * stdtr(df, -np.abs(estimates / errors))}
        if not as_odds:
            return columns | {"low": estimates - half_width, "high": estimates + half_width}
        odds_ratios = np.exp([estimates, estimates - half_width, estimates + half_width])
    return columns | dict(zip(("odds_ratio", "odds_ratio_low", "odds_ratio_high"), odds_ratios, strict=True))


def compute_softmax_hessian(probabilities: FloatArray, inputs: FloatArray, weights: FloatArray) -> FloatArray:
    """Return the Hessian of the weighted softmax loss, with the coefficients ordered by class and then by input.

    `probabilities` has shape (n_classes, n_rows) and covers only the classes that have coefficients. `inputs` has shape
    (n_inputs, n_rows).
    """
    n_coefficients = len(probabilities) * len(inputs)
    hessian = np.zeros((n_coefficients, n_coefficients))
    if len(probabilities) > 1:
        stacked = ((probabilities * np.sqrt(weights))[:, None] * inputs).reshape(n_coefficients, -1)
        hessian -= stacked @ stacked.T
    for class_probabilities, block in zip(probabilities, make_slices(n_coefficients, len(inputs)), strict=True):
        scaled_inputs = inputs * np.sqrt(weights * class_probabilities * (1 - class_probabilities))
        hessian[block, block] = scaled_inputs @ scaled_inputs.T
    return hessian


def factorize_inverse_hessian(hessian: FloatArray, min_eigenvalue: float = 0.0) -> tuple[FloatArray, FloatArray]:
    """Return a matrix `root` such that ``root @ root.T`` is a generalized inverse of `hessian`, and its null space.

    Eigenvalues are compared with `min_eigenvalue` after scaling `hessian` to a unit diagonal.
    """
    diagonal = hessian.diagonal()
    scales = np.sqrt(np.where(diagonal > _MIN_HESSIAN_DIAGONAL, diagonal, 1.0))[:, None]
    eigenvalues, eigenvectors = np.linalg.eigh(hessian / scales / scales.T)
    is_null = eigenvalues < max(min_eigenvalue, _EIGENVALUE_ROUNDOFF * len(eigenvalues))
    return eigenvectors[:, ~is_null] / np.sqrt(eigenvalues[~is_null]) / scales, eigenvectors[:, is_null] / scales
