"""Conditionally independent Gaussian columns that are censored at a lower or an upper bound (Tobit model)."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
lazy from scipy.special import log_ndtr

from gapmix.data.codecs.continuous import AffineCodec
from gapmix.data.encoding.encoded_table import EncodedTable
from gapmix.jit.alignment import allocate_aligned, pad_to_vector_width
from gapmix.mixture.families import categorical_kernels, censored_kernels
from gapmix.mixture.families.diagonal import (
    DiagonalChunk,
    DiagonalParameters,
    DiagonalStatistics,
    IndependentGaussian,
    PreparedDiagonal,
)
from gapmix.mixture.families.level_tables import PackedCodes, pack_codes
from gapmix.mixture.submodel import ParameterRow
from gapmix.utils.typing import Array, FloatArray

_BOUND_NAMES = ("floor", "ceiling")
_INWARD_SIGNS = np.array([1.0, -1.0])  # The direction from each bound toward the uncensored values.
_MAX_ABS_Z_SCORE = 1e3
_BOUND_TOLERANCE = 1e-12


class _PreparedCensored(NamedTuple):
    uncensored: PreparedDiagonal
    z_scores: FloatArray  # (n_starts, n_components, n_columns, 2): the probability of each tail is Φ(z).
    log_tail_probabilities: FloatArray  # The same shape.
    log_tail_table: FloatArray  # The same values as (n_padded_components, 2 * n_columns), for `categorical_kernels`.


class _CensoredChunk(NamedTuple):
    uncensored: DiagonalChunk
    censoring_codes: PackedCodes


class CensoredGaussian(IndependentGaussian[_PreparedCensored, _CensoredChunk]):
    """A diagonal Gaussian family in which a censored cell contributes the probability and the moments of its tail."""

    @cached_property
    def _bounds(self) -> FloatArray:
        """The lower and the upper bound of each column on the standardized scale, of shape (n_columns, 2)."""
        return np.array([column.coding.standard_bounds for column in self.columns])

    @cached_property
    def _inner_bounds(self) -> FloatArray:
        """The bounds, moved inward by more than the rounding error of standardization."""
        return self._bounds + _BOUND_TOLERANCE * _INWARD_SIGNS

    @property
    def budget_weight(self) -> float:
        return 2.0 * len(self.columns)

    def should_zero_padding(self, table: EncodedTable) -> bool:
        return True

    def should_iterate_m_step(self, table: EncodedTable) -> bool:
        return True

    def prepare_pass(self, parameters: DiagonalParameters) -> _PreparedCensored:
        n_starts, n_components, n_columns = parameters.means.shape
        z_scores = (
            _INWARD_SIGNS * (self._bounds - parameters.means[..., None]) / np.sqrt(parameters.variances[..., None])
        )
        z_scores = np.clip(z_scores, -_MAX_ABS_Z_SCORE, _MAX_ABS_Z_SCORE)
        log_tail_probabilities = log_ndtr(z_scores)
        log_tail_table = np.zeros((pad_to_vector_width(n_starts * n_components), 2 * n_columns))
        log_tail_table[: n_starts * n_components] = log_tail_probabilities.reshape(-1, 2 * n_columns)
        return _PreparedCensored(self._prepare_density(parameters), z_scores, log_tail_probabilities, log_tail_table)

    def _split_cells(self, table: EncodedTable, rows: slice) -> tuple[FloatArray, Array]:
        """Return the uncensored values and the censoring codes of `rows`, as in `censored_kernels`."""
        uncensored = allocate_aligned(len(self.columns), rows.stop - rows.start)
        codes = np.empty(uncensored.shape, dtype=np.uint8)
        censored_kernels.split_censored_cells(
            self.get_block(table).values, rows.start, self._inner_bounds, uncensored, codes
        )
        return uncensored, codes

    def open_chunk(self, prepared: _PreparedCensored, table: EncodedTable, rows: slice) -> _CensoredChunk:
        uncensored, codes = self._split_cells(table, rows)
        return _CensoredChunk(
            uncensored=DiagonalChunk(uncensored, first_row=0, has_missing=True),
            censoring_codes=pack_codes(codes, slice(0, codes.shape[1]), level_offsets=2 * np.arange(len(codes))),
        )

    def add_log_density(self, prepared: _PreparedCensored, chunk: _CensoredChunk, buffer: FloatArray) -> None:
        prepared.uncensored.add_log_density(chunk.uncensored, buffer)
        categorical_kernels.add_log_density(prepared.log_tail_table, *chunk.censoring_codes, buffer)

    def compute_log_constant(self, table: EncodedTable, rows: slice) -> FloatArray:
        uncensored, _ = self._split_cells(table, rows)
        return self._cell_log_constants @ ~np.isnan(uncensored)

    def compute_statistics(
        self, prepared: _PreparedCensored, chunk: _CensoredChunk, posterior: FloatArray
    ) -> DiagonalStatistics:
        weights, deviation_sums, squared_deviation_sums = prepared.uncensored.sum_deviations(
            chunk.uncensored, posterior
        )
        counts = np.zeros(prepared.log_tail_table.shape)
        categorical_kernels.count_levels(posterior, *chunk.censoring_codes, counts)
        n_starts, n_components, _ = weights.shape
        tail_counts = counts[: n_starts * n_components].reshape(prepared.z_scores.shape)
        inverse_mills_ratios = np.exp(-0.5 * prepared.z_scores**2 - prepared.log_tail_probabilities) / np.sqrt(
            2 * np.pi
        )
        # These sums over the censored cells are in units of the component's standard deviation.
        tail_deviations = (tail_counts * inverse_mills_ratios) @ _INWARD_SIGNS
        tail_squares = (tail_counts * (1 - prepared.z_scores * inverse_mills_ratios)).sum(axis=3)
        variances = prepared.uncensored.variances
        return DiagonalStatistics(
            observed_weights=weights + tail_counts.sum(axis=3),
            deviation_sums=deviation_sums - np.sqrt(variances) * tail_deviations,
            squared_deviation_sums=squared_deviation_sums + variances * tail_squares,
        )

    def compute_log_prior(self, prepared: _PreparedCensored) -> FloatArray:
        return prepared.uncensored.log_priors

    def describe_parameters(self, parameters: DiagonalParameters) -> Iterator[ParameterRow]:
        """Yield the mean and the standard deviation before censoring, and the probability of each bound."""
        log_tail_probabilities = self.prepare_pass(parameters).log_tail_probabilities[0]
        for local_index, (column_index, column) in enumerate(zip(self.column_indices, self.columns, strict=True)):
            # The base class's method gives the moments of the uncensored distribution.
            means, variances = AffineCodec.compute_moments(
                column.coding, parameters.means[0, :, local_index], parameters.variances[0, :, local_index]
            )
            yield ParameterRow(column_index, "mean", means, caption="mean before censoring")
            yield ParameterRow(column_index, "sd", np.sqrt(variances), "scale", caption="sd before censoring")
            for side, name in enumerate(_BOUND_NAMES):
                if np.isfinite(self._bounds[local_index, side]):
                    probabilities = np.exp(log_tail_probabilities[:, local_index, side])
                    yield ParameterRow(column_index, name, probabilities, "probability", caption=f"at {name}")


class TiedCensoredGaussian(CensoredGaussian):
    """Censored Gaussian components that all have the same variances."""

    is_tied = True
