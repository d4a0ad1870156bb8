"""Kernels for conditionally independent Gaussian columns.

`values` has shape (n_columns, n_rows). In the E-step kernels, every other array has one row for each flat component.
"""

import math

from gapmix.jit.decorators import noalloc_kernel
from gapmix.jit.simd import WIDTH, broadcast_scalar, load_vector, store_vector, sum_lanes, where_observed
from gapmix.utils.typing import FloatArray, IntArray

# A tile of `values` stays in cache while every component reads it.
_DENSITY_TILE_ROWS = 192
_DENSITY_TILE_COLUMNS = 16
_SUM_TILE_ROWS = 1024


@noalloc_kernel
def add_log_density(
    values: FloatArray,
    first_row: int,
    has_missing: bool,
    means: FloatArray,
    inverse_scales: FloatArray,
    log_sds: FloatArray,
    buffer: FloatArray,
) -> None:
    """Subtract ``((value - mean) * inverse_scale)**2 + log_sd`` from `buffer` for each observed cell."""
    n_rows, n_columns = buffer.shape[1], len(values)
    for tile_start in range(0, n_rows, _DENSITY_TILE_ROWS):
        tile_end = tile_start + _DENSITY_TILE_ROWS if tile_start + _DENSITY_TILE_ROWS < n_rows else n_rows
        for first_column in range(0, n_columns, _DENSITY_TILE_COLUMNS):
            end_column = first_column + _DENSITY_TILE_COLUMNS
            end_column = end_column if end_column < n_columns else n_columns
            for component in range(len(means)):
                log_sd_sum = 0.0
                if not has_missing:
                    for column in range(first_column, end_column):
                        log_sd_sum += log_sds[component, column]
                for row0 in range(tile_start, tile_end, 2 * WIDTH):
                    row1 = row0 + WIDTH if row0 + WIDTH < tile_end else row0  # An unpaired vector is computed twice.
                    sum0 = load_vector(buffer, (component, row0)) - log_sd_sum
                    sum1 = load_vector(buffer, (component, row1)) - log_sd_sum
                    for column in range(first_column, end_column):
                        mean, inverse_scale = means[component, column], inverse_scales[component, column]
                        z0 = (load_vector(values, (column, first_row + row0)) - mean) * inverse_scale
                        z1 = (load_vector(values, (column, first_row + row1)) - mean) * inverse_scale
                        if has_missing:
                            sum0 -= where_observed(z0, z0 * z0 + log_sds[component, column])
                            sum1 -= where_observed(z1, z1 * z1 + log_sds[component, column])
                        else:
                            sum0 -= z0 * z0
                            sum1 -= z1 * z1
                    store_vector(buffer, (component, row0), sum0)
                    store_vector(buffer, (component, row1), sum1)


@noalloc_kernel
def sum_deviations(
    values: FloatArray,
    first_row: int,
    has_missing: bool,
    means: FloatArray,
    responsibilities: FloatArray,
    sums: FloatArray,
) -> None:
    """Add the weighted powers 0, 1 and 2 of ``value - mean`` to `sums` (3, n_flat_components, n_columns)."""
    n_rows = responsibilities.shape[1]
    for tile_start in range(0, n_rows, _SUM_TILE_ROWS):
        tile_end = tile_start + _SUM_TILE_ROWS if tile_start + _SUM_TILE_ROWS < n_rows else n_rows
        for component in range(len(means)):
            tile_weight = broadcast_scalar(0.0)
            for row in range(tile_start, tile_end, WIDTH):
                tile_weight += load_vector(responsibilities, (component, row))
            for column in range(len(values)):
                mean = means[component, column]
                weight_sum = deviation_sum = square_sum = broadcast_scalar(0.0)
                if has_missing:
                    for row in range(tile_start, tile_end, WIDTH):
                        deviation = load_vector(values, (column, first_row + row)) - mean
                        weight = where_observed(deviation, load_vector(responsibilities, (component, row)))
                        deviation = where_observed(deviation, deviation)
                        weight_sum += weight
                        deviation_sum += weight * deviation
                        square_sum += weight * deviation * deviation
                else:
                    weight_sum = tile_weight
                    for row in range(tile_start, tile_end, WIDTH):
                        deviation = load_vector(values, (column, first_row + row)) - mean
                        weighted_deviation = load_vector(responsibilities, (component, row)) * deviation
                        deviation_sum += weighted_deviation
                        square_sum += weighted_deviation * deviation
                sums[0, component, column] += sum_lanes(weight_sum)
                sums[1, component, column] += sum_lanes(deviation_sum)
                sums[2, component, column] += sum_lanes(square_sum)


@noalloc_kernel
def write_density_terms(
    variances: FloatArray,
    prior_sums: FloatArray,
    inverse_scales: FloatArray,
    log_sds: FloatArray,
    log_priors: FloatArray,
) -> None:
    """Write ``sqrt(0.5 / variance)`` to `inverse_scales`, the log standard deviations, and each start's log prior.

    `prior_sums` is as in `update_parameters`.
    """
    for start in range(len(variances)):
        log_prior = 0.0
        for k in range(variances.shape[1]):
            for j in range(variances.shape[2]):
                half_precision, log_sd = 0.5 / variances[start, k, j], 0.5 * math.log(variances[start, k, j])
                inverse_scales[start, k, j], log_sds[start, k, j] = math.sqrt(half_precision), log_sd
                log_prior -= prior_sums[0, k, j] * log_sd + prior_sums[1, k, j] * half_precision
        log_priors[start] = log_prior


@noalloc_kernel
def update_parameters(
    observed_weights: FloatArray,
    deviation_sums: FloatArray,
    square_sums: FloatArray,
    prior_sums: FloatArray,
    variance_groups: IntArray,
    shared_scales: FloatArray,
    group_sums: FloatArray,
    means: FloatArray,
    variances: FloatArray,
) -> None:
    """Update `means` and `variances` in place. Entries with zero weight keep their values.

    The statistics and the parameters have shape (n_starts, n_components, n_columns). `prior_sums` (2, n_components,
    n_columns) holds the prior's pseudo-rows and their scatter. Variances with the same index in `variance_groups`
    (n_components, n_columns) are equal after multiplication by `shared_scales`; a column with scale 0 gets variance 0.
    `group_sums` is scratch space.
    """
    n_starts, n_components, n_columns = observed_weights.shape
    for start in range(n_starts):
        for group in range(len(group_sums)):
            group_sums[group, 0] = group_sums[group, 1] = 0.0
        for k in range(n_components):
            for j in range(n_columns):
                weight = observed_weights[start, k, j]
                shift = deviation_sums[start, k, j] / weight if weight > 1e-200 else 0.0
                means[start, k, j] += shift
                if shared_scales[j] > 0:
                    scatter = square_sums[start, k, j] - shift * deviation_sums[start, k, j] + prior_sums[1, k, j]
                    group_sums[variance_groups[k, j], 0] += weight + prior_sums[0, k, j]
                    group_sums[variance_groups[k, j], 1] += scatter * shared_scales[j]
        for k in range(n_components):
            for j in range(n_columns):
                if shared_scales[j] == 0:
                    variances[start, k, j] = 0.0
                elif group_sums[variance_groups[k, j], 0] > 1e-200:
                    variances[start, k, j] = (
                        group_sums[variance_groups[k, j], 1] / group_sums[variance_groups[k, j], 0] / shared_scales[j]
                    )
