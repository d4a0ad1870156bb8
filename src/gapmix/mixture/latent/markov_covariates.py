"""A Markov chain whose initial and transition probabilities are softmax regressions on covariates."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gapmix.data.encoding.encoded_table import EncodedTable
from gapmix.data.encoding.terms import build_covariate_terms, compute_max_abs_terms, compute_term_means, get_term_names
from gapmix.distributions.formulas import compute_posterior_mode
from gapmix.mixture.families.logits import ComponentLogits
from gapmix.mixture.latent.covariates import compute_log_odds
from gapmix.mixture.latent.markov import (
    MarkovChain,
    MarkovChunk,
    PreparedMarkov,
    normalize_markov_weights,
    split_matrices,
    stack_matrices,
)
from gapmix.mixture.submodel import LOG_SCALE_DIVISOR, LocalParameterization, ParameterRow, flatten_components
from gapmix.utils.arrays import softmax
from gapmix.utils.records import stored
from gapmix.utils.typing import FloatArray, IntArray

_MAX_ABS_LOG_ODDS = 200.0  # Keeps the odds multipliers finite and positive.


@stored(
    "markov_covariates",
    shares="mixing_weights",
    initial="initial",
    transitions="transitions",
    by_wave="wave_proportions",
    coefficients="coefficients",
    moves="transition_coefficients",
)
class CovariateMarkovParameters(NamedTuple):
    """Regression coefficients, and the probabilities that they imply on average over the subjects.

    Attributes
    ----------
    mixing_weights, initial, transitions : ndarray
        As in `MarkovRecord`.
    wave_proportions : ndarray of shape (n_starts, n_components, n_waves)
    coefficients : ndarray of shape (n_starts, n_components, 1 + n_terms)
        The coefficients of the initial probabilities.
    transition_coefficients : ndarray
        Its axes are (start, origin, step, destination, term). Only the intercept depends on the origin.
    """

    mixing_weights: FloatArray
    initial: FloatArray
    transitions: FloatArray
    wave_proportions: FloatArray
    coefficients: FloatArray
    transition_coefficients: FloatArray


class CovariateMarkovStatistics(NamedTuple):
    """The fields of `MarkovStatistics`, the component sizes by wave, and each regression's gradient and information."""

    component_sizes: FloatArray
    transition_counts: FloatArray
    wave_sizes: FloatArray
    derivatives: tuple[tuple[FloatArray, FloatArray], ...]


type _PreparedChain = PreparedMarkov[CovariateMarkovParameters]


