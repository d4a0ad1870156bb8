"""Prepare level codes and level probabilities for `categorical_kernels`."""

from typing import NamedTuple

import numpy as np

from gapmix.jit import replay
from gapmix.jit.alignment import allocate_aligned, pad_to_vector_width
from gapmix.jit.simd import WIDTH
from gapmix.mixture.families import categorical_kernels as kernels
from gapmix.mixture.submodel import flatten_components
from gapmix.utils.typing import Array, FloatArray, IntArray


class PackedCodes(NamedTuple):
    """A chunk's level codes, as the arguments of the same names in `categorical_kernels`."""

    level_offsets: IntArray
    plan: IntArray
    pack_offsets: IntArray
    entries: Array
    table: FloatArray


def pack_codes(codes: Array, rows: slice, level_offsets: IntArray) -> PackedCodes:
    """Pack `rows` of `codes` (n_columns, n_rows). `level_offsets` holds the index of each column's first level."""
    plan = np.empty((len(codes), 3), dtype=np.int64)
    pack_offsets = np.empty(len(codes) + 1, dtype=np.int64)
    n_packs = kernels.plan_packs(codes, rows.start, rows.stop, plan, pack_offsets)
    entries = np.empty((n_packs, rows.stop - rows.start), dtype=np.uint32)
    kernels.write_entries(codes, rows.start, plan, pack_offsets, entries)
    table = allocate_aligned(int(pack_offsets[n_packs]) + WIDTH, WIDTH)
    return PackedCodes(level_offsets, plan, pack_offsets, entries, table)


class LevelTable(NamedTuple):
    """Level probabilities with their logarithms in the kernels' layout. All methods are replayable."""

    probabilities: FloatArray  # (n_starts, n_components, n_levels)
    log_probabilities: FloatArray  # (n_padded_components, n_levels)

    @classmethod
    def from_probabilities(cls, probabilities: FloatArray) -> LevelTable:
        """Return the table of `probabilities` (n_starts, n_components, n_levels)."""
        flat_probabilities = flatten_components(probabilities)
        n_flat_components, n_levels = flat_probabilities.shape
        log_probabilities = np.zeros((pad_to_vector_width(n_flat_components), n_levels))
        replay.log(flat_probabilities, out=log_probabilities[:n_flat_components])
        return cls(probabilities, log_probabilities)

    def add_log_density(self, codes: PackedCodes, buffer: FloatArray) -> None:
        """Add the log-probability of each row's observed `codes` to `buffer`."""
        replay.call_kernel(kernels.add_log_density, self.log_probabilities, *codes, buffer)

    def count_levels(self, codes: PackedCodes, posterior: FloatArray) -> FloatArray:
        """Return the count of each level in `codes`, weighted by `posterior`, with the shape of `probabilities`."""
        counts = replay.allocate_zeros(self.log_probabilities.shape)
        replay.call_kernel(kernels.count_levels, posterior, *codes, counts)
        n_starts, n_components, _ = self.probabilities.shape
        return counts[: n_starts * n_components].reshape(self.probabilities.shape)
