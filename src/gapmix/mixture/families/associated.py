"""Columns of levels that are associated within a component: a log-linear model with selected two-way terms."""

import math
from collections.abc import Collection, Iterator
from functools import cached_property, reduce
from itertools import product
from typing import NamedTuple

import numpy as np

from gapmix.data.column import Column
from gapmix.data.encoding.encoded_table import EncodedTable
from gapmix.distributions.formulas import divide_with_fallback, sample_indices_by_row
from gapmix.mixture.families.categorical import (
    CategoricalParameters,
    CategoricalStatistics,
    LevelFamily,
    describe_level_probabilities,
)
from gapmix.mixture.families.components import ComponentDistributions
from gapmix.mixture.families.family import MissingValuePredictions
from gapmix.mixture.families.level_tables import LevelTable, PackedCodes, pack_codes
from gapmix.mixture.families.marginals import CategoricalMarginal
from gapmix.mixture.simplex import normalize_weights
from gapmix.mixture.submodel import LOG_SCALE_DIVISOR, LocalParameterization, ParameterRow
from gapmix.mixture.thresholds import MODEL_THRESHOLDS
from gapmix.query.density import Box, ColumnSamples
from gapmix.utils.typing import Array, FloatArray, IntArray

MAX_JOINT_TABLE_SIZE = 1000
_IPF_CYCLES = 4
_MIN_SINGULAR_VALUE = 1e-8


class _PreparedJointTable(NamedTuple):
    cell_probabilities: FloatArray  # (n_starts, n_components, n_cells)
    patterns: LevelTable


class _FittedMargin(NamedTuple):
    indicators: FloatArray  # (n_cells, n_margin_cells)
    is_pooled: bool  # Whether the margin is summed over the components.


