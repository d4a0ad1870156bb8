"""Kernels for categorical columns.

Adjacent columns are grouped into *packs*. The codes of a pack's columns are the digits of one mixed-radix number,
which indexes a lookup table of summed log-probabilities. A missing value has code 0 and log-probability 0. Each table
entry is a SIMD vector, so one lookup serves eight components, or eight starts in `run_batched_e_step`.

`plan` (n_columns, 3) holds each column's minimum code in the chunk, its radix (the number of codes from the minimum to
the maximum) and its pack index. `pack_offsets` holds the index of each pack's first table entry, and `level_offsets`
the index of each column's first level.
"""

from functools import partial

import numpy as np

from gapmix.jit.decorators import kernel, noalloc_kernel, subkernel
from gapmix.jit.simd import (
    WIDTH,
    Vector,
    broadcast_scalar,
    load_strided,
    load_vector,
    log,
    store_strided,
    store_vector,
    sum_lanes,
    where_less,
)
from gapmix.utils.typing import Array, FloatArray, IntArray

# Columns of `plan`.
_MIN_CODE = 0
_RADIX = 1
_PACK = 2

_MAX_PACK_ENTRIES = 256
_MAX_CACHED_ENTRIES = 4096
_MIN_DENSITY = 1e-250


@subkernel
def _assign_packs(plan: IntArray, capacity: int, pack_offsets: IntArray) -> int:
    """Group adjacent columns into packs of at most `capacity` table entries, and return the number of packs."""
    pack, n_entries = -1, capacity + 1
    pack_offsets[0] = 0
    for column in range(len(plan)):
        n_entries *= plan[column, _RADIX]
        if n_entries > capacity:
            pack, n_entries = pack + 1, plan[column, _RADIX]
        plan[column, _PACK] = pack
        pack_offsets[pack + 1] = pack_offsets[pack] + n_entries
    return pack + 1


@kernel
def plan_packs(codes: Array, first_row: int, end_row: int, plan: IntArray, pack_offsets: IntArray) -> int:
    """Fill `plan` and `pack_offsets` for the rows ``first_row:end_row``, and return the number of packs."""
    for column in range(len(codes)):
        cells = codes[column, first_row:end_row]
        min_code = max_code = cells[0]
        for i in range(len(cells)):
            code = cells[i]
            min_code = code if code < min_code else min_code
            max_code = code if code > max_code else max_code
        plan[column, _MIN_CODE], plan[column, _RADIX] = min_code, np.int64(max_code) - np.int64(min_code) + 1
    # A table must be small relative to the chunk to amortize its construction, and all tables must fit in cache.
    capacity = _MAX_PACK_ENTRIES
    while True:
        if capacity * 16 <= end_row - first_row or capacity <= 4:
            n_packs = _assign_packs(plan, capacity, pack_offsets)
            if pack_offsets[n_packs] <= _MAX_CACHED_ENTRIES or capacity <= 16:
                return n_packs
        capacity //= 2


@kernel
def write_entries(codes: Array, first_row: int, plan: IntArray, pack_offsets: IntArray, entries: Array) -> None:
    """Write the table index of each row in each pack to `entries` (n_packs, n_rows)."""
    stride = 0
    for column in range(len(codes)):
        min_code, pack = plan[column, _MIN_CODE], plan[column, _PACK]
        cells, pack_entries = codes[column, first_row : first_row + entries.shape[1]], entries[pack]
        if column == 0 or pack != plan[column - 1, _PACK]:
            shift, stride = np.uint32(pack_offsets[pack] - min_code), 1
            for i in range(len(pack_entries)):
                pack_entries[i] = cells[i] + shift
        else:
            shift, multiplier = np.uint32(min_code * stride), np.uint32(stride)
            for i in range(len(pack_entries)):
                pack_entries[i] += cells[i] * multiplier - shift
        stride *= plan[column, _RADIX]


