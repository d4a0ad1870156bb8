"""The interface of a latent structure."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np

from gapmix.data.encoding.encoded_table import EncodedTable
from gapmix.distributions.formulas import sample_indices_by_row
from gapmix.jit import replay
from gapmix.jit.softmax_kernels import argmax_classes, normalize_scores
from gapmix.mixture.submodel import ArrayRecord, ParameterRow, Submodel
from gapmix.query.density import RowValues
from gapmix.utils.typing import FloatArray, IntArray


class LatentRecord(ArrayRecord, Protocol):
    """The parameters of any latent structure."""

    @property
    def mixing_weights(self) -> FloatArray:
        """The proportion of all rows in each component, of shape (n_starts, n_components)."""


@dataclass(frozen=True, eq=False)
class LatentStructure[Parameters: LatentRecord, Statistics, Prepared, Chunk](
    Submodel[Parameters, Statistics, Prepared, Chunk]
):
    """The prior distribution of the rows' components. The default methods treat the rows as independent.

    `Statistics` must have the field `component_sizes`, of shape (n_starts, n_components).

    Attributes
    ----------
    is_constant : bool
        Whether all rows have the same mixing weights.
    """

    is_constant: ClassVar[bool] = False

    @abstractmethod
    def write_log_weights(self, prepared: Prepared, chunk: Chunk, buffer: FloatArray) -> None:
        """Initialize `buffer` with the log mixing weights, to which the families add their log-densities."""

    def compute_responsibilities(
        self, prepared: Prepared, chunk: Chunk, buffer: FloatArray, weights: FloatArray, hard: bool, scores: FloatArray
    ) -> FloatArray:
        """Convert the log joint in `buffer` to the posterior times `weights`, and return each start's log-likelihood.

        If `hard`, each row is assigned entirely to its most probable component. `scores` (n_starts, n_rows) receives
        the unweighted log-likelihood of each row. Any other result that `compute_statistics` needs is stored in
        `chunk`.
        """
        log_likelihoods = np.empty(len(scores))
        replay.call_kernel(normalize_scores, buffer, self.n_components, weights, hard, scores, log_likelihoods)
        return log_likelihoods

    def predict_components(self, prepared: Prepared, chunk: Chunk, log_joint: FloatArray) -> IntArray:
        """Return the most probable component of each row of a chunk, given the `log_joint` of a single start."""
        return argmax_classes(log_joint)

    def compute_row_mixing_weights(self, parameters: Parameters, table: EncodedTable) -> FloatArray:
        """Return each row's prior component probabilities, of shape (n_starts, n_components, n_padded_rows)."""
        n_rows = len(table.weights)
        prepared = self.prepare_pass(parameters)
        buffer = np.empty((self.compute_mixing_weights(parameters).size, n_rows))
        self.write_log_weights(prepared, self.open_chunk(prepared, table, slice(0, n_rows)), buffer)
        return np.exp(buffer).reshape(-1, self.n_components, n_rows)

    def compute_mixing_weights(self, parameters: Parameters, covariates: RowValues | None = None) -> FloatArray:
        """Return the mixing weights (n_starts, n_components) of all rows, or of rows with the given `covariates`."""
        return parameters.mixing_weights

    def sample_components(self, parameters: Parameters, table: EncodedTable, rng: np.random.Generator) -> IntArray:
        """Sample a component for each padded row of `table` from the prior of the first start."""
        probabilities = self.compute_row_mixing_weights(parameters, table)[0].T
        return sample_indices_by_row(probabilities, np.arange(len(table.weights)), rng)

    def describe_parameters(self, parameters: Parameters) -> Iterator[ParameterRow]:
        yield ParameterRow(None, "share", self.compute_mixing_weights(parameters)[0], "probability")


# A latent structure with its type arguments erased, for code that works with any of them.
type ErasedLatentStructure = LatentStructure[Any, Any, Any, Any]
