"""Mixing weights that are a softmax regression on each row's covariates."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gapmix.data.encoding.encoded_table import EncodedTable
from gapmix.data.encoding.terms import DesignTerms, build_covariate_terms, compute_max_abs_terms, get_term_names
from gapmix.jit.softmax_kernels import normalize_scores
from gapmix.linear.newton import compute_newton_step
from gapmix.mixture.latent.base import LatentStructure
from gapmix.mixture.simplex import normalize_weights
from gapmix.mixture.submodel import (
    LOG_SCALE_DIVISOR,
    MIN_PROBABILITY,
    LocalParameterization,
    ParameterRow,
    flatten_components,
    scatter_offsets,
)
from gapmix.query.density import RowValues
from gapmix.utils.arrays import softmax, sum_by_group
from gapmix.utils.records import stored
from gapmix.utils.typing import FloatArray, IntArray

_RIDGE_PER_ROW = 1e-10  # Makes the information invertible: a common shift of all logits changes no probability.


@stored("covariate_shares", shares="mixing_weights", coefficients="coefficients")
class CovariateMixingParameters(NamedTuple):
    """Mean mixing weights (n_starts, n_components), and coefficients (n_starts, n_components, n_terms).

    The terms are the intercept, followed by each standardized numeric covariate or by the indicators of all but the
    first level of each categorical one.
    """

    mixing_weights: FloatArray
    coefficients: FloatArray


class CovariateMixingStatistics(NamedTuple):
    """The posterior and the prior-expected component sizes, the gradient, and the negative Hessian."""

    component_sizes: FloatArray
    expected_sizes: FloatArray
    gradient: FloatArray
    information: FloatArray


class _CovariateChunk(NamedTuple):
    """The mixing weights of each covariate pattern. If there are many distinct patterns, each row counts as one."""

    row_terms: FloatArray  # (n_terms, n_rows)
    pattern_indices: IntArray | None  # (n_rows,), or None if each row is a pattern
    pattern_terms: FloatArray  # (n_terms, n_patterns)
    pattern_weights: FloatArray  # (n_patterns,)
    log_probabilities: FloatArray  # (n_starts, n_components, n_patterns)
    probabilities: FloatArray  # (n_starts, n_components, n_patterns)


@dataclass(frozen=True, eq=False)
class CovariateMixing(
    LatentStructure[CovariateMixingParameters, CovariateMixingStatistics, CovariateMixingParameters, _CovariateChunk]
):
    """A softmax regression of the component on covariates, with a ridge prior.

    The M-step is one damped Newton step, whose statistics add over chunks and which never decreases the objective.
    """

    @cached_property
    def terms(self) -> DesignTerms:
        """The regression terms, without the intercept."""
        return build_covariate_terms(self.columns)

    @cached_property
    def _max_abs_terms(self) -> FloatArray:
        """The maximum absolute value of each term, starting with the intercept."""
        return compute_max_abs_terms(self.columns)

    @property
    def _n_terms(self) -> int:
        return len(self._max_abs_terms)

    @property
    def n_parameters(self) -> int:
        return (self.n_components - 1) * self._n_terms

    @property
    def budget_weight(self) -> float:
        return 15.0 + self._n_terms * (3 + 0.2 * self.n_components * self._n_terms)

    def make_pooled_parameters(self, n_starts: int) -> CovariateMixingParameters:
        shape = (n_starts, self.n_components)
        return CovariateMixingParameters(np.full(shape, 1 / self.n_components), np.zeros((*shape, self._n_terms)))

    def prepare_pass(self, parameters: CovariateMixingParameters) -> CovariateMixingParameters:
        return parameters

    def open_chunk(self, prepared: CovariateMixingParameters, table: EncodedTable, rows: slice) -> _CovariateChunk:
        row_terms = pattern_terms = table.covariates[:, rows]
        pattern_weights, pattern_indices = table.weights[rows], None
        if table.covariate_patterns is not None:
            pattern_terms, all_pattern_indices = table.covariate_patterns
            pattern_indices = all_pattern_indices[rows]
            pattern_weights = sum_by_group(pattern_indices, pattern_weights, pattern_terms.shape[1])

        n_starts, n_patterns = len(prepared.mixing_weights), pattern_terms.shape[1]
        scores = np.einsum("kt,tp->kp", flatten_components(prepared.coefficients), pattern_terms, order="C")
        intercepts = pattern_terms[0]
        if not intercepts.all():  # A row with a missing covariate has all terms 0, and gets the mean mixing weights.
            scores += np.log(prepared.mixing_weights).reshape(-1, 1) * (1 - intercepts)
        logits = scores.reshape(n_starts, self.n_components, -1).copy()
        log_normalizers = np.empty((n_starts, n_patterns))
        normalize_scores(scores, self.n_components, np.ones(n_patterns), False, log_normalizers, np.empty(n_starts))
        return _CovariateChunk(
            row_terms=row_terms,
            pattern_indices=pattern_indices,
            pattern_terms=pattern_terms,
            pattern_weights=pattern_weights,
            log_probabilities=logits - log_normalizers[:, None],
            probabilities=scores.reshape(logits.shape),
        )

    def write_log_weights(
        self, prepared: CovariateMixingParameters, chunk: _CovariateChunk, buffer: FloatArray
    ) -> None:
        log_probabilities = flatten_components(chunk.log_probabilities)
        if chunk.pattern_indices is None:
            buffer[: len(log_probabilities)] = log_probabilities
        else:
            log_probabilities.take(chunk.pattern_indices, axis=1, out=buffer[: len(log_probabilities)], mode="clip")

    def compute_statistics(
        self, prepared: CovariateMixingParameters, chunk: _CovariateChunk, posterior: FloatArray
    ) -> CovariateMixingStatistics:
        n_starts, n_components, n_terms = prepared.coefficients.shape
        responsibilities = posterior[: n_starts * n_components]
        expected_counts = chunk.probabilities * chunk.pattern_weights
        observed_sums = (responsibilities @ chunk.row_terms.T).reshape(n_starts, n_components, n_terms)

        # The information is the weighted sum of (diag(p) - p p') ⊗ x x' over the patterns.
        scaled_terms = chunk.probabilities[:, :, None] * chunk.pattern_terms
        stacked_terms = scaled_terms.reshape(n_starts, n_components * n_terms, -1)
        outer_products = (stacked_terms * chunk.pattern_weights) @ stacked_terms.mT
        information = -outer_products.reshape(n_starts, n_components, n_terms, n_components, n_terms)
        diagonal_blocks = scaled_terms @ (chunk.pattern_terms * chunk.pattern_weights).T
        information[:, range(n_components), :, range(n_components)] += diagonal_blocks.swapaxes(0, 1)
        return CovariateMixingStatistics(
            component_sizes=responsibilities.sum(axis=1).reshape(n_starts, n_components),
            expected_sizes=expected_counts.sum(axis=2),
            gradient=observed_sums - expected_counts @ chunk.pattern_terms.T,
            information=information,
        )

    def compute_gradient(
        self, statistics: CovariateMixingStatistics, parameters: CovariateMixingParameters
    ) -> FloatArray:
        """Return the gradient of the log posterior with respect to the coefficients."""
        return statistics.gradient - self.prior.precision * parameters.coefficients

    def run_m_step(
        self, statistics: CovariateMixingStatistics, previous: CovariateMixingParameters
    ) -> CovariateMixingParameters:
        shape = previous.coefficients.shape
        n_coefficients = self.n_components * self._n_terms
        total_weights = statistics.component_sizes.sum(axis=1)[:, None, None]

        def bound_log_odds_change(step: FloatArray) -> FloatArray:
            return (np.ptp(step.reshape(shape), axis=1) @ self._max_abs_terms)[:, None]

        step = compute_newton_step(
            self.compute_gradient(statistics, previous).reshape(-1, n_coefficients),
            statistics.information.reshape(-1, n_coefficients, n_coefficients),
            measure_step=bound_log_odds_change,
            ridge=self.prior.precision + _RIDGE_PER_ROW * total_weights,
        )
        coefficients = previous.coefficients + step.reshape(shape)
        return CovariateMixingParameters(
            mixing_weights=normalize_weights(statistics.component_sizes + statistics.expected_sizes),
            coefficients=coefficients - coefficients.mean(axis=1, keepdims=True),
        )

    def compute_log_prior(self, prepared: CovariateMixingParameters) -> FloatArray:
        return -0.5 * self.prior.precision * (prepared.coefficients**2).sum(axis=(1, 2))

    def to_unconstrained(self, parameters: CovariateMixingParameters) -> tuple[FloatArray, ...]:
        return np.sqrt(parameters.mixing_weights), parameters.coefficients / LOG_SCALE_DIVISOR

    def from_unconstrained(self, coordinates: tuple[FloatArray, ...]) -> CovariateMixingParameters:
        weight_roots, scaled_coefficients = coordinates
        return CovariateMixingParameters(normalize_weights(weight_roots**2), LOG_SCALE_DIVISOR * scaled_coefficients)

    def build_parameterization(
        self, parameters: CovariateMixingParameters, statistics: CovariateMixingStatistics
    ) -> LocalParameterization[CovariateMixingParameters, CovariateMixingStatistics]:
        """Parameterize by the coefficients of all components except the first."""
        is_free = np.broadcast_to(np.arange(self.n_components)[:, None] > 0, parameters.coefficients.shape[1:])

        def apply_offsets(offsets: FloatArray) -> CovariateMixingParameters:
            changes = scatter_offsets(offsets, is_free)
            coefficients = parameters.coefficients + changes - changes.mean(axis=1, keepdims=True)
            return CovariateMixingParameters(parameters.mixing_weights.repeat(len(offsets), axis=0), coefficients)

        def compute_free_gradient(
            statistics: CovariateMixingStatistics, point: CovariateMixingParameters
        ) -> FloatArray:
            return self.compute_gradient(statistics, point)[:, is_free]

        return LocalParameterization(int(is_free.sum()), apply_offsets, compute_free_gradient)

    def compute_mixing_weights(
        self, parameters: CovariateMixingParameters, covariates: RowValues | None = None
    ) -> FloatArray:
        if covariates is None:
            return parameters.mixing_weights
        terms = self.terms.build_matrix(np.array([[covariates[index] for index in self.column_indices]]))
        logits = parameters.coefficients @ np.append(1.0, terms)
        return np.maximum(softmax(logits, axis=1), MIN_PROBABILITY)

    def describe_parameters(self, parameters: CovariateMixingParameters) -> Iterator[ParameterRow]:
        yield from super().describe_parameters(parameters)
        log_odds = compute_log_odds(self.terms, parameters.coefficients[0]).T
        for (name, level), values in zip(get_term_names(self.terms, self.columns), log_odds, strict=True):
            yield ParameterRow(None, "coefficient", values, level=level, caption=name)


def compute_log_odds(terms: DesignTerms, coefficients: FloatArray, reference: int = 0) -> FloatArray:
    """Return `coefficients` (..., n_components, 1 + n_terms) as log-odds against the component `reference`.

    The result refers to the covariates in their original units.
    """
    log_odds = coefficients - coefficients[..., reference, None, :]
    log_odds[..., 1:], intercept_shifts = terms.unscale_coefficients(log_odds[..., 1:])
    log_odds[..., 0] += intercept_shifts
    return log_odds
