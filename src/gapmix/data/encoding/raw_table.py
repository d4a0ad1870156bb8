"""Encode a table as row-major raw numbers and level indices, for models that do not transform numbers."""

from dataclasses import dataclass

import numpy as np

from gapmix.data import cell_kernels
from gapmix.data.adapters.base import TableAdapter
from gapmix.data.cell_kernels import MAX_ABS_VALUE
from gapmix.data.column_types import LEVELS, NUMBERS
from gapmix.data.encoding.encoder import encode_levels
from gapmix.data.numeric_profile import make_non_finite_error
from gapmix.data.schema.schema import Schema
from gapmix.parallel.threads import make_slices, map_in_threads
from gapmix.utils.arrays import UNWEIGHTED, make_read_only_view
from gapmix.utils.memory import check_memory
from gapmix.utils.typing import Array, FloatArray, IntArray

_CODES_PER_TASK = 1 << 17
_NUMBERS_PER_TASK = 1 << 19


@dataclass(frozen=True)
class RawNumericTable:
    """Row-major numeric and categorical cells.

    Attributes
    ----------
    numbers : float64 ndarray of shape (n_rows, n_numeric)
        Untransformed values, with NaN for missing ones. It is a view of the input array if the layout allows.
    levels : uint32 ndarray of shape (n_rows, n_categorical)
        Each cell's index among the concatenated levels of all columns, or `n_levels` for a missing value.
    n_levels : int
        The total number of levels.
    has_missing : bool
        Whether `numbers` contains NaN.
    """

    numbers: FloatArray
    levels: Array
    n_levels: int
    has_missing: bool

    def __len__(self) -> int:
        return len(self.levels)

    def take_rows(self, rows: IntArray | slice) -> RawNumericTable:
        """Return a table with the given `rows`."""
        numbers = make_read_only_view(self.numbers[rows])
        return RawNumericTable(numbers, self.levels[rows], self.n_levels, self.has_missing)


def compute_level_offsets(schema: Schema) -> IntArray:
    """Return the offset of each categorical column among the concatenated levels, followed by their total number."""
    return np.cumsum([0, *(len(column.levels) for column in schema.get_block_columns(LEVELS))])


def encode_level_codes(adapter: TableAdapter, schema: Schema, weights: FloatArray = UNWEIGHTED) -> Array:
    """Return the codes of the columns in the `LEVELS` block, as an array of shape (n_columns, n_rows)."""
    block = encode_levels(schema.apply_parsers(adapter), schema, schema.get_block_indices(LEVELS), weights)
    return block.values[:, : adapter.n_rows]


def encode_level_indices(adapter: TableAdapter, schema: Schema, weights: FloatArray = UNWEIGHTED) -> Array:
    """Return `RawNumericTable.levels` for a table."""
    codes = encode_level_codes(adapter, schema, weights)
    offsets = compute_level_offsets(schema).astype(np.uint32)
    indices = np.empty((adapter.n_rows, len(codes)), dtype=np.uint32)

    def encode_rows(rows: slice) -> None:
        chunk = codes[:, rows]
        indices[rows] = np.where(chunk, chunk + (offsets[:-1, None] - np.uint32(1)), offsets[-1]).T

    if len(codes):
        map_in_threads(encode_rows, make_slices(adapter.n_rows, _CODES_PER_TASK // len(codes) + 1))
    return indices


def read_numeric_rows(adapter: TableAdapter, column_indices: list[int]) -> FloatArray:
    """Return columns in the layout of `RawNumericTable.numbers`, without checking for infinity."""
    check_memory(8.0 * adapter.n_rows * len(column_indices), "A dense copy of this table", "Use fewer columns.")
    return make_read_only_view(adapter.read_row_major(column_indices))


def has_missing_values(numbers: FloatArray, adapter: TableAdapter, column_indices: list[int]) -> bool:
    """Return True if `numbers`, rows from `read_numeric_rows`, contain NaN. Raise `InputError` for infinity."""
    has_missing, is_too_large = cell_kernels.screen_values(numbers.reshape(-1))
    if is_too_large:
        first_invalid = int((np.abs(numbers) >= MAX_ABS_VALUE).any(axis=0).argmax())
        raise make_non_finite_error(adapter.names[column_indices[first_invalid]])
    return has_missing


def read_finite_numbers(adapter: TableAdapter, column_indices: list[int]) -> tuple[FloatArray, bool]:
    """Return the result of `read_numeric_rows` and whether it contains NaN. Raise `InputError` for infinity."""
    numbers = read_numeric_rows(adapter, column_indices)
    if adapter.matrix is not None and len(column_indices) == len(adapter.names):
        minimum, maximum, has_missing = adapter.value_range
        if max(abs(minimum), abs(maximum)) < MAX_ABS_VALUE:
            return numbers, has_missing
    chunks = make_slices(adapter.n_rows, _NUMBERS_PER_TASK // max(len(column_indices), 1) + 1)
    return numbers, any(map_in_threads(lambda rows: has_missing_values(numbers[rows], adapter, column_indices), chunks))


def encode_raw_numeric_table(
    adapter: TableAdapter, schema: Schema, weights: FloatArray = UNWEIGHTED
) -> RawNumericTable:
    """Encode a table under a `schema` that was inferred with ``raw_numeric=True``."""
    adapter = schema.apply_parsers(adapter)
    numbers, has_missing = read_finite_numbers(adapter, schema.get_block_indices(NUMBERS))
    levels = encode_level_indices(adapter, schema, weights)
    return RawNumericTable(numbers, levels, int(compute_level_offsets(schema)[-1]), has_missing)


def get_raw_feature_names(schema: Schema) -> list[str]:
    """Return the names of the numeric columns, followed by ``column=level`` for each level of the other columns."""
    numeric_names = [str(schema.names[index]) for index in schema.get_block_indices(NUMBERS)]
    level_names = [
        f"{schema.names[index]}={level}"
        for index in schema.get_block_indices(LEVELS)
        for level in schema.columns[index].levels
    ]
    return numeric_names + level_names
