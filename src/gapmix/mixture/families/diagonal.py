"""Conditionally independent Gaussian columns: the diagonal, tied diagonal and spherical covariance types."""

from functools import cached_property
from typing import ClassVar, NamedTuple, Self

import numpy as np

from gapmix.data.encoding.encoded_table import EncodedTable
from gapmix.jit import replay
from gapmix.mixture.families import diagonal_kernels as kernels
from gapmix.mixture.families.gaussian import GaussianFamily, sum_degenerate_gains
from gapmix.mixture.families.marginals import NormalMarginal
from gapmix.mixture.submodel import LocalParameterization, flatten_components, scatter_offsets
from gapmix.mixture.thresholds import MODEL_THRESHOLDS
from gapmix.utils.records import stored
from gapmix.utils.typing import FloatArray, IntArray

_RECENTERING_VARIANCE = 1e-5  # Below this, sums of squares about the pooled mean lose too many digits.


@stored("diagonal_gaussian", "means variances")
class DiagonalParameters(NamedTuple):
    """Means and variances on the standardized scale, each of shape (n_starts, n_components, n_columns)."""

    means: FloatArray
    variances: FloatArray


@stored(
    "diagonal_gaussian_statistics", sizes="observed_weights", linear="deviation_sums", square="squared_deviation_sums"
)
class DiagonalStatistics(NamedTuple):
    """The total weight of the observed cells, and the weighted sums of ``value - mean`` and of its square."""

    observed_weights: FloatArray
    deviation_sums: FloatArray
    squared_deviation_sums: FloatArray


class DiagonalChunk(NamedTuple):
    """The arguments of the same names in `diagonal_kernels`."""

    values: FloatArray
    first_row: int
    has_missing: bool


class PreparedDiagonal(NamedTuple):
    """The parameters, and the outputs of `diagonal_kernels.write_density_terms`. All methods are replayable."""

    means: FloatArray
    variances: FloatArray
    inverse_scales: FloatArray
    log_sds: FloatArray
    log_priors: FloatArray

    def add_log_density(self, chunk: DiagonalChunk, buffer: FloatArray) -> None:
        """Add the log-density of each row's observed cells, without its constant, to `buffer`."""
        terms = map(flatten_components, (self.means, self.inverse_scales, self.log_sds))
        replay.call_kernel(kernels.add_log_density, *chunk, *terms, buffer)

    def sum_deviations(self, chunk: DiagonalChunk, posterior: FloatArray) -> DiagonalStatistics:
        """Return the statistics of the observed cells about `means`, weighted by `posterior`."""
        flat_means = flatten_components(self.means)
        sums = replay.allocate_zeros((3, *flat_means.shape))
        replay.call_kernel(kernels.sum_deviations, *chunk, flat_means, posterior, sums)
        return DiagonalStatistics(*sums.reshape(3, *self.means.shape))


