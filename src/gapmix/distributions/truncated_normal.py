"""Probabilities and samples of truncated normal distributions. Arguments broadcast, and upper tails are accurate."""

import numpy as np
lazy from scipy.special import ndtr, ndtri, owens_t

from gapmix.utils.typing import FloatArray

_MAX_ABS_Z = 40.0  # the normal tail probability underflows beyond this
_N_GIBBS_SWEEPS = 5


def compute_interval_probability(low: FloatArray, high: FloatArray) -> FloatArray:
    """Return the standard normal probability of each interval from `low` to `high`."""
    sign = np.where(low > 0, -1.0, 1.0)
    return np.abs(ndtr(sign * high) - ndtr(sign * low))


def compute_bin_probabilities(edges: FloatArray) -> FloatArray:
    """Return the standard normal probability between consecutive `edges` along the last axis."""
    tails = ndtr(-np.abs(edges))
    low_tails = tails[..., :-1]
    high_tails = tails[..., 1:]
    contains_zero = (edges[..., :-1] < 0) & (edges[..., 1:] > 0)
    return np.where(contains_zero, 1 - low_tails - high_tails, np.abs(high_tails - low_tails))


def compute_normal_pdf(z: FloatArray) -> FloatArray:
    """Return the standard normal density at `z`."""
    return np.exp(-0.5 * z * z) / np.sqrt(2 * np.pi)


def sample_truncated_normal(low: FloatArray, high: FloatArray, rng: np.random.Generator) -> FloatArray:
    """Sample one standard normal variate truncated to each interval from `low` to `high`."""
    sign = np.where(low > 0, -1.0, 1.0)
    low_cdf = ndtr(sign * low)
    high_cdf = ndtr(sign * high)
    uniforms = np.clip(low_cdf + rng.random(low_cdf.shape) * (high_cdf - low_cdf), 1e-308, 1 - 1e-16)
    return np.clip(sign * ndtri(uniforms), low, high)


def _compute_bivariate_cdf(h: FloatArray, k: FloatArray, correlation: FloatArray) -> FloatArray:
    """Return the standard bivariate normal CDF at (`h`, `k`), using Owen's T function."""
    h, k = (np.where(np.abs(z) < 1e-20, 1e-20, np.clip(z, -_MAX_ABS_Z, _MAX_ABS_Z)) for z in (h, k))
    conditional_std = np.sqrt(np.maximum(1 - correlation**2, 1e-30))
    owen_terms = owens_t(h, (k / h - correlation) / conditional_std)
    owen_terms = owen_terms + owens_t(k, (h / k - correlation) / conditional_std)
    return 0.5 * (ndtr(h) + ndtr(k)) - owen_terms - np.where(h * k < 0, 0.5, 0.0)


def compute_rectangle_probability(low: FloatArray, high: FloatArray, correlation: FloatArray) -> FloatArray:
    """Return the standard bivariate normal probability of rectangles, whose bounds have shape (2, n_rectangles)."""
    is_reflected = low > -high  # reflection moves an infinite bound to -inf, where the CDF is 0
    low, high = np.where(is_reflected, [-high, -low], [low, high])
    correlation = np.where(is_reflected[0] ^ is_reflected[1], -correlation, correlation)
    total = np.zeros(low.shape[1])
    for h, k, sign in ((high[0], high[1], 1), (low[0], high[1], -1), (high[0], low[1], -1), (low[0], low[1], 1)):
        if min(h.max(), k.max()) > -np.inf:
            total += sign * _compute_bivariate_cdf(h, k, correlation)
    return np.clip(total, 0.0, compute_interval_probability(low, high).min(axis=0))


def sample_ghk(
    means: FloatArray, factors: FloatArray, low: FloatArray, high: FloatArray, rng: np.random.Generator
) -> tuple[FloatArray, FloatArray]:
    """Sample multivariate normals inside a box with the GHK sampler, and return the points and importance weights.

    `means` has shape (n_points, n_dimensions), and `factors` holds each point's Cholesky factor. The mean weight
    estimates the probability of the box.
    """
    noise = np.zeros(means.shape)
    weights = np.ones(len(means))
    for j in range(means.shape[1]):
        conditional_mean = means[:, j] + np.einsum("ni,ni->n", factors[:, j, :j], noise[:, :j])
        z_low = (low[j] - conditional_mean) / factors[:, j, j]
        z_high = (high[j] - conditional_mean) / factors[:, j, j]
        noise[:, j] = sample_truncated_normal(z_low, z_high, rng)
        weights *= compute_interval_probability(z_low, z_high)
    return means + np.einsum("nji,ni->nj", factors, noise), weights


def run_gibbs_sweeps(
    points: FloatArray,
    means: FloatArray,
    precisions: FloatArray,
    low: FloatArray,
    high: FloatArray,
    rng: np.random.Generator,
) -> FloatArray:
    """Move `points` by Gibbs sweeps inside the box, which separates the duplicates that resampling has created."""
    residuals = points - means
    for _ in range(_N_GIBBS_SWEEPS):
        for j in range(means.shape[1]):
            std = 1 / np.sqrt(precisions[:, j, j])
            conditional_mean = residuals[:, j] - np.einsum("ni,ni->n", precisions[:, j], residuals) * std**2
            z_low = (low[j] - means[:, j] - conditional_mean) / std
            z_high = (high[j] - means[:, j] - conditional_mean) / std
            residuals[:, j] = conditional_mean + std * sample_truncated_normal(z_low, z_high, rng)
    return means + residuals
