"""The categorical family and its base classes. Binary columns are the two-level case."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple, Protocol, Self

import numpy as np

from gapmix.data.codecs.levels import CategoricalCodec
from gapmix.data.column import Column
from gapmix.data.encoding.encoded_table import EncodedTable
from gapmix.jit import replay
from gapmix.jit.alignment import allocate_aligned, pad_to_vector_width
from gapmix.jit.simd import WIDTH
from gapmix.mixture.families import categorical_kernels
from gapmix.mixture.families.family import Family
from gapmix.mixture.families.level_tables import LevelTable, PackedCodes, pack_codes
from gapmix.mixture.families.marginals import CategoricalMarginal
from gapmix.mixture.simplex import build_simplex_parameterization, compute_simplex_mode
from gapmix.mixture.submodel import ArrayRecord, LocalParameterization, ParameterRow
from gapmix.mixture.thresholds import MODEL_THRESHOLDS
from gapmix.utils.records import stored
from gapmix.utils.typing import Array, FloatArray, IntArray

_BATCHED_TILE_ROWS = 328
_MAX_BATCHED_LOG_PATTERNS = 300.0  # Beyond this, products of probabilities are likely to underflow.
_MAX_BATCHED_LEVELS = 4000  # Summed over the components. Larger tables do not fit in cache.


class ProbabilityRecord(ArrayRecord, Protocol):
    """Parameters that include level probabilities."""

    @property
    def probabilities(self) -> FloatArray:
        """The probabilities, of shape (n_starts, n_components, n_levels)."""


@stored("categorical", "probabilities")
class CategoricalParameters(NamedTuple):
    """Probabilities of shape (n_starts, n_components, n_levels), with the levels of all columns concatenated."""

    probabilities: FloatArray


@stored("categorical_statistics", "counts")
class CategoricalStatistics(NamedTuple):
    """The weighted count of each level, with the shape of the probabilities."""

    counts: FloatArray


class LevelFamily[Parameters: ProbabilityRecord, Prepared](
    Family[Parameters, CategoricalStatistics, Prepared, PackedCodes]
):
    """Base class for columns of levels, with Dirichlet priors centered on the overall frequencies."""

    @cached_property
    def codecs(self) -> list[CategoricalCodec]:
        """The codec of each column."""
        return [column.coding for column in self.columns]

    @cached_property
    def level_counts(self) -> IntArray:
        """The number of levels of each column."""
        return np.array([len(codec.levels) for codec in self.codecs])

    @cached_property
    def level_offsets(self) -> IntArray:
        """The index of each column's first level among the concatenated levels."""
        return np.cumsum(self.level_counts) - self.level_counts

    @cached_property
    def frequencies(self) -> FloatArray:
        """The overall relative frequency of each level within its column."""
        return np.concatenate([codec.frequencies for codec in self.codecs])

    @cached_property
    def pseudo_counts(self) -> FloatArray:
        """The prior's pseudo-count of each level: the Dirichlet concentration minus 1."""
        if self.prior.level_pseudo_count is not None:
            return np.full(len(self.frequencies), float(self.prior.level_pseudo_count))
        return self.prior.pseudo_rows * self.frequencies

    @property
    def n_parameters(self) -> int:
        return self.n_components * int((self.level_counts - 1).sum())

    @property
    def log_n_patterns(self) -> float:
        return float(np.log(self.level_counts).sum())

    @property
    def budget_weight(self) -> float:
        return 1.0 + 0.4 * len(self.columns)

    def should_zero_padding(self, table: EncodedTable) -> bool:
        return True

    def compute_embedding(self, table: EncodedTable) -> FloatArray:
        return embed_levels(self.codecs, self.get_block(table).values)


