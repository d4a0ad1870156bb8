"""The multinomial family: a vector of counts, such as a document's word counts, conditional on its total."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gapmix.data.encoding.encoded_table import EncodedTable
from gapmix.distributions.formulas import compute_posterior_mode, log_factorial
from gapmix.jit.alignment import pad_to_vector_width
from gapmix.mixture.families import multinomial_kernels as kernels
from gapmix.mixture.families.components import ComponentDistributions
from gapmix.mixture.families.family import Family, MissingValuePredictions
from gapmix.mixture.families.poisson import PoissonMarginal
from gapmix.mixture.simplex import build_simplex_parameterization
from gapmix.mixture.submodel import MIN_PROBABILITY, LocalParameterization, ParameterRow, flatten_components
from gapmix.utils.arrays import sum_by_group
from gapmix.utils.records import stored
from gapmix.utils.typing import FloatArray, IntArray

_EMBEDDING_DIMENSIONS = 48
_EMBEDDING_SEED = 0


@stored("multinomial", probabilities="word_probabilities")
class MultinomialParameters(NamedTuple):
    """Word probabilities of shape (n_starts, n_components, n_words)."""

    word_probabilities: FloatArray


@stored("multinomial_statistics", "counts")
class MultinomialStatistics(NamedTuple):
    """The weighted count of each word, with the shape of the probabilities."""

    counts: FloatArray


class _PreparedMultinomial(NamedTuple):
    probabilities: FloatArray  # (n_starts, n_components, n_words)
    log_probabilities: FloatArray  # (n_words, n_padded_components)


class _MultinomialChunk(NamedTuple):
    """A chunk's slice of the CSR row offsets, and the column indices and values of the entire matrix."""

    row_offsets: IntArray
    words: IntArray
    counts: FloatArray


