"""The kernel that maps feature values to histogram bins."""

from typing import NamedTuple

import numpy as np

from gapmix.jit.decorators import noalloc_kernel
from gapmix.utils.typing import Array, FloatArray

MAX_BINS = 256
_ROWS_PER_BLOCK = 256


class BinMatrix(NamedTuple):
    """The bin index of every cell. Bin 0 holds missing values, and levels that are too rare to get a bin.

    Attributes
    ----------
    row_major : uint8 ndarray of shape (n_rows, n_features)
    feature_major : uint8 ndarray of shape (n_features, n_rows)
    bin_offsets : uint32 ndarray of shape (n_features + 1,)
        The index of each feature's first bin in a histogram.
    n_numeric : int
        The number of numeric features, which precede the categorical ones.
    """

    row_major: Array
    feature_major: Array
    bin_offsets: Array
    n_numeric: int


@noalloc_kernel
def assign_bins(feature_matrix: FloatArray, bin_edges: FloatArray, start: int, stop: int, bins: BinMatrix) -> None:
    """Write the bin indices of rows `start` to `stop` into `bins`.

    The binary search has eight branchless steps, so the CPU overlaps the searches of consecutive rows.
    """
    for block_start in range(start, stop, _ROWS_PER_BLOCK):
        for feature in range(feature_matrix.shape[1]):
            edges = bin_edges[feature]
            for row in range(np.uint64(block_start), np.uint64(min(block_start + _ROWS_PER_BLOCK, stop))):
                value, bin_index = feature_matrix[row, feature], np.uint32(0)
                for step in (128, 64, 32, 16, 8, 4, 2, 1):
                    bin_index += np.uint32(step) * np.uint32(edges[np.uint32(bin_index + step - 1)] < value)
                if feature < bins.n_numeric:
                    bin_index = np.uint32((bin_index + 1) * (value == value))
                elif bin_index and edges[np.uint32(bin_index - 1)] + 0.5 != value:
                    bin_index = np.uint32(0)
                bins.row_major[row, feature] = bins.feature_major[feature, row] = bin_index
