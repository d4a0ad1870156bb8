"""Replace each feature value by its rank among the column's distinct values, once for all trees."""

from typing import NamedTuple

import numpy as np

from gapmix.data.adapters.base import TableAdapter
from gapmix.data.column_types import NUMBERS
from gapmix.data.encoding.raw_table import encode_level_codes
from gapmix.data.schema.schema import Schema
from gapmix.parallel.threads import make_slices, map_in_threads
from gapmix.trees import ranking_kernels as kernels
from gapmix.trees.features import count_feature_levels
from gapmix.trees.ranking_kernels import MAX_RANK
from gapmix.utils.arrays import UNWEIGHTED
from gapmix.utils.typing import Array, FloatArray, IntArray

_CELLS_PER_TASK = 1 << 17
_MIN_ROWS_PER_TASK = 32


class RankedFeatures(NamedTuple):
    """The training features of `TreeBuilder`, numeric features first.

    Attributes
    ----------
    ranks : uint16 ndarray of shape (n_features, n_rows)
        Ranks or level codes, starting at 1. 0 is a missing value.
    n_levels : ndarray of shape (n_features,)
        0 for a numeric feature.
    rank_bounds : ndarray of shape (n_numeric, n_ranks, 1 or 2)
        The value of each rank, or its minimum and maximum value if there are more than `MAX_RANK` rows.
    row_major_ranks : uint16 ndarray of shape (n_rows, n_features) or (0, 0)
        A transposed copy of `ranks`, for tables that do not fit in the CPU cache.
    """

    ranks: Array
    n_levels: IntArray
    rank_bounds: FloatArray
    row_major_ranks: Array = np.empty((0, 0), dtype=np.uint16)

    def reorder_rows(self, order: IntArray) -> RankedFeatures:
        """Permute the rows of `ranks` in place, and return the features with `row_major_ranks` added."""
        map_in_threads(lambda ranks: np.copyto(ranks, ranks.take(order)), list(self.ranks))
        row_major_ranks = np.empty(self.ranks.T.shape, dtype=np.uint16)
        chunks = make_slices(len(order), _CELLS_PER_TASK // len(self.ranks) + _MIN_ROWS_PER_TASK)
        map_in_threads(lambda rows: np.copyto(row_major_ranks[rows], self.ranks[:, rows].T), chunks)
        return self._replace(row_major_ranks=row_major_ranks)


def allocate_ranked_features(n_rows: int, n_numeric: int, n_levels: list[int]) -> RankedFeatures:
    """Return uninitialized ranks for `n_numeric` numeric features and one categorical feature for each `n_levels`."""
    return RankedFeatures(
        ranks=np.empty((n_numeric + len(n_levels), n_rows), dtype=np.uint16),
        n_levels=np.array([0] * n_numeric + n_levels),
        rank_bounds=np.empty((n_numeric, min(n_rows, MAX_RANK), 2 if n_rows > MAX_RANK else 1)),
    )


def rank_numeric_columns(columns: FloatArray, features: RankedFeatures, first_feature: int = 0) -> None:
    """Rank `columns`, of shape (n_columns, n_rows), into `features` from `first_feature` on. Overwrites `columns`."""
    n_columns, n_rows = columns.shape
    feature_slice = slice(first_feature, first_feature + n_columns)
    rank_counts = np.empty(n_columns, dtype=np.int64)
    outputs = features.ranks[feature_slice], features.rank_bounds[feature_slice], rank_counts
    kernels.rank_integer_columns(columns, *outputs)

    unranked = np.flatnonzero(rank_counts == 0)
    row_mask = (1 << n_rows.bit_length()) - 1
    keys = np.empty((len(unranked), n_rows), dtype=np.int64)
    kernels.pack_sort_keys(columns, unranked, row_mask, keys)
    keys.sort(axis=1)
    keys &= row_mask
    kernels.rank_presorted_columns(columns, unranked, keys, np.empty(n_rows), *outputs)

    # The keys cannot order values that differ only in their lowest bits.
    unranked = np.flatnonzero(rank_counts < 0)
    if len(unranked):
        row_orders = np.argsort(columns[unranked], axis=1)
        kernels.rank_presorted_columns(columns, unranked, row_orders, np.empty(n_rows), *outputs)


def rank_table(adapter: TableAdapter, schema: Schema, weights: FloatArray = UNWEIGHTED) -> RankedFeatures:
    """Rank all features of a table. `schema` must have been inferred with ``raw_numeric=True``."""
    numeric_indices = schema.get_block_indices(NUMBERS)
    n_numeric = len(numeric_indices)
    features = allocate_ranked_features(adapter.n_rows, n_numeric, count_feature_levels(schema)[n_numeric:].tolist())
    features.ranks[n_numeric:] = encode_level_codes(adapter, schema, weights)

    def rank_column_group(feature_indices: list[int]) -> None:
        columns = adapter.read_numbers([numeric_indices[feature] for feature in feature_indices])
        rank_numeric_columns(columns, features, feature_indices[0])

    map_in_threads(rank_column_group, adapter.split_column_groups(list(range(n_numeric))))
    return features
