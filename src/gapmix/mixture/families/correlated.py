"""The component distributions of jointly normal columns."""

import copy
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple, Self

import numpy as np

from gapmix.data.column import Column
from gapmix.distributions import truncated_normal
from gapmix.distributions.formulas import sample_indices, sample_standard_normal
from gapmix.jit.alignment import pad_to_vector_width
from gapmix.mixture.families import full_kernels
from gapmix.mixture.families.components import ComponentDistributions
from gapmix.mixture.families.marginals import NormalMarginal
from gapmix.mixture.thresholds import MODEL_THRESHOLDS
from gapmix.query.density import Box, ColumnSamples, NoClosedFormError, RowValues
from gapmix.utils.typing import FloatArray, IntArray

_MAX_CLOSED_FORM_RANGES = 2
_BIVARIATE_TOLERANCE = 1e-10  # Rounding error dominates smaller rectangle probabilities.
_NEGLIGIBLE_PROBABILITY = 1e-18
_PROPOSALS_PER_SAMPLE = 4
_MIN_PROPOSALS = 2000
_MIN_PILOT_SAMPLES_PER_COMPONENT = 256
_PILOT_SEED = 0


class _BoundedColumns(NamedTuple):
    """The n columns that a box restricts, in increasing order of the probability of their range."""

    column_indices: list[int]
    means: FloatArray  # (n_components, n)
    lower: FloatArray
    upper: FloatArray


