"""Kernels for Lloyd's algorithm on the arrays of a `RawNumericTable`.

A categorical cell counts as a one-hot vector, which is never materialized. A missing cell adds nothing to a distance.
The kernels share these arguments:

- `numbers` (n_rows, n_numeric) and `levels` (n_rows, n_categorical): the table. `origin` is subtracted from `numbers`.
- `centers` (n_centers, n_numeric + n_levels + 1): the numeric means relative to `origin`, the proportion of each
  level, and a 0 for the missing level.
- `center_norms` (n_centers,): the squared norm of the numeric part of each center.
- `level_distances` (n_levels + 1, n_padded_centers): the squared distance of each level from each center.
- `exact`: whether to sum squared differences. Otherwise the square is expanded, which is faster, but is less precise
  and cannot skip missing values.
- `sums` (2, n_centers, center width): the weighted sums of each cluster's values; and the weights of its missing
  values, with the cluster's total weight in the last column.
"""

import math

import numpy as np

from gapmix.jit.decorators import kernel, noalloc_subkernel
from gapmix.jit.simd import (
    WIDTH,
    broadcast_scalar,
    gather_rows,
    load_strided,
    load_vector,
    maximum,
    prefetch_element,
    sqrt,
    store_strided,
    store_vector,
    where_less,
    where_observed,
)
from gapmix.utils.typing import Array, FloatArray, IntArray

_CENTERS_PER_BLOCK = 4
_ROW_INDEX_PADDING = 3 * WIDTH  # `_compute_tile_distances` reads this far ahead in its row indices
_CACHE_LINE_VALUES = 8
_MAX_PREFETCHED_VALUES = 32


@noalloc_subkernel
def _compute_numeric_distance(
    numbers: FloatArray, origin: FloatArray, row: int | np.uint64, centers: FloatArray, k: int
) -> float:
    """Return the squared distance from one row to center `k` over the observed numeric columns."""
    distance = 0.0
    for j in range(numbers.shape[1]):
        difference = numbers[row, j] - origin[j] - centers[k, j]
        distance += difference * difference if difference == difference else 0.0
    return distance


@noalloc_subkernel
def _compute_tile_distances(
    numbers: FloatArray,
    levels: Array,
    origin: FloatArray,
    centers: FloatArray,
    center_norms: FloatArray,
    level_distances: FloatArray,
    exact: bool,
    rows: IntArray,
    first: int,
    tile: FloatArray,
    distances: FloatArray,
) -> None:
    """Write the squared distances from ``rows[first : first + 8]`` to each center to `distances` (n_padded_centers, 8).

    `tile` (n_numeric, 8) is a workspace for the transposed rows.
    """
    n_numeric, last_center = numbers.shape[1], len(centers) - 1
    tile_rows = (
        rows[first], rows[first + 1], rows[first + 2], rows[first + 3],
        rows[first + 4], rows[first + 5], rows[first + 6], rows[first + 7],
    )  # fmt: skip
    # The hardware prefetcher handles only short, consecutive rows.
    if tile_rows[7] - tile_rows[0] >= WIDTH or n_numeric > _CACHE_LINE_VALUES:
        for lane in range(WIDTH):
            for j in range(0, min(n_numeric + _CACHE_LINE_VALUES - 1, _MAX_PREFETCHED_VALUES), _CACHE_LINE_VALUES):
                prefetch_element(numbers, (rows[np.uint64(first + lane + 2 * WIDTH)], j))
    if last_center < _CENTERS_PER_BLOCK <= n_numeric // 8:
        # With few centers and wide rows, transposing the rows costs more than it saves.
        for lane in range(WIDTH):
            for k in range(last_center + 1):
                distances[k, lane] = _compute_numeric_distance(
                    numbers, origin, np.uint64(rows[first + lane]), centers, k
                )
    else:
        row_norms = broadcast_scalar(0.0)
        for j in range(n_numeric):
            x = gather_rows(numbers, tile_rows, j) - origin[j]
            store_vector(tile, (j, 0), x)
            row_norms += x * x
        for k in range(0, last_center + 1, _CENTERS_PER_BLOCK):
            k1, k2, k3 = min(k + 1, last_center), min(k + 2, last_center), min(k + 3, last_center)
            sum0 = sum1 = sum2 = sum3 = broadcast_scalar(0.0)
            if exact:
                for j in range(n_numeric):
                    x = load_vector(tile, (j, 0))
                    sum0 += where_observed(x, (x - centers[k, j]) * (x - centers[k, j]))
                    sum1 += where_observed(x, (x - centers[k1, j]) * (x - centers[k1, j]))
                    sum2 += where_observed(x, (x - centers[k2, j]) * (x - centers[k2, j]))
                    sum3 += where_observed(x, (x - centers[k3, j]) * (x - centers[k3, j]))
            else:
                for j in range(n_numeric):
                    x = load_vector(tile, (j, 0))
                    sum0 += x * centers[k, j]
                    sum1 += x * centers[k1, j]
                    sum2 += x * centers[k2, j]
                    sum3 += x * centers[k3, j]
                sum0, sum1 = row_norms + center_norms[k] - sum0 * 2.0, row_norms + center_norms[k1] - sum1 * 2.0
                sum2, sum3 = row_norms + center_norms[k2] - sum2 * 2.0, row_norms + center_norms[k3] - sum3 * 2.0
            store_vector(distances, (k, 0), sum0)
            store_vector(distances, (k + 1, 0), sum1)
            store_vector(distances, (k + 2, 0), sum2)
            store_vector(distances, (k + 3, 0), sum3)
    if levels.shape[1]:
        for lane in range(WIDTH):
            row = np.uint64(rows[first + lane])
            for k in range(0, last_center + 1, WIDTH):
                distance = load_strided(distances, (k, lane))
                for column in range(levels.shape[1]):
                    distance += load_vector(level_distances, (levels[row, column], k))
                store_strided(distances, (k, lane), distance)


