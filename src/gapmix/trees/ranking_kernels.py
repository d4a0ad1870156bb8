"""Kernels that replace numeric values by their dense ranks.

`columns` has shape (n_columns, n_rows). `ranks` receives ranks from 1, or 0 for a missing value. `rank_bounds` receives
the minimum and maximum value of each rank, and `rank_counts` the number of ranks in each column.
"""

import math

import numpy as np

from gapmix.jit.decorators import noalloc_kernel
from gapmix.utils.typing import Array, FloatArray, IntArray

MAX_RANK = 65_535
_MAX_INTEGER_RANGE = 512
_MAX_EXACT_INTEGER = 1e15
_EXACT_TAIL_SIZE = 4096  # with more than MAX_RANK distinct values, this many at each end still get a rank each
_MAX_SWAPS_PER_ROW = 4


@noalloc_kernel
def rank_integer_columns(columns: FloatArray, ranks: Array, rank_bounds: FloatArray, rank_counts: IntArray) -> None:
    """Rank, without sorting, the columns of integers that span a small range. Other columns get a count of 0.

    NaN in `columns` is overwritten by infinity, which sorts faster.
    """
    for column in range(len(columns)):
        values, minimum, maximum = columns[column], math.inf, -math.inf
        for i in range(len(values)):
            minimum = values[i] if values[i] < minimum else minimum
            maximum = values[i] if values[i] > maximum else maximum
            values[i] = values[i] if values[i] == values[i] else math.inf
        is_integer = (
            0 <= maximum - minimum < min(_MAX_INTEGER_RANGE, rank_bounds.shape[1])
            and minimum % 1 == 0
            and abs(minimum) < _MAX_EXACT_INTEGER
        )
        if is_integer:
            for i in range(len(values)):
                rank = np.int32(values[i] - minimum + 1 if values[i] <= maximum else 0.0)
                is_integer &= (rank == 0) | (rank - 1 + minimum == values[i])
                ranks[column, i] = rank
        rank_counts[column] = int(maximum - minimum + 1) if is_integer else 0
        for offset in range(rank_counts[column]):
            rank_bounds[column, offset, 0] = rank_bounds[column, offset, -1] = minimum + offset


@noalloc_kernel
def pack_sort_keys(columns: FloatArray, column_indices: IntArray, row_mask: int, keys: IntArray) -> None:
    """Write int64 `keys` that sort almost like the values, with the row index in the bits of `row_mask`.

    Sorting these keys is faster than an argsort of the values.
    """
    column_bits = columns.view(np.int64)
    for index in range(len(column_indices)):
        bits = column_bits[column_indices[index]]
        for i in range(len(bits)):
            keys[index, i] = (bits[i] ^ (bits[i] >> 63 & 0x7FFFFFFFFFFFFFFF)) & ~row_mask | i


@noalloc_kernel
def rank_presorted_columns(
    columns: FloatArray,
    column_indices: IntArray,
    row_orders: IntArray,
    sorted_values: FloatArray,
    ranks: Array,
    rank_bounds: FloatArray,
    rank_counts: IntArray,
) -> None:
    """Rank the columns in `column_indices`, given `row_orders` that almost sort them.

    Insertion sort completes the order in the scratch array `sorted_values`. A column that needs too many swaps gets a
    count of -1.
    """
    for index in range(len(column_indices)):
        column, order, n_distinct, previous = column_indices[index], row_orders[index], 0, -math.inf
        for i in range(len(order)):
            sorted_values[i] = columns[column, np.uint64(order[i])]
        remaining_swaps = _MAX_SWAPS_PER_ROW * len(order)
        for i in range(1, len(order)):
            j = i
            while j and sorted_values[j - 1] > sorted_values[j] and remaining_swaps:
                sorted_values[j - 1], sorted_values[j] = sorted_values[j], sorted_values[j - 1]
                order[j - 1], order[j] = order[j], order[j - 1]
                j, remaining_swaps = j - 1, remaining_swaps - 1
        if not remaining_swaps:
            rank_counts[column] = -1
            continue
        if len(order) > MAX_RANK:
            for i in range(len(order)):
                n_distinct += (sorted_values[i] > previous) & (sorted_values[i] < math.inf)
                previous = sorted_values[i]
        n_interior, distinct_index, rank, previous = n_distinct - 2 * _EXACT_TAIL_SIZE, -1, -1, -math.inf
        for i in range(len(order)):
            value = sorted_values[i]
            if value == math.inf:
                ranks[column, np.uint64(order[i])] = 0
                continue
            if value > previous:
                distinct_index += 1
                interior_index = distinct_index - _EXACT_TAIL_SIZE
                is_exact = n_distinct <= MAX_RANK or not 0 <= interior_index < n_interior
                if (
                    is_exact
                    or interior_index * (MAX_RANK - 2 * _EXACT_TAIL_SIZE) >= (rank + 1 - _EXACT_TAIL_SIZE) * n_interior
                ):
                    rank += 1
                    rank_bounds[column, rank, 0] = value
            rank_bounds[column, rank, -1] = previous = value
            ranks[column, np.uint64(order[i])] = rank + 1
        rank_counts[column] = rank + 1