class MultinomialFamily(Family[MultinomialParameters, MultinomialStatistics, _PreparedMultinomial, _MultinomialChunk]):
    """Multinomial distributions with a symmetric Dirichlet prior, in which each pseudo-row contains every word once."""

    is_generative = False

    @property
    def _pseudo_count(self) -> float:
        return self.prior.pseudo_rows if self.prior.level_pseudo_count is None else self.prior.level_pseudo_count

    @property
    def n_parameters(self) -> int:
        return self.n_components * (len(self.columns) - 1)

    @property
    def budget_weight(self) -> float:
        return 1.0 + float(min(len(self.columns), self.columns[0].coding.mean_total))

    def make_pooled_parameters(self, n_starts: int) -> MultinomialParameters:
        return MultinomialParameters(np.full((n_starts, self.n_components, len(self.columns)), 1 / len(self.columns)))

    def should_zero_padding(self, table: EncodedTable) -> bool:
        return True

    def prepare_pass(self, parameters: MultinomialParameters) -> _PreparedMultinomial:
        flat_probabilities = flatten_components(parameters.word_probabilities)
        n_flat_components, n_words = flat_probabilities.shape
        log_probabilities = np.zeros((n_words, pad_to_vector_width(n_flat_components)))
        log_probabilities[:, :n_flat_components] = np.log(flat_probabilities).T
        return _PreparedMultinomial(parameters.word_probabilities, log_probabilities)

    def open_chunk(self, prepared: _PreparedMultinomial, table: EncodedTable, rows: slice) -> _MultinomialChunk:
        matrix = self.get_block(table).values
        return _MultinomialChunk(matrix.indptr[rows.start : rows.stop + 1], matrix.indices, matrix.data)

    def add_log_density(self, prepared: _PreparedMultinomial, chunk: _MultinomialChunk, buffer: FloatArray) -> None:
        kernels.add_log_density(*chunk, prepared.log_probabilities, buffer)

    def compute_log_constant(self, table: EncodedTable, rows: slice) -> FloatArray:
        """Return the log multinomial coefficient of each row's observed counts."""
        matrix = self.get_block(table).values[rows]
        n_rows = matrix.shape[0]
        row_indices = np.repeat(np.arange(n_rows), np.diff(matrix.indptr))
        counts = np.nan_to_num(matrix.data)
        row_totals = sum_by_group(row_indices, counts, n_rows)
        return log_factorial(row_totals) - sum_by_group(row_indices, log_factorial(counts), n_rows)

    def compute_statistics(
        self, prepared: _PreparedMultinomial, chunk: _MultinomialChunk, posterior: FloatArray
    ) -> MultinomialStatistics:
        sums = np.zeros(prepared.log_probabilities.shape)
        kernels.sum_counts(*chunk, prepared.log_probabilities, posterior, sums)
        n_starts, n_components, _ = prepared.probabilities.shape
        return MultinomialStatistics(sums.T[: n_starts * n_components].reshape(prepared.probabilities.shape))

    def should_iterate_m_step(self, table: EncodedTable) -> bool:
        """Return True if any count is missing."""
        return bool(np.isnan(self.get_block(table).values.data.sum()))

    def _compute_mode(self, counts: FloatArray, pseudo_count: float) -> MultinomialParameters:
        mode = compute_posterior_mode(counts, pseudo_count, fallback=1 / len(self.columns))
        return MultinomialParameters(np.maximum(mode, MIN_PROBABILITY, order="C"))

    def run_m_step(self, statistics: MultinomialStatistics, previous: MultinomialParameters) -> MultinomialParameters:
        return self._compute_mode(statistics.counts, self._pseudo_count)

    def compute_log_prior(self, prepared: _PreparedMultinomial) -> FloatArray:
        n_starts, n_components, _ = prepared.probabilities.shape
        by_component = prepared.log_probabilities.sum(axis=0)[: n_starts * n_components]
        return self._pseudo_count * by_component.reshape(n_starts, n_components).sum(axis=1)

    def from_unconstrained(self, coordinates: tuple[FloatArray, ...]) -> MultinomialParameters:
        (roots,) = coordinates
        return self._compute_mode(roots**2, 0.0)

    def compute_embedding(self, table: EncodedTable) -> FloatArray:
        """Return a fixed random projection of the square roots of each row's word proportions."""
        roots = self.get_block(table).values.copy()
        roots.data = np.sqrt(np.nan_to_num(roots.data))
        projection = np.random.default_rng(_EMBEDDING_SEED).standard_normal((len(self.columns), _EMBEDDING_DIMENSIONS))
        points = roots @ projection
        norms = np.sqrt(np.maximum(roots.power(2).sum(axis=1), 1e-9))
        return (points / norms[:, None]).T.copy()

    def build_parameterization(
        self, parameters: MultinomialParameters, statistics: MultinomialStatistics
    ) -> LocalParameterization[MultinomialParameters, MultinomialStatistics]:
        return build_simplex_parameterization(
            MultinomialParameters,
            parameters.word_probabilities,
            statistics.counts,
            segment_lengths=np.array([len(self.columns)]),
            pseudo_counts=self._pseudo_count,
        )

    def build_marginal(self, parameters: MultinomialParameters, local_index: int) -> PoissonMarginal:
        """Return a word's distribution, assuming that row totals are Poisson with the table's mean total."""
        column = self.columns[local_index]
        return PoissonMarginal(column, parameters.word_probabilities[0, :, local_index] * column.coding.mean_total)

    def predict_missing(
        self,
        components: ComponentDistributions,
        prepared: _PreparedMultinomial,
        chunk: _MultinomialChunk,
        table: EncodedTable,
        rows: slice,
        posterior: FloatArray,
    ) -> MissingValuePredictions:
        """Yield each missing count's expectation given the row's observed total, as both its mean and its variance."""
        n_rows = len(chunk.row_offsets) - 1
        cells = slice(chunk.row_offsets[0], chunk.row_offsets[-1])
        counts = chunk.counts[cells]
        row_indices = np.repeat(np.arange(n_rows), np.diff(chunk.row_offsets))
        observed_totals = sum_by_group(row_indices, np.nan_to_num(counts), n_rows)
        is_missing = np.isnan(counts)
        missing_rows = row_indices[is_missing]
        missing_words = chunk.words[cells][is_missing]

        expected_counts = np.zeros(len(missing_rows))
        for probabilities, weights in zip(prepared.probabilities[0][:, missing_words], posterior, strict=False):
            missing_mass = sum_by_group(missing_rows, probabilities)[missing_rows]
            observed_mass = np.maximum(1 - missing_mass, kernels.MIN_OBSERVED_MASS)
            expected_counts += weights[missing_rows] * observed_totals[missing_rows] * probabilities / observed_mass
        for word in np.unique(missing_words).tolist():
            is_word = missing_words == word
            yield self.column_indices[word], missing_rows[is_word], expected_counts[is_word, None].repeat(2, axis=1)

    def describe_parameters(self, parameters: MultinomialParameters) -> Iterator[ParameterRow]:
        for column_index, probabilities in zip(self.column_indices, parameters.word_probabilities[0].T, strict=True):
            yield ParameterRow(column_index, "word probability", probabilities, "probability")
