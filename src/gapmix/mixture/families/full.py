"""Gaussian columns that are correlated within a component: the full and tied covariance types."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gapmix.data.encoding.encoded_table import EncodedTable
from gapmix.distributions.formulas import divide_with_fallback
from gapmix.jit import replay
from gapmix.jit.alignment import allocate_aligned, pad_to_vector_width
from gapmix.jit.simd import WIDTH
from gapmix.mixture.families import conditioning_kernels, full_kernels
from gapmix.mixture.families.components import ComponentDistributions
from gapmix.mixture.families.correlated import CorrelatedComponents
from gapmix.mixture.families.covariance import (
    compute_gram_matrices,
    compute_invertible_floors,
    factorize_covariances,
    solve_floor_eigenproblem,
)
from gapmix.mixture.families.family import MissingValuePredictions
from gapmix.mixture.families.gaussian import GaussianFamily, sum_degenerate_gains
from gapmix.mixture.families.marginals import NormalMarginal, compute_mixture_moments
from gapmix.mixture.submodel import LocalParameterization, flatten_components, scatter_offsets
from gapmix.mixture.thresholds import MODEL_THRESHOLDS
from gapmix.utils.records import stored
from gapmix.utils.typing import BoolArray, FloatArray, IntArray

_TILE_ELEMENTS = 3600
_MIN_TILE_VECTORS = 8
_MAX_TILE_VECTORS = 64

# The kernels' arguments for a block without missing values.
_EMPTY_OFFSETS = np.empty(0, dtype=np.uint32)
_EMPTY_CELLS = np.empty((0, 2), dtype=np.uint32)
_EMPTY_MATRIX = np.empty((0, 0))


@stored("full_gaussian", "means factors whiteners")
class FullGaussianParameters(NamedTuple):
    """Means and covariances on the standardized scale.

    Attributes
    ----------
    means : ndarray of shape (n_starts, n_components, n_columns)
    factors, whiteners : ndarray of shape (n_starts, n_matrices, n_columns, n_columns)
        The Cholesky factors of the covariances, and their inverses. For a tied covariance, n_matrices is 1.
    """

    means: FloatArray
    factors: FloatArray
    whiteners: FloatArray


class FullGaussianStatistics(NamedTuple):
    """The lower triangles of the weighted cross products of ``value - mean``, with a column of ones appended."""

    products: FloatArray


@dataclass
class _PreparedFullGaussian:
    parameters: FullGaussianParameters
    should_compute_variances: bool = False

    @cached_property
    def vectorized_moments(self) -> tuple[FloatArray, FloatArray]:
        """The means and the precisions in the layout of `conditioning_kernels`. Only missing values require them."""
        means, _, whiteners = self.parameters
        n_starts, n_components, n_columns = means.shape
        n_flat_components = n_starts * n_components
        n_padded = pad_to_vector_width(n_flat_components)
        flat_whiteners = flatten_components(whiteners)
        transposed_whiteners = replay.copy_into(flat_whiteners.mT, np.empty(flat_whiteners.shape))
        precisions = compute_gram_matrices(transposed_whiteners).reshape(n_starts, -1, n_columns * n_columns)
        # The padding components are standard normal.
        padded_means = np.zeros((n_columns, n_padded))
        padded_precisions = np.eye(n_columns).reshape(-1, 1).repeat(n_padded, 1)
        replay.copy_into(flatten_components(means).T, padded_means[:, :n_flat_components])
        replay.copy_into(
            precisions.transpose(2, 0, 1),
            padded_precisions[:, :n_flat_components].reshape(-1, n_starts, n_components, copy=False),
        )
        return padded_means, padded_precisions.reshape(n_columns, n_columns, -1)


class _ConditionalMoments(NamedTuple):
    """A chunk's missing values, and the outputs of `conditioning_kernels.write_conditional_moments` for them."""

    offsets: IntArray
    cells: IntArray
    shifts: FloatArray
    log_sds: FloatArray
    inverse: FloatArray
    variances: FloatArray