class IndependentGaussian[Prepared, Chunk](GaussianFamily[DiagonalParameters, DiagonalStatistics, Prepared, Chunk]):
    """Base class with the M-step for conditionally independent Gaussian columns.

    If `has_shared_variance`, each component has one variance for all columns, in their original units.

    Attributes
    ----------
    is_tied : bool
        Whether each column has one variance for all components.
    """

    is_tied: ClassVar[bool] = False

    @property
    def n_parameters(self) -> int:
        n_columns = len(self.columns)
        if self.is_tied:
            return (self.n_components + 1) * n_columns
        return self.n_components * (n_columns + (1 if self.has_shared_variance else n_columns))

    @property
    def _prior_rows(self) -> FloatArray | float:
        """The number of pseudo-rows that each component contributes to a variance."""
        return self.prior.variance_pseudo_rows / self.n_components if self.is_tied else self.prior.variance_pseudo_rows

    @property
    def _shared_axes(self) -> tuple[int, ...]:
        """The axes of `variances` along which the entries are a single parameter."""
        if self.is_tied:
            return (1,)
        return (2,) if self.has_shared_variance else ()

    @cached_property
    def _relative_variances(self) -> FloatArray:
        """Each column's variance in its original units, relative to the largest."""
        return np.maximum((self.scaling.scale / self.scaling.scale.max()) ** 2, 1e-150)

    @cached_property
    def _shared_scales(self) -> FloatArray:
        """The factors that make shared variances equal. A constant column, whose scale is arbitrary, gets 0."""
        if self.has_shared_variance:
            return np.where(self.scaling.has_variation, self._relative_variances, 0.0)
        return np.ones(len(self.columns))

    @cached_property
    def _variance_groups(self) -> IntArray:
        """An index (n_components, n_columns) for each variance, equal for those that are a single parameter."""
        indices = np.arange(self.n_components * len(self.columns)).reshape(1, self.n_components, -1)
        return np.broadcast_to(indices.min(axis=self._shared_axes, keepdims=True), indices.shape)[0].copy()

    @cached_property
    def _prior_sums(self) -> FloatArray:
        """The prior's pseudo-rows and their scatter, of shape (2, n_components, n_columns)."""
        pseudo_rows = np.ones((self.n_components, len(self.columns))) * self._prior_rows
        return np.array([pseudo_rows, pseudo_rows * self.prior_variances])

    def make_pooled_parameters(self, n_starts: int) -> DiagonalParameters:
        shape = (n_starts, self.n_components, len(self.columns))
        zeros, ones = np.zeros(shape), np.ones(shape)
        statistics = DiagonalStatistics(observed_weights=ones, deviation_sums=zeros, squared_deviation_sums=ones)
        return self._apply_floors(*self._estimate_moments(statistics, zeros, ones, use_prior=False))

    def _prepare_density(self, parameters: DiagonalParameters) -> PreparedDiagonal:
        means, variances = map(np.ascontiguousarray, parameters)
        inverse_scales, log_sds, log_priors = np.empty(means.shape), np.empty(means.shape), np.empty(len(means))
        replay.call_kernel(
            kernels.write_density_terms, variances, self._prior_sums, inverse_scales, log_sds, log_priors
        )
        return PreparedDiagonal(means, variances, inverse_scales, log_sds, log_priors)

    def run_m_step(self, statistics: DiagonalStatistics, previous: DiagonalParameters) -> DiagonalParameters:
        return self._apply_floors(*self._estimate_moments(statistics, *previous, use_prior=True))

    def _estimate_moments(
        self, statistics: DiagonalStatistics, means: FloatArray, variances: FloatArray, *, use_prior: bool
    ) -> tuple[FloatArray, FloatArray]:
        """Return the updated `means` and `variances`, without floors. Entries with zero weight keep their values."""
        new_means = replay.copy_into(means, np.empty(means.shape))
        new_variances = replay.copy_into(variances, np.empty(means.shape))
        replay.call_kernel(
            kernels.update_parameters,
            *map(np.ascontiguousarray, statistics),
            self._prior_sums if use_prior else np.zeros(self._prior_sums.shape),
            self._variance_groups,
            self._shared_scales,
            np.empty((self._variance_groups.size, 2)),
            new_means,
            new_variances,
        )
        return new_means, new_variances

    def compute_min_variances(self, means: FloatArray) -> FloatArray:
        """Return the variance floors at `means`. A spherical variance must be at least the floor of every column."""
        if self.is_tied:
            return self.compute_variance_floors(means, 1)
        if self.has_shared_variance:
            return self.compute_variance_floors(means, self.n_components, self._shared_scales)
        return self.compute_variance_floors(means, self.n_components)

    def _apply_floors(self, means: FloatArray, variances: FloatArray) -> DiagonalParameters:
        return DiagonalParameters(means, replay.maximum(variances, self.compute_min_variances(means)))

    def to_unconstrained(self, parameters: DiagonalParameters) -> tuple[FloatArray, ...]:
        means, variances = parameters
        if self.has_shared_variance:
            variances = replay.multiply(variances, self._relative_variances)
        return means, replay.sqrt(variances)

    def from_unconstrained(self, coordinates: tuple[FloatArray, ...]) -> DiagonalParameters:
        means, sds = coordinates
        variances = replay.multiply(sds, sds)
        if self.has_shared_variance:
            variances = replay.multiply(variances, 1 / self._relative_variances)
        return self._apply_floors(means, variances)

    def migrate_statistics(
        self, old: Self, parameters: DiagonalParameters, statistics: DiagonalStatistics
    ) -> tuple[DiagonalParameters, DiagonalStatistics]:
        scale_ratios = old.scaling.scale / self.scaling.scale
        shifts = (old.scaling.center - self.scaling.center) / self.scaling.scale
        return (
            DiagonalParameters(parameters.means * scale_ratios + shifts, parameters.variances * scale_ratios**2),
            statistics._replace(
                deviation_sums=statistics.deviation_sums * scale_ratios,
                squared_deviation_sums=statistics.squared_deviation_sums * scale_ratios**2,
            ),
        )

    def compute_degenerate_gain(self, statistics: DiagonalStatistics, parameters: DiagonalParameters) -> FloatArray:
        _, ml_variances = self._estimate_moments(statistics, parameters.means, np.ones(1), use_prior=False)
        floors = self.compute_min_variances(parameters.means)
        is_degenerate = (ml_variances < floors) & (floors < MODEL_THRESHOLDS.max_degenerate_floor)
        return sum_degenerate_gains(statistics.observed_weights, parameters.variances, is_degenerate)

    def should_recenter_statistics(self, parameters: DiagonalParameters) -> bool:
        return bool(parameters.variances.min() < _RECENTERING_VARIANCE)

    def build_parameterization(
        self, parameters: DiagonalParameters, statistics: DiagonalStatistics
    ) -> LocalParameterization[DiagonalParameters, DiagonalStatistics]:
        """Parameterize by means in units of their standard deviations, and by the log-variances above their floor."""
        means, variances = parameters
        sds = np.sqrt(variances)
        prior_rows = self._prior_rows
        is_above_floor = variances > MODEL_THRESHOLDS.floor_tolerance * self.compute_min_variances(means)
        is_free = is_above_floor.max(axis=self._shared_axes, keepdims=True)[0]

        def apply_offsets(offsets: FloatArray) -> DiagonalParameters:
            shifts = sds * offsets[:, : means.size].reshape(-1, *sds.shape[1:])
            log_factors = np.where(is_above_floor, scatter_offsets(offsets[:, means.size :], is_free), 0.0)
            return DiagonalParameters(means + shifts, variances * np.exp(log_factors))

        def compute_gradient(statistics: DiagonalStatistics, point: DiagonalParameters) -> FloatArray:
            weights, deviation_sums, squared_deviation_sums = statistics
            mean_gradient = (deviation_sums / point.variances * sds).reshape(len(weights), -1)
            scatter = squared_deviation_sums + prior_rows * self.prior_variances
            variance_terms = np.where(is_above_floor, 0.5 * (scatter / point.variances - weights - prior_rows), 0.0)
            variance_gradient = variance_terms.sum(axis=self._shared_axes, keepdims=True)
            return np.hstack([mean_gradient, variance_gradient[:, is_free]])

        return LocalParameterization(means.size + int(is_free.sum()), apply_offsets, compute_gradient)

    def build_marginal(self, parameters: DiagonalParameters, local_index: int) -> NormalMarginal:
        return NormalMarginal(
            self.columns[local_index], parameters.means[0, :, local_index], parameters.variances[0, :, local_index]
        )


class DiagonalGaussian(IndependentGaussian[PreparedDiagonal, DiagonalChunk], replayable=True):
    """Gaussian components with a diagonal covariance, or a spherical one if `has_shared_variance`."""

    def prepare_pass(self, parameters: DiagonalParameters) -> PreparedDiagonal:
        return self._prepare_density(parameters)

    def open_chunk(self, prepared: PreparedDiagonal, table: EncodedTable, rows: slice) -> DiagonalChunk:
        block = self.get_block(table)
        return DiagonalChunk(block.values, rows.start, block.has_missing)

    def add_log_density(self, prepared: PreparedDiagonal, chunk: DiagonalChunk, buffer: FloatArray) -> None:
        prepared.add_log_density(chunk, buffer)

    def compute_statistics(
        self, prepared: PreparedDiagonal, chunk: DiagonalChunk, posterior: FloatArray
    ) -> DiagonalStatistics:
        return prepared.sum_deviations(chunk, posterior)

    def compute_log_prior(self, prepared: PreparedDiagonal) -> FloatArray:
        return prepared.log_priors


class TiedDiagonalGaussian(DiagonalGaussian, replayable=True):
    """Gaussian components that all have the same diagonal covariance."""

    is_tied = True