class CorrelatedComponents(ComponentDistributions):
    """Multivariate normal components, optionally conditioned on the values of some columns.

    Parameters
    ----------
    column_indices : sequence of int
    columns : sequence of Column
    means : ndarray of shape (n_components, n_columns)
    factors : ndarray of shape (n_components or 1, n_columns, n_columns)
        The Cholesky factors of the covariances.

    Attributes
    ----------
    means, matrices : ndarray
        The means and the covariances on the standardized scale, after any conditioning.
    """

    has_independent_columns = False

    def __init__(
        self, column_indices: Sequence[int], columns: Sequence[Column], means: FloatArray, factors: FloatArray
    ) -> None:
        super().__init__(column_indices, NotImplemented)
        self.columns = columns
        self.means = self._unconditional_means = means
        self.matrices = self._unconditional_matrices = np.repeat(factors @ factors.mT, len(means) // len(factors), 0)
        self._factors = factors
        self._conditioned_values: dict[int, float] = {}

    def get_marginal(self, column_index: int) -> NormalMarginal:
        i = self.local_indices[column_index]
        return NormalMarginal(self.columns[i], self.means[:, i], self.matrices[:, i, i])

    def compute_encoded_covariances(self, column_indices: Sequence[int]) -> FloatArray:
        local_indices = [self.local_indices[index] for index in column_indices]
        return self.matrices[:, local_indices][:, :, local_indices]

    def compute_covariances(self) -> FloatArray:
        # For jointly normal a and b: cov(e^a, b) = E(e^a) cov(a, b), and cov(e^a, e^b) = E(e^a) E(e^b) (e^cov - 1).
        log_origins = [column.coding.log_origin for column in self.columns]
        is_log_scaled = np.array([origin is not None for origin in log_origins])
        multipliers = np.ones(self.means.shape)
        for column_index, i in self.local_indices.items():
            if is_log_scaled[i]:
                multipliers[:, i] = self.get_marginal(column_index).compute_moments()[0] - log_origins[i]
        scales = np.array([column.coding.scale for column in self.columns])
        covariances: FloatArray = self.matrices * np.outer(scales, scales)
        np.expm1(covariances, out=covariances, where=np.outer(is_log_scaled, is_log_scaled))
        return multipliers[:, :, None] * multipliers[:, None, :] * covariances

    def condition_on(self, values: RowValues) -> tuple[Self, FloatArray | float]:
        conditioned = copy.copy(self)
        log_density: FloatArray | float = 0.0
        for column_index, value in values.items():
            marginal = conditioned.get_marginal(column_index)
            log_density = log_density + marginal.compute_log_density(value)
            loadings = conditioned.matrices[:, self.local_indices[column_index]] / marginal.sds[:, None]
            conditioned.means = conditioned.means + loadings * ((value - marginal.means) / marginal.sds)[:, None]
            conditioned.matrices = conditioned.matrices - loadings[:, :, None] * loadings[:, None, :]
        conditioned._conditioned_values = {**self._conditioned_values, **values}
        return conditioned, log_density

    def compute_resolution(
        self, column_index: int, queried_indices: Collection[int], mixing_weights: FloatArray
    ) -> float:
        """Return a positive width only if the query involves too many of these columns to have a closed form."""
        if len(self.local_indices.keys() & queried_indices) <= _MAX_CLOSED_FORM_RANGES:
            return 0.0
        return MODEL_THRESHOLDS.max_point_width * float(mixing_weights @ self.get_marginal(column_index).sds)

    def get_probability_tolerance(self, box: Box) -> float:
        return _BIVARIATE_TOLERANCE if len(self.select_regions(box)) > 1 else 0.0

    def compute_probability(self, box: Box) -> FloatArray | float:
        ranges = self.select_regions(box)
        if len(ranges) < _MAX_CLOSED_FORM_RANGES:
            return super().compute_probability(box)
        if len(ranges) > _MAX_CLOSED_FORM_RANGES:
            raise NoClosedFormError
        first, second = map(self.get_marginal, ranges)
        first_range, second_range = ranges.values()
        lower, upper = np.stack(
            [first.standardize_bounds(first_range), second.standardize_bounds(second_range)], axis=1
        )
        correlations = self.compute_encoded_covariances(list(ranges))[:, 0, 1] / first.sds / second.sds
        is_relevant = truncated_normal.compute_interval_probability(lower, upper).min(axis=0) > _NEGLIGIBLE_PROBABILITY
        probabilities = np.zeros(len(is_relevant))
        if is_relevant.any():
            probabilities[is_relevant] = truncated_normal.compute_rectangle_probability(
                lower[:, is_relevant], upper[:, is_relevant], correlations[is_relevant]
            )
        return probabilities

    def integrate_column(self, box: Box, column_index: int, weights: FloatArray) -> float:
        if self.select_regions(box.drop_column(column_index)):
            raise NoClosedFormError
        return super().integrate_column(box, column_index, weights)

    def _sort_bounded_columns(self, box: Box, weights: FloatArray) -> _BoundedColumns:
        ranges = self.select_regions(box)
        column_indices = sorted(
            ranges, key=lambda index: float(weights @ self.get_marginal(index).compute_probability(ranges[index]))
        )
        lower, upper = np.array([ranges[index] for index in column_indices]).T
        means = self.means[:, [self.local_indices[index] for index in column_indices]]
        return _BoundedColumns(column_indices, means, lower, upper)

    def estimate_probability(self, box: Box, weights: FloatArray, n_samples: int) -> FloatArray | float:
        """Return the exact probabilities if they are accurate, and otherwise a GHK estimate with a fixed seed."""
        with suppress(NoClosedFormError):
            probabilities = self.compute_probability(box)
            if np.sum(weights * probabilities) >= self.get_probability_tolerance(box):
                return probabilities
        column_indices, means, lower, upper = self._sort_bounded_columns(box, weights)
        n_per_component = max(_MIN_PILOT_SAMPLES_PER_COMPONENT, n_samples // len(weights))
        factors = np.linalg.cholesky(self.compute_encoded_covariances(column_indices))
        _, importance_weights = truncated_normal.sample_ghk(
            means.repeat(n_per_component, axis=0),
            factors.repeat(n_per_component, axis=0),
            lower,
            upper,
            np.random.default_rng(_PILOT_SEED),
        )
        return importance_weights.reshape(len(weights), -1).mean(axis=1)

    def _sample_unconditional_values(self, components: IntArray, rng: np.random.Generator) -> FloatArray:
        """Return samples (n_padded_columns, n_samples) of all columns, ignoring any conditioning."""
        n_columns = len(self.columns)
        n_padded = pad_to_vector_width(n_columns)
        transposed_factors = np.zeros((len(self._factors), n_columns, n_padded))
        transposed_factors[:, :, :n_columns] = self._factors.mT
        matrix_indices = components if len(self._factors) > 1 else np.zeros_like(components)
        samples = np.empty((n_padded, len(components)))
        noise = sample_standard_normal(len(components), n_columns, rng)
        full_kernels.transform_noise(noise, transposed_factors, matrix_indices, samples)
        for column_samples, means in zip(samples[:n_columns], self._unconditional_means.T, strict=True):
            column_samples += means.take(components, mode="wrap")
        return samples

    def _complete_samples(
        self, components: IntArray, fixed: ColumnSamples, column_indices: Collection[int], rng: np.random.Generator
    ) -> ColumnSamples:
        """Return samples of `column_indices`, given the `fixed` samples of some columns and the conditioned values.

        Unconditional samples are corrected by their regression on the given columns (Matheron's rule).
        """
        if fixed.keys() >= set(column_indices):
            return {index: fixed[index] for index in column_indices}
        samples = self._sample_unconditional_values(components, rng)
        given_values = {**fixed, **self._conditioned_values}
        if given_values:
            given = [self.local_indices[index] for index in given_values]
            cross_covariances = self._unconditional_matrices[:, given]
            coefficients = np.linalg.solve(cross_covariances[:, :, given], cross_covariances)
            residuals = [value - samples[i] for i, value in zip(given, given_values.values(), strict=True)]
            for column_coefficients, residual in zip(coefficients.transpose(1, 2, 0), residuals, strict=True):
                samples[: len(self.columns)] += column_coefficients[:, components] * residual
        return {index: fixed.get(index, samples[self.local_indices[index]]) for index in column_indices}

    def sample_columns(
        self, components: IntArray, box: Box, column_indices: Collection[int], rng: np.random.Generator
    ) -> ColumnSamples:
        bounded_samples = super().sample_columns(components, box, self.select_regions(box), rng)
        return self._complete_samples(components, bounded_samples, column_indices, rng)

    def sample_components_and_columns(
        self,
        weights: FloatArray,
        box_probabilities: FloatArray,
        n_samples: int,
        box: Box,
        column_indices: Collection[int],
        rng: np.random.Generator,
    ) -> tuple[IntArray, ColumnSamples]:
        """Sample GHK proposals, resample them by importance weight, and decorrelate duplicates with Gibbs sweeps."""
        bounded_indices, means, lower, upper = self._sort_bounded_columns(box, weights)
        covariances = self.compute_encoded_covariances(bounded_indices)
        n_proposals = max(_PROPOSALS_PER_SAMPLE * n_samples, _MIN_PROPOSALS)
        proposal_components = sample_indices(weights * box_probabilities, n_proposals, rng)
        proposals, importance_weights = truncated_normal.sample_ghk(
            means[proposal_components], np.linalg.cholesky(covariances)[proposal_components], lower, upper, rng
        )
        resampled = sample_indices(importance_weights / box_probabilities[proposal_components] + 1e-300, n_samples, rng)
        components = proposal_components[resampled]
        points = truncated_normal.run_gibbs_sweeps(
            proposals[resampled], means[components], np.linalg.inv(covariances)[components], lower, upper, rng
        )
        bounded_samples = dict(zip(bounded_indices, points.T, strict=True))
        return components, self._complete_samples(components, bounded_samples, column_indices, rng)