class CovariateMarkovChain(MarkovChain[CovariateMarkovParameters, CovariateMarkovStatistics]):
    """One softmax regression for the initial component and one for each step, with a ridge prior on the log-odds.

    The M-step is one damped Newton step for each regression.
    """

    @cached_property
    def _regressions(self) -> list[ComponentLogits]:
        """The regression for the initial component, followed by that of each step."""
        max_abs_terms = compute_max_abs_terms(self.columns)
        origin_counts = [1] + [self.n_components] * self.n_steps
        return [
            ComponentLogits(
                shape=(n_origins, self.n_components - 1, len(max_abs_terms)),
                has_common_effects=True,
                max_abs_terms=max_abs_terms,
            )
            for n_origins in origin_counts
        ]

    @property
    def _n_waves(self) -> int:
        return len(self.panel.waves) or 1

    @property
    def n_parameters(self) -> int:
        return sum(regression.n_parameters for regression in self._regressions)

    @property
    def budget_weight(self) -> float:
        return 20.0 + 5.0 * self.n_components**2

    def make_pooled_parameters(self, n_starts: int) -> CovariateMarkovParameters:
        uniform = self._make_uniform_parameters(n_starts)
        n_terms = len(self._regressions[0].max_abs_terms)
        return CovariateMarkovParameters(
            *uniform,
            wave_proportions=uniform.mixing_weights[..., None].repeat(self._n_waves, axis=2),
            coefficients=np.zeros((*uniform.initial.shape, n_terms)),
            transition_coefficients=np.zeros((*uniform.transitions.shape, n_terms)),
        )

    def prepare_pass(self, parameters: CovariateMarkovParameters) -> _PreparedChain:
        """Return the matrices that the intercepts give. `open_chunk` computes the effects of the other terms."""
        initial = softmax(parameters.coefficients[..., 0], axis=-1)
        transitions = softmax(parameters.transition_coefficients[..., 0], axis=-1)
        return PreparedMarkov(parameters, stack_matrices(initial, transitions))

    def open_chunk(self, prepared: _PreparedChain, table: EncodedTable, rows: slice) -> MarkovChunk:
        chunk = super().open_chunk(prepared, table, rows)
        log_odds = np.zeros((*prepared.parameters.mixing_weights.shape, chunk.terms.shape[1]))
        rows_by_step = chunk.group_rows_by_step(self.n_steps)
        for coefficients, step_rows in zip(_split_coefficients(prepared.parameters), rows_by_step, strict=True):
            log_odds[:, :, step_rows] = coefficients[:, 0, :, 1:] @ chunk.terms[1:, step_rows]
        chunk.odds_multipliers = np.exp(flatten_components(log_odds).clip(-_MAX_ABS_LOG_ODDS, _MAX_ABS_LOG_ODDS))
        return chunk

    def compute_statistics(
        self, prepared: _PreparedChain, chunk: MarkovChunk, posterior: FloatArray
    ) -> CovariateMarkovStatistics:
        component_sizes, transition_counts = self._count_transitions(prepared, chunk, posterior)
        responsibilities = posterior[: component_sizes.size]
        rows_by_step = chunk.group_rows_by_step(self.n_steps)
        derivatives = []
        for step, (regression, rows) in enumerate(zip(self._regressions, rows_by_step, strict=True)):
            n_origins = regression.shape[0]
            destination_weights = responsibilities[:, rows].reshape(*component_sizes.shape, len(rows))
            origin_weights = responsibilities[:, rows - 1] if step else destination_weights.sum(axis=1)
            odds_multipliers = chunk.odds_multipliers[:, rows].reshape(destination_weights.shape)
            probabilities = prepared.matrices[:, step, :n_origins, :, None] * odds_multipliers[:, None]
            probabilities /= probabilities.sum(axis=2, keepdims=True)
            terms = chunk.terms[:, rows]
            expected_sums, information = regression.compute_expected_sums(
                origin_weights, flatten_components(probabilities[:, :, 1:]), terms
            )
            gradient = -expected_sums
            gradient[..., 0] += transition_counts[:, step, :n_origins, 1:]
            # All origins have the same effects, so only the sum of their gradients matters.
            gradient[:, 0, :, 1:] += destination_weights[:, 1:] @ terms[1:].T
            derivatives.append((gradient, information))
        wave_sizes = [responsibilities[:, chunk.first_rows + wave].sum(axis=1) for wave in range(self._n_waves)]
        return CovariateMarkovStatistics(
            component_sizes=component_sizes,
            transition_counts=transition_counts,
            wave_sizes=np.stack(wave_sizes, axis=1).reshape(*component_sizes.shape, -1),
            derivatives=tuple(derivatives),
        )

    def _compute_penalty_gradients(self, parameters: CovariateMarkovParameters) -> list[FloatArray]:
        """Return the gradient of each regression's ridge penalty, which is symmetric in the components."""
        gradients = []
        for coefficients in _split_coefficients(parameters):
            gradient = self.prior.precision * (coefficients - coefficients.mean(axis=2, keepdims=True))
            gradient[..., 1:] /= gradient.shape[1]  # A common effect is stored once for each origin.
            gradients.append(gradient)
        return gradients

    def _compute_gradients(
        self, statistics: CovariateMarkovStatistics, parameters: CovariateMarkovParameters
    ) -> list[FloatArray]:
        """Return the gradient of the log posterior for each regression, without the reference destination."""
        pairs = zip(statistics.derivatives, self._compute_penalty_gradients(parameters), strict=True)
        return [gradient - penalty_gradient[:, :, 1:] for (gradient, _), penalty_gradient in pairs]

    def run_m_step(
        self, statistics: CovariateMarkovStatistics, previous: CovariateMarkovParameters
    ) -> CovariateMarkovParameters:
        gradients = self._compute_gradients(statistics, previous)
        increments = [
            regression.compute_step(gradient, information, self.prior.precision)
            for regression, gradient, (_, information) in zip(
                self._regressions, gradients, statistics.derivatives, strict=True
            )
        ]
        averages = normalize_markov_weights(statistics.component_sizes, *split_matrices(statistics.transition_counts))
        return _increment_coefficients(previous, increments)._replace(
            mixing_weights=averages.mixing_weights,
            initial=averages.initial,
            transitions=averages.transitions,
            wave_proportions=statistics.wave_sizes / statistics.wave_sizes.sum(axis=1, keepdims=True),
        )

    def compute_log_prior(self, prepared: _PreparedChain) -> FloatArray:
        parameters = prepared.parameters
        pairs = zip(_split_coefficients(parameters), self._compute_penalty_gradients(parameters), strict=True)
        penalties = [(coefficients * gradient).sum(axis=(1, 2, 3)) for coefficients, gradient in pairs]
        return -0.5 * np.sum(penalties, axis=0)

    def compute_wave_proportions(self, parameters: CovariateMarkovParameters) -> FloatArray:
        return compute_posterior_mode(parameters.wave_proportions[0].T + 1e-300, 0.0)

    def to_unconstrained(self, parameters: CovariateMarkovParameters) -> tuple[FloatArray, ...]:
        *probabilities, coefficients, transition_coefficients = parameters
        return (
            *map(np.sqrt, probabilities),
            coefficients / LOG_SCALE_DIVISOR,
            transition_coefficients / LOG_SCALE_DIVISOR,
        )

    def from_unconstrained(self, coordinates: tuple[FloatArray, ...]) -> CovariateMarkovParameters:
        *markov_roots, wave_roots, scaled_coefficients, scaled_transition_coefficients = coordinates
        transition_coefficients = LOG_SCALE_DIVISOR * scaled_transition_coefficients
        transition_coefficients[..., 1:] = transition_coefficients[:, :1, :, :, 1:]
        return CovariateMarkovParameters(
            *normalize_markov_weights(*(roots**2 for roots in markov_roots)),
            wave_proportions=wave_roots**2,
            coefficients=LOG_SCALE_DIVISOR * scaled_coefficients,
            transition_coefficients=transition_coefficients,
        )

    def reorder_components(self, parameters: CovariateMarkovParameters, order: IntArray) -> CovariateMarkovParameters:
        reordered = super().reorder_components(parameters, order)
        return reordered._replace(
            transitions=reordered.transitions.take(order, 3),
            transition_coefficients=reordered.transition_coefficients.take(order, 3),
        )

    def build_parameterization(
        self, parameters: CovariateMarkovParameters, statistics: CovariateMarkovStatistics
    ) -> LocalParameterization[CovariateMarkovParameters, CovariateMarkovStatistics]:
        """Parameterize by the free coefficients of each regression."""
        ends = np.cumsum([regression.n_parameters for regression in self._regressions])

        def apply_offsets(offsets: FloatArray) -> CovariateMarkovParameters:
            pairs = zip(self._regressions, np.split(offsets, ends[:-1], axis=1), strict=True)
            increments = [regression.expand_parameters(values) for regression, values in pairs]
            return _increment_coefficients(parameters, increments)

        def compute_gradient(statistics: CovariateMarkovStatistics, point: CovariateMarkovParameters) -> FloatArray:
            pairs = zip(self._regressions, self._compute_gradients(statistics, point), strict=True)
            return np.hstack([regression.reduce_gradient(gradient) for regression, gradient in pairs])

        return LocalParameterization(self.n_parameters, apply_offsets, compute_gradient)

    def describe_parameters(self, parameters: CovariateMarkovParameters) -> Iterator[ParameterRow]:
        """Yield the log-odds against the first component, and the transition probabilities at the covariate means."""
        terms = build_covariate_terms(self.columns)
        term_names = get_term_names(terms, self.columns)
        initial_log_odds = compute_log_odds(terms, parameters.coefficients[0]).T
        for (name, level), values in zip(term_names, initial_log_odds, strict=True):
            yield ParameterRow(None, "coefficient", values, level=level, caption=name)
        for step_name, coefficients in zip(self.step_names, parameters.transition_coefficients[0, 0], strict=True):
            step_log_odds = compute_log_odds(terms, coefficients).T
            for (name, level), values in zip(term_names[1:], step_log_odds[1:], strict=True):
                yield ParameterRow(None, "transition_coefficient", values, level=level, caption=name, group=step_name)
        logits_at_means = parameters.transition_coefficients[0] @ np.append(1.0, compute_term_means(self.columns))
        yield from self._describe_transitions("transition_at_means", softmax(logits_at_means, axis=-1))


def _split_coefficients(parameters: CovariateMarkovParameters) -> list[FloatArray]:
    """Return a view of each regression's coefficients, with the axes (start, origin, destination, term)."""
    return [parameters.coefficients[:, None], *np.moveaxis(parameters.transition_coefficients, 2, 0)]


def _increment_coefficients(
    parameters: CovariateMarkovParameters, increments: list[FloatArray]
) -> CovariateMarkovParameters:
    """Return a copy of `parameters` with each regression's increment added to its non-reference destinations.

    A single start in `parameters` is repeated for every start in `increments`.
    """
    n_starts = len(increments[0])
    updated = CovariateMarkovParameters(*(np.repeat(array, n_starts // len(array), axis=0) for array in parameters))
    for coefficients, increment in zip(_split_coefficients(updated), increments, strict=True):
        coefficients[:, :, 1:] += increment
    return updated
