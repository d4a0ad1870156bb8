"""The M-step and the local parameterization of probability vectors under a Dirichlet prior.

The last axis of an array holds several distributions, one in each consecutive segment of `segment_lengths`.
"""

from collections.abc import Callable

import numpy as np

from gapmix.distributions.formulas import compute_posterior_mode
from gapmix.jit import replay
from gapmix.mixture import simplex_kernels
from gapmix.mixture.submodel import MIN_PROBABILITY, ArrayRecord, LocalParameterization, scatter_offsets
from gapmix.mixture.thresholds import MODEL_THRESHOLDS
from gapmix.utils.typing import FloatArray, IntArray

_MIN_PROBABILITY_ARRAY = np.array([MIN_PROBABILITY])
_TIE_BREAKER = 1e-13


def compute_simplex_mode(
    counts: FloatArray, pseudo_counts: FloatArray, segment_lengths: IntArray, fallback: FloatArray
) -> FloatArray:
    """Return the Dirichlet posterior modes, bounded below by `MIN_PROBABILITY`. The computation is replayable.

    A segment with zero total weight gets the probabilities in `fallback`.
    """
    modes = np.empty(counts.shape)
    count_rows = np.ascontiguousarray(counts).reshape(-1, len(pseudo_counts))
    replay.call_kernel(
        simplex_kernels.write_modes,
        count_rows,
        pseudo_counts,
        segment_lengths,
        fallback,
        _MIN_PROBABILITY_ARRAY,
        modes.reshape(count_rows.shape),
    )
    return modes


def normalize_weights(weights: FloatArray) -> FloatArray:
    """Return `weights` normalized along the last axis and bounded below by `MIN_PROBABILITY`."""
    return np.maximum(compute_posterior_mode(weights, 0.0), MIN_PROBABILITY)


def build_simplex_parameterization[Parameters: ArrayRecord, Statistics: ArrayRecord](
    make_parameters: Callable[[FloatArray], Parameters],
    probabilities: FloatArray,
    counts: FloatArray,
    segment_lengths: IntArray,
    pseudo_counts: FloatArray | float,
) -> LocalParameterization[Parameters, Statistics]:
    """Parameterize probabilities by their log-odds against the largest probability of each distribution.

    Parameters
    ----------
    make_parameters : callable
        Wraps an array of probabilities in a record with that single field.
    probabilities, counts : ndarray of shape (1, ..., n_levels)
        The fit and its expected counts. A level with a negligible count is fixed.
    segment_lengths : ndarray of shape (n_distributions,)
    pseudo_counts : float or ndarray of shape (n_levels,)

    Returns
    -------
    LocalParameterization
        Its `compute_gradient` takes statistics whose single field holds the counts.
    """
    (fitted,) = probabilities
    segment_starts = segment_lengths.cumsum() - segment_lengths
    tie_broken = fitted - _TIE_BREAKER * np.arange(fitted.shape[-1])
    is_free = tie_broken < np.maximum.reduceat(tie_broken, segment_starts, axis=-1).repeat(segment_lengths, axis=-1)
    is_free &= counts[0] + pseudo_counts > MODEL_THRESHOLDS.min_expected_count

    def apply_offsets(offsets: FloatArray) -> Parameters:
        weights = fitted * np.exp(scatter_offsets(offsets, is_free))
        return make_parameters(compute_posterior_mode(weights, 0.0, segment_lengths))

    def compute_gradient(statistics: Statistics, parameters: Parameters) -> FloatArray:
        (offset_counts,) = statistics
        (offset_probabilities,) = parameters
        smoothed_counts = offset_counts + pseudo_counts
        totals = np.add.reduceat(smoothed_counts, segment_starts, axis=-1).repeat(segment_lengths, axis=-1)
        return (smoothed_counts - totals * offset_probabilities)[:, is_free]

    return LocalParameterization(int(is_free.sum()), apply_offsets, compute_gradient)
