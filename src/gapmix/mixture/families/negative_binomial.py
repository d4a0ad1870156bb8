"""The negative binomial family for overdispersed counts, whose variance is ``mean + mean**2 / size``."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gapmix.data.encoding.encoded_table import EncodedTable
from gapmix.distributions.formulas import log_factorial
from gapmix.jit.alignment import pad_to_vector_width
from gapmix.mixture.families import negative_binomial_kernels as kernels
from gapmix.mixture.families.counts import CountChunk, CountFamily
from gapmix.mixture.families.marginals import CountMarginal
from gapmix.mixture.families.negative_binomial_kernels import MIN_SIZE, N_EXACT_COUNTS, NODES
from gapmix.mixture.submodel import (
    MIN_PROBABILITY,
    LocalParameterization,
    ParameterRow,
    flatten_components,
    scatter_offsets,
)
from gapmix.mixture.thresholds import MODEL_THRESHOLDS
from gapmix.utils.records import stored
from gapmix.utils.typing import Array, FloatArray, IntArray

_LARGE_MEAN = 8.0  # Columns with at least this mean have the larger `budget_weight`.


@stored("negative_binomial", "means sizes")
class NegativeBinomialParameters(NamedTuple):
    """Means and size parameters, each of shape (n_starts, n_components, n_columns)."""

    means: FloatArray
    sizes: FloatArray


@stored("negative_binomial_statistics", "histograms")
class NegativeBinomialStatistics(NamedTuple):
    """The weight at each of `NODES`, of shape (n_starts, n_components, n_columns, n_nodes)."""

    histograms: FloatArray


class _PreparedNegativeBinomial(NamedTuple):
    parameters: NegativeBinomialParameters
    log_tables: FloatArray


def _build_log_tables(means: FloatArray, sizes: FloatArray) -> FloatArray:
    """Return the `log_tables` of `kernels.add_log_density` for parameters of shape (n_flat_components, n_columns)."""
    padded_components = np.resize(np.arange(len(means)), pad_to_vector_width(len(means)))
    means, sizes = np.array([means, sizes]).mT[:, :, None, padded_components]
    bases = sizes + np.arange(N_EXACT_COUNTS + 1)[:, None]
    log_ratios = np.log(bases * (means / (means + sizes)))
    log_terms = np.hstack([-sizes * np.log1p(means / sizes), log_ratios[:, :-1]]).cumsum(axis=1)
    return np.ascontiguousarray(np.hstack([log_terms, bases[:, -1:], log_ratios[:, -1:]]))


@dataclass(frozen=True, eq=False)
class NegativeBinomialMarginal(CountMarginal):
    """Negative binomial distributions with `means` and `sizes` of shape (n_components,)."""

    means: FloatArray
    sizes: FloatArray

    def compute_moments(self) -> tuple[FloatArray, FloatArray]:
        return self.means, self.means + self.means**2 / self.sizes

    def compute_log_pmf(self, counts: FloatArray) -> FloatArray:
        buffer = np.zeros((pad_to_vector_width(len(self.means)), len(counts)))
        kernels.add_log_density(counts[None], 0, _build_log_tables(self.means[:, None], self.sizes[:, None]), buffer)
        return buffer[: len(self.means)] - log_factorial(counts)

    def sample_counts(self, components: IntArray, rng: np.random.Generator) -> Array:
        return rng.poisson(rng.gamma(self.sizes[components], (self.means / self.sizes)[components]))


class NegativeBinomialFamily(
    CountFamily[NegativeBinomialParameters, NegativeBinomialStatistics, _PreparedNegativeBinomial]
):
    """Negative binomial distributions with log-logistic priors, whose modes are the column mean and a size of 1.

    The gradient of this prior is bounded by its number of pseudo-rows, which suits heavy-tailed counts.
    """

    @cached_property
    def _max_sizes(self) -> FloatArray:
        return MODEL_THRESHOLDS.poisson_limit_size * np.maximum(self.column_means, 1.0)

    @property
    def n_parameters(self) -> int:
        return 2 * self.n_components * len(self.columns)

    @property
    def budget_weight(self) -> float:
        return 2.0 + float(np.where(self.column_means < _LARGE_MEAN, 1.0, 8.0).sum())

    def make_pooled_parameters(self, n_starts: int) -> NegativeBinomialParameters:
        means = np.tile(self.column_means, (n_starts, self.n_components, 1))
        return NegativeBinomialParameters(means, np.ones(means.shape))

    def should_zero_padding(self, table: EncodedTable) -> bool:
        return True

    def prepare_pass(self, parameters: NegativeBinomialParameters) -> _PreparedNegativeBinomial:
        log_tables = _build_log_tables(flatten_components(parameters.means), flatten_components(parameters.sizes))
        return _PreparedNegativeBinomial(parameters, log_tables)

    def add_log_density(self, prepared: _PreparedNegativeBinomial, chunk: CountChunk, buffer: FloatArray) -> None:
        kernels.add_log_density(*chunk, prepared.log_tables, buffer)

    def compute_statistics(
        self, prepared: _PreparedNegativeBinomial, chunk: CountChunk, posterior: FloatArray
    ) -> NegativeBinomialStatistics:
        n_starts, n_components, n_columns = prepared.parameters.means.shape
        histograms = np.zeros((n_columns, len(NODES), len(posterior)))
        kernels.accumulate_histograms(*chunk, posterior, histograms)
        by_component = np.moveaxis(histograms, 2, 0)[: n_starts * n_components]
        return NegativeBinomialStatistics(by_component.reshape(n_starts, n_components, n_columns, -1))

    def _clip_parameters(self, means: FloatArray, sizes: FloatArray) -> NegativeBinomialParameters:
        return NegativeBinomialParameters(np.maximum(means, MIN_PROBABILITY), sizes.clip(MIN_SIZE, self._max_sizes))

    def run_m_step(
        self, statistics: NegativeBinomialStatistics, previous: NegativeBinomialParameters
    ) -> NegativeBinomialParameters:
        means, sizes = np.array(self._clip_parameters(*previous))
        kernels.update_parameters(
            _flatten_histograms(statistics),
            np.broadcast_to(self.column_means, means.shape).flatten(),
            np.broadcast_to(self._max_sizes, means.shape).flatten(),
            float(self.prior.pseudo_rows),
            means.ravel(),
            sizes.ravel(),
        )
        return self._clip_parameters(means, sizes)

    def compute_log_prior(self, prepared: _PreparedNegativeBinomial) -> FloatArray:
        ratios = np.array([prepared.parameters.means / self.column_means, prepared.parameters.sizes])
        return self.prior.pseudo_rows * (np.log(4 * ratios) - 2 * np.log1p(ratios)).sum(axis=(0, 2, 3))

    def to_unconstrained(self, parameters: NegativeBinomialParameters) -> tuple[FloatArray, ...]:
        return np.sqrt(parameters.means / self.column_means), 1 / np.sqrt(1 + parameters.sizes)

    def from_unconstrained(self, coordinates: tuple[FloatArray, ...]) -> NegativeBinomialParameters:
        mean_roots, dispersion_roots = coordinates
        return self._clip_parameters(mean_roots**2 * self.column_means, 1 / (dispersion_roots**2 + MIN_PROBABILITY) - 1)

    def build_parameterization(
        self, parameters: NegativeBinomialParameters, statistics: NegativeBinomialStatistics
    ) -> LocalParameterization[NegativeBinomialParameters, NegativeBinomialStatistics]:
        """Parameterize by log-means and log-sizes. A mean of 0 and a size at the Poisson limit are fixed."""
        prior_rows = float(self.prior.pseudo_rows)
        has_counts = statistics.histograms[0] @ NODES + prior_rows > MODEL_THRESHOLDS.min_expected_count
        is_free = np.array([has_counts, has_counts & (parameters.sizes[0] < self._max_sizes / 2)])

        def apply_offsets(offsets: FloatArray) -> NegativeBinomialParameters:
            factors = np.exp(scatter_offsets(offsets, is_free))
            return NegativeBinomialParameters(parameters.means * factors[:, 0], parameters.sizes * factors[:, 1])

        def compute_gradient(statistics: NegativeBinomialStatistics, point: NegativeBinomialParameters) -> FloatArray:
            means, sizes = point
            residual_sums = statistics.histograms @ NODES - statistics.histograms.sum(axis=3) * means
            prior_gradient = prior_rows * (self.column_means - means) / (self.column_means + means)
            mean_gradient = residual_sums * sizes / (sizes + means) + prior_gradient
            size_gradient = np.empty(sizes.shape)
            kernels.write_size_scores(
                _flatten_histograms(statistics), means.ravel(), sizes.ravel(), prior_rows, size_gradient.ravel()
            )
            return np.stack([mean_gradient, size_gradient], axis=1)[:, is_free]

        return LocalParameterization(int(is_free.sum()), apply_offsets, compute_gradient)

    def build_marginal(self, parameters: NegativeBinomialParameters, local_index: int) -> NegativeBinomialMarginal:
        return NegativeBinomialMarginal(
            self.columns[local_index], parameters.means[0, :, local_index], parameters.sizes[0, :, local_index]
        )

    def describe_parameters(self, parameters: NegativeBinomialParameters) -> Iterator[ParameterRow]:
        for local_index, column_index in enumerate(self.column_indices):
            yield ParameterRow(column_index, "mean", parameters.means[0, :, local_index], "rate")
            yield ParameterRow(column_index, "size", parameters.sizes[0, :, local_index], "scale", caption="size")


def _flatten_histograms(statistics: NegativeBinomialStatistics) -> FloatArray:
    """Return a contiguous matrix with one histogram for each start, component and column."""
    return np.ascontiguousarray(statistics.histograms).reshape(-1, len(NODES))
