"""Kernels for a multinomial block, stored as the three arrays of a CSR matrix.

`row_offsets` begins at the chunk's first row. Parameter tables have shape (n_words, n_padded_components). A NaN count
is missing: the row's other counts then follow the multinomial distribution over the remaining words, which
marginalizes the missing count exactly.
"""

from gapmix.jit.decorators import kernel
from gapmix.jit.simd import (
    WIDTH,
    broadcast_scalar,
    exp,
    load_strided,
    load_vector,
    log,
    maximum,
    store_strided,
    store_vector,
)
from gapmix.utils.typing import FloatArray, IntArray

MIN_OBSERVED_MASS = 1e-15  # Lower bound on the total probability of a row's observed words.


@kernel
def add_log_density(
    row_offsets: IntArray, words: IntArray, counts: FloatArray, log_probabilities: FloatArray, buffer: FloatArray
) -> None:
    """Add each row's sum of ``count * log_probability`` to `buffer`."""
    for row in range(buffer.shape[1]):
        for component in range(0, len(buffer), WIDTH):
            score = load_strided(buffer, (component, row))
            observed_mass, row_total, has_missing = broadcast_scalar(1.0), 0.0, False
            for cell in range(row_offsets[row], row_offsets[row + 1]):
                count, log_probability = counts[cell], load_vector(log_probabilities, (words[cell], component))
                if count == count:
                    score += log_probability * count
                    row_total += count
                else:
                    observed_mass, has_missing = observed_mass - exp(log_probability), True
            if has_missing:
                score -= log(maximum(observed_mass, MIN_OBSERVED_MASS)) * row_total
            store_strided(buffer, (component, row), score)


@kernel
def sum_counts(
    row_offsets: IntArray,
    words: IntArray,
    counts: FloatArray,
    log_probabilities: FloatArray,
    responsibilities: FloatArray,
    sums: FloatArray,
) -> None:
    """Add the weighted counts to `sums`, with each missing count replaced by its expectation."""
    for row in range(responsibilities.shape[1]):
        for component in range(0, len(responsibilities), WIDTH):
            weight = load_strided(responsibilities, (component, row))
            observed_mass, row_total, has_missing = broadcast_scalar(1.0), 0.0, False
            for cell in range(row_offsets[row], row_offsets[row + 1]):
                count, index = counts[cell], (words[cell], component)
                if count == count:
                    store_vector(sums, index, load_vector(sums, index) + weight * count)
                    row_total += count
                else:
                    observed_mass, has_missing = observed_mass - exp(load_vector(log_probabilities, index)), True
            if not has_missing:
                continue
            for cell in range(row_offsets[row], row_offsets[row + 1]):
                if counts[cell] != counts[cell]:
                    index = (words[cell], component)
                    unnormalized_count = weight * row_total * exp(load_vector(log_probabilities, index))
                    expected_count = unnormalized_count / maximum(observed_mass, MIN_OBSERVED_MASS)
                    store_vector(sums, index, load_vector(sums, index) + expected_count)
