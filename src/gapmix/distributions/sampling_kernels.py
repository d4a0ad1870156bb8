"""Kernels that transform uniform variates into categorical and normal variates."""

import math

import numpy as np

from gapmix.jit.decorators import noalloc_kernel
from gapmix.jit.simd import WIDTH, compute_cos_sin, load_vector, log, maximum, sqrt, store_vector
from gapmix.utils.typing import FloatArray, IntArray


@noalloc_kernel
def invert_cdf(cumulative: FloatArray, rows: IntArray, uniforms: FloatArray, indices: IntArray) -> None:
    """Write to ``indices[i]`` the quantile ``uniforms[i]`` of the unnormalized CDF ``cumulative[rows[i]]``."""
    n_choices = cumulative.shape[1]
    for i in range(len(rows)):
        indices[i] = 0
        uniforms[i] *= cumulative[np.uint64(rows[i]), n_choices - 1]
    # All binary searches advance in lockstep, without branches.
    while n_choices > 1:
        half = n_choices >> 1
        for i in range(len(rows)):
            indices[i] += half * (cumulative[np.uint64(rows[i]), np.uint64(indices[i] + half - 1)] <= uniforms[i])
        n_choices -= half


@noalloc_kernel
def transform_to_normal(values: FloatArray) -> None:
    """Replace uniform `values` by independent standard normal variates, with the Box-Muller transform."""
    for start in range(0, len(values), 2 * WIDTH):
        radius = sqrt(maximum(log(1.0 - load_vector(values, (start,))) * -2.0, 0.0))
        cosine, sine = compute_cos_sin((load_vector(values, (start + WIDTH,)) - 0.5) * (2 * math.pi))
        store_vector(values, (start,), radius * cosine)
        store_vector(values, (start + WIDTH,), radius * sine)
