"""A family defined outside the package, which shows that adding one requires no change to the package."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gapmix.data import column_types
from gapmix.data.codecs.counts import CountCodec
from gapmix.distributions.formulas import divide_with_fallback
from gapmix.mixture.families import registry
from gapmix.mixture.families.counts import CountFamily
from gapmix.mixture.families.marginals import CountMarginal
from gapmix.mixture.submodel import MIN_PROBABILITY, LocalParameterization, ParameterRow, flatten_components
from gapmix.utils.records import stored


@stored("geometric", "means")
class GeometricParameters(NamedTuple):
    means: np.ndarray


@stored("geometric_statistics", "observed_weights sums")
class GeometricStatistics(NamedTuple):
    observed_weights: np.ndarray
    sums: np.ndarray


def compute_geometric_log_pmf(counts, means):
    return counts * np.log(means) - (counts + 1) * np.log1p(means)


@dataclass(frozen=True, eq=False)
class GeometricMarginal(CountMarginal):
    means: np.ndarray

    def compute_moments(self):
        return self.means, self.means * (1 + self.means)

    def compute_log_pmf(self, counts):
        return compute_geometric_log_pmf(counts, self.means[:, None])

    def sample_counts(self, components, rng):
        return rng.geometric(1 / (1 + self.means[components])) - 1


class GeometricFamily(CountFamily):
    @property
    def n_parameters(self):
        return self.n_components * len(self.columns)

    def make_pooled_parameters(self, n_starts):
        return GeometricParameters(np.tile(self.column_means, (n_starts, self.n_components, 1)))

    def prepare_pass(self, parameters):
        return parameters

    def open_chunk(self, prepared, table, rows):
        return self.get_block(table).values[:, rows]

    def add_log_density(self, prepared, chunk, buffer):
        means = flatten_components(prepared.means)
        buffer[: len(means)] += np.nansum(compute_geometric_log_pmf(chunk, means[:, :, None]), axis=1)

    def compute_log_constant(self, table, rows):
        return 0.0

    def compute_statistics(self, prepared, chunk, posterior):
        responsibilities = posterior[: len(flatten_components(prepared.means))]
        return GeometricStatistics(
            observed_weights=(responsibilities @ ~np.isnan(chunk).T).reshape(prepared.means.shape),
            sums=(responsibilities @ np.nan_to_num(chunk).T).reshape(prepared.means.shape),
        )

    def _add_pseudo_rows(self, statistics):
        pseudo_rows = self.prior.pseudo_rows
        return statistics.observed_weights + pseudo_rows, statistics.sums + pseudo_rows * self.column_means

    def run_m_step(self, statistics, previous):
        weights, sums = self._add_pseudo_rows(statistics)
        return GeometricParameters(np.maximum(divide_with_fallback(sums, weights, self.column_means), MIN_PROBABILITY))

    def compute_log_prior(self, prepared):
        return self.prior.pseudo_rows * compute_geometric_log_pmf(self.column_means, prepared.means).sum(axis=(1, 2))

    def from_unconstrained(self, coordinates):
        return GeometricParameters(np.maximum(coordinates[0] ** 2, MIN_PROBABILITY))

    def build_parameterization(self, parameters, statistics):
        def apply_offsets(offsets):
            return GeometricParameters(parameters.means * np.exp(offsets.reshape(-1, *parameters.means.shape[1:])))

        def compute_gradient(statistics, point):
            weights, sums = self._add_pseudo_rows(statistics)
            return ((sums - weights * point.means) / (1 + point.means)).reshape(len(weights), -1)

        return LocalParameterization(parameters.means.size, apply_offsets, compute_gradient)

    def build_marginal(self, parameters, local_index):
        return GeometricMarginal(self.columns[local_index], parameters.means[0, :, local_index])

    def describe_parameters(self, parameters):
        for column_index, means in zip(self.column_indices, parameters.means[0].T, strict=True):
            yield ParameterRow(column_index, "mean", means, "rate")


def register_family(monkeypatch):
    """Register the column type "geometric" and its family for the duration of a test."""
    monkeypatch.setitem(column_types.COLUMN_TYPES, "geometric", column_types.ColumnType(CountCodec, "geometric"))
    monkeypatch.setitem(registry.FAMILIES, "geometric", GeometricFamily)
