"""Kernel for the M-step of probability vectors."""

from gapmix.jit.decorators import noalloc_kernel
from gapmix.utils.typing import FloatArray, IntArray


@noalloc_kernel
def write_modes(
    counts: FloatArray,
    pseudo_counts: FloatArray,
    segment_lengths: IntArray,
    fallback: FloatArray,
    min_probability: FloatArray,
    out: FloatArray,
) -> None:
    """Write the Dirichlet posterior modes of `counts` (n_rows, n_levels) to `out`.

    Each row holds several distributions, one in each consecutive segment of `segment_lengths`. A segment with zero
    total weight receives `fallback`. `min_probability` has shape (1,), because a replayed call takes no floats.
    """
    for row in range(len(counts)):
        stop = 0
        for segment in range(len(segment_lengths)):
            start, stop, total = stop, stop + segment_lengths[segment], 0.0
            for level in range(start, stop):
                total += counts[row, level] + pseudo_counts[level]
            for level in range(start, stop):
                mode = (counts[row, level] + pseudo_counts[level]) / total if total > 1e-200 else fallback[level]
                out[row, level] = min_probability[0] if mode < min_probability[0] else mode
