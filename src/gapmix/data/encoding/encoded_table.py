"""The encoded form of a table: blocks of columns, row weights, labels, covariates and units."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from gapmix.data.column_types import MISSING, NUMBERS
from gapmix.data.encoding.blocks import Block, CellPredicate, CodeBlock
from gapmix.data.schema.schema import Schema
from gapmix.jit.alignment import pad_to_vector_width
from gapmix.parallel.threads import make_slices
from gapmix.utils.arrays import concatenate_ranges, sum_by_group
from gapmix.utils.resampling import sample_weighted_rows
from gapmix.utils.typing import Array, FloatArray, IntArray

_TILE_ROWS = 256
_MAX_COVARIATE_PATTERNS = 64
_PATTERN_SCREENING_ROWS = 256  # the first rows reject most tables cheaply
_ROWS_PER_SAMPLED_UNIT = 3  # in a subsample, a unit of n rows counts as n / this many units, and at least 1
_ROWS_PER_SEGMENT = 40
_DEDUPLICATION_SCREENING_ROWS = 4096
_MAX_DISTINCT_FRACTION = 0.97  # above this, deduplication costs more than it saves


class UnitLayout(NamedTuple):
    """The location of multi-row units. Units are packed into tiles, and each tile is padded to the vector width.

    Attributes
    ----------
    starts, lengths : ndarray of shape (n_units,)
        The first encoded row of each unit, and its number of rows.
    tile_bounds : ndarray of shape (n_tiles + 1,)
        The first encoded row of each tile, followed by the total.
    row_indices : ndarray of shape (n_rows,)
        The encoded row of each input row.
    is_sized_by_rows : bool
        Whether the units are so long that the sample size is the number of rows.
    """

    starts: IntArray
    lengths: IntArray
    tile_bounds: IntArray
    row_indices: IntArray
    is_sized_by_rows: bool = False


@dataclass(frozen=True)
class EncodedTable:
    """A table as the arrays that kernels read.

    A *unit* is an independent observation: a row, or all rows of a subject or cluster. Chunks and selections never
    split a unit.

    Attributes
    ----------
    blocks : dict of str to Block
        The encoded columns, by block name.
    weights : ndarray of shape (n_padded,)
        Row weights. They are 0 for padding, for rows with no observed value, and for rows with a missing covariate.
    n_rows : int
        The number of input rows.
    labels : ndarray of shape (n_padded,) or (0,)
        Each row's class or, with covariates, its observed group; -1 if unknown.
    covariates : ndarray of shape (n_terms, n_padded) or (0, 0)
        The intercept and the covariate terms. All are 0 in a row with a missing covariate.
    units : UnitLayout or None
        None if each row is a unit.
    """

    blocks: dict[str, Block]
    weights: FloatArray
    n_rows: int
    labels: IntArray = field(default_factory=lambda: np.empty(0, dtype=np.intp))
    covariates: FloatArray = field(default_factory=lambda: np.empty((0, 0)))
    units: UnitLayout | None = None

    @property
    def unit_weights(self) -> FloatArray:
        """The weight of each unit, of shape (n_units,)."""
        return self.weights[: self.n_rows] if self.units is None else self.weights[self.units.starts]

    @cached_property
    def total_weight(self) -> float:
        """The sample size: the total weight of the units, or of the rows if ``units.is_sized_by_rows``."""
        if self.units is not None and self.units.is_sized_by_rows:
            return float(self.weights[self.units.row_indices].sum())
        return float((self.weights if self.units is None else self.unit_weights).sum())

    @property
    def has_only_levels(self) -> bool:
        """Whether every block holds level codes, so that duplicate rows are likely."""
        return all(isinstance(block, CodeBlock) for block in self.blocks.values())

    @cached_property
    def covariate_patterns(self) -> tuple[FloatArray, IntArray] | None:
        """The padded distinct columns of `covariates` and each row's index among them; None if there are many."""
        if len(np.unique(self.covariates[:, :_PATTERN_SCREENING_ROWS], axis=1).T) > _MAX_COVARIATE_PATTERNS:
            return None
        codes = np.array([np.unique(term, return_inverse=True)[1] for term in self.covariates])
        _, first_rows, pattern_indices = np.unique(compute_row_keys(codes), return_index=True, return_inverse=True)
        if len(first_rows) > _MAX_COVARIATE_PATTERNS:
            return None
        return self.covariates[:, np.resize(first_rows, pad_to_vector_width(len(first_rows)))], pattern_indices

    def select_unit_results(self) -> Self:
        """Return a copy whose `remove_padding` returns one result per unit, taken from the unit's first row."""
        if self.units is None:
            return self
        table = replace(self, n_rows=len(self.units.starts), units=self.units._replace(row_indices=self.units.starts))
        vars(table)["total_weight"] = self.total_weight  # sets the cached property, since the sample size is unchanged
        return table

    def remove_padding(self, results: Array) -> Array:
        """Return the entries of `results`, of shape (n_padded, ...), that belong to the input rows, in input order."""
        return results[: self.n_rows] if self.units is None else results[self.units.row_indices]

    def split_chunks(self, chunk_size: int) -> list[slice]:
        """Split the padded rows between units into chunks of about `chunk_size`, a multiple of the vector width."""
        if self.units is None:
            return make_slices(len(self.weights), chunk_size)
        tile_bounds = self.units.tile_bounds
        starts = tile_bounds[tile_bounds.searchsorted(np.arange(0, tile_bounds[-1], chunk_size))]
        return [slice(start, stop) for start, stop in pairwise(np.union1d(starts, tile_bounds[-1:]).tolist())]

    def _gather_rows(self, rows: IntArray, weights: FloatArray, n_rows: int, units: UnitLayout | None = None) -> Self:
        return type(self)(
            blocks={name: block.take_rows(rows) for name, block in self.blocks.items()},
            weights=weights,
            n_rows=n_rows,
            labels=self.labels[rows] if len(self.labels) else self.labels,
            covariates=self.covariates.take(rows, axis=1) if len(self.covariates) else self.covariates,
            units=units,
        )

    def _pack_units(self, rows: IntArray, lengths: IntArray, weights: FloatArray, order: IntArray | slice) -> Self:
        """Pack `rows`, consecutive units of the given `lengths`, into tiles. ``rows[order]`` is input order."""
        offsets = lengths.cumsum() - lengths
        _, first_units, tile_indices = np.unique(offsets // _TILE_ROWS, return_index=True, return_inverse=True)
        tile_bounds = np.cumsum([0, *map(pad_to_vector_width, np.add.reduceat(lengths, first_units).tolist())])
        starts = offsets + (tile_bounds[:-1] - offsets[first_units])[tile_indices]
        packed_indices = concatenate_ranges(starts, lengths)
        padded_rows = np.zeros(tile_bounds[-1], dtype=np.intp)
        padded_rows[packed_indices] = rows
        row_weights = sum_by_group(packed_indices, weights.repeat(lengths), len(padded_rows))
        units = UnitLayout(
            starts=starts,
            lengths=lengths,
            tile_bounds=tile_bounds,
            row_indices=packed_indices[order],
            is_sized_by_rows=self.units is not None and self.units.is_sized_by_rows,
        )
        return self._gather_rows(padded_rows, row_weights, len(rows), units)

    def group_rows_into_units(
        self, unit_indices: IntArray, steps: IntArray, weights: FloatArray, min_length: int, is_sized_by_rows: bool
    ) -> Self:
        """Group the rows into units, inserting an all-missing row for each step that has none.

        Parameters
        ----------
        unit_indices, steps : ndarray of shape (n_rows,)
            Each row's unit, and its offset within that unit.
        weights : ndarray of shape (n_units,)
        min_length : int
            Shorter units are extended to this number of rows.
        is_sized_by_rows : bool
            See `UnitLayout`.
        """
        lengths = np.full(len(weights), min_length)
        np.maximum.at(lengths, unit_indices, steps + 1)
        offsets = lengths.cumsum() - lengths
        grouped_indices = offsets[unit_indices] + steps
        input_rows = np.full(lengths.sum(), -1)
        input_rows[grouped_indices] = np.arange(len(grouped_indices))
        # An inserted row copies the covariates of the unit's previous input row, or else of its first.
        is_inserted = input_rows < 0
        donors = np.where(is_inserted, 0, np.arange(len(input_rows)))
        donors[offsets] = np.minimum.reduceat(np.where(is_inserted, len(input_rows), donors), offsets)
        table = self._pack_units(input_rows[np.maximum.accumulate(donors)], lengths, weights, grouped_indices)
        assert table.units is not None
        blocks = table.blocks
        if len(grouped_indices) < len(input_rows):
            is_input_row = np.bincount(table.units.row_indices, minlength=len(table.weights)) > 0
            blocks = {name: block.mask_other_rows(is_input_row) for name, block in blocks.items()}
        units = table.units._replace(is_sized_by_rows=is_sized_by_rows)
        return replace(table, blocks=blocks, n_rows=len(grouped_indices), units=units)

    def take_units(self, units: IntArray, weights: FloatArray | None = None) -> Self:
        """Return a table of the given `units`, with new `weights` or by default their current ones."""
        weights = self.unit_weights[units] if weights is None else weights
        if self.units is None:
            padded_rows = np.resize(units, pad_to_vector_width(len(units)))
            return self._gather_rows(padded_rows, pad_weights(weights), len(units))
        lengths = self.units.lengths[units]
        rows = concatenate_ranges(self.units.starts[units], lengths)
        return self._pack_units(rows, lengths, weights, slice(None))

    def _split_into_segments(self) -> Self:
        """Return the same rows with each unit split into units of at most `_ROWS_PER_SEGMENT` rows."""
        assert self.units is not None
        n_segments = -(-self.units.lengths // _ROWS_PER_SEGMENT)
        offsets = _ROWS_PER_SEGMENT * concatenate_ranges(0, n_segments)
        lengths = np.minimum(self.units.lengths.repeat(n_segments) - offsets, _ROWS_PER_SEGMENT)
        starts = self.units.starts.repeat(n_segments) + offsets
        return replace(self, units=self.units._replace(starts=starts, lengths=lengths))

    def subsample_units(self, n_units: int, rng: np.random.Generator) -> Self:
        """Return a weighted sample of about `n_units` units, reweighted to the table's total weight.

        A unit of many rows counts as several, and very long units are first split into segments.
        """
        if self.units is not None:
            mean_length = self.units.lengths.mean()
            if (
                self.units.is_sized_by_rows
                and mean_length > 2 * _ROWS_PER_SEGMENT
                and _ROWS_PER_SAMPLED_UNIT * n_units < self.n_rows
            ):
                return self._split_into_segments().subsample_units(n_units, rng)
            n_units = max(int(n_units / max(mean_length / _ROWS_PER_SAMPLED_UNIT, 1)), 1)
        weights = self.unit_weights
        return self if len(weights) <= n_units else self.take_units(*sample_weighted_rows(weights, n_units, rng))

    def select_columns(self, schema: Schema) -> Self:
        """Return the table with only the columns that `schema` models, which must be a subset of the current ones."""
        blocks = {name: self.blocks[name].select_columns(indices) for name, indices in schema.blocks.items()}
        return replace(self, blocks=blocks)

    def with_labels(self, labels: IntArray, weights: FloatArray) -> Self:
        """Return the table with class `labels`. A labeled row gets its entry of `weights` even if it is all missing."""
        assert self.units is None, "labels must be set before the rows are grouped into units"
        row_weights = np.where(labels >= 0, weights if len(weights) else 1.0, self.unit_weights)
        padded_labels = np.pad(labels, (0, len(self.weights) - len(labels)), "wrap")
        return replace(self, weights=pad_weights(row_weights), labels=padded_labels)

    def mask_cells(self, is_masked: CellPredicate, keep_pattern: bool = True) -> Self:
        """Mask the cells that satisfy `is_masked`, and also their missingness indicators unless `keep_pattern`."""
        masked_blocks = {
            name: block.mask_cells(is_masked)
            for name, block in self.blocks.items()
            if name != MISSING or not keep_pattern
        }
        return replace(self, blocks=self.blocks | masked_blocks)

    def add_jitter(self, schema: Schema, rng: np.random.Generator) -> Self:
        """Return the table with `AffineCodec.add_jitter` applied to each continuous column."""
        block = self.blocks.get(NUMBERS)
        if block is None:
            return self
        pairs = zip(schema.get_block_columns(NUMBERS), block.values, strict=True)
        values = np.array([column.coding.add_jitter(standard, rng) for column, standard in pairs])
        return replace(self, blocks=self.blocks | {NUMBERS: replace(block, values=values)})

    def sort_by_missing_pattern(self) -> Self:
        """Make rows with the same missing continuous columns adjacent, so that kernels can reuse work between them."""
        if NUMBERS not in self.blocks or not self.blocks[NUMBERS].has_missing or self.units:
            return self
        is_missing = np.isnan(self.blocks[NUMBERS].values[:, : self.n_rows])
        column_order = np.argsort(-is_missing.sum(axis=1))
        return self.take_units(np.argsort(compute_row_keys(is_missing[column_order].view(np.uint8)), kind="stable"))

    def deduplicate_rows(self, always: bool = False) -> Self:
        """Merge rows with equal levels and covariates, summing their weights.

        Tables with numeric blocks, class labels or multi-row units are returned unchanged. So are those with few
        duplicates, unless `always`.
        """
        if not self.has_only_levels or (len(self.labels) and not len(self.covariates)) or self.units:
            return self

        def compute_keys(n_rows: int) -> IntArray:
            codes = [block.values[:, :n_rows] for name, block in self.blocks.items() if name != MISSING]
            codes += [np.unique(term[:n_rows], return_inverse=True)[1][None] for term in self.covariates]
            return compute_row_keys(np.concatenate(codes) if len(codes) > 1 else codes[0])

        n_screened = min(self.n_rows, _DEDUPLICATION_SCREENING_ROWS)
        if not always and len(np.unique(compute_keys(n_screened))) > _MAX_DISTINCT_FRACTION * n_screened:
            return self
        _, groups = np.unique(compute_keys(self.n_rows), return_inverse=True)
        representatives = np.empty(groups.max() + 1, dtype=np.intp)
        representatives[groups] = np.arange(self.n_rows)
        return self.take_units(representatives, sum_by_group(groups, self.unit_weights))


def compute_row_keys(codes: Array) -> IntArray:
    """Return one integer per row of `codes`, of shape (n_columns, n_rows), that is equal exactly for equal rows."""
    keys = np.zeros(codes.shape[1], dtype=np.int64)
    n_keys = 1
    for column, max_code in zip(codes, codes.max(axis=1).tolist(), strict=True):
        if n_keys * (max_code + 1) >= 2**63:  # renumber the keys before they overflow
            distinct_keys, keys = np.unique(keys, return_inverse=True)
            n_keys = len(distinct_keys)
            if n_keys == len(keys):
                break
        keys *= max_code + 1
        keys += column
        n_keys *= max_code + 1
    return keys


def pad_weights(weights: FloatArray) -> FloatArray:
    """Return a copy of `weights` that is padded with zeros to a multiple of the vector width."""
    padded_weights = np.zeros(pad_to_vector_width(len(weights)))
    padded_weights[: len(weights)] = weights
    return padded_weights
