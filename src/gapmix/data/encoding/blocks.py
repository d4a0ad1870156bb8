"""Blocks of encoded columns of one type. Rows are padded to a multiple of the SIMD vector width."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from gapmix.parallel.threads import make_slices
from gapmix.utils.typing import Array, BoolArray, IntArray

type CellPredicate = Callable[[IntArray, IntArray], BoolArray]  # takes broadcastable column and row indices

_COLUMNS_PER_MASK = 64  # bounds the size of temporary masks


@dataclass(frozen=True)
class Block:
    """Numeric columns, with NaN for missing values.

    Attributes
    ----------
    column_indices : list of int
        The ascending indices of the columns in the schema.
    values : ndarray of shape (n_columns, n_padded)
        The encoded values. `MultinomialBlock` holds a sparse array instead.
    n_incomplete : int
        An upper bound on the number of columns that have missing values.
    """

    column_indices: list[int]
    values: Any
    n_incomplete: int

    missing_value: ClassVar[float] = np.nan

    @property
    def has_missing(self) -> bool:
        """Whether the block may have missing values."""
        return self.n_incomplete > 0

    def is_missing(self, values: Array) -> BoolArray:
        """Return a mask of the entries of `values` that equal this block's `missing_value`."""
        return np.isnan(values)

    def take_rows(self, rows: IntArray) -> Self:
        """Return a block with the given `rows`."""
        return replace(self, values=self.values.take(rows, axis=1))

    def select_columns(self, column_indices: list[int]) -> Self:
        """Return a block with the given subset of `column_indices`."""
        if column_indices == self.column_indices:
            return self
        values = self.values[np.searchsorted(self.column_indices, column_indices)]
        n_incomplete = min(self.n_incomplete, len(column_indices))
        return replace(self, column_indices=column_indices, values=values, n_incomplete=n_incomplete)

    def find_observed_rows(self) -> BoolArray:
        """Return a mask of the rows that have at least one observed value."""
        groups = make_slices(len(self.values), _COLUMNS_PER_MASK)
        return ~np.logical_and.reduce([self.is_missing(self.values[columns]).all(axis=0) for columns in groups])

    def find_contributing_columns(self) -> IntArray:
        """Return the indices of the columns that may contribute to the likelihood of some row, possibly repeated."""
        return np.array(self.column_indices)

    def mask_cells(self, is_masked: CellPredicate) -> Self:
        """Return a block in which the cells that satisfy `is_masked` do not contribute to the likelihood."""
        mask = is_masked(np.array(self.column_indices)[:, None], np.arange(self.values.shape[1]))
        values = np.where(mask, self.missing_value, self.values)
        return replace(self, values=values, n_incomplete=len(self.column_indices))

    def mask_other_rows(self, is_selected: BoolArray) -> Self:
        """Return a block in which all rows outside `is_selected` are masked."""
        return self.mask_cells(lambda _, rows: ~is_selected[rows])

    def with_values(self, values: list[Array]) -> Self:
        """Return a block whose observed cells are replaced by `values`, which has one array per column."""
        new_values = np.where(self.is_missing(self.values), self.missing_value, values)
        return replace(self, values=new_values.astype(self.values.dtype))


class CodeBlock(Block):
    """Unsigned level codes starting at 1, with 0 for missing values."""

    missing_value = 0

    def is_missing(self, values: Array) -> BoolArray:
        return np.equal(values, 0)


class MultinomialBlock(Block):
    """Counts as a CSR array of shape (n_padded, n_columns), with stored NaN for missing values."""

    def take_rows(self, rows: IntArray) -> Self:
        return replace(self, values=self.values[rows])

    def find_observed_rows(self) -> BoolArray:
        return np.diff(self.values.indptr) > 0

    def find_contributing_columns(self) -> IntArray:
        return super().find_contributing_columns().take(self.values.indices[~np.isnan(self.values.data)])

    def mask_cells(self, is_masked: CellPredicate) -> Self:
        """Set the masked counts to 0. NaN would instead renormalize the probabilities of the other columns."""
        counts = self.values.copy()
        rows = np.arange(counts.shape[0]).repeat(np.diff(counts.indptr))
        counts.data[is_masked(np.array(self.column_indices)[counts.indices], rows) & ~np.isnan(counts.data)] = 0.0
        return replace(self, values=counts)
