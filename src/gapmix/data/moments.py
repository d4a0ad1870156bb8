"""Compute the range and moments of numeric columns in one scan, without sorting."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gapmix.data import cell_kernels
from gapmix.data.adapters.base import TableAdapter
from gapmix.data.cell_kernels import MAX_ABS_VALUE, N_MOMENT_FIELDS
from gapmix.data.numeric_profile import make_non_finite_error
from gapmix.parallel.threads import make_slices, map_in_threads
from gapmix.utils.arrays import make_read_only_view
from gapmix.utils.typing import Array, FloatArray

_CELLS_PER_TASK = 1 << 19
_MIN_WIDTH = 64  # narrower rows are packed side by side, to fill the SIMD vectors
_MIN_ROWS_FOR_PACKING = 1000
_MAX_ROWS_FOR_GROUPING = 5000  # shorter columns are processed `_COLUMNS_PER_GROUP` at a time
_COLUMNS_PER_GROUP = 64


class ColumnMoments(NamedTuple):
    """Statistics of the observed values of several columns. Each field has shape (n_columns,)."""

    observed_weight: FloatArray
    minimum: FloatArray
    maximum: FloatArray
    mean: FloatArray
    std: FloatArray
    skewness: FloatArray


def _compute_block_moments(block: Array, weights: FloatArray) -> FloatArray:
    """Return the fields of `ColumnMoments` as rows, for a `block` of shape (n_rows, n_columns)."""
    # Shifting by one of the column's values avoids cancellation in the variance of large values, such as timestamps.
    origins = np.fmax.reduce(block[:: len(block) // 64 + 1], axis=0).astype(np.float64)
    width = block.shape[1]
    origins[~np.isfinite(origins)] = 0.0
    pack_size = 1 if len(weights) or len(block) < _MIN_ROWS_FOR_PACKING else max(1, _MIN_WIDTH // width)

    def accumulate_rows(rows: slice) -> FloatArray:
        n_packed = pack_size if (rows.stop - rows.start) % pack_size == 0 else 1
        out = np.zeros((N_MOMENT_FIELDS, n_packed * width))
        out[0] = np.inf
        out[1] = -np.inf
        packed_rows = block[rows].reshape(-1, n_packed * width)
        cell_kernels.accumulate_moments(packed_rows, weights[rows], np.tile(origins, n_packed), out)
        return out.reshape(N_MOMENT_FIELDS, n_packed, width)

    n_packable_rows = len(block) // pack_size * pack_size
    tasks = make_slices(n_packable_rows, pack_size * max(64, _CELLS_PER_TASK // width // pack_size))
    if n_packable_rows < len(block):
        tasks = [*tasks, slice(n_packable_rows, len(block))]
    partial_sums = np.hstack(map_in_threads(accumulate_rows, tasks))
    with np.errstate(all="ignore"):
        observed_weight = partial_sums[2].sum(axis=0)
        shift, mean_square, mean_cube = partial_sums[3:].sum(axis=1) / np.maximum(observed_weight, 1e-300)
        std = np.sqrt(np.maximum(mean_square - shift**2, 0.0))
        skewness = (mean_cube - 3 * shift * mean_square + 2 * shift**3) / std**3
    minimum, maximum = partial_sums[0].min(axis=0), partial_sums[1].max(axis=0)
    return np.array([observed_weight, minimum, maximum, origins + shift, std, skewness])


def compute_column_moments(adapter: TableAdapter, column_indices: Sequence[int], weights: FloatArray) -> ColumnMoments:
    """Return the moments of the ascending `column_indices`. Raise `InputError` if a column contains infinity."""
    if not column_indices:
        return ColumnMoments(*np.empty((N_MOMENT_FIELDS, 0)))

    def compute_group_moments(group: Sequence[int]) -> FloatArray:
        block = np.ascontiguousarray(adapter.read_numbers(group).T)
        return _compute_block_moments(make_read_only_view(block), weights)

    if adapter.matrix is not None:
        fields = _compute_block_moments(make_read_only_view(adapter.matrix), weights)
        if len(column_indices) != len(adapter.names):
            fields = fields[:, column_indices]
    else:
        group_size = 1 if adapter.n_rows > _MAX_ROWS_FOR_GROUPING else _COLUMNS_PER_GROUP
        groups = [column_indices[group] for group in make_slices(len(column_indices), group_size)]
        fields = np.hstack(adapter.map_columns(compute_group_moments, groups))
    moments = ColumnMoments(*fields)
    is_too_large = (moments.observed_weight > 0) & ~(np.maximum(-moments.minimum, moments.maximum) < MAX_ABS_VALUE)
    if is_too_large.any():
        raise make_non_finite_error(adapter.names[column_indices[int(is_too_large.argmax())]])
    return moments
