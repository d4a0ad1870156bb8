"""Kernel for the variance floors of Gaussian components."""

import math

from gapmix.jit.decorators import noalloc_kernel
from gapmix.utils.typing import FloatArray

# Rows of `floor_terms`.
_BASE_FLOOR = 0
_DECAY_RATE = 1
_DECAY_ORIGIN = 2
_MIN_FLOOR = 3


@noalloc_kernel
def write_floors(means: FloatArray, floor_terms: FloatArray, shared_scales: FloatArray, out: FloatArray) -> None:
    """Write the variance of the rounding error at each component's means to `out`.

    On a log scale this variance decays as the mean grows. `floor_terms` (4, n_columns) holds its base value, its decay
    rate, the mean at which the decay begins, and its lower bound. If `out` has one set of floors for all components,
    it receives their minimum. Columns with a positive entry in `shared_scales` have a common variance, which must be
    at least the floor of each of them.
    """
    n_starts, n_components, n_columns = means.shape
    for start in range(n_starts):
        for k in range(n_components):
            floor_set = k if out.shape[1] > 1 else 0
            for j in range(n_columns):
                floor = floor_terms[_BASE_FLOOR, j]
                decay = floor_terms[_DECAY_RATE, j] * (means[start, k, j] - floor_terms[_DECAY_ORIGIN, j])
                if decay > 0:
                    floor *= math.exp(-2 * decay)
                    floor = floor if floor > floor_terms[_MIN_FLOOR, j] else floor_terms[_MIN_FLOOR, j]
                if floor_set == k or floor < out[start, floor_set, j]:
                    out[start, floor_set, j] = floor
            max_floor = 0.0
            for j in range(len(shared_scales)):
                scaled_floor = out[start, k, j] * shared_scales[j]
                max_floor = scaled_floor if scaled_floor > max_floor else max_floor
            for j in range(len(shared_scales)):
                if shared_scales[j] > 0:
                    out[start, k, j] = max_floor / shared_scales[j]