@kernel
def add_log_density(
    log_probabilities: FloatArray,
    level_offsets: IntArray,
    plan: IntArray,
    pack_offsets: IntArray,
    entries: Array,
    table: FloatArray,
    buffer: FloatArray,
) -> None:
    """Add each row's log-density to `buffer`.

    `log_probabilities` has shape (n_padded_components, n_levels). `table` is scratch space.
    """
    for component in range(0, len(buffer), WIDTH):
        stride = 0
        for column in range(len(plan)):
            base = pack_offsets[plan[column, _PACK]]
            if column == 0 or plan[column, _PACK] != plan[column - 1, _PACK]:
                stride = 1
                store_vector(table, (base, 0), broadcast_scalar(0.0))
            for digit in range(plan[column, _RADIX] - 1, -1, -1):  # Digit 0 overwrites its input, so it comes last.
                code = plan[column, _MIN_CODE] + digit
                if code:
                    term = load_strided(log_probabilities, (component, level_offsets[column] + code - 1))
                else:
                    term = broadcast_scalar(0.0)
                for entry in range(base, base + stride):
                    store_vector(table, (entry + digit * stride, 0), load_vector(table, (entry, 0)) + term)
            stride *= plan[column, _RADIX]
        block = len(table) - WIDTH  # The last WIDTH entries are used to transpose a block of rows by components.
        for row in range(0, buffer.shape[1], WIDTH):
            for offset in range(0, WIDTH, 4):
                sum0 = sum1 = sum2 = sum3 = broadcast_scalar(0.0)
                row0 = np.uint64(row + offset)
                for pack in range(len(entries)):
                    sum0 += load_vector(table, (entries[pack, row0], 0))
                    sum1 += load_vector(table, (entries[pack, row0 + np.uint64(1)], 0))
                    sum2 += load_vector(table, (entries[pack, row0 + np.uint64(2)], 0))
                    sum3 += load_vector(table, (entries[pack, row0 + np.uint64(3)], 0))
                store_vector(table, (block + offset, 0), sum0)
                store_vector(table, (block + offset + 1, 0), sum1)
                store_vector(table, (block + offset + 2, 0), sum2)
                store_vector(table, (block + offset + 3, 0), sum3)
            for lane in range(WIDTH):
                index = (component + lane, row)
                store_vector(buffer, index, load_vector(buffer, index) + load_strided(table, (block, lane)))


@partial(subkernel, inline="always")  # Inlining in Numba's IR gives the same machine code as writing the loop out.
def _marginalize_digit(table: FloatArray, base: int, stride: int, digit: int) -> Vector:
    """Return the total count of the entries whose most significant digit is `digit`, and add them to those of digit 0.

    `base` is the pack's first entry in `table`, and `stride` is the number of entries for each value of that digit.
    """
    level_count = broadcast_scalar(0.0)
    for entry in range(base, base + stride):
        count = load_vector(table, (entry + digit * stride, 0))
        level_count += count
        if digit:
            store_vector(table, (entry, 0), load_vector(table, (entry, 0)) + count)
    return level_count


@kernel
def count_levels(
    responsibilities: FloatArray,
    level_offsets: IntArray,
    plan: IntArray,
    pack_offsets: IntArray,
    entries: Array,
    table: FloatArray,
    counts: FloatArray,
) -> None:
    """Write the weighted count of each level to `counts` (n_padded_components, n_levels), which must be zeroed."""
    for component in range(0, len(responsibilities), WIDTH):
        for entry in range(len(table)):
            store_vector(table, (entry, 0), broadcast_scalar(0.0))
        for row in range(0, responsibilities.shape[1], 2):
            weight0 = load_strided(responsibilities, (component, row))
            weight1 = load_strided(responsibilities, (component, row + 1))
            row0 = np.uint64(row)
            for pack in range(len(entries)):
                entry0, entry1 = entries[pack, row0], entries[pack, row0 + np.uint64(1)]
                store_vector(table, (entry0, 0), load_vector(table, (entry0, 0)) + weight0)
                store_vector(table, (entry1, 0), load_vector(table, (entry1, 0)) + weight1)
        stride = 0
        for column in range(len(plan) - 1, -1, -1):  # Marginalize each pack's digits, most significant first.
            base = pack_offsets[plan[column, _PACK]]
            if column == len(plan) - 1 or plan[column, _PACK] != plan[column + 1, _PACK]:
                stride = pack_offsets[plan[column, _PACK] + 1] - base
            stride //= plan[column, _RADIX]
            for digit in range(plan[column, _RADIX]):
                level_count = _marginalize_digit(table, base, stride, digit)
                code = plan[column, _MIN_CODE] + digit
                if code:
                    store_strided(counts, (component, level_offsets[column] + code - 1), level_count)


