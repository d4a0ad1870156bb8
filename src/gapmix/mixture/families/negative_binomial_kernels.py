"""Kernels for negative binomial columns.

Counts below `N_EXACT_COUNTS` have their own table entries and histogram bins. A larger count is distributed over the
fixed Chebyshev nodes of its segment of the log scale, with Lagrange interpolation weights. The sum of a smooth
function over the nodes then equals its sum over the counts to ten digits, so the histogram is an additive sufficient
statistic.
"""

import math

import numpy as np

from gapmix.jit.decorators import kernel, subkernel
from gapmix.jit.simd import WIDTH, load_strided, load_vector, log, store_strided, store_vector, where_less
from gapmix.utils.typing import FloatArray

N_EXACT_COUNTS = 32
MIN_SIZE = 1e-8
_N_SEGMENTS = 24  # Each spans a factor of 4. Together they cover all integers that float64 represents exactly.
_NODES_PER_SEGMENT = 10
_CHEBYSHEV_NODES = (1 - np.cos(np.pi * (np.arange(_NODES_PER_SEGMENT) + 0.5) / _NODES_PER_SEGMENT)) / 2
_BARYCENTRIC_WEIGHTS = 1 / (_CHEBYSHEV_NODES[:, None] - _CHEBYSHEV_NODES + np.eye(_NODES_PER_SEGMENT)).prod(axis=1)
NODES = np.append(
    np.arange(N_EXACT_COUNTS), N_EXACT_COUNTS * 4.0 ** (np.arange(_N_SEGMENTS)[:, None] + _CHEBYSHEV_NODES)
)
_MAX_ROOT_ITERATIONS = 100
_ROOT_TOLERANCE = 1e-11


@subkernel
def _compute_stirling_remainder(z: float) -> float:
    """Return log Γ(z) minus Stirling's approximation, for a scalar or a SIMD vector ``z >= N_EXACT_COUNTS``."""
    inverse_square = 1.0 / (z * z)
    return (1 / 12 - inverse_square * (1 / 360 - inverse_square * (1 / 1260 - inverse_square * (1 / 1680)))) / z


@kernel
def add_log_density(counts: FloatArray, first_row: int, log_tables: FloatArray, buffer: FloatArray) -> None:
    """Add ``log(count! * probability)`` to `buffer` for each observed cell.

    `log_tables` (n_columns, N_EXACT_COUNTS + 3, n_padded_components) holds that value for the counts 0 to
    `N_EXACT_COUNTS`, then ``base = size + N_EXACT_COUNTS``, and then ``log(base * mean / (mean + size))``.
    """
    for component in range(0, log_tables.shape[2], WIDTH):
        for row in range(buffer.shape[1]):
            score = load_strided(buffer, (component, row))
            for column in range(len(counts)):
                count = counts[column, first_row + row]
                if count <= N_EXACT_COUNTS:
                    score += load_vector(log_tables, (column, int(count), component))
                elif count > N_EXACT_COUNTS:  # False for NaN.
                    # Stirling's series stays accurate near the Poisson limit, where lgamma differences would cancel.
                    excess = count - N_EXACT_COUNTS
                    base = load_vector(log_tables, (column, N_EXACT_COUNTS + 1, component))
                    t = excess / base
                    log1p_series = t * (1.0 - t * (0.5 - t * (1 / 3 - t * (0.25 - t * 0.2))))
                    score += (base + (excess - 0.5)) * where_less(t, 1e-3, log1p_series, log(1.0 + t)) - excess
                    score += (
                        load_vector(log_tables, (column, N_EXACT_COUNTS, component))
                        + load_vector(log_tables, (column, N_EXACT_COUNTS + 2, component)) * excess
                    )
                    score += _compute_stirling_remainder(base + excess) - _compute_stirling_remainder(base)
            store_strided(buffer, (component, row), score)


@kernel
def accumulate_histograms(
    counts: FloatArray, first_row: int, responsibilities: FloatArray, histograms: FloatArray
) -> None:
    """Add each observed cell's responsibilities to `histograms` (n_columns, n_nodes, n_padded_components)."""
    prefix_products = np.empty(_NODES_PER_SEGMENT)
    for component in range(0, histograms.shape[2], WIDTH):
        for row in range(responsibilities.shape[1]):
            weight = load_strided(responsibilities, (component, row))
            for column in range(len(counts)):
                count = counts[column, first_row + row]
                if count < N_EXACT_COUNTS:
                    index = (column, int(count), component)
                    store_vector(histograms, index, load_vector(histograms, index) + weight)
                elif count >= N_EXACT_COUNTS:  # False for NaN.
                    coordinate = min(0.5 * math.log2(count / N_EXACT_COUNTS), _N_SEGMENTS - 1e-9)
                    segment = int(coordinate)
                    product = 1.0
                    for node in range(_NODES_PER_SEGMENT):
                        prefix_products[node] = product * _BARYCENTRIC_WEIGHTS[node]
                        product *= coordinate - segment - _CHEBYSHEV_NODES[node]
                    product = 1.0
                    for node in range(_NODES_PER_SEGMENT - 1, -1, -1):
                        index = (column, N_EXACT_COUNTS + segment * _NODES_PER_SEGMENT + node, component)
                        updated = load_vector(histograms, index) + weight * (prefix_products[node] * product)
                        store_vector(histograms, index, updated)
                        product *= coordinate - segment - _CHEBYSHEV_NODES[node]