class AssociatedFamily(LevelFamily[CategoricalParameters, _PreparedJointTable]):
    """A log-linear model whose `probabilities` are those of the cells of the columns' joint contingency table.

    A row's *pattern* is its combination of codes, including missing ones. The kernels treat each pattern as a level of
    a single column, which marginalizes missing values exactly. The M-step is iterative proportional fitting.
    """

    @cached_property
    def _pairs(self) -> list[tuple[int, int]]:
        """The local indices of each pair of associated columns."""
        return [
            (self.column_indices.index(first), self.column_indices.index(second))
            for first, second in self.schema.dependencies.associations
            if first in self.column_indices
        ]

    @property
    def _has_common_associations(self) -> bool:
        return self.schema.dependencies.common_associations

    @cached_property
    def _cell_levels(self) -> IntArray:
        """The level index of each column in each cell, of shape (n_columns, n_cells)."""
        return np.indices(self.level_counts.tolist()).reshape(len(self.level_counts), -1)

    @cached_property
    def _compatibility(self) -> FloatArray:
        """Indicators (n_patterns, n_cells) of the cells that match each pattern, except the all-missing pattern."""
        by_column = [np.vstack([np.ones(n_levels), np.eye(n_levels)]) for n_levels in self.level_counts]
        return reduce(np.kron, by_column)[1:]

    @cached_property
    def _margins(self) -> list[_FittedMargin]:
        """The margins that iterative proportional fitting matches."""
        levels = self._cell_levels
        margins = [
            _make_margin(levels[first] * self.level_counts[second] + levels[second], self._has_common_associations)
            for first, second in self._pairs
        ]
        if self._has_common_associations:
            margins += [_make_margin(column_levels, is_pooled=False) for column_levels in levels]
        return margins

    @property
    def _is_saturated(self) -> bool:
        """Whether every joint table is in the model, which holds for one pair with component-specific association."""
        return len(self._margins) == 1

    @cached_property
    def frequencies(self) -> FloatArray:
        """The overall probability of each cell under independence."""
        pairs = zip(self.codecs, self._cell_levels, strict=True)
        return np.prod([codec.frequencies[levels] for codec, levels in pairs], axis=0)

    @property
    def n_parameters(self) -> int:
        n_interactions = sum(
            int((self.level_counts[first] - 1) * (self.level_counts[second] - 1)) for first, second in self._pairs
        )
        return super().n_parameters + n_interactions * (1 if self._has_common_associations else self.n_components)

    def make_pooled_parameters(self, n_starts: int) -> CategoricalParameters:
        return CategoricalParameters(np.tile(self.frequencies, (n_starts, self.n_components, 1)))

    def prepare_pass(self, parameters: CategoricalParameters) -> _PreparedJointTable:
        patterns = LevelTable.from_probabilities(parameters.probabilities @ self._compatibility.T)
        return _PreparedJointTable(parameters.probabilities, patterns)

    def _encode_patterns(self, table: EncodedTable, rows: slice) -> Array:
        """Return the pattern code of each of `rows`, which is 0 if all columns are missing."""
        codes = self.get_block(table).values[:, rows]
        patterns = codes[0].astype(np.uint8 if len(self._compatibility) < 256 else np.uint16)
        for n_levels, column_codes in zip(self.level_counts[1:].tolist(), codes[1:], strict=True):
            patterns *= n_levels + 1
            patterns += column_codes
        return patterns

    def open_chunk(self, prepared: _PreparedJointTable, table: EncodedTable, rows: slice) -> PackedCodes:
        patterns = self._encode_patterns(table, rows)
        return pack_codes(patterns[None], slice(0, len(patterns)), self.level_offsets[:1])

    def add_log_density(self, prepared: _PreparedJointTable, chunk: PackedCodes, buffer: FloatArray) -> None:
        prepared.patterns.add_log_density(chunk, buffer)

    def compute_statistics(
        self, prepared: _PreparedJointTable, chunk: PackedCodes, posterior: FloatArray
    ) -> CategoricalStatistics:
        """Return the expected cell counts, by distributing each pattern's count over its compatible cells."""
        count_ratios = prepared.patterns.count_levels(chunk, posterior) / prepared.patterns.probabilities
        return CategoricalStatistics(count_ratios @ self._compatibility * prepared.cell_probabilities)

    def should_iterate_m_step(self, table: EncodedTable) -> bool:
        return True

    def run_m_step(self, statistics: CategoricalStatistics, previous: CategoricalParameters) -> CategoricalParameters:
        counts = statistics.counts + self.pseudo_counts
        fitted_counts = previous.probabilities * counts.sum(axis=2, keepdims=True)
        n_cycles = 1 if self._is_saturated else _IPF_CYCLES
        for _ in range(n_cycles):
            for margin in self._margins:
                ratios = divide_with_fallback(_sum_margin(counts, margin), _sum_margin(fitted_counts, margin), 1.0)
                fitted_counts = fitted_counts * (ratios @ margin.indicators.T)
        return _normalize_cells(fitted_counts)

    def compute_log_prior(self, prepared: _PreparedJointTable) -> FloatArray:
        return np.log(prepared.cell_probabilities).sum(axis=1) @ self.pseudo_counts

    def to_unconstrained(self, parameters: CategoricalParameters) -> tuple[FloatArray, ...]:
        """Return log-probabilities, in which extrapolation stays within the model, or square roots if saturated."""
        if self._is_saturated:
            return (np.sqrt(parameters.probabilities),)
        return (np.log(parameters.probabilities) / LOG_SCALE_DIVISOR,)

    def from_unconstrained(self, coordinates: tuple[FloatArray, ...]) -> CategoricalParameters:
        (point,) = coordinates
        if self._is_saturated:
            return _normalize_cells(point**2)
        return _normalize_cells(np.exp(LOG_SCALE_DIVISOR * (point - point.max(axis=2, keepdims=True))))

    def build_parameterization(
        self, parameters: CategoricalParameters, statistics: CategoricalStatistics
    ) -> LocalParameterization[CategoricalParameters, CategoricalStatistics]:
        """Parameterize by an orthonormal basis of the log-linear terms, restricted to the nonempty cells."""
        probabilities = parameters.probabilities
        n_components = self.n_components
        is_nonempty = (statistics.counts + self.pseudo_counts > MODEL_THRESHOLDS.min_expected_count)[0, :, :, None]
        design = np.hstack(
            [
                np.kron(np.ones((n_components, 1)) if margin.is_pooled else np.eye(n_components), margin.indicators)
                for margin in self._margins
            ]
        )
        design = design.reshape(n_components, -1, design.shape[1]) * is_nonempty
        n_nonempty = np.maximum(is_nonempty.sum(axis=1, keepdims=True), 1)
        design -= design.sum(axis=1, keepdims=True) / n_nonempty * is_nonempty
        left_vectors, singular_values, _ = np.linalg.svd(design.reshape(probabilities.size, -1), full_matrices=False)
        basis = left_vectors[:, singular_values > _MIN_SINGULAR_VALUE]

        def apply_offsets(offsets: FloatArray) -> CategoricalParameters:
            return _normalize_cells(probabilities * np.exp(offsets @ basis.T).reshape(-1, *probabilities.shape[1:]))

        def compute_gradient(statistics: CategoricalStatistics, point: CategoricalParameters) -> FloatArray:
            counts = statistics.counts + self.pseudo_counts
            residuals = counts - counts.sum(axis=2, keepdims=True) * point.probabilities
            return residuals.reshape(len(counts), -1) @ basis

        return LocalParameterization(basis.shape[1], apply_offsets, compute_gradient)

    def build_marginal(self, parameters: CategoricalParameters, local_index: int) -> CategoricalMarginal:
        return self.build_components(parameters).get_marginal(self.column_indices[local_index])

    def build_components(self, parameters: CategoricalParameters) -> JointLevelComponents:
        return JointLevelComponents(
            self.column_indices, list(self.columns), self._cell_levels, parameters.probabilities[0]
        )

    def predict_missing(
        self,
        components: ComponentDistributions,
        prepared: _PreparedJointTable,
        chunk: PackedCodes,
        table: EncodedTable,
        rows: slice,
        posterior: FloatArray,
    ) -> MissingValuePredictions:
        compatibility = np.vstack([np.ones(len(self.frequencies)), self._compatibility])
        probabilities = prepared.cell_probabilities[0]
        patterns = self._encode_patterns(table, rows)
        for local_index, column_index in enumerate(self.column_indices):
            missing_rows = np.flatnonzero(self.get_block(table).values[local_index, rows] == 0)
            row_compatibility = compatibility[patterns[missing_rows]]
            pattern_probabilities = row_compatibility @ probabilities.T
            cell_posterior = (posterior[:, missing_rows].T / pattern_probabilities) @ probabilities * row_compatibility
            level_indicators = np.eye(self.level_counts[local_index])[self._cell_levels[local_index]]
            yield column_index, missing_rows, cell_posterior @ level_indicators

    def describe_parameters(self, parameters: CategoricalParameters) -> Iterator[ParameterRow]:
        """Yield each column's marginal probabilities, then each pair's joint probabilities and log odds ratios."""
        for local_index, (column_index, column) in enumerate(zip(self.column_indices, self.columns, strict=True)):
            probabilities = self.build_marginal(parameters, local_index).probabilities
            yield from describe_level_probabilities(column_index, column, probabilities)
        joint_table = parameters.probabilities[0].reshape(-1, *self.level_counts)
        for first_index, second_index in self._pairs:
            yield from self._describe_pair(joint_table, first_index, second_index)

    def _describe_pair(self, joint_table: FloatArray, first_index: int, second_index: int) -> Iterator[ParameterRow]:
        """Yield the parameters of two columns, given their local indices and `joint_table` (n_components, *levels)."""
        first, second = self.columns[first_index], self.columns[second_index]
        column_index = self.column_indices[first_index]
        pair_shape = self.level_counts[[first_index, second_index]]
        pair_table = np.moveaxis(joint_table, (first_index + 1, second_index + 1), (1, 2))
        pair_table = pair_table.reshape(len(joint_table), *pair_shape, -1)
        log_odds_ratios = np.log(pair_table).mean(axis=3)
        log_odds_ratios = log_odds_ratios - log_odds_ratios[:, first.level_order[:1]]
        log_odds_ratios = log_odds_ratios - log_odds_ratios[:, :, second.level_order[:1]]
        # Summaries show the association only for two binary columns, where it is a single number.
        caption = f"log odds ratio with {second.name}" if math.prod(pair_shape) == 4 else ""
        for i, j in product(first.level_order, second.level_order):
            level = f"{first.levels[i]}, {second.name}={second.levels[j]}"
            probabilities = pair_table[:, i, j].sum(axis=1)
            yield ParameterRow(column_index, "joint_probability", probabilities, "probability", level=level)
            if i != first.level_order[0] and j != second.level_order[0]:
                yield ParameterRow(
                    column_index, "log_odds_ratio", log_odds_ratios[:, i, j], level=level, caption=caption
                )


