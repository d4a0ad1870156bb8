"""The feature layout that tree models read: numeric columns first, then categorical columns as level codes."""

import numpy as np

from gapmix.data.adapters.base import TableAdapter
from gapmix.data.column_types import LEVELS, NUMBERS
from gapmix.data.encoding.raw_table import encode_level_codes, read_finite_numbers
from gapmix.data.schema.schema import Schema
from gapmix.trees.ranking_kernels import MAX_RANK
from gapmix.utils.arrays import UNWEIGHTED
from gapmix.utils.errors import InputError
from gapmix.utils.typing import FloatArray, IntArray


def get_feature_column_indices(schema: Schema) -> list[int]:
    """Return the index in `schema.columns` of each feature."""
    return schema.get_block_indices(NUMBERS) + schema.get_block_indices(LEVELS)


def count_feature_levels(schema: Schema) -> IntArray:
    """Return the number of levels of each feature, which is 0 for a numeric feature."""
    categorical_columns = schema.get_block_columns(LEVELS)
    for column in categorical_columns:
        if len(column.levels) > MAX_RANK:
            raise InputError(
                f"Column {column.name!r} has {len(column.levels):,} levels; trees support at most {MAX_RANK:,}. "
                "Merge rare levels, or drop the column."
            )
    n_numeric = len(schema.get_block_indices(NUMBERS))
    return np.array([0] * n_numeric + [len(column.levels) for column in categorical_columns])


def build_feature_matrix(adapter: TableAdapter, schema: Schema, weights: FloatArray = UNWEIGHTED) -> FloatArray:
    """Return the features, of shape (n_rows, n_features). A missing value is NaN, or the level code 0."""
    numeric_values = read_finite_numbers(adapter, schema.get_block_indices(NUMBERS))[0]
    if not schema.get_block_indices(LEVELS):
        return numeric_values
    level_codes = encode_level_codes(adapter, schema, weights)
    n_numeric = numeric_values.shape[1]
    feature_matrix = np.empty((adapter.n_rows, n_numeric + len(level_codes)))
    feature_matrix[:, :n_numeric] = numeric_values
    feature_matrix[:, n_numeric:] = level_codes.T
    return feature_matrix


def scatter_to_columns(schema: Schema, feature_values: FloatArray) -> FloatArray:
    """Reorder one value for each feature into column order. Columns that are not features get 0."""
    column_values = np.zeros(len(schema.columns))
    column_values[get_feature_column_indices(schema)] = feature_values
    return column_values
