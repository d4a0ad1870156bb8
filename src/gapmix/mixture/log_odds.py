"""Decompose the log-odds of every row's predicted component by column, for conditionally independent columns."""

import numpy as np

from gapmix.data.column_types import MULTINOMIAL
from gapmix.data.encoding.encoded_table import EncodedTable
from gapmix.mixture.contributions import compute_cell_log_densities
from gapmix.mixture.em.passes import PassChunk
from gapmix.mixture.fitted import FittedMixture
from gapmix.utils.typing import FloatArray


def compute_prediction_log_odds(mixture: FittedMixture, table: EncodedTable) -> FloatArray:
    """Return each cell's term in the log-odds of its row's most probable component against the second most probable.

    The result has shape (n_rows, n_columns), with 0 for passthrough columns. `mixture` needs at least two components.
    """
    log_joint = mixture.map_posterior(table, PassChunk.compute_log_joint, len(mixture.mixing_weights))
    first, second = np.argsort(-log_joint, axis=1, kind="stable")[:, :2].T
    column_indices = mixture.schema.used_indices
    rows = np.arange(table.n_rows)
    log_odds = np.zeros((table.n_rows, len(mixture.schema.columns)))
    # The loop runs over the shorter axis. Word counts are sparse, and a loop over rows visits only their nonzero cells.
    if MULTINOMIAL in table.blocks or table.n_rows < len(column_indices):
        for row in rows:
            log_densities = compute_cell_log_densities(mixture, table.take_units(rows[row : row + 1]))
            log_odds[row] = log_densities[:, first[row]] - log_densities[:, second[row]]
    else:
        for column_index in column_indices:
            log_densities = _compute_column_log_densities(mixture, table, column_index)
            log_odds[:, column_index] = log_densities[rows, first] - log_densities[rows, second]
    return log_odds


def _compute_column_log_densities(mixture: FittedMixture, table: EncodedTable, column_index: int) -> FloatArray:
    """Return the log-densities (n_rows, n_components) of one column, by scoring `table` with all others masked."""
    unmasked_columns = np.full(len(table.weights), column_index)
    masked = table.mask_cells(lambda columns, rows: columns != unmasked_columns[rows], keep_pattern=False)
    log_joint = mixture.map_posterior(masked, PassChunk.compute_log_joint, len(mixture.mixing_weights))
    return log_joint - np.log(mixture.mixing_weights)
