"""Components that follow a Markov chain over each subject's rows."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np

from gapmix.data.encoding.encoded_table import EncodedTable
from gapmix.data.schema.panel_spec import PanelSpec
from gapmix.distributions.formulas import compute_posterior_mode
from gapmix.jit.softmax_kernels import normalize_scores
from gapmix.mixture.latent import markov_kernels as kernels
from gapmix.mixture.latent.base import LatentRecord, LatentStructure
from gapmix.mixture.latent.mixing_weights import MixingParameters, MixingStatistics
from gapmix.mixture.simplex import build_simplex_parameterization, normalize_weights
from gapmix.mixture.submodel import LocalParameterization, ParameterRow
from gapmix.query.density import RowValues
from gapmix.utils.arrays import concatenate_ranges
from gapmix.utils.records import stored
from gapmix.utils.typing import FloatArray, IntArray


class MarkovRecord(LatentRecord, Protocol):
    """The parameters of any Markov chain of components."""

    @property
    def initial(self) -> FloatArray:
        """The component probabilities of a unit's first row, of shape (n_starts, n_components)."""

    @property
    def transitions(self) -> FloatArray:
        """The transition probabilities, with the axes (start, origin, step, destination)."""


@stored("markov", shares="mixing_weights", initial="initial", transitions="transitions")
class MarkovParameters(NamedTuple):
    """The fields of `MarkovRecord`."""

    mixing_weights: FloatArray
    initial: FloatArray
    transitions: FloatArray


class MarkovStatistics(NamedTuple):
    """The total weight of each component's rows, and of each transition in the layout of `markov_kernels`."""

    component_sizes: FloatArray
    transition_counts: FloatArray


class PreparedMarkov[Parameters](NamedTuple):
    """The parameters, and their `matrices` in the layout of `markov_kernels`."""

    parameters: Parameters
    matrices: FloatArray


@dataclass
class MarkovChunk:
    """The units of one chunk.

    Attributes
    ----------
    first_rows, lengths : ndarray of shape (n_units,)
    odds_multipliers : ndarray of shape (n_flat_components, n_rows)
        The effects of the covariates. It is empty if there are none.
    terms : ndarray of shape (n_terms, n_rows)
        The covariate terms.
    transition_counts : ndarray or None
        Set by `compute_responsibilities`.
    """

    first_rows: IntArray
    lengths: IntArray
    odds_multipliers: FloatArray
    terms: FloatArray
    transition_counts: FloatArray | None = None

    def group_rows_by_step(self, n_steps: int) -> list[IntArray]:
        """Return the units' first rows, then the destination rows of each step. The last step has all later rows."""
        time_indices = concatenate_ranges(0, self.lengths)
        rows = self.first_rows.repeat(self.lengths) + time_indices
        return [rows[np.minimum(time_indices, n_steps) == step] for step in range(n_steps + 1)]