class _FullGaussianChunk(NamedTuple):
    values: FloatArray
    first_row: int
    missing: _ConditionalMoments | None
    tile: FloatArray

    @property
    def kernel_arguments(self) -> tuple[FloatArray, int, IntArray, IntArray, FloatArray, FloatArray]:
        """The leading arguments of `full_kernels.add_log_density` and `full_kernels.sum_products`."""
        if self.missing is None:
            return self.values, self.first_row, _EMPTY_OFFSETS, _EMPTY_CELLS, _EMPTY_MATRIX, self.tile
        return self.values, self.first_row, self.missing.offsets, self.missing.cells, self.missing.shifts, self.tile


class FullGaussian(
    GaussianFamily[FullGaussianParameters, FullGaussianStatistics, _PreparedFullGaussian, _FullGaussianChunk],
    replayable=True,
):
    """A covariance matrix for each component, or one for all components if `has_shared_variance`."""

    @property
    def _n_matrices(self) -> int:
        return 1 if self.has_shared_variance else self.n_components

    @cached_property
    def _identity(self) -> FloatArray:
        return np.eye(len(self.columns))

    @cached_property
    def _is_lower_triangle(self) -> BoolArray:
        return np.tri(len(self.columns), dtype=bool)

    @cached_property
    def _prior_rows(self) -> FloatArray:
        """The prior's number of pseudo-rows, as an array of shape (1,) because a replayed call takes no floats."""
        return np.array([self.prior.variance_pseudo_rows], dtype=np.float64)

    @cached_property
    def prior_scatter(self) -> FloatArray:
        """The scatter matrix of the prior's pseudo-rows."""
        if self.prior.covariance is not None:
            return self.prior.variance_pseudo_rows * self.prior.variance_ratio * self.prior.covariance
        return np.diag(self.prior.variance_pseudo_rows * self.prior_variances)

    @property
    def n_parameters(self) -> int:
        n_columns = len(self.columns)
        return self.n_components * n_columns + self._n_matrices * n_columns * (n_columns + 1) // 2

    @property
    def budget_weight(self) -> float:
        n_missing_per_row = sum(column.missing_fraction for column in self.columns)
        return 2.0 + 0.15 * (len(self.columns) + 3) ** 2 + 0.1 * max(n_missing_per_row - 2, 0.0) ** 3

    def make_pooled_parameters(self, n_starts: int) -> FullGaussianParameters:
        sds = np.tile(np.sqrt(np.maximum(self.variance_floors, 1.0)), (n_starts, self._n_matrices, 1))[..., None]
        means = np.zeros((n_starts, self.n_components, len(self.columns)))
        return FullGaussianParameters(means, self._identity * sds, self._identity / sds)

    def should_zero_padding(self, table: EncodedTable) -> bool:
        return self.get_block(table).has_missing

    def should_iterate_m_step(self, table: EncodedTable) -> bool:
        return self.get_block(table).has_missing

    def prepare_pass(self, parameters: FullGaussianParameters) -> _PreparedFullGaussian:
        return _PreparedFullGaussian(parameters)

    def prepare_prediction(self, prepared: _PreparedFullGaussian) -> None:
        prepared.should_compute_variances = True

    def open_chunk(self, prepared: _PreparedFullGaussian, table: EncodedTable, rows: slice) -> _FullGaussianChunk:
        n_tile_columns = len(self.columns) + 2  # The kernels append a column of ones and a column of zeros.
        n_vectors = min(max(_TILE_ELEMENTS // n_tile_columns // WIDTH, _MIN_TILE_VECTORS), _MAX_TILE_VECTORS)
        # An odd number of vectors keeps the tile's columns from mapping to the same cache sets.
        tile = allocate_aligned(n_tile_columns, WIDTH * (n_vectors | 1))
        tile[-1] = 0.0
        block = self.get_block(table)
        missing = _compute_conditional_moments(prepared, block.values, rows) if block.has_missing else None
        return _FullGaussianChunk(block.values, rows.start, missing, tile)

    def add_log_density(self, prepared: _PreparedFullGaussian, chunk: _FullGaussianChunk, buffer: FloatArray) -> None:
        means, _, whiteners = prepared.parameters
        replay.call_kernel(
            full_kernels.add_log_density,
            *chunk.kernel_arguments,
            flatten_components(means),
            flatten_components(whiteners),
            _EMPTY_MATRIX if chunk.missing is None else chunk.missing.log_sds,
            buffer,
        )

    def compute_statistics(
        self, prepared: _PreparedFullGaussian, chunk: _FullGaussianChunk, posterior: FloatArray
    ) -> FullGaussianStatistics:
        means = prepared.parameters.means
        n_starts, n_components, n_columns = means.shape
        n_padded = n_columns + 2 - n_columns % 2  # The smallest even number above n_columns.
        products = replay.allocate_zeros((n_starts, n_components, n_padded, n_padded))
        flat_products = flatten_components(products)
        replay.call_kernel(
            full_kernels.sum_products, *chunk.kernel_arguments, flatten_components(means), posterior, flat_products
        )
        if chunk.missing is not None:
            _, precisions = prepared.vectorized_moments
            covariance_sums = replay.allocate_zeros(precisions.shape)
            replay.call_kernel(
                conditioning_kernels.sum_covariances,
                chunk.missing.offsets,
                chunk.missing.cells,
                precisions,
                chunk.missing.inverse,
                posterior,
                covariance_sums,
            )
            scatter = flat_products[:, :n_columns, :n_columns]
            replay.add(scatter, covariance_sums.transpose(2, 0, 1)[: len(scatter)], out=scatter)
        return FullGaussianStatistics(products)

    def center_statistics(self, statistics: FullGaussianStatistics) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return each component's weight (..., 1, 1), the shift to its sample mean, and its scatter about that mean."""
        products = statistics.products
        n_columns = len(self.columns)
        weights = products[:, :, n_columns : n_columns + 1, n_columns : n_columns + 1]
        deviation_sums = products[:, :, n_columns : n_columns + 1, :n_columns]
        shifts = divide_with_fallback(deviation_sums, weights, 0.0)
        scatter = products[:, :, :n_columns, :n_columns] - deviation_sums.mT * shifts
        return weights, shifts[:, :, 0], np.where(self._is_lower_triangle, scatter, scatter.mT)

    def sum_tied_components(self, array: FloatArray) -> FloatArray:
        """Return `array` summed over its component axis if the covariance is tied, and otherwise unchanged."""
        return array.sum(axis=1, keepdims=True) if self.has_shared_variance else array

    def run_m_step(
        self, statistics: FullGaussianStatistics, previous: FullGaussianParameters
    ) -> FullGaussianParameters:
        means, covariances = self._estimate_moments(statistics, previous.means, self.prior_scatter, self._prior_rows)
        return self._apply_floors(means, covariances)

    def _estimate_moments(
        self, statistics: FullGaussianStatistics, means: FloatArray, prior_scatter: FloatArray, prior_rows: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return the updated `means` and the covariances, without floors."""
        new_means = replay.copy_into(means, np.empty(means.shape))
        covariances = replay.allocate_zeros((len(means), self._n_matrices, *self._identity.shape))
        replay.call_kernel(
            full_kernels.update_parameters,
            flatten_components(statistics.products),
            prior_scatter,
            prior_rows,
            flatten_components(new_means),
            flatten_components(covariances),
        )
        return new_means, covariances

    def _apply_floors(self, means: FloatArray, covariances: FloatArray) -> FullGaussianParameters:
        """Raise the generalized eigenvalues of `covariances` to the floor, which is the exact constrained M-step."""
        floors = self.compute_variance_floors(means, self._n_matrices)
        factors, whiteners, below_floor = factorize_covariances(
            covariances, compute_invertible_floors(covariances, floors)
        )
        if below_floor is not None:
            directions, floor_fractions = solve_floor_eigenproblem(covariances[below_floor], floors[below_floor])
            floored = (directions * np.maximum(floor_fractions, 1 - floor_fractions)[:, None]) @ directions.mT
            factors[below_floor], whiteners[below_floor], _ = factorize_covariances(
                floored, np.zeros(floor_fractions.shape)
            )
        return FullGaussianParameters(means, factors, whiteners)

    def compute_log_prior(self, prepared: _PreparedFullGaussian) -> FloatArray:
        whiteners = prepared.parameters.whiteners
        log_priors = np.empty(whiteners.shape[:2])
        is_diagonal = self.prior.covariance is None
        replay.call_kernel(
            full_kernels.write_log_priors,
            flatten_components(whiteners),
            self.prior_scatter,
            is_diagonal,
            self._prior_rows,
            log_priors.reshape(-1),
        )
        return replay.sum_rows(log_priors)

    def to_unconstrained(self, parameters: FullGaussianParameters) -> tuple[FloatArray, ...]:
        return parameters.means, parameters.factors

    def from_unconstrained(self, coordinates: tuple[FloatArray, ...]) -> FullGaussianParameters:
        means, factors = coordinates
        return self._apply_floors(means, compute_gram_matrices(flatten_components(factors)).reshape(factors.shape))

    def compute_degenerate_gain(
        self, statistics: FullGaussianStatistics, parameters: FullGaussianParameters
    ) -> FloatArray:
        no_prior = np.zeros(self._identity.shape), np.zeros(1)
        _, ml_covariances = self._estimate_moments(statistics, parameters.means, *no_prior)
        floors = self.compute_variance_floors(parameters.means, self._n_matrices)
        if factorize_covariances(ml_covariances, compute_invertible_floors(ml_covariances, floors)).below_floor is None:
            return np.zeros(parameters.means.shape[:2])

        weights, shifts, scatter = self.center_statistics(statistics)
        means = (parameters.means + shifts)[:, :, None]
        deviations = means - (weights * means).sum(axis=1, keepdims=True) / weights.sum(axis=1, keepdims=True)
        total_covariance = (scatter + weights * deviations.mT * deviations).sum(axis=1) / weights.sum(axis=1)
        # A direction in which the entire table is singular, as with identical columns, does not count as degenerate.
        _, total_fractions = solve_floor_eigenproblem(total_covariance, self.variance_floors)
        n_singular = (total_fractions > MODEL_THRESHOLDS.singular_floor_fraction).sum(axis=1)[:, None, None]
        _, component_fractions = solve_floor_eigenproblem(ml_covariances, floors)
        n_below_floor = (component_fractions > 0.5).sum(axis=2)[:, :, None]
        ranks = np.arange(len(self.columns))
        eigenvalues = np.maximum(np.linalg.eigvalsh(parameters.factors @ parameters.factors.mT), floors.min())
        return sum_degenerate_gains(weights[:, :, 0], eigenvalues, (n_singular <= ranks) & (ranks < n_below_floor))

    def build_parameterization(
        self, parameters: FullGaussianParameters, statistics: FullGaussianStatistics
    ) -> LocalParameterization[FullGaussianParameters, FullGaussianStatistics]:
        """Parameterize by whitened means, and by lower triangles T that map each Cholesky factor L to L (I + T)."""
        means, factors, _ = parameters
        is_free = np.broadcast_to(self._is_lower_triangle, factors.shape[1:])

        def apply_offsets(offsets: FloatArray) -> FullGaussianParameters:
            shifts = (factors @ offsets[:, : means.size].reshape(-1, *means.shape[1:], 1))[..., 0]
            new_factors = factors @ (self._identity + scatter_offsets(offsets[:, means.size :], is_free))
            new_whiteners = np.ascontiguousarray(np.tril(np.linalg.inv(new_factors)))
            return FullGaussianParameters(means + shifts, new_factors, new_whiteners)

        def compute_gradient(statistics: FullGaussianStatistics, point: FullGaussianParameters) -> FloatArray:
            weights, shifts, scatter = self.center_statistics(statistics)
            deviation_sums = weights * shifts[..., None]
            total_scatter = (
                self.sum_tied_components(scatter + deviation_sums * shifts[..., None, :]) + self.prior_scatter
            )
            total_weights = self.sum_tied_components(weights) + self.prior.variance_pseudo_rows
            residuals = point.whiteners @ total_scatter @ point.whiteners.mT - total_weights * self._identity
            jacobian = factors.mT @ point.whiteners.mT
            mean_gradient = (jacobian @ point.whiteners @ deviation_sums).reshape(len(weights), -1)
            return np.hstack([mean_gradient, (jacobian @ residuals)[:, is_free]])

        return LocalParameterization(means.size + int(is_free.sum()), apply_offsets, compute_gradient)

    def build_marginal(self, parameters: FullGaussianParameters, local_index: int) -> NormalMarginal:
        return self.build_components(parameters).get_marginal(self.column_indices[local_index])

    def build_components(self, parameters: FullGaussianParameters) -> CorrelatedComponents:
        return CorrelatedComponents(self.column_indices, self.columns, parameters.means[0], parameters.factors[0])

    def predict_missing(
        self,
        components: ComponentDistributions,
        prepared: _PreparedFullGaussian,
        chunk: _FullGaussianChunk,
        table: EncodedTable,
        rows: slice,
        posterior: FloatArray,
    ) -> MissingValuePredictions:
        """Yield the moments of each missing value, given the observed cells of its row."""
        missing = chunk.missing
        if missing is None:
            return
        means = prepared.parameters.means[0]
        order = np.argsort(missing.cells[:, 1], kind="stable")
        column_bounds = np.searchsorted(missing.cells[order, 1], np.arange(len(self.columns) + 1))
        for local_index, column in enumerate(self.columns):
            cell_indices = order[column_bounds[local_index] : column_bounds[local_index + 1]]
            missing_rows = missing.cells[cell_indices, 0].astype(np.intp)
            conditional_means = means[:, local_index, None] + missing.shifts[: self.n_components, cell_indices]
            conditional_variances = missing.variances[: self.n_components, cell_indices]
            weights = posterior[:, missing_rows]
            is_relevant = weights > column.coding.negligible_weight * weights.max(axis=0)
            moments = np.zeros((2, *weights.shape))
            moments[:, is_relevant] = column.coding.compute_moments(
                conditional_means[is_relevant], conditional_variances[is_relevant]
            )
            relevant_weights = weights * is_relevant
            prediction = compute_mixture_moments(relevant_weights / relevant_weights.sum(axis=0), *moments)
            yield self.column_indices[local_index], missing_rows, prediction


def _compute_conditional_moments(
    prepared: _PreparedFullGaussian, values: FloatArray, rows: slice
) -> _ConditionalMoments:
    """Find the missing values in `rows` of `values`, and compute their moments given each row's observed cells."""
    n_rows, n_columns = rows.stop - rows.start, len(values)
    offsets = np.empty(n_rows + 1, dtype=np.uint32)
    cells = np.empty((n_rows * n_columns + 1, 2), dtype=np.uint32)
    max_per_row = conditioning_kernels.find_missing_cells(values, rows.start, offsets, cells)
    cells = cells[: offsets[-1]]
    means, precisions = prepared.vectorized_moments
    n_padded_components = means.shape[1]
    moments = _ConditionalMoments(
        offsets=offsets,
        cells=cells,
        shifts=np.empty((n_padded_components, len(cells))),
        log_sds=np.zeros((n_padded_components, n_rows)),
        inverse=allocate_aligned(max_per_row, max_per_row, WIDTH),
        variances=np.empty((n_padded_components if prepared.should_compute_variances else 0, len(cells))),
    )
    replay.call_kernel(
        conditioning_kernels.write_conditional_moments,
        values,
        rows.start,
        offsets,
        cells,
        means,
        precisions,
        moments.inverse,
        allocate_aligned(2 * n_columns, WIDTH),
        moments.shifts,
        moments.variances,
        moments.log_sds,
    )
    return moments
