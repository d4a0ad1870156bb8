"""Kernels for Poisson columns.

`counts` has shape (n_columns, n_rows). Every other array has one row for each flat component.
"""

import math

from gapmix.jit.decorators import kernel
from gapmix.jit.simd import WIDTH, broadcast_scalar, load_vector, store_vector, sum_lanes, where_observed
from gapmix.utils.typing import FloatArray


@kernel
def add_log_density(counts: FloatArray, first_row: int, rates: FloatArray, buffer: FloatArray) -> None:
    """Add ``count * log(rate) - rate`` to `buffer` for each observed cell."""
    for component in range(len(rates)):
        for column in range(len(counts)):
            rate = rates[component, column]
            log_rate = math.log(rate)
            for row in range(0, buffer.shape[1], WIDTH):
                count = load_vector(counts, (column, first_row + row))
                term = where_observed(count, count * log_rate - rate)
                store_vector(buffer, (component, row), load_vector(buffer, (component, row)) + term)


@kernel
def sum_counts(
    counts: FloatArray, first_row: int, responsibilities: FloatArray, observed_weights: FloatArray, sums: FloatArray
) -> None:
    """Write the total weight of the observed cells to `observed_weights`, and their weighted sum to `sums`."""
    for component in range(len(observed_weights)):
        for column in range(len(counts)):
            weight_sum = count_sum = broadcast_scalar(0.0)
            for row in range(0, responsibilities.shape[1], WIDTH):
                count = load_vector(counts, (column, first_row + row))
                weight = load_vector(responsibilities, (component, row))
                weight_sum += where_observed(count, weight)
                count_sum += where_observed(count, weight * count)
            observed_weights[component, column], sums[component, column] = sum_lanes(weight_sum), sum_lanes(count_sum)
