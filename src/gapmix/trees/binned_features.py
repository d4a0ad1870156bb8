"""Discretize each feature into at most 256 bins, once for all boosted trees."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gapmix.parallel.threads import make_slices, map_in_threads
from gapmix.trees.binning_kernels import MAX_BINS, BinMatrix, assign_bins
from gapmix.trees.thresholds import TREE_THRESHOLDS
from gapmix.utils.arrays import make_read_only_view
from gapmix.utils.resampling import sample_weighted_rows
from gapmix.utils.typing import FloatArray, IntArray

_ROWS_PER_TASK = 1 << 13
_MIN_ROWS_FOR_THREADS = 5000


def _compute_numeric_edges(values: FloatArray, n_bins: int) -> FloatArray:
    """Return at most ``n_bins - 1`` thresholds between distinct values, at approximately equal frequencies.

    The count of a frequent value is capped, so that it takes one bin and leaves the other bins to the other values.
    """
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    lower_indices = np.arange(len(distinct) - 1)
    if len(distinct) > n_bins:
        max_count = counts[counts < counts.sum() / n_bins].sum() / n_bins + 1
        cumulative_counts = np.minimum(counts, max_count).cumsum()
        quantile_indices = cumulative_counts.searchsorted(np.arange(1, n_bins) * cumulative_counts[-1] / n_bins)
        lower_indices = np.unique(quantile_indices.clip(max=lower_indices[-1]))
    lower, upper = distinct[lower_indices], distinct[lower_indices + 1]
    midpoints = lower + (upper - lower) / 2
    return np.where(midpoints < upper, midpoints, lower)


def _compute_categorical_edges(codes: FloatArray, n_levels: int) -> FloatArray:
    """Return ``code - 0.5``, in increasing order, for the ``MAX_BINS - 1`` most frequent level codes."""
    counts = np.bincount(codes.astype(np.intp), minlength=n_levels + 1)[1:]
    return np.sort(np.argsort(-counts, kind="stable")[: MAX_BINS - 1]).astype(np.float64) + 0.5


@dataclass(frozen=True)
class BinnedFeatures:
    """The training features of gradient boosting.

    Attributes
    ----------
    bins : BinMatrix
    bin_edges : ndarray of shape (n_features, MAX_BINS)
        Thresholds, padded with infinity. A categorical feature has ``code - 0.5`` for each level code that has a bin.
    n_levels : ndarray of shape (n_features,)
        0 for a numeric feature.
    """

    bins: BinMatrix
    bin_edges: FloatArray
    n_levels: IntArray

    @classmethod
    def from_feature_matrix(
        cls, feature_matrix: FloatArray, n_levels: IntArray, weights: FloatArray, rng: np.random.Generator
    ) -> Self:
        """Bin all rows of `feature_matrix`, with edges from a sample of the rows that have nonzero `weights`."""
        eligible_rows = np.flatnonzero(weights)
        sample_indices, _ = sample_weighted_rows(np.ones(len(eligible_rows)), TREE_THRESHOLDS.binning_sample_size, rng)
        sample = feature_matrix[eligible_rows[sample_indices]]
        bin_edges = np.full((len(n_levels), MAX_BINS), np.inf)
        n_numeric = int(np.count_nonzero(n_levels == 0))

        def write_edges(feature: int) -> int:
            """Fill one row of `bin_edges`, and return the number of bins including the one for missing values."""
            if feature < n_numeric:
                edges = _compute_numeric_edges(sample[:, feature], MAX_BINS - 1)
                n_bins = len(edges) + 2
            else:
                edges = _compute_categorical_edges(sample[:, feature], n_levels[feature])
                n_bins = len(edges) + 1
            bin_edges[feature, : len(edges)] = edges
            return n_bins

        bin_counts = map_in_threads(write_edges, range(len(bin_edges)), len(sample) > _MIN_ROWS_FOR_THREADS)
        bins = BinMatrix(
            row_major=np.empty(feature_matrix.shape, np.uint8),
            feature_major=np.empty(feature_matrix.shape[::-1], np.uint8),
            bin_offsets=np.cumsum([0, *bin_counts]).astype(np.uint32),
            n_numeric=n_numeric,
        )
        values = make_read_only_view(feature_matrix)
        chunks = make_slices(len(values), _ROWS_PER_TASK)
        map_in_threads(lambda rows: assign_bins(values, bin_edges, rows.start, rows.stop, bins), chunks)
        return cls(bins, bin_edges, n_levels)
