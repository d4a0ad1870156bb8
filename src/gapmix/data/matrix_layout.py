"""Represent a table as one float matrix of numbers and level codes, and write imputed values back into it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gapmix.data.adapters.base import TableAdapter
from gapmix.data.column import Column
from gapmix.data.column_types import COLUMN_TYPES
from gapmix.data.encoding.encoded_table import EncodedTable
from gapmix.data.factor import Cells, Factor, get_code_dtype
from gapmix.data.numeric_profile import round_to_resolution
from gapmix.data.schema.schema import Schema
from gapmix.utils.typing import BoolArray, ColumnName, FloatArray, IntArray, TableLike
from gapmix.utils.validation import make_unknown_name_error


def is_discrete_numeric(column: Column) -> bool:
    """Return True if `column` is numeric and takes only the values in `column.levels`."""
    return bool(column.coding.is_enumerated and column.coding.has_numeric_values)


def _round_bounds_inward(bounds: FloatArray, resolution: FloatArray | float) -> tuple[FloatArray, FloatArray]:
    """Return the smallest and the largest multiple of `resolution` within ``(low, high) = bounds``."""
    low, high = bounds
    # A fractional bound such as 0.3 is inexact in float32.
    tolerance = np.where(resolution % 1 > 0, 0.05 * resolution, 0.0)
    return (
        round_to_resolution(low - tolerance, resolution, np.ceil),
        round_to_resolution(high + tolerance, resolution, np.floor),
    )


@dataclass(frozen=True)
class MatrixLayout:
    """The layout of a matrix (n_rows, n_columns): numeric columns in their original units, then level codes.

    NaN is a missing value. Level codes start at 1, and 0 is a level that the schema lacks.
    """

    schema: Schema

    @cached_property
    def n_numeric(self) -> int:
        """The number of numeric columns."""
        return sum(column.coding.has_numeric_values for column in self.columns)

    @cached_property
    def schema_indices(self) -> list[int]:
        """The index in the schema of each matrix column."""
        return sorted(self.schema.used_indices, key=lambda index: self.schema.columns[index].is_categorical)

    @cached_property
    def columns(self) -> list[Column]:
        """The columns, in matrix order."""
        return self.schema.get_columns(self.schema_indices)

    @cached_property
    def _discrete_indices(self) -> list[int]:
        return [index for index, column in enumerate(self.columns) if is_discrete_numeric(column)]

    @cached_property
    def _precisions(self) -> FloatArray:
        return np.array([column.coding.precision for column in self.columns[: self.n_numeric]])

    def get_matrix_index(self, name: ColumnName, context: str) -> int:
        """Return the matrix index of the column `name`. `context` names its origin in the error for an unknown name."""
        names = [self.schema.names[index] for index in self.schema_indices]
        if name not in names:
            raise make_unknown_name_error(f"column in {context}", name, names)
        return names.index(name)

    def build_matrix(self, adapter: TableAdapter, table: EncodedTable) -> FloatArray:
        """Return the matrix of `adapter`. `table` is its encoding, from which the level codes are taken."""
        adapter = self.schema.apply_parsers(adapter)
        cells = np.empty((len(self.schema_indices), adapter.n_rows))
        adapter.read_numbers(self.schema_indices[: self.n_numeric], out=cells)
        for schema_index, output in zip(self.schema_indices[self.n_numeric :], cells[self.n_numeric :], strict=True):
            block = table.blocks[str(COLUMN_TYPES[self.schema.columns[schema_index].type].block)]
            codes = block.values[block.column_indices.index(schema_index), : adapter.n_rows]
            output[:] = np.where(adapter.get_factor(schema_index).codes > 0, codes, np.nan)
        return cells.T

    def list_valid_values(self, matrix_index: int, bounds: FloatArray) -> FloatArray:
        """Return a discrete column's levels within `bounds`, or a continuous column's two extreme values there.

        The result is empty if `bounds` contains no valid value.
        """
        column = self.columns[matrix_index]
        extremes = np.array(_round_bounds_inward(bounds, column.coding.precision))
        values = np.array(column.levels, dtype=np.float64) if is_discrete_numeric(column) else extremes
        return values[(extremes[0] <= values) & (values <= extremes[1])]

    def round_and_clip_values(self, values: FloatArray, bounds: FloatArray, start_index: int = 0) -> FloatArray:
        """Round `values` (..., n) of the n numeric columns from `start_index` to their nearest valid values.

        `bounds` has shape (n_numeric, 2).
        """
        stop_index = start_index + values.shape[-1]
        precisions = self._precisions[start_index:stop_index]
        low, high = _round_bounds_inward(bounds[start_index:stop_index].T, precisions)
        rounded = np.minimum(np.maximum(round_to_resolution(values, precisions), low), high)
        for index in self._discrete_indices:
            if start_index <= index < stop_index:
                levels = self.list_valid_values(index, bounds[index])
                midpoints = (levels[:-1] + levels[1:]) / 2
                rounded[..., index - start_index] = levels[midpoints.searchsorted(values[..., index - start_index])]
        return rounded

    def compute_resolutions(self) -> FloatArray:
        """Return the median spacing of each numeric column's valid values, or 0 if every value is valid."""
        return np.array(
            [
                np.median(np.diff(column.levels))
                if is_discrete_numeric(column) and len(column.levels) > 1
                else column.coding.precision
                for column in self.columns[: self.n_numeric]
            ]
        )

    def is_float_matrix(self, adapter: TableAdapter) -> bool:
        """Return True if `adapter` wraps a float array that already has this layout."""
        return adapter.matrix is not None and adapter.matrix.dtype.kind == "f" and self.n_numeric == len(adapter.names)

    def write_imputed_cells(self, adapter: TableAdapter, cells: FloatArray, mask: BoolArray) -> TableLike:
        """Return a copy of the table in `adapter`, with the values of `cells` wherever `mask` is True."""
        adapter = self.schema.apply_parsers(adapter)
        if adapter.matrix is not None and self.is_float_matrix(adapter):
            return np.where(mask, cells, adapter.matrix).astype(adapter.matrix.dtype, copy=False)
        updates: dict[int, tuple[IntArray, Cells]] = {}
        for index in np.flatnonzero(mask.any(axis=0)).tolist():
            if index < self.n_numeric:
                rows = np.flatnonzero(mask[:, index])
                updates[self.schema_indices[index]] = rows, cells[rows, index]
            else:
                rows = np.flatnonzero(mask[:, index] & (cells[:, index] > 0))  # Code 0 has no level to write.
                levels = self.columns[index].levels
                codes = cells[rows, index].astype(get_code_dtype(len(levels)))
                updates[self.schema_indices[index]] = rows, Factor(codes, levels)
        return adapter.replace_cells(updates)
