"""Encode a table as the design matrix of a linear layer."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from gapmix.data.adapters.base import TableAdapter
from gapmix.data.column import Column
from gapmix.data.column_types import LEVELS, NUMBERS
from gapmix.data.encoding.raw_table import (
    compute_level_offsets,
    encode_level_indices,
    get_raw_feature_names,
    has_missing_values,
    read_numeric_rows,
)
from gapmix.data.encoding.terms import MISSING_INDICATOR_TERM, NUMERIC_TERM, DesignTerms
from gapmix.data.numeric_profile import make_non_finite_error
from gapmix.data.schema.schema import Schema
from gapmix.linear.design import BlockDesignMatrix, SparseInputBlock, make_sparse_block
from gapmix.linear.thresholds import SOFTMAX_THRESHOLDS
from gapmix.parallel.threads import make_slices, map_in_threads
from gapmix.utils.arrays import UNWEIGHTED, sum_by_group
from gapmix.utils.records import require_invariant, stored
from gapmix.utils.typing import BoolArray, FloatArray, IntArray

_CELLS_PER_TASK = 1 << 17
_MAX_ABS_VALUE = 1e150  # larger values overflow when squared
_MAX_RAW_CENTER_TO_SCALE = 1e4  # above this, skipping standardization loses precision
_ALL_ONES = np.empty(0)


@stored("inputs", "schema terms")
@dataclass(frozen=True, eq=False)
class LinearInputEncoder:
    """Maps a table to the inputs that `design` describes.

    A missing numeric value is replaced by its column's mean. Mostly zero columns are not centered, so they stay sparse.

    Attributes
    ----------
    schema : Schema
        Inferred with ``raw_numeric=True``.
    terms : DesignTerms
        One term for each numeric column, followed by the missing indicators.
    """

    schema: Schema
    terms: DesignTerms

    def validate_state(self) -> None:
        numeric_indices = np.arange(self.n_numeric)
        require_invariant(
            np.array_equal(self.terms.columns[: self.n_numeric], numeric_indices),
            "the design terms do not match the numeric columns",
        )
        require_invariant(
            np.isin(self.indicator_columns, numeric_indices).all(), "a missing indicator refers to an unknown column"
        )

    @classmethod
    def from_table(cls, schema: Schema, adapter: TableAdapter) -> Self:
        """Choose the centers, scales and missing indicators for a training table."""
        columns = schema.get_block_columns(NUMBERS)
        minimums, maximums, means, scales, *_ = schema.scaling
        missingness = np.array([column.missing_fraction for column in columns])
        is_sparse = adapter.is_sparse and bool(columns)
        if is_sparse:
            matrix = adapter.to_csr(schema.get_block_indices(NUMBERS))
            missingness = sum_by_group(matrix.indices, np.isnan(matrix.data).astype(np.float64), len(columns))
            maximums = np.zeros(len(columns))
            np.fmax.at(maximums, matrix.indices, np.abs(matrix.data))
            means = np.zeros(len(columns))  # only used to replace missing values
            if missingness.any():
                sums = sum_by_group(matrix.indices, np.nan_to_num(matrix.data), len(columns))
                means = sums / np.maximum(adapter.n_rows - missingness, 1)
        elif len(columns) >= SOFTMAX_THRESHOLDS.min_sparse_columns and minimums.min() == 0:
            # This ratio of moments is a lower bound on the fraction of nonzero cells.
            is_sparse = bool(np.mean(means**2 / (means**2 + scales**2)) < SOFTMAX_THRESHOLDS.max_sparse_density)
        if is_sparse:
            scales = np.where(maximums > 0, maximums, 1.0)
        numeric_terms = DesignTerms.from_arrays(
            np.arange(len(columns)), NUMERIC_TERM, centers=0.0 if is_sparse else means, scales=scales, fill_values=means
        )
        indicator_terms = DesignTerms.from_arrays(np.flatnonzero(missingness), MISSING_INDICATOR_TERM)
        return cls(schema, DesignTerms.concatenate_terms([numeric_terms, indicator_terms]))

    @property
    def n_numeric(self) -> int:
        """The number of numeric columns."""
        return len(self.schema.get_block_indices(NUMBERS))

    @property
    def indicator_columns(self) -> IntArray:
        """The indices, among the numeric columns, of those that have a missing indicator."""
        return self.terms.columns[self.n_numeric :]

    @property
    def level_offset(self) -> int:
        """The index of the first one-hot input."""
        return self.terms.n_terms

    @cached_property
    def n_inputs(self) -> int:
        """The number of inputs, including the padding input and the intercept."""
        return self.level_offset + int(compute_level_offsets(self.schema)[-1]) + 2

    @cached_property
    def input_scales(self) -> FloatArray:
        """The divisor of each input, of shape (n_inputs,)."""
        return np.append(self.terms.scales, np.ones(self.n_inputs - self.level_offset))

    @cached_property
    def accepts_raw_matrix(self) -> bool:
        """Whether the inputs are exactly the table's columns, and can be used unstandardized without losing digits."""
        is_all_numeric = len(self.schema.columns) == self.n_numeric == self.level_offset
        return is_all_numeric and bool(
            (np.abs(self.terms.centers) < _MAX_RAW_CENTER_TO_SCALE * self.terms.scales).all()
        )

    def list_categorical_inputs(self) -> list[tuple[Column, slice]]:
        """Return each categorical column with the slice of its one-hot inputs."""
        starts = (self.level_offset + compute_level_offsets(self.schema)[:-1]).tolist()
        return [
            (column, slice(start, start + len(column.levels)))
            for column, start in zip(self.schema.get_block_columns(LEVELS), starts, strict=True)
        ]

    def get_input_names(self) -> list[str]:
        """Return the name of each input except the padding input and the intercept."""
        names = get_raw_feature_names(self.schema)
        indicator_names = [f"{names[index]} is missing" for index in self.indicator_columns]
        return names[: self.n_numeric] + indicator_names + names[self.n_numeric :]

    def build_design(self, adapter: TableAdapter, weights: FloatArray = UNWEIGHTED) -> BlockDesignMatrix:
        """Return the design matrix of a table. Unseen levels in rows with zero `weights` raise no warning."""
        adapter = self.schema.apply_parsers(adapter)
        min_sparse_columns = 1 if adapter.is_sparse else SOFTMAX_THRESHOLDS.min_sparse_columns
        if self.n_numeric >= min_sparse_columns and not self.terms.centers.any():
            dense = np.empty((adapter.n_rows, 0))
            sparse_blocks, is_complete = self._encode_sparse_numeric(adapter)
        else:
            sparse_blocks = []
            dense, is_complete = self._encode_dense_numeric(adapter)
        if self.schema.get_block_indices(LEVELS):
            level_indices = encode_level_indices(adapter, self.schema, weights)
            indptr = np.arange(0, level_indices.size + 1, level_indices.shape[1])
            sparse_blocks.append(make_sparse_block(self.level_offset, indptr, level_indices.ravel(), _ALL_ONES))
            n_levels = self.n_inputs - 2 - self.level_offset
            is_complete &= level_indices.max(axis=1) < n_levels
        return BlockDesignMatrix(dense, tuple(sparse_blocks), self.n_inputs, is_complete)

    def _encode_dense_numeric(self, adapter: TableAdapter) -> tuple[FloatArray, BoolArray]:
        """Return the matrix of `terms`, and the mask of rows without missing numeric values."""
        column_indices = self.schema.get_block_indices(NUMBERS)
        values = read_numeric_rows(adapter, column_indices)
        dense = np.empty((adapter.n_rows, self.level_offset))
        is_complete = np.ones(adapter.n_rows, dtype=np.bool_)

        def encode_chunk(rows: slice) -> None:
            if has_missing_values(values[rows], adapter, column_indices):
                is_complete[rows] = ~np.isnan(values[rows] @ np.ones(len(column_indices)))
            self.terms.build_matrix(values[rows], dense[rows])

        map_in_threads(encode_chunk, make_slices(adapter.n_rows, _CELLS_PER_TASK // max(len(column_indices), 1) + 1))
        return dense, is_complete

    def _encode_sparse_numeric(self, adapter: TableAdapter) -> tuple[list[SparseInputBlock], BoolArray]:
        """Return `terms` as sparse blocks, and the mask of rows without missing numeric values."""
        column_indices = self.schema.get_block_indices(NUMBERS)
        matrix = adapter.to_csr(column_indices)
        values = matrix.data / self.terms.scales.take(matrix.indices)
        is_complete = np.ones(adapter.n_rows, dtype=np.bool_)
        indicator_blocks = []
        if not abs(values.sum()) < _MAX_ABS_VALUE:  # also true if any value is NaN
            is_too_large = np.abs(values) >= _MAX_ABS_VALUE
            if is_too_large.any():
                raise make_non_finite_error(adapter.names[column_indices[matrix.indices[is_too_large.argmax()]]])
            missing_entries = np.flatnonzero(np.isnan(values))
            missing_rows = matrix.indptr.searchsorted(missing_entries, "right") - 1
            missing_columns = matrix.indices[missing_entries]
            values[missing_entries] = (self.terms.fill_values / self.terms.scales)[missing_columns]
            is_complete[missing_rows] = False
            has_indicator = np.isin(missing_columns, self.indicator_columns)
            indptr = missing_rows[has_indicator].searchsorted(np.arange(adapter.n_rows + 1))
            indices = self.indicator_columns.searchsorted(missing_columns[has_indicator])
            indicator_blocks.append(make_sparse_block(self.n_numeric, indptr, indices, _ALL_ONES))
        return [make_sparse_block(0, matrix.indptr, matrix.indices, values), *indicator_blocks], is_complete