@dataclass(frozen=True, eq=False)
class MarkovChain[Parameters: MarkovRecord = MarkovRecord, Statistics = object](
    LatentStructure[Parameters, Statistics, PreparedMarkov[Parameters], MarkovChunk]
):
    """Base class for Markov chains of components, with one transition matrix for all steps or one for each step."""

    panel: PanelSpec = field(kw_only=True)

    @cached_property
    def n_steps(self) -> int:
        """The number of transition matrices."""
        return 1 if self.panel.stationary else len(self.panel.waves) - 1

    @property
    def step_names(self) -> list[str | None]:
        """The label of each transition matrix, or ``[None]`` for a stationary chain."""
        if self.panel.stationary:
            return [None]
        return [f"{origin} to {destination}" for origin, destination in pairwise(self.panel.wave_names)]

    @abstractmethod
    def compute_wave_proportions(self, parameters: Parameters) -> FloatArray:
        """Return the first start's component proportions at each wave, of shape (n_waves, n_components)."""

    def compute_mixing_weights(self, parameters: Parameters, covariates: RowValues | None = None) -> FloatArray:
        """Return the component probabilities at the first wave."""
        return parameters.initial

    def _make_uniform_parameters(self, n_starts: int) -> MarkovParameters:
        uniform = np.full((n_starts, self.n_components, self.n_steps, self.n_components), 1 / self.n_components)
        return MarkovParameters(uniform[:, 0, 0].copy(), uniform[:, 0, 0].copy(), uniform)

    def open_chunk(self, prepared: PreparedMarkov[Parameters], table: EncodedTable, rows: slice) -> MarkovChunk:
        assert table.units is not None
        units = slice(*table.units.starts.searchsorted([rows.start, rows.stop]))
        return MarkovChunk(
            first_rows=table.units.starts[units] - rows.start,
            lengths=table.units.lengths[units],
            odds_multipliers=np.empty((0, 0)),
            terms=table.covariates[:, rows],
        )

    def write_log_weights(self, prepared: PreparedMarkov[Parameters], chunk: MarkovChunk, buffer: FloatArray) -> None:
        """Write zeros, because the forward-backward algorithm applies the prior."""
        buffer[: prepared.parameters.mixing_weights.size] = 0.0

    def compute_responsibilities(
        self,
        prepared: PreparedMarkov[Parameters],
        chunk: MarkovChunk,
        buffer: FloatArray,
        weights: FloatArray,
        hard: bool,
        scores: FloatArray,
    ) -> FloatArray:
        """Run the forward-backward algorithm. `scores` receives each unit's log-likelihood in its first row."""
        normalize_scores(buffer, self.n_components, np.ones(len(weights)), False, scores, np.empty(len(scores)))
        chunk.transition_counts = np.zeros(prepared.matrices.shape)
        kernels.run_forward_backward(
            buffer,
            chunk.first_rows,
            chunk.lengths,
            weights,
            prepared.matrices,
            chunk.odds_multipliers,
            scores,
            chunk.transition_counts,
        )
        return np.einsum("su,u->s", scores[:, chunk.first_rows], weights[chunk.first_rows])

    def predict_components(
        self, prepared: PreparedMarkov[Parameters], chunk: MarkovChunk, log_joint: FloatArray
    ) -> IntArray:
        """Return each unit's Viterbi path."""
        path = np.zeros(log_joint.shape[1], dtype=np.int64)
        kernels.run_viterbi(log_joint, chunk.first_rows, chunk.lengths, prepared.matrices, chunk.odds_multipliers, path)
        return path

    def sample_components(self, parameters: Parameters, table: EncodedTable, rng: np.random.Generator) -> IntArray:
        prepared = self.prepare_pass(parameters)
        path = np.zeros(len(table.weights), dtype=np.int64)
        chunk = self.open_chunk(prepared, table, slice(0, len(path)))
        uniforms = rng.random(len(path))
        kernels.sample_paths(uniforms, chunk.first_rows, chunk.lengths, prepared.matrices, chunk.odds_multipliers, path)
        return path

    def _count_transitions(
        self, prepared: PreparedMarkov[Parameters], chunk: MarkovChunk, posterior: FloatArray
    ) -> MarkovStatistics:
        """Return the expected component sizes and transition counts of a chunk."""
        mixing_weights = prepared.parameters.mixing_weights
        responsibilities = posterior[: mixing_weights.size].reshape(*mixing_weights.shape, -1)
        counts = chunk.transition_counts
        if counts is None:  # During initialization, `posterior` holds independent responsibilities for each row.
            counts = np.zeros(prepared.matrices.shape)
            first_rows, *rows_by_step = chunk.group_rows_by_step(self.n_steps)
            counts[:, 0, 0] = responsibilities[:, :, first_rows].sum(axis=2)
            for step, rows in enumerate(rows_by_step, start=1):
                destinations = compute_posterior_mode(responsibilities[:, :, rows].mT, 0.0)
                counts[:, step] = responsibilities[:, :, rows - 1] @ destinations
        return MarkovStatistics(responsibilities.sum(axis=2), counts)

    def _describe_transitions(self, name: str, transitions: FloatArray) -> Iterator[ParameterRow]:
        """Yield a row for each step and destination of one start's `transitions`."""
        for step, step_name in enumerate(self.step_names):
            for destination in range(self.n_components):
                values = transitions[:, step, destination]
                yield ParameterRow(None, name, values, "probability", level=destination, group=step_name)