class IndependentLevelFamily[Parameters: ProbabilityRecord](LevelFamily[Parameters, LevelTable]):
    """Base class with the E-step for conditionally independent columns of levels."""

    def split_by_column(self, array: FloatArray) -> list[FloatArray]:
        """Split the last axis of `array`, which has the concatenated levels, into one array for each column."""
        return np.split(array, self.level_offsets[1:], axis=-1)

    def prepare_pass(self, parameters: Parameters) -> LevelTable:
        return LevelTable.from_probabilities(parameters.probabilities)

    def open_chunk(self, prepared: LevelTable, table: EncodedTable, rows: slice) -> PackedCodes:
        return pack_codes(self.get_block(table).values, rows, self.level_offsets)

    def add_log_density(self, prepared: LevelTable, chunk: PackedCodes, buffer: FloatArray) -> None:
        prepared.add_log_density(chunk, buffer)

    def compute_statistics(
        self, prepared: LevelTable, chunk: PackedCodes, posterior: FloatArray
    ) -> CategoricalStatistics:
        return CategoricalStatistics(prepared.count_levels(chunk, posterior))

    @property
    def supports_batched_e_step(self) -> bool:
        return (
            self.log_n_patterns < _MAX_BATCHED_LOG_PATTERNS
            and self.n_components * len(self.frequencies) < _MAX_BATCHED_LEVELS
        )

    def run_batched_e_step(
        self, prepared: LevelTable, mixing_weights: FloatArray, table: EncodedTable, rows: slice
    ) -> tuple[FloatArray, FloatArray, CategoricalStatistics] | None:
        codes = self.open_chunk(prepared, table, rows)
        n_starts, n_components, n_levels = prepared.probabilities.shape
        # The start becomes the last axis. Padding starts give every level a probability of 1.
        n_padded_starts = pad_to_vector_width(n_starts)
        padded_probabilities = np.ones((n_components, n_levels, n_padded_starts))
        padded_mixing_weights = np.ones((n_components, n_padded_starts))
        replay.copy_into(prepared.probabilities.transpose(1, 2, 0), padded_probabilities[..., :n_starts])
        replay.copy_into(mixing_weights.T, padded_mixing_weights[:, :n_starts])
        padded_counts = np.empty(padded_probabilities.shape)
        padded_sizes = np.empty(padded_mixing_weights.shape)
        log_likelihoods = np.empty(n_padded_starts)
        n_entries = int(codes.pack_offsets[len(codes.entries)])
        has_underflow = replay.call_kernel(
            categorical_kernels.run_batched_e_step,
            padded_probabilities,
            padded_mixing_weights,
            codes.level_offsets,
            codes.plan,
            codes.pack_offsets,
            codes.entries,
            table.weights[rows],
            allocate_aligned(2 * n_components, n_entries, WIDTH),
            allocate_aligned(n_components + 1, _BATCHED_TILE_ROWS, WIDTH),
            padded_counts,
            padded_sizes,
            log_likelihoods,
        )
        if has_underflow:
            return None
        component_sizes = replay.copy_into(padded_sizes.T[:n_starts], np.empty(mixing_weights.shape))
        counts = replay.copy_into(padded_counts.transpose(2, 0, 1)[:n_starts], np.empty(prepared.probabilities.shape))
        return log_likelihoods[:n_starts], component_sizes, CategoricalStatistics(counts)

    def compute_log_prior(self, prepared: LevelTable) -> FloatArray:
        n_starts, n_components, _ = prepared.probabilities.shape
        by_component = replay.sum_rows(prepared.log_probabilities[: n_starts * n_components], self.pseudo_counts)
        return replay.sum_rows(by_component.reshape(n_starts, n_components))

    def migrate_statistics(
        self, old: Self, parameters: Parameters, statistics: CategoricalStatistics
    ) -> tuple[Parameters, CategoricalStatistics]:
        new_level_indices = [
            offset + codec.code_by_level[level] - 1
            for offset, codec, old_codec in zip(self.level_offsets, self.codecs, old.codecs, strict=True)
            for level in old_codec.levels
        ]
        pooled = self.make_pooled_parameters(1)
        counts = np.zeros(pooled.probabilities.shape)
        counts[:, :, new_level_indices] = statistics.counts
        return pooled, CategoricalStatistics(counts)

    def build_marginal(self, parameters: Parameters, local_index: int) -> CategoricalMarginal:
        first_level = self.level_offsets[local_index]
        levels = slice(first_level, first_level + self.level_counts[local_index])
        return CategoricalMarginal(self.columns[local_index], parameters.probabilities[0, :, levels])

    def describe_parameters(self, parameters: Parameters) -> Iterator[ParameterRow]:
        by_column = self.split_by_column(parameters.probabilities[0])
        for column_index, column, probabilities in zip(self.column_indices, self.columns, by_column, strict=True):
            yield from describe_level_probabilities(column_index, column, probabilities)


class CategoricalFamily(IndependentLevelFamily[CategoricalParameters], replayable=True):
    """An unconstrained categorical distribution for each component and column."""

    def make_pooled_parameters(self, n_starts: int) -> CategoricalParameters:
        return CategoricalParameters(np.tile(self.frequencies, (n_starts, self.n_components, 1)))

    def _compute_mode(self, counts: FloatArray, pseudo_counts: FloatArray) -> CategoricalParameters:
        return CategoricalParameters(compute_simplex_mode(counts, pseudo_counts, self.level_counts, self.frequencies))

    def run_m_step(self, statistics: CategoricalStatistics, previous: CategoricalParameters) -> CategoricalParameters:
        return self._compute_mode(statistics.counts, self.pseudo_counts)

    def from_unconstrained(self, coordinates: tuple[FloatArray, ...]) -> CategoricalParameters:
        (roots,) = coordinates
        return self._compute_mode(replay.multiply(roots, roots), np.zeros(len(self.frequencies)))

    def build_parameterization(
        self, parameters: CategoricalParameters, statistics: CategoricalStatistics
    ) -> LocalParameterization[CategoricalParameters, CategoricalStatistics]:
        return build_simplex_parameterization(
            CategoricalParameters, parameters.probabilities, statistics.counts, self.level_counts, self.pseudo_counts
        )


def describe_level_probabilities(
    column_index: int, column: Column, probabilities: FloatArray
) -> Iterator[ParameterRow]:
    """Yield a row for each level of `column`, in display order, from `probabilities` (n_components, n_levels)."""
    for level_index in column.level_order:
        level = column.levels[level_index]
        yield ParameterRow(column_index, "probability", probabilities[:, level_index], "probability", level=level)


def embed_levels(codecs: Sequence[CategoricalCodec], codes: Array) -> FloatArray:
    """Return centered indicators of each column's most frequent levels, with 0 for a missing value.

    They are scaled so that two different levels are at distance 2, comparable to two standardized numeric values.
    """
    dimensions = []
    for codec, column_codes in zip(codecs, codes, strict=True):
        if len(codec.levels) == 2:
            n_indicators, scale = 1, 2.0
        else:
            n_indicators, scale = MODEL_THRESHOLDS.max_embedded_levels, 2.0**0.5
        top_levels = np.argsort(-codec.frequencies, kind="stable")[:n_indicators]
        indicators = (column_codes == top_levels[:, None] + 1) - codec.frequencies[top_levels, None]
        is_observed = column_codes > 0
        dimensions.append(indicators * is_observed * scale)
    return np.concatenate(dimensions)