@subkernel
def _compute_log1p_remainder(t: float) -> float:
    """Return ``t - log(1 + t)`` without cancellation."""
    return t * t * (0.5 - t * (1 / 3 - t * (0.25 - t * (0.2 - t / 6)))) if t < 1e-3 else t - math.log1p(t)


@subkernel
def _compute_digamma_remainder(z: float) -> float:
    """Return ``log(z) - digamma(z)`` for ``z >= N_EXACT_COUNTS``."""
    inverse_square = 1.0 / (z * z)
    return 0.5 / z + inverse_square * (
        1 / 12 - inverse_square * (1 / 120 - inverse_square * (1 / 252 - inverse_square / 240))
    )


@subkernel
def _compute_size_score(
    histogram: FloatArray, n_rows: float, count_sum: float, mean: float, size: float, prior_rows: float
) -> float:
    """Return the derivative of the log posterior with respect to log(size).

    It is summed from terms that each vanish at the Poisson limit, to avoid cancellation.
    """
    score = n_rows * size * _compute_log1p_remainder(mean / size) + mean * (count_sum - n_rows * mean) / (size + mean)
    base = size + N_EXACT_COUNTS
    tail_weight = 0.0
    for node in range(N_EXACT_COUNTS, len(histogram)):
        if histogram[node]:
            t = (NODES[node] - N_EXACT_COUNTS) / base
            remainders = (
                _compute_log1p_remainder(t)
                + _compute_digamma_remainder(size + NODES[node])
                - _compute_digamma_remainder(base)
            )
            score -= histogram[node] * (N_EXACT_COUNTS * t + size * remainders)
            tail_weight += histogram[node]
    for count in range(N_EXACT_COUNTS - 1, 0, -1):
        score -= tail_weight * count / (size + count)
        tail_weight += histogram[count]
    return score + prior_rows * (1 - size) / (1 + size)


@kernel
def write_size_scores(
    histograms: FloatArray, means: FloatArray, sizes: FloatArray, prior_rows: float, scores: FloatArray
) -> None:
    """Write the derivative with respect to log(size) to `scores`, for each row of `histograms` (n, n_nodes)."""
    for i, histogram in enumerate(histograms):
        n_rows, count_sum = histogram.sum(), (histogram * NODES).sum()
        scores[i] = _compute_size_score(histogram, n_rows, count_sum, means[i], sizes[i], prior_rows)


@subkernel
def _solve_mean(n_rows: float, count_sum: float, size: float, prior_mean: float, prior_rows: float) -> float:
    """Return the mean that maximizes the log posterior for a given `size`: the positive root of a quadratic."""
    if not prior_rows:
        return count_sum / n_rows
    a = n_rows * size + prior_rows
    b = size * (count_sum - n_rows * prior_mean) + prior_rows * (prior_mean - size)
    c = size * prior_mean * (count_sum + prior_rows)
    sqrt_discriminant = math.sqrt(b * b + 4 * a * c)
    return (b + sqrt_discriminant) / (2 * a) if b > 0 else 2 * c / (sqrt_discriminant - b)


@kernel
def update_parameters(
    histograms: FloatArray,
    prior_means: FloatArray,
    max_sizes: FloatArray,
    prior_rows: float,
    means: FloatArray,
    sizes: FloatArray,
) -> None:
    """Write the posterior mode for each row of `histograms` to `means` and `sizes`, starting from the given `sizes`.

    The mean is profiled out. Steps in log(size) double until they bracket a root of the score, which the Illinois
    method then locates.
    """
    for i, histogram in enumerate(histograms):
        n_rows = histogram.sum()
        count_sum = (histogram * NODES).sum()
        if count_sum < 1e-100 and not prior_rows:  # With no positive count, the size is not identified.
            means[i] = 0.0 if n_rows > 1e-100 else prior_means[i]
            sizes[i] = max_sizes[i]
            continue
        log_size = bracket_end = math.log(sizes[i])
        score = bracket_score = 0.0
        step = 0.05
        for _ in range(_MAX_ROOT_ITERATIONS):
            sizes[i] = min(max(math.exp(log_size), MIN_SIZE), max_sizes[i])
            means[i] = _solve_mean(n_rows, count_sum, sizes[i], prior_means[i], prior_rows)
            new_score = _compute_size_score(histogram, n_rows, count_sum, means[i], sizes[i], prior_rows)
            new_score *= 1 + sizes[i]
            if new_score * score < 0:
                bracket_end = log_size - step
                bracket_score = score
            else:
                bracket_score *= 0.5
            score = new_score
            if bracket_score:
                step = (bracket_end - log_size) * score / (score - bracket_score)
            else:
                step = math.copysign(2 * step, score)
            if not score or abs(step) < _ROOT_TOLERANCE or sizes[i] == (max_sizes[i] if score > 0 else MIN_SIZE):
                break
            log_size += step