class ConstantMarkovChain(MarkovChain[MarkovParameters, MarkovStatistics]):
    """Initial and transition probabilities that are the same for all subjects, with symmetric Dirichlet priors."""

    @property
    def n_parameters(self) -> int:
        return (self.n_components - 1) * (1 + self.n_steps * self.n_components)

    @property
    def budget_weight(self) -> float:
        return 8.0 + 2.0 * self.n_components

    @property
    def _pseudo_count(self) -> float:
        if self.prior.level_pseudo_count is None:
            return self.prior.pseudo_rows / self.n_components
        return self.prior.level_pseudo_count

    def make_pooled_parameters(self, n_starts: int) -> MarkovParameters:
        return self._make_uniform_parameters(n_starts)

    def prepare_pass(self, parameters: MarkovParameters) -> PreparedMarkov[MarkovParameters]:
        return PreparedMarkov(parameters, stack_matrices(parameters.initial, parameters.transitions))

    def compute_statistics(
        self, prepared: PreparedMarkov[MarkovParameters], chunk: MarkovChunk, posterior: FloatArray
    ) -> MarkovStatistics:
        return self._count_transitions(prepared, chunk, posterior)

    def run_m_step(self, statistics: MarkovStatistics, previous: MarkovParameters) -> MarkovParameters:
        smoothed_counts = statistics.transition_counts + self._pseudo_count
        return normalize_markov_weights(statistics.component_sizes, *split_matrices(smoothed_counts))

    def compute_log_prior(self, prepared: PreparedMarkov[MarkovParameters]) -> FloatArray:
        probabilities = _concatenate_distributions(prepared.parameters.initial, prepared.parameters.transitions)
        return self._pseudo_count * np.log(probabilities).sum(axis=1)

    def from_unconstrained(self, coordinates: tuple[FloatArray, ...]) -> MarkovParameters:
        return normalize_markov_weights(*(roots**2 for roots in coordinates))

    def reorder_components(self, parameters: MarkovParameters, order: IntArray) -> MarkovParameters:
        reordered = super().reorder_components(parameters, order)
        return reordered._replace(transitions=reordered.transitions.take(order, 3))

    def build_parameterization(
        self, parameters: MarkovParameters, statistics: MarkovStatistics
    ) -> LocalParameterization[MarkovParameters, MarkovStatistics]:
        """Parameterize the initial distribution and each row of the transition matrices by log-odds."""
        n_components = self.n_components
        simplex: LocalParameterization[MixingParameters, MixingStatistics] = build_simplex_parameterization(
            MixingParameters,
            _concatenate_distributions(parameters.initial, parameters.transitions),
            _concatenate_distributions(*split_matrices(statistics.transition_counts)),
            segment_lengths=np.full(1 + n_components * self.n_steps, n_components),
            pseudo_counts=self._pseudo_count,
        )

        def apply_offsets(offsets: FloatArray) -> MarkovParameters:
            initial, transitions = np.split(simplex.apply_offsets(offsets).mixing_weights, [n_components], axis=1)
            return MarkovParameters(
                mixing_weights=parameters.mixing_weights.repeat(len(offsets), axis=0),
                initial=initial,
                transitions=transitions.reshape(-1, *parameters.transitions.shape[1:]),
            )

        def compute_gradient(statistics: MarkovStatistics, point: MarkovParameters) -> FloatArray:
            counts = _concatenate_distributions(*split_matrices(statistics.transition_counts))
            probabilities = _concatenate_distributions(point.initial, point.transitions)
            return simplex.compute_gradient(MixingStatistics(counts), MixingParameters(probabilities))

        return LocalParameterization(simplex.n_parameters, apply_offsets, compute_gradient)

    def compute_wave_proportions(self, parameters: MarkovParameters) -> FloatArray:
        proportions = [parameters.initial[0]]
        for step in range(len(self.panel.waves) - 1):
            proportions.append(proportions[-1] @ parameters.transitions[0, :, min(step, self.n_steps - 1)])
        return np.array(proportions)

    def describe_parameters(self, parameters: MarkovParameters) -> Iterator[ParameterRow]:
        yield ParameterRow(None, "share", parameters.initial[0], "probability")
        later_proportions = self.compute_wave_proportions(parameters)[1:]
        for wave_name, proportions in zip(self.panel.wave_names[1:], later_proportions, strict=True):
            yield ParameterRow(None, "share", proportions, "probability", group=wave_name)
        yield from self._describe_transitions("transition", parameters.transitions[0])


def stack_matrices(initial: FloatArray, transitions: FloatArray) -> FloatArray:
    """Return the `initial` and `transitions` of a `MarkovRecord` in the layout of `markov_kernels`."""
    initial_matrices = initial[:, None, None].repeat(initial.shape[1], axis=2)
    return np.ascontiguousarray(np.hstack([initial_matrices, transitions.swapaxes(1, 2)]))


def split_matrices(matrices: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the initial and the transition entries of `matrices`. This is the inverse of `stack_matrices`."""
    return matrices[:, 0, 0], matrices[:, 1:].swapaxes(1, 2)


def normalize_markov_weights(
    component_sizes: FloatArray, initial: FloatArray, transitions: FloatArray
) -> MarkovParameters:
    """Normalize each array of nonnegative weights along its last axis. A vector of zeros becomes uniform."""
    arrays = (component_sizes, initial, transitions)
    return MarkovParameters(*(np.ascontiguousarray(normalize_weights(weights + 1e-300)) for weights in arrays))


def _concatenate_distributions(initial: FloatArray, transitions: FloatArray) -> FloatArray:
    """Return one row for each start, with its initial distribution followed by all its transition distributions."""
    return np.hstack([initial, transitions.reshape(len(initial), -1)])
