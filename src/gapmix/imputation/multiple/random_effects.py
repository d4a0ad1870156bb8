"""Random-effects estimates for columns with many levels, such as sites or schools.

As a predictor, such a column contributes a random intercept for each level. As a target, it is predicted by linear
discriminant analysis with shrunken class means. Both take time proportional to the rows, whatever the number of levels.
"""

import numpy as np

from gapmix.imputation.multiple.thresholds import THRESHOLDS
from gapmix.linear.ridge import solve_ridge
from gapmix.utils.arrays import sum_rows_by_group
from gapmix.utils.typing import FloatArray, IntArray

_VARIANCE_GRID = np.geomspace(3e-4, 1e4, 150)
_BINS_PER_LOG_SIZE = 20


def _sample_variance_grid(rng: np.random.Generator) -> tuple[FloatArray, FloatArray]:
    """Return a randomly offset grid of variances, and their log-prior under a half-Cauchy standard deviation."""
    grid = _VARIANCE_GRID * (_VARIANCE_GRID[1] / _VARIANCE_GRID[0]) ** rng.random()
    return grid, 0.5 * np.log(grid) - np.log1p(grid)


def _bin_groups_by_size(sizes: FloatArray, squared_sums: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Bin groups of similar size. Return each bin's mean size, number of groups, and total of `squared_sums`."""
    bins = np.rint(_BINS_PER_LOG_SIZE * np.log(sizes.clip(1e-3, None) * 1e3)).astype(np.intp)
    counts = np.bincount(bins)
    is_used = counts > 0
    mean_sizes = np.bincount(bins, sizes)[is_used] / counts[is_used]
    return mean_sizes, counts[is_used].astype(np.float64), np.bincount(bins, squared_sums)[is_used].astype(np.float64)


def _sample_index(log_weights: FloatArray, rng: np.random.Generator) -> int:
    """Sample an index with probability proportional to ``exp(log_weights)``, by the Gumbel-max method."""
    return int((log_weights + rng.gumbel(size=len(log_weights))).argmax())


def sample_linear_intercepts(
    group_codes: IntArray, residuals: FloatArray, weights: FloatArray, n_groups: int, rng: np.random.Generator
) -> tuple[FloatArray, float, float]:
    """Sample each group's intercept, the within-group variance, and the ratio of between- to within-group variance."""
    sizes = np.bincount(group_codes, weights, n_groups)
    sums = np.bincount(group_codes, weights * residuals, n_groups)
    bin_sizes, bin_counts, bin_squares = _bin_groups_by_size(sizes, sums**2)
    ratios, log_prior = _sample_variance_grid(rng)
    shrinkage = 1 + ratios[:, None] * bin_sizes
    sums_of_squares = np.maximum(weights @ residuals**2 - ratios * (bin_squares / shrinkage).sum(axis=1), 1e-12)
    n_rows = np.count_nonzero(weights)
    index = _sample_index(log_prior - (np.log(shrinkage) @ bin_counts + n_rows * np.log(sums_of_squares)) / 2, rng)
    variance = sums_of_squares[index] / rng.chisquare(n_rows)
    precision = sizes + 1 / ratios[index]
    return sums / precision + np.sqrt(variance / precision) * rng.standard_normal(n_groups), variance, ratios[index]


def sample_logit_intercepts(
    group_codes: IntArray, gradients: FloatArray, hessians: FloatArray, modes: FloatArray, rng: np.random.Generator
) -> tuple[FloatArray, FloatArray]:
    """Return the posterior modes of the groups' intercepts after one Newton step, and a normal draw around them.

    `gradients` and `hessians` are the first and negative second derivatives of each row's log-likelihood at `modes`.
    """
    sizes = np.bincount(group_codes, hessians, len(modes))
    sums = np.bincount(group_codes, gradients, len(modes)) + sizes * modes
    bin_sizes, bin_counts, bin_squares = _bin_groups_by_size(sizes, sums**2)
    variances, log_prior = _sample_variance_grid(rng)
    shrinkage = 1 + variances[:, None] * bin_sizes
    log_posterior = log_prior + (variances * (bin_squares / shrinkage).sum(axis=1) - np.log(shrinkage) @ bin_counts) / 2
    index = _sample_index(log_posterior[variances < THRESHOLDS.max_intercept_variance], rng)
    precision = sizes + 1 / variances[index]
    modes = modes + (sums / precision - modes).clip(-THRESHOLDS.max_intercept_step, THRESHOLDS.max_intercept_step)
    return modes, modes + rng.standard_normal(len(modes)) / np.sqrt(precision)


def _sum_pair_products(group_codes: IntArray, values: FloatArray, n_groups: int) -> FloatArray:
    """Sum the products of `values` (n_rows, n) over all ordered pairs of distinct rows in the same group."""
    return (sum_rows_by_group(group_codes, values, n_groups) ** 2).sum(axis=0) - (values**2).sum(axis=0)


def _compute_shrunken_means(
    group_codes: IntArray, values: FloatArray, weights: FloatArray, n_groups: int
) -> FloatArray:
    """Return the group means of centered `values` (n_rows, n), each multiplied by its empirical Bayes reliability."""
    weighted = values * weights[:, None]
    sizes = np.bincount(group_codes, weights, n_groups)[:, None]
    total_variance = (weighted * values).sum(axis=0) / weights.sum()
    n_pairs = max(float(_sum_pair_products(group_codes, weights[:, None], n_groups)[0]), 1e-9)
    between_variance = np.clip(_sum_pair_products(group_codes, weighted, n_groups) / n_pairs, 0.0, total_variance)
    means = sum_rows_by_group(group_codes, weighted, n_groups) / np.maximum(sizes, 1e-300)
    residual_df = max(len(group_codes) - int(np.count_nonzero(sizes)), 1)
    within_variance = weights @ (values - means[group_codes]) ** 2 / weights.sum() * len(group_codes) / residual_df
    reliability = sizes * between_variance / (sizes * between_variance + within_variance + 1e-300)
    return means * reliability


def fit_discriminant(
    inputs: FloatArray, labels: IntArray, weights: FloatArray, n_classes: int
) -> tuple[FloatArray, FloatArray]:
    """Fit a linear discriminant to `inputs` (n_rows, n_inputs). Return its coefficients and intercepts."""
    center = weights @ inputs / weights.sum()
    means = _compute_shrunken_means(labels, inputs - center, weights, n_classes)
    residuals = inputs - center - means[labels]
    covariance = residuals.T * weights @ residuals / weights.sum()
    coefficients = solve_ridge(covariance, means.T, 0.01 * covariance.diagonal() + 1e-6)
    class_weights = np.bincount(labels, weights, n_classes)
    return coefficients, np.log(class_weights + 1e-300) - np.einsum("ct,tc->c", center + means / 2, coefficients)
