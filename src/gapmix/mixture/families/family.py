"""The interface of a family: the distribution of one block of columns given the component."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import numpy as np

from gapmix.data.encoding.blocks import Block
from gapmix.data.encoding.encoded_table import EncodedTable
from gapmix.data.schema.schema import Schema
from gapmix.mixture.families.components import ComponentDistributions
from gapmix.mixture.families.marginals import Marginal
from gapmix.mixture.submodel import ArrayRecord, Submodel
from gapmix.parallel.threads import make_slices
from gapmix.query.density import Box, RowValues
from gapmix.utils.typing import FloatArray, IntArray

# Each item holds a column index, the chunk rows in which that column is missing, and their `Marginal.predict_missing`.
type MissingValuePredictions = Iterator[tuple[int, IntArray, FloatArray]]

_MAX_PREDICTION_ELEMENTS = 1 << 18


@dataclass(frozen=True, eq=False)
class Family[Parameters: ArrayRecord, Statistics, Prepared, Chunk](Submodel[Parameters, Statistics, Prepared, Chunk]):
    """The distribution of one block of columns given the component. Missing values are marginalized out.

    Attributes
    ----------
    block_name : str
        The key of the family's block in an `EncodedTable`.
    schema : Schema
        Provides the covariates and the column dependencies.
    is_generative : bool
        Whether samples from the marginals follow the family's density. This is False for a multinomial block, whose
        density is conditional on the row total.
    """

    block_name: str
    schema: Schema = field(kw_only=True)

    is_generative: ClassVar[bool] = True

    def get_block(self, table: EncodedTable) -> Block:
        """Return the family's block of `table`."""
        return table.blocks[self.block_name]

    @property
    def log_n_patterns(self) -> float:
        """The logarithm of the number of possible response patterns, or infinity if the columns are not categorical."""
        return math.inf

    def should_zero_padding(self, table: EncodedTable) -> bool:
        """Return True if the kernels vectorize over components, and therefore read the buffer's padding rows."""
        return False

    @abstractmethod
    def add_log_density(self, prepared: Prepared, chunk: Chunk, buffer: FloatArray) -> None:
        """Add the log-density of each row's observed cells to `buffer`, without `compute_log_constant`."""

    @property
    def supports_batched_e_step(self) -> bool:
        """Whether the family implements `run_batched_e_step`."""
        return False

    def run_batched_e_step(
        self, prepared: Prepared, mixing_weights: FloatArray, table: EncodedTable, rows: slice
    ) -> tuple[FloatArray, FloatArray, Statistics] | None:
        """Run a chunk's complete E-step, vectorized over starts, for a model with only this family and no covariates.

        Return the log-likelihoods, the component sizes and the statistics, or None to request the general E-step.
        """
        return None

    def compute_log_constant(self, table: EncodedTable, rows: slice) -> FloatArray | float:
        """Return the terms of each row's log-density that do not depend on the parameters."""
        return 0.0

    def should_iterate_m_step(self, table: EncodedTable) -> bool:
        """Return True if one M-step does not reach the maximum even when every row's component is observed."""
        return False

    def should_recenter_statistics(self, parameters: Parameters) -> bool:
        """Return True if statistics centered on the pooled parameters lose too much precision for `parameters`."""
        return False

    def compute_degenerate_gain(self, statistics: Statistics, parameters: Parameters) -> FloatArray | float:
        """Return the log-likelihood that each component gains from variances that have shrunk to their floor."""
        return 0.0

    @abstractmethod
    def compute_embedding(self, table: EncodedTable) -> FloatArray:
        """Return coordinates (n_dimensions, n_padded_rows) whose Euclidean distances are used for initialization."""

    @abstractmethod
    def build_marginal(self, parameters: Parameters, local_index: int) -> Marginal:
        """Return the first start's marginal distribution of ``columns[local_index]``."""

    def build_components(self, parameters: Parameters) -> ComponentDistributions:
        """Return the first start's component distributions, for queries, sampling, imputation and summaries."""
        return ComponentDistributions(self.column_indices, partial(self.build_marginal, parameters))

    def build_conditional_components(self, parameters: Parameters, covariates: RowValues) -> ComponentDistributions:
        """Return the first start's component distributions for rows with the given `covariates`."""
        return self.build_components(parameters)

    def simulate_block(
        self, parameters: Parameters, components: IntArray, table: EncodedTable, rng: np.random.Generator
    ) -> Block:
        """Return the family's block with its observed cells resampled, given the `components` of the padded rows."""
        samples = self.build_components(parameters).sample_columns(components, Box(), self.column_indices, rng)
        pairs = zip(self.columns, self.column_indices, strict=True)
        values = [column.coding.encode_samples(samples[column_index]) for column, column_index in pairs]
        return self.get_block(table).with_values(values)

    def prepare_prediction(self, prepared: Prepared) -> None:
        """Modify `prepared` so that `open_chunk` also computes what `predict_missing` needs."""

    def predict_missing(
        self,
        components: ComponentDistributions,
        prepared: Prepared,
        chunk: Chunk,
        table: EncodedTable,
        rows: slice,
        posterior: FloatArray,
    ) -> MissingValuePredictions:
        """Yield the predictions for a chunk's missing values, given its `posterior` (n_components, n_rows)."""
        block = self.get_block(table)
        for column_index, local_index in components.local_indices.items():
            missing_rows = np.flatnonzero(block.is_missing(block.values[local_index, rows]))
            batch_size = _MAX_PREDICTION_ELEMENTS // (len(self.columns[local_index].levels) + 1) + 1
            for batch in make_slices(len(missing_rows), batch_size):
                batch_rows = missing_rows[batch]
                marginal = components.get_marginal(column_index)
                yield column_index, batch_rows, marginal.predict_missing(posterior[:, batch_rows])


# A family with its type arguments erased, for containers that hold families of several classes.
type ErasedFamily = Family[Any, Any, Any, Any]