@noalloc_subkernel
def _accumulate_row(
    numbers: FloatArray, levels: Array, origin: FloatArray, row: int, weight: float, k: int, sums: FloatArray
) -> None:
    """Add one row with `weight` to the `sums` of cluster `k`."""
    n_numeric, weight_column = numbers.shape[1], sums.shape[2] - 1
    for j in range(n_numeric):
        value = numbers[row, j] - origin[j]
        sums[0, k, j] += weight * value if value == value else 0.0
        sums[1, k, j] += 0.0 if value == value else weight
    for column in range(levels.shape[1]):
        sums[0, k, n_numeric + levels[row, column]] += weight
    sums[1, k, weight_column] += weight


@kernel
def reassign_rows(
    numbers: FloatArray,
    levels: Array,
    origin: FloatArray,
    centers: FloatArray,
    center_norms: FloatArray,
    level_distances: FloatArray,
    exact: bool,
    weights: FloatArray,
    margin_decrements: FloatArray,
    labels: Array,
    margins: FloatArray,
    sums: FloatArray,
) -> int:
    """Set `labels` to each row's nearest center, and return the number of changed rows with positive weight.

    The changes are added to `sums`, unless it is empty. A row's margin is a lower bound on the distance to its
    second-nearest center minus that to its nearest (Hamerly, 2010). It decreases by ``margin_decrements[label]``, and
    the row's distances are recomputed only when it is no longer positive.
    """
    stale_rows, n_stale = np.empty(len(labels) + _ROW_INDEX_PADDING, dtype=np.int64), 0
    for row in range(len(labels)):
        margin = margins[row] - margin_decrements[np.uint32(max(labels[row], 0))]
        margins[row], stale_rows[np.uint64(n_stale)] = margin, row
        n_stale += not margin > 0  # a branch-free append
    stale_rows[n_stale : n_stale + _ROW_INDEX_PADDING] = len(labels) - 1
    tile, distances = np.empty((numbers.shape[1], WIDTH)), np.zeros((level_distances.shape[1], WIDTH))
    n_changed = 0
    for first in range(0, n_stale, WIDTH):
        _compute_tile_distances(
            numbers, levels, origin, centers, center_norms, level_distances, exact, stale_rows, first, tile, distances
        )
        best, second, label = load_vector(distances, (0, 0)), broadcast_scalar(math.inf), broadcast_scalar(0.0)
        for k in range(1, len(centers)):
            distance = load_vector(distances, (k, 0))
            larger = maximum(distance, best)
            second, label = where_less(larger, second, larger, second), where_less(distance, best, k, label)
            best = where_less(distance, best, distance, best)
        # Rows 0 and 1 of `distances` are reused for the labels and the margins, which allow for rounding error.
        store_vector(distances, (0, 0), label)
        store_vector(distances, (1, 0), sqrt(maximum(second, 0.0)) * (1 - 1e-7) - sqrt(maximum(best, 0.0)))
        for lane in range(min(WIDTH, n_stale - first)):
            row, new_label = stale_rows[first + lane], int(distances[0, lane])
            margins[row] = distances[1, lane]
            if new_label != labels[row]:
                weight = weights[row] if len(weights) else 1.0
                if len(sums):
                    _accumulate_row(numbers, levels, origin, row, weight, new_label, sums)
                    if labels[row] >= 0:
                        _accumulate_row(numbers, levels, origin, row, -weight, int(labels[row]), sums)
                labels[row] = new_label
                n_changed += weight > 0
    return n_changed


@kernel
def sum_by_label(
    numbers: FloatArray, levels: Array, origin: FloatArray, weights: FloatArray, labels: Array, sums: FloatArray
) -> None:
    """Add each row with a non-negative label to the `sums` of its cluster."""
    for row in range(len(labels)):
        if labels[row] >= 0:
            _accumulate_row(numbers, levels, origin, row, weights[row] if len(weights) else 1.0, int(labels[row]), sums)


@kernel
def compute_assigned_distances(
    numbers: FloatArray,
    levels: Array,
    origin: FloatArray,
    centers: FloatArray,
    level_distances: FloatArray,
    labels: Array,
    out: FloatArray,
) -> None:
    """Write each row's squared distance to its assigned center to `out`."""
    for row in range(len(labels)):
        k = int(labels[row])
        distance = _compute_numeric_distance(numbers, origin, row, centers, k)
        for column in range(levels.shape[1]):
            distance += level_distances[levels[row, column], k]
        out[row] = distance


@kernel
def compute_distances(
    numbers: FloatArray,
    levels: Array,
    origin: FloatArray,
    centers: FloatArray,
    center_norms: FloatArray,
    level_distances: FloatArray,
    exact: bool,
    out: FloatArray,
) -> None:
    """Write each row's Euclidean distance to each center to `out` (n_rows, n_centers)."""
    rows = np.minimum(np.arange(len(out) + _ROW_INDEX_PADDING), len(out) - 1)
    tile, distances = np.empty((numbers.shape[1], WIDTH)), np.zeros((level_distances.shape[1], WIDTH))
    for first in range(0, len(out), WIDTH):
        _compute_tile_distances(
            numbers, levels, origin, centers, center_norms, level_distances, exact, rows, first, tile, distances
        )
        for k in range(len(centers)):
            store_vector(distances, (k, 0), sqrt(maximum(load_vector(distances, (k, 0)), 0.0)))
        for lane in range(min(WIDTH, len(out) - first)):
            for k in range(len(centers)):
                out[first + lane, k] = distances[k, lane]