def _make_margin(margin_indices: IntArray, is_pooled: bool) -> _FittedMargin:
    """Return the margin in which cell i of the joint table contributes to entry ``margin_indices[i]``."""
    return _FittedMargin(np.eye(margin_indices.max() + 1)[margin_indices], is_pooled)


def _sum_margin(counts: FloatArray, margin: _FittedMargin) -> FloatArray:
    """Return the totals of `counts` (n_starts, n_components, n_cells) on `margin`."""
    return (counts.sum(axis=1, keepdims=True) if margin.is_pooled else counts) @ margin.indicators


def _normalize_cells(weights: FloatArray) -> CategoricalParameters:
    return CategoricalParameters(normalize_weights(weights + 1e-300))


class JointLevelComponents(ComponentDistributions):
    """The joint contingency table of associated columns in each component.

    Parameters
    ----------
    column_indices : list of int
    columns : list of Column
    cell_levels : ndarray of shape (n_columns, n_cells)
        The level index of each column in each cell.
    probabilities : ndarray of shape (n_components, n_cells)
    """

    has_independent_columns = False

    def __init__(
        self, column_indices: list[int], columns: list[Column], cell_levels: IntArray, probabilities: FloatArray
    ) -> None:
        super().__init__(column_indices, self._marginalize_table)
        self.columns = columns
        self.cell_levels = cell_levels
        self.probabilities = probabilities

    def _build_level_indicators(self, local_index: int) -> FloatArray:
        """Return the one-hot encoding (n_cells, n_levels) of a column's level in each cell."""
        return np.eye(len(self.columns[local_index].levels))[self.cell_levels[local_index]]

    def _marginalize_table(self, local_index: int) -> CategoricalMarginal:
        probabilities = self.probabilities @ self._build_level_indicators(local_index)
        return CategoricalMarginal(self.columns[local_index], probabilities)

    def get_marginal(self, column_index: int) -> CategoricalMarginal:
        marginal = super().get_marginal(column_index)
        assert isinstance(marginal, CategoricalMarginal)
        return marginal

    def _mask_cells(self, box: Box) -> FloatArray:
        """Return the cell probabilities, with 0 for the cells outside `box`."""
        probabilities = self.probabilities
        for column_index, mask in box.masks.items():
            if column_index in self.local_indices:
                probabilities = probabilities * mask[self.cell_levels[self.local_indices[column_index]]]
        return probabilities

    def compute_probability(self, box: Box) -> FloatArray:
        return self._mask_cells(box).sum(axis=1)

    def compute_value_probabilities(self, box: Box, column_index: int, weights: FloatArray) -> FloatArray:
        return weights @ self._mask_cells(box) @ self._build_level_indicators(self.local_indices[column_index])

    def sample_columns(
        self, components: IntArray, box: Box, column_indices: Collection[int], rng: np.random.Generator
    ) -> ColumnSamples:
        cells = sample_indices_by_row(self._mask_cells(box) + 1e-320, components, rng)
        return {
            index: self.get_marginal(index).support.take(self.cell_levels[self.local_indices[index]].take(cells))
            for index in column_indices
        }
