"""The base class of the families for count columns."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gapmix.data.encoding.encoded_table import EncodedTable
from gapmix.distributions.formulas import log_factorial
from gapmix.mixture.families.family import Family
from gapmix.mixture.submodel import MIN_PROBABILITY, ArrayRecord
from gapmix.utils.typing import FloatArray

_POISSON_ROOT_SD = 0.5  # The asymptotic standard deviation of the square root of a Poisson count.


class CountChunk(NamedTuple):
    """The `counts` (n_columns, n_padded_rows) of the entire table, and the index of a chunk's first row."""

    counts: FloatArray
    first_row: int


@dataclass(frozen=True, eq=False)
class CountFamily[Parameters: ArrayRecord, Statistics, Prepared](Family[Parameters, Statistics, Prepared, CountChunk]):
    """Conditionally independent counts whose probability mass function has the factor ``1 / count!``."""

    @cached_property
    def column_means(self) -> FloatArray:
        """The overall mean of each column, bounded away from 0."""
        return np.array([max(column.coding.mean, MIN_PROBABILITY) for column in self.columns])

    def open_chunk(self, prepared: Prepared, table: EncodedTable, rows: slice) -> CountChunk:
        return CountChunk(self.get_block(table).values, rows.start)

    def compute_log_constant(self, table: EncodedTable, rows: slice) -> FloatArray:
        return -np.nansum(log_factorial(self.get_block(table).values[:, rows]), axis=0)

    def compute_embedding(self, table: EncodedTable) -> FloatArray:
        """Return the standardized square roots of the counts, whose variance hardly depends on the mean."""
        roots: FloatArray = np.nan_to_num(np.sqrt(self.get_block(table).values) - np.sqrt(self.column_means)[:, None])
        return roots / roots.std(axis=1, keepdims=True).clip(_POISSON_ROOT_SD)
