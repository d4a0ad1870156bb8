"""A column of levels with direct covariate effects: a softmax regression within each component."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gapmix.data.column import Column
from gapmix.data.encoding.blocks import Block
from gapmix.data.encoding.encoded_table import EncodedTable
from gapmix.data.encoding.terms import (
    DesignTerms,
    build_covariate_terms,
    compute_max_abs_terms,
    compute_term_means,
    get_term_names,
)
from gapmix.distributions.formulas import sample_indices_by_row
from gapmix.jit.softmax_kernels import normalize_scores
from gapmix.mixture.families.categorical import describe_level_probabilities, embed_levels
from gapmix.mixture.families.components import ComponentDistributions
from gapmix.mixture.families.family import Family, MissingValuePredictions
from gapmix.mixture.families.logits import ComponentLogits
from gapmix.mixture.families.marginals import CategoricalMarginal
from gapmix.mixture.submodel import LOG_SCALE_DIVISOR, LocalParameterization, ParameterRow, flatten_components
from gapmix.query.density import RowValues
from gapmix.utils.arrays import softmax
from gapmix.utils.records import stored
from gapmix.utils.typing import FloatArray, IntArray


@stored("affected", "coefficients")
class DirectEffectParameters(NamedTuple):
    """Log-odds coefficients against the first level, of shape (n_starts, n_components, n_levels - 1, 1 + n_terms)."""

    coefficients: FloatArray


class DirectEffectStatistics(NamedTuple):
    """The gradient, with the shape of the coefficients, and the negative Hessian of each component."""

    gradient: FloatArray
    information: FloatArray


class _DirectEffectChunk(NamedTuple):
    terms: FloatArray  # (1 + n_terms, n_rows)
    indicators: FloatArray  # (n_levels, n_rows): one-hot, and all 0 for a missing value
    probabilities: FloatArray  # (n_flat_components, n_levels, n_rows)
    log_densities: FloatArray  # (n_flat_components, n_rows)


class DirectEffectFamily(
    Family[DirectEffectParameters, DirectEffectStatistics, DirectEffectParameters, _DirectEffectChunk]
):
    """Intercepts for each component, with common or component-specific effects. The M-step is a damped Newton step."""

    @cached_property
    def _covariate_indices(self) -> list[int]:
        """The schema indices of the covariates that affect this column."""
        return sorted(dict(self.schema.dependencies.direct_effects)[self.column_indices[0]])

    @cached_property
    def _covariates(self) -> list[Column]:
        return self.schema.get_columns(self._covariate_indices)

    @cached_property
    def _terms(self) -> DesignTerms:
        return build_covariate_terms(self._covariates)

    @cached_property
    def _term_indices(self) -> IntArray:
        """The rows of `EncodedTable.covariates` that hold the intercept and this column's terms."""
        all_indices = self.schema.covariate_indices
        term_columns = np.take(all_indices, build_covariate_terms(self.schema.get_columns(all_indices)).columns)
        return np.append(0, np.flatnonzero(np.isin(term_columns, self._covariate_indices)) + 1)

    @cached_property
    def _logits(self) -> ComponentLogits:
        return ComponentLogits(
            shape=(self.n_components, len(self.columns[0].levels) - 1, len(self._term_indices)),
            has_common_effects=self.schema.dependencies.common_effects,
            max_abs_terms=compute_max_abs_terms(self._covariates),
        )

    @cached_property
    def _prior_mean(self) -> FloatArray:
        """The coefficients that reproduce the overall level frequencies, with no covariate effects."""
        frequencies = self.columns[0].coding.frequencies
        coefficients = np.zeros(self._logits.shape)
        coefficients[:, :, 0] = np.log(frequencies[1:] / frequencies[0])
        return coefficients

    @property
    def n_parameters(self) -> int:
        return self._logits.n_parameters

    @property
    def budget_weight(self) -> float:
        _, n_logits, n_terms = self._logits.shape
        return 10.0 * n_logits + (n_logits * n_terms) ** 2

    def make_pooled_parameters(self, n_starts: int) -> DirectEffectParameters:
        return DirectEffectParameters(np.tile(self._prior_mean, (n_starts, 1, 1, 1)))

    def should_iterate_m_step(self, table: EncodedTable) -> bool:
        return True

    def prepare_pass(self, parameters: DirectEffectParameters) -> DirectEffectParameters:
        return parameters

    def open_chunk(self, prepared: DirectEffectParameters, table: EncodedTable, rows: slice) -> _DirectEffectChunk:
        terms = table.covariates[self._term_indices, rows]
        terms[0] = 1.0  # The table's intercept is 0 in a row with a missing covariate.
        codes = self.get_block(table).values[0, rows]
        coefficients = flatten_components(prepared.coefficients)
        n_flat_components, n_levels, n_rows = len(coefficients), len(self.columns[0].levels), len(codes)
        indicators = (codes == np.arange(n_levels)[:, None] + 1).astype(np.float64)

        probabilities = np.zeros((n_flat_components, n_levels, n_rows))
        probabilities[:, 1:] = (flatten_components(coefficients) @ terms).reshape(n_flat_components, -1, n_rows)
        log_densities = np.empty((n_flat_components, n_rows))
        normalize_scores(
            flatten_components(probabilities),
            n_levels,
            np.ones(n_rows),
            False,
            log_densities,
            np.empty(n_flat_components),
        )
        # `log_densities` now holds the log normalizers. Subtract them from the logits of the observed levels.
        log_densities *= np.where(codes > 0, -1.0, 0.0)
        log_densities += coefficients.reshape(n_flat_components, -1) @ flatten_components(indicators[1:, None] * terms)
        return _DirectEffectChunk(terms, indicators, probabilities, log_densities)

    def add_log_density(self, prepared: DirectEffectParameters, chunk: _DirectEffectChunk, buffer: FloatArray) -> None:
        buffer[: len(chunk.log_densities)] += chunk.log_densities

    def compute_statistics(
        self, prepared: DirectEffectParameters, chunk: _DirectEffectChunk, posterior: FloatArray
    ) -> DirectEffectStatistics:
        responsibilities = posterior[: len(chunk.log_densities)]
        terms = chunk.terms * chunk.indicators.sum(axis=0)  # A row with a missing value contributes nothing.
        expected_sums, information = self._logits.compute_expected_sums(
            responsibilities, chunk.probabilities[:, 1:], terms
        )
        observed_sums = responsibilities @ flatten_components(chunk.indicators[1:, None] * terms).T
        return DirectEffectStatistics(observed_sums.reshape(expected_sums.shape) - expected_sums, information)

    def _compute_gradient(self, statistics: DirectEffectStatistics, parameters: DirectEffectParameters) -> FloatArray:
        return statistics.gradient - self.prior.precision * (parameters.coefficients - self._prior_mean)

    def run_m_step(
        self, statistics: DirectEffectStatistics, previous: DirectEffectParameters
    ) -> DirectEffectParameters:
        gradient = self._compute_gradient(statistics, previous)
        step = self._logits.compute_step(gradient, statistics.information, self.prior.precision)
        return DirectEffectParameters(previous.coefficients + step)

    def compute_log_prior(self, prepared: DirectEffectParameters) -> FloatArray:
        squared_norms = ((prepared.coefficients - self._prior_mean) ** 2).sum(axis=(1, 2, 3))
        return -0.5 * self.prior.precision * squared_norms

    def to_unconstrained(self, parameters: DirectEffectParameters) -> tuple[FloatArray, ...]:
        return (parameters.coefficients / LOG_SCALE_DIVISOR,)

    def from_unconstrained(self, coordinates: tuple[FloatArray, ...]) -> DirectEffectParameters:
        return DirectEffectParameters(LOG_SCALE_DIVISOR * coordinates[0])

    def build_parameterization(
        self, parameters: DirectEffectParameters, statistics: DirectEffectStatistics
    ) -> LocalParameterization[DirectEffectParameters, DirectEffectStatistics]:
        def apply_offsets(offsets: FloatArray) -> DirectEffectParameters:
            return DirectEffectParameters(parameters.coefficients + self._logits.expand_parameters(offsets))

        def compute_gradient(statistics: DirectEffectStatistics, point: DirectEffectParameters) -> FloatArray:
            return self._logits.reduce_gradient(self._compute_gradient(statistics, point))

        return LocalParameterization(self.n_parameters, apply_offsets, compute_gradient)

    def compute_embedding(self, table: EncodedTable) -> FloatArray:
        return embed_levels([self.columns[0].coding], self.get_block(table).values)

    def _build_conditional_marginal(self, parameters: DirectEffectParameters, terms: FloatArray) -> CategoricalMarginal:
        logits = parameters.coefficients[0] @ np.append(1.0, terms)
        return CategoricalMarginal(self.columns[0], softmax(np.pad(logits, ((0, 0), (1, 0))), axis=1))

    def build_marginal(self, parameters: DirectEffectParameters, local_index: int) -> CategoricalMarginal:
        """Return the distribution at the covariate means."""
        return self._build_conditional_marginal(parameters, compute_term_means(self._covariates))

    def build_conditional_components(
        self, parameters: DirectEffectParameters, covariates: RowValues
    ) -> ComponentDistributions:
        terms = self._terms.build_matrix(np.array([[covariates[index] for index in self._covariate_indices]]))
        return ComponentDistributions(
            self.column_indices, lambda _: self._build_conditional_marginal(parameters, terms)
        )

    def simulate_block(
        self, parameters: DirectEffectParameters, components: IntArray, table: EncodedTable, rng: np.random.Generator
    ) -> Block:
        rows = np.arange(len(components))
        probabilities = self.open_chunk(parameters, table, slice(0, len(rows))).probabilities[components, :, rows]
        return self.get_block(table).with_values([sample_indices_by_row(probabilities, rows, rng) + 1])

    def predict_missing(
        self,
        components: ComponentDistributions,
        prepared: DirectEffectParameters,
        chunk: _DirectEffectChunk,
        table: EncodedTable,
        rows: slice,
        posterior: FloatArray,
    ) -> MissingValuePredictions:
        missing_rows = np.flatnonzero(~chunk.indicators.any(axis=0))
        probabilities = np.einsum("kr,klr->rl", posterior[:, missing_rows], chunk.probabilities[:, :, missing_rows])
        yield self.column_indices[0], missing_rows, probabilities

    def describe_parameters(self, parameters: DirectEffectParameters) -> Iterator[ParameterRow]:
        """Yield the probabilities at the covariate means, then the log-odds against the first displayed level."""
        (column_index,), (column,) = self.column_indices, self.columns
        yield from describe_level_probabilities(column_index, column, self.build_marginal(parameters, 0).probabilities)

        log_odds = np.pad(parameters.coefficients[0], ((0, 0), (1, 0), (0, 0)))
        log_odds = log_odds - log_odds[:, column.level_order[:1]]
        effects, intercept_shifts = self._terms.unscale_coefficients(log_odds[:, :, 1:])
        term_names = get_term_names(self._terms, self._covariates)[1:]
        for level_index in column.level_order[1:]:
            level = column.levels[level_index]
            intercepts = log_odds[:, level_index, 0] + intercept_shifts[:, level_index]
            yield ParameterRow(column_index, "intercept", intercepts, level=level)
            for (name, covariate_level), values in zip(term_names, effects[:, level_index].T, strict=True):
                label = f"{level}, {name}" if covariate_level is None else f"{level}, {name}={covariate_level}"
                yield ParameterRow(column_index, "direct_effect", values, level=label, caption=f"log-odds of {label}")