@noalloc_kernel
def run_batched_e_step(
    probabilities: FloatArray,
    mixing_weights: FloatArray,
    level_offsets: IntArray,
    plan: IntArray,
    pack_offsets: IntArray,
    entries: Array,
    row_weights: FloatArray,
    tables: FloatArray,
    tile: FloatArray,
    counts: FloatArray,
    component_sizes: FloatArray,
    log_likelihoods: FloatArray,
) -> bool:
    """Write `counts`, `component_sizes` and `log_likelihoods`, or return True if a row's density may underflow.

    This is the complete E-step of a model with only categorical columns, batched across EM starts. Each SIMD lane holds
    one start, so probabilities are multiplied and counted in one layout, with no exponential and no transposition.

    `probabilities` and `counts` have shape (n_components, n_levels, n_padded_starts), and `mixing_weights` and
    `component_sizes` (n_components, n_padded_starts). `tables` (2 * n_components, n_entries, 8) is scratch space for
    each component's probability table, followed by each component's count table. `tile` (n_components + 1, a multiple
    of 8, 8) is scratch space for the densities of a tile of rows.
    """
    n_components, n_columns, n_rows = len(mixing_weights), len(plan), len(row_weights)
    for start in range(0, len(log_likelihoods), WIDTH):
        # Build the probability tables, with the mixing weight folded into the first pack, and clear the counts.
        for k in range(n_components):
            table, count_table = tables[k], tables[n_components + k]
            stride = 0
            for column in range(n_columns):
                base = pack_offsets[plan[column, _PACK]]
                if column == 0 or plan[column, _PACK] != plan[column - 1, _PACK]:
                    stride = 1
                    initial = broadcast_scalar(1.0) if column else load_vector(mixing_weights, (k, start))
                    store_vector(table, (base, 0), initial)
                for digit in range(plan[column, _RADIX] - 1, -1, -1):  # Digit 0 overwrites its input, so it comes last.
                    code = plan[column, _MIN_CODE] + digit
                    if code:
                        factor = load_vector(probabilities, (k, level_offsets[column] + code - 1, start))
                    else:
                        factor = broadcast_scalar(1.0)
                    for entry in range(base, base + stride):
                        store_vector(table, (entry + digit * stride, 0), load_vector(table, (entry, 0)) * factor)
                        store_vector(count_table, (entry + digit * stride, 0), broadcast_scalar(0.0))
                stride *= plan[column, _RADIX]
            for level in range(counts.shape[1]):
                store_vector(counts, (k, level, start), broadcast_scalar(0.0))

        # Process a tile of rows one component at a time, so that the component's table stays in the L1 cache.
        log_likelihood = n_underflows = broadcast_scalar(0.0)
        for tile_start in range(0, n_rows, tile.shape[1]):
            n_tile_rows = tile.shape[1] if tile_start + tile.shape[1] < n_rows else n_rows - tile_start
            for k in range(n_components):
                table = tables[k]
                for row in range(0, n_tile_rows, 4):
                    row0 = np.uint64(tile_start + row)
                    product0 = product1 = product2 = product3 = broadcast_scalar(1.0)
                    for pack in range(len(entries)):
                        product0 *= load_vector(table, (entries[pack, row0], 0))
                        product1 *= load_vector(table, (entries[pack, row0 + np.uint64(1)], 0))
                        product2 *= load_vector(table, (entries[pack, row0 + np.uint64(2)], 0))
                        product3 *= load_vector(table, (entries[pack, row0 + np.uint64(3)], 0))
                    store_vector(tile, (k, row, 0), product0)
                    store_vector(tile, (k, row + 1, 0), product1)
                    store_vector(tile, (k, row + 2, 0), product2)
                    store_vector(tile, (k, row + 3, 0), product3)
            for row in range(n_tile_rows):
                weight = row_weights[tile_start + row]
                density = broadcast_scalar(0.0 if weight else 1.0)
                for k in range(n_components):
                    density += load_vector(tile, (k, row, 0))
                n_underflows += where_less(_MIN_DENSITY, density, 0.0, 1.0)
                log_likelihood += log(density) * weight
                store_vector(tile, (n_components, row, 0), weight / density)
            for k in range(n_components):
                count_table = tables[n_components + k]
                for row in range(0, n_tile_rows, 2):
                    row0 = np.uint64(tile_start + row)
                    weight0 = load_vector(tile, (k, row, 0)) * load_vector(tile, (n_components, row, 0))
                    weight1 = load_vector(tile, (k, row + 1, 0)) * load_vector(tile, (n_components, row + 1, 0))
                    for pack in range(len(entries)):
                        entry0, entry1 = entries[pack, row0], entries[pack, row0 + np.uint64(1)]
                        store_vector(count_table, (entry0, 0), load_vector(count_table, (entry0, 0)) + weight0)
                        store_vector(count_table, (entry1, 0), load_vector(count_table, (entry1, 0)) + weight1)
        if sum_lanes(n_underflows):
            return True
        store_vector(log_likelihoods, (start,), log_likelihood)

        # Marginalize each pack's digits, most significant first.
        for k in range(n_components):
            count_table = tables[n_components + k]
            stride = 0
            for column in range(n_columns - 1, -1, -1):
                base = pack_offsets[plan[column, _PACK]]
                if column == n_columns - 1 or plan[column, _PACK] != plan[column + 1, _PACK]:
                    stride = pack_offsets[plan[column, _PACK] + 1] - base
                stride //= plan[column, _RADIX]
                for digit in range(plan[column, _RADIX]):
                    level_count = _marginalize_digit(count_table, base, stride, digit)
                    code = plan[column, _MIN_CODE] + digit
                    if code:
                        store_vector(counts, (k, level_offsets[column] + code - 1, start), level_count)
            store_vector(component_sizes, (k, start), load_vector(count_table, (0, 0)))
    return False
