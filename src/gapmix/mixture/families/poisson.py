"""The Poisson family."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gapmix.distributions.formulas import divide_with_fallback, log_factorial
from gapmix.mixture.families import poisson_kernels as kernels
from gapmix.mixture.families.counts import CountChunk, CountFamily
from gapmix.mixture.families.marginals import CountMarginal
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


@stored("poisson", "rates")
class PoissonParameters(NamedTuple):
    """Rates of shape (n_starts, n_components, n_columns)."""

    rates: FloatArray


@stored("poisson_statistics", sizes="observed_weights", sums="sums")
class PoissonStatistics(NamedTuple):
    """The total weight of the observed cells and their weighted sum, each with the shape of the rates."""

    observed_weights: FloatArray
    sums: FloatArray


@dataclass(frozen=True, eq=False)
class PoissonMarginal(CountMarginal):
    """Poisson distributions with `rates` of shape (n_components,)."""

    rates: FloatArray

    def compute_moments(self) -> tuple[FloatArray, FloatArray]:
        return self.rates, self.rates

    def compute_log_pmf(self, counts: FloatArray) -> FloatArray:
        rates = self.rates[:, None] + 1e-300
        return counts * np.log(rates) - rates - log_factorial(counts)

    def sample_counts(self, components: IntArray, rng: np.random.Generator) -> Array:
        return rng.poisson(self.rates[components])


class PoissonFamily(CountFamily[PoissonParameters, PoissonStatistics, PoissonParameters]):
    """Poisson distributions with gamma priors whose mode is the column mean."""

    @property
    def n_parameters(self) -> int:
        return self.n_components * len(self.columns)

    def make_pooled_parameters(self, n_starts: int) -> PoissonParameters:
        return PoissonParameters(np.tile(self.column_means, (n_starts, self.n_components, 1)))

    def prepare_pass(self, parameters: PoissonParameters) -> PoissonParameters:
        return parameters

    def add_log_density(self, prepared: PoissonParameters, chunk: CountChunk, buffer: FloatArray) -> None:
        kernels.add_log_density(*chunk, flatten_components(prepared.rates), buffer)

    def compute_statistics(
        self, prepared: PoissonParameters, chunk: CountChunk, posterior: FloatArray
    ) -> PoissonStatistics:
        observed_weights, sums = np.empty((2, *prepared.rates.shape))
        kernels.sum_counts(*chunk, posterior, flatten_components(observed_weights), flatten_components(sums))
        return PoissonStatistics(observed_weights, sums)

    def _add_pseudo_rows(self, statistics: PoissonStatistics) -> PoissonStatistics:
        return PoissonStatistics(
            observed_weights=statistics.observed_weights + self.prior.pseudo_rows,
            sums=statistics.sums + self.prior.pseudo_rows * self.column_means,
        )

    def run_m_step(self, statistics: PoissonStatistics, previous: PoissonParameters) -> PoissonParameters:
        weights, sums = self._add_pseudo_rows(statistics)
        return PoissonParameters(np.maximum(divide_with_fallback(sums, weights, self.column_means), MIN_PROBABILITY))

    def compute_log_prior(self, prepared: PoissonParameters) -> FloatArray:
        # The log-density is relative to the prior mode, so that large counts add no large constant to the objective.
        terms = self.column_means * (np.log(prepared.rates / self.column_means) + 1) - prepared.rates
        return self.prior.pseudo_rows * terms.sum(axis=(1, 2))

    def to_unconstrained(self, parameters: PoissonParameters) -> tuple[FloatArray, ...]:
        return (np.sqrt(parameters.rates / self.column_means),)

    def from_unconstrained(self, coordinates: tuple[FloatArray, ...]) -> PoissonParameters:
        (roots,) = coordinates
        return PoissonParameters(np.maximum(roots**2 * self.column_means, MIN_PROBABILITY))

    def build_parameterization(
        self, parameters: PoissonParameters, statistics: PoissonStatistics
    ) -> LocalParameterization[PoissonParameters, PoissonStatistics]:
        """Parameterize by log-rates. A rate of 0 is fixed."""
        is_free = self._add_pseudo_rows(statistics).sums[0] > MODEL_THRESHOLDS.min_expected_count

        def apply_offsets(offsets: FloatArray) -> PoissonParameters:
            return PoissonParameters(parameters.rates * np.exp(scatter_offsets(offsets, is_free)))

        def compute_gradient(statistics: PoissonStatistics, point: PoissonParameters) -> FloatArray:
            weights, sums = self._add_pseudo_rows(statistics)
            return (sums - weights * point.rates)[:, is_free]

        return LocalParameterization(int(is_free.sum()), apply_offsets, compute_gradient)

    def build_marginal(self, parameters: PoissonParameters, local_index: int) -> PoissonMarginal:
        return PoissonMarginal(self.columns[local_index], parameters.rates[0, :, local_index])

    def describe_parameters(self, parameters: PoissonParameters) -> Iterator[ParameterRow]:
        for column_index, rates in zip(self.column_indices, parameters.rates[0].T, strict=True):
            yield ParameterRow(column_index, "rate", rates, "rate")
