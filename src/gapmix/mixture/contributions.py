"""Decompose a row's log-density into one term for each cell, for conditionally independent columns."""

import numpy as np

from gapmix.data.encoding.encoded_table import EncodedTable
from gapmix.mixture.em.passes import PassChunk
from gapmix.mixture.fitted import FittedMixture
from gapmix.parallel.threads import make_slices
from gapmix.utils.typing import FloatArray, IntArray

_COLUMNS_PER_BATCH = 256


def compute_cell_log_densities(mixture: FittedMixture, row: EncodedTable) -> FloatArray:
    """Return the log-densities (n_columns, n_components) of the cells of `row`, up to a constant for each column.

    Each cell is scored as a copy of the row with all other cells masked, which reuses the families' kernels.
    """
    n_components = len(mixture.mixing_weights)

    def score_cells(column_indices: IntArray) -> FloatArray:
        copies = row.take_units(np.zeros(len(column_indices), dtype=np.intp))
        unmasked_columns = np.resize(column_indices, len(copies.weights))
        table = copies.mask_cells(lambda columns, rows: columns != unmasked_columns[rows], keep_pattern=False)
        log_joint = mixture.map_posterior(table, PassChunk.compute_log_joint, n_components)
        return log_joint - np.log(mixture.mixing_weights)

    log_densities = np.zeros((len(mixture.schema.columns), n_components))
    present_columns = np.unique(np.concatenate([block.find_contributing_columns() for block in row.blocks.values()]))
    for batch in make_slices(len(present_columns), _COLUMNS_PER_BATCH):
        log_densities[present_columns[batch]] = score_cells(present_columns[batch])
    return log_densities
