"""Apply an autoregressive ensemble to the rows of a table."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from gapmix.autoregressive.inference import compute_log_density, impute_cells, map_row_chunks
from gapmix.autoregressive.model import AutoregressiveEnsemble
from gapmix.data.adapters.base import TableAdapter
from gapmix.data.schema.schema import Schema
from gapmix.utils.arrays import expand_weights
from gapmix.utils.typing import FloatArray, TableLike


@dataclass(frozen=True)
class AutoregressiveRowModel:
    """Scores and imputes the rows of a table with an `AutoregressiveEnsemble`."""

    model: AutoregressiveEnsemble

    @property
    def schema(self) -> Schema:
        """The schema of the model."""
        return self.model.schema

    def score_rows(self, adapter: TableAdapter, weights: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return each row's log-density, and its weight, which is 0 if the row has no observed value."""
        cells = self.model.encode_table(adapter)
        log_densities = map_row_chunks(partial(compute_log_density, self.model), cells)
        return log_densities, expand_weights(weights, adapter.n_rows) * ~np.isnan(cells).all(axis=0)

    def impute_table(self, adapter: TableAdapter) -> TableLike:
        """Return the table with a point imputation in each missing cell that is not structurally missing."""
        cells = self.model.encode_table(adapter)
        column_cells = cells[: self.model.constraints.n_columns]
        is_missing = np.isnan(column_cells)
        incomplete_rows = np.flatnonzero(is_missing.any(axis=0))
        if len(incomplete_rows):
            column_cells[:, incomplete_rows] = map_row_chunks(
                partial(impute_cells, self.model), cells[:, incomplete_rows]
            )
        is_imputed = is_missing & ~np.isnan(column_cells)
        return self.model.layout.write_imputed_cells(adapter, column_cells.T, is_imputed.T)
