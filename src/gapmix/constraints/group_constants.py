"""Detect columns that are constant within groups of rows, such as a subject's sex, and keep imputations constant too.

`matrix` has shape (n_rows, n_columns), in the column order of a `MatrixLayout`. `groups` holds each row's group code,
and 0 for a row that belongs to no group.
"""

from collections.abc import Sequence

import numpy as np

from gapmix.constraints.thresholds import THRESHOLDS
from gapmix.data.adapters.base import TableAdapter
from gapmix.data.matrix_layout import MatrixLayout
from gapmix.data.numeric_profile import MAX_DISCRETE_VALUES
from gapmix.data.reason import ColumnReason
from gapmix.data.schema.schema import Schema
from gapmix.utils.typing import BoolArray, FloatArray, IntArray

_SCREENING_ROWS = 2048


def find_grouping_columns(schema: Schema) -> list[int]:
    """Return the indices of the columns that may identify a subject: repeated identifiers or high cardinality."""
    return [
        column_index
        for column_index, column in enumerate(schema.columns)
        if column.reason is ColumnReason.REPEATED_IDENTIFIER
        or (column.is_categorical and len(column.levels) > MAX_DISCRETE_VALUES)
    ]


def broadcast_group_values(groups: IntArray, values: FloatArray) -> FloatArray:
    """Return, for each row, the last observed entry of `values` in its group, or NaN if the group has none."""
    group_values = np.full(int(groups.max()) + 1, np.nan)
    is_observed = ~np.isnan(values) & (groups > 0)
    group_values[groups[is_observed]] = values[is_observed]
    return group_values[groups]


def detect_group_constants(layout: MatrixLayout, adapter: TableAdapter, matrix: FloatArray) -> list[tuple[int, int]]:
    """Return pairs of a grouping column's index in the schema, and the index in `matrix` of a column constant in it."""
    pairs = []
    for grouping_index in find_grouping_columns(layout.schema):
        groups = adapter.get_factor(grouping_index).codes
        for matrix_index in find_group_constant_columns(groups, matrix):
            if layout.schema_indices[matrix_index] != grouping_index:
                pairs.append((grouping_index, matrix_index))
    return pairs


def find_group_constant_columns(groups: IntArray, matrix: FloatArray) -> list[int]:
    """Return the indices of the columns of `matrix` whose constancy within every group is statistically significant."""
    constant_indices = []
    for matrix_index, values in enumerate(matrix.T):
        if _has_within_group_variation(groups[:_SCREENING_ROWS], values[:_SCREENING_ROWS]):
            continue
        if _has_within_group_variation(groups, values):
            continue
        is_observed = ~np.isnan(values) & (groups > 0)
        value_counts = np.unique(values[is_observed], return_counts=True)[1]
        n_repeats = is_observed.sum() - len(np.unique(groups[is_observed]))
        if not n_repeats:
            continue
        collision_probability = ((value_counts / value_counts.sum()) ** 2).sum()
        if collision_probability**n_repeats < THRESHOLDS.group_constant_p_value:
            constant_indices.append(matrix_index)
    return constant_indices


def _has_within_group_variation(groups: IntArray, values: FloatArray) -> bool:
    """Return True if some group has two different observed values."""
    return bool((np.abs(broadcast_group_values(groups, values) - values) > 0).any())


def enforce_group_constants(
    pairs: Sequence[tuple[int, int]], adapter: TableAdapter, matrix: FloatArray, is_imputed: BoolArray
) -> None:
    """Overwrite the imputed cells of group-constant columns in place, so that each group has one value.

    That is the group's observed value if it has one, and otherwise one of its imputed values. `pairs` is the result of
    `detect_group_constants`, and `is_imputed` has the shape of `matrix`.
    """
    for grouping_index, matrix_index in pairs:
        groups = adapter.get_factor(grouping_index).codes
        values = matrix[:, matrix_index]
        group_values = broadcast_group_values(groups, np.where(is_imputed[:, matrix_index], np.nan, values))
        group_values = np.where(np.isnan(group_values), broadcast_group_values(groups, values), group_values)
        np.copyto(values, group_values, where=is_imputed[:, matrix_index] & ~np.isnan(group_values))
