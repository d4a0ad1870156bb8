"""One pass over a table at fixed parameters: each chunk's log-densities give its posterior and its statistics.

The arithmetic between kernels goes through `replay`, so that the EM driver can record a pass and replay it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from gapmix.data.encoding.encoded_table import EncodedTable
from gapmix.data.schema.dependencies import get_block_group
from gapmix.jit import replay
from gapmix.jit.alignment import allocate_aligned, pad_to_vector_width
from gapmix.jit.simd import WIDTH
from gapmix.mixture.families.components import ComponentDistributions
from gapmix.mixture.families.family import MissingValuePredictions
from gapmix.mixture.latent.mixing_weights import MixingStatistics
from gapmix.mixture.model import LATENT, MixtureModel, ParameterBatch, count_starts
from gapmix.parallel.threads import map_in_threads
from gapmix.utils.typing import Array, FloatArray, IntArray

# Performance constants. Costs are in the units of `MixtureModel.row_budget_weight` (nominal nanoseconds).
_MAX_BUFFER_ELEMENTS = 1 << 17
_MIN_CHUNK_ROWS = 512
_MIN_BATCHED_STARTS = 3
_MIN_TASK_COST = 4e5  # amortizes waking a thread
_MAX_TASK_COST = 2e7  # keeps Ctrl-C responsive


class TablePass:
    """A model at fixed parameters, prepared for evaluation on the chunks of a table.

    Attributes
    ----------
    n_flat_components : int
        ``n_starts * n_components``. Buffers have one row for each component of each start.
    prepared : dict
        The result of each submodel's `prepare_pass`, by submodel name.
    """

    def __init__(self, model: MixtureModel, parameters: ParameterBatch, table: EncodedTable) -> None:
        self.model = model
        self.table = table
        self.n_starts = count_starts(parameters)
        self.n_flat_components = self.n_starts * model.n_components
        self.prepared = {name: submodel.prepare_pass(parameters[name]) for name, submodel in model.submodels.items()}
        self._mixing_weights = parameters[LATENT].mixing_weights
        self._should_zero_padding = any(family.should_zero_padding(table) for family in model.families.values())

    def split_rows(self) -> list[slice]:
        """Split the padded rows into chunks. They do not depend on the thread count, so neither do sums over them."""
        n_rows = len(self.table.weights)
        if replay.is_recording():
            return [slice(0, n_rows)]
        row_cost = self.n_starts * self.model.row_budget_weight
        max_buffer_rows = _MAX_BUFFER_ELEMENTS // pad_to_vector_width(self.n_flat_components)
        max_rows = max(min(max_buffer_rows, _MAX_TASK_COST / row_cost), _MIN_CHUNK_ROWS)
        n_chunks = int(-(-n_rows // max_rows))
        if n_rows * row_cost > 2 * _MIN_TASK_COST and n_rows > _MIN_CHUNK_ROWS:
            n_chunks += n_chunks % 2  # an even count balances two threads
        # An odd number of vectors per chunk keeps the buffer's rows from mapping to the same cache sets.
        n_vectors = -(-n_rows // (WIDTH * n_chunks)) | 1
        return self.table.split_chunks(WIDTH * n_vectors)

    def open_chunk(self, rows: slice) -> PassChunk:
        """Return the chunk for `rows`, with an uninitialized buffer."""
        buffer = allocate_aligned(pad_to_vector_width(self.n_flat_components), rows.stop - rows.start)
        if self._should_zero_padding:
            replay.fill_zeros(buffer[self.n_flat_components :])
        workspaces = {
            name: submodel.open_chunk(self.prepared[name], self.table, rows)
            for name, submodel in self.model.submodels.items()
        }
        return PassChunk(self, rows, workspaces, buffer)

    def run_batched_e_step(self, rows: slice) -> tuple[FloatArray, ParameterBatch] | None:
        """Return log-likelihoods and statistics from `Family.run_batched_e_step`, or None if it does not apply."""
        if not self.model.supports_batched_e_step or self.n_starts < _MIN_BATCHED_STARTS:
            return None
        ((name, family),) = self.model.families.items()
        output = family.run_batched_e_step(self.prepared[name], self._mixing_weights, self.table, rows)
        if output is None:
            return None
        log_likelihoods, component_sizes, statistics = output
        return log_likelihoods, {LATENT: MixingStatistics(component_sizes), name: statistics}

    def compute_log_prior(self) -> FloatArray:
        """Return the log prior density of each start."""
        terms = (submodel.compute_log_prior(self.prepared[name]) for name, submodel in self.model.submodels.items())
        return reduce(replay.add, terms)


@dataclass(slots=True)
class PassChunk:
    """A range of rows in a `TablePass`. Every method except `compute_statistics` overwrites `buffer`.

    Attributes
    ----------
    workspaces : dict
        The result of each submodel's `open_chunk`, by submodel name.
    buffer : ndarray of shape (n_padded_flat_components, n_rows)
        Holds log-densities, and then responsibilities.
    """

    table_pass: TablePass
    rows: slice
    workspaces: dict[str, Any]
    buffer: FloatArray

    def compute_log_joint(self) -> FloatArray:
        """Return log(mixing weight * density) without the families' constants, as (n_flat_components, n_rows)."""
        model = self.table_pass.model
        prepared = self.table_pass.prepared
        model.latent.write_log_weights(prepared[LATENT], self.workspaces[LATENT], self.buffer)
        for name, family in model.families.items():
            family.add_log_density(prepared[name], self.workspaces[name], self.buffer)
        return self.buffer[: self.table_pass.n_flat_components]

    def compute_responsibilities(self, weights: FloatArray, hard: bool = False) -> tuple[FloatArray, FloatArray]:
        """Write the posterior, multiplied by the row `weights`, to `buffer`.

        Return the rows' log-likelihoods, of shape (n_starts, n_rows), and their weighted sum for each start.
        """
        self.compute_log_joint()
        row_log_likelihoods = np.empty((self.table_pass.n_starts, len(weights)))
        totals = self.table_pass.model.latent.compute_responsibilities(
            self.table_pass.prepared[LATENT], self.workspaces[LATENT], self.buffer, weights, hard, row_log_likelihoods
        )
        return row_log_likelihoods, totals

    def compute_posterior(self, hard: bool = False) -> FloatArray:
        """Return each row's posterior probability of each component, as (n_flat_components, n_rows)."""
        self.compute_responsibilities(np.ones(self.buffer.shape[1]), hard)
        return self.buffer[: self.table_pass.n_flat_components]

    def predict_components(self) -> IntArray:
        """Return each row's most probable component. The pass must have a single start."""
        return self.table_pass.model.latent.predict_components(
            self.table_pass.prepared[LATENT], self.workspaces[LATENT], self.compute_log_joint()
        )

    def compute_log_likelihood(self) -> FloatArray:
        """Return each row's log-likelihood without the families' constants, as (n_starts, n_rows)."""
        return self.compute_responsibilities(self.table_pass.table.weights[self.rows])[0]

    def predict_missing(self, components: dict[str, ComponentDistributions]) -> MissingValuePredictions:
        """Yield the results of `Family.predict_missing` for all families."""
        posterior = self.compute_posterior()
        table = self.table_pass.table
        for name, family in self.table_pass.model.families.items():
            group = get_block_group(name)
            for column_index, missing_rows, predictions in family.predict_missing(
                components[name], self.table_pass.prepared[name], self.workspaces[name], table, self.rows, posterior
            ):
                # In the block of a known group, the rows of all other groups are encoded as missing.
                in_group = slice(None) if group is None else table.labels[self.rows][missing_rows] == group
                yield column_index, missing_rows[in_group], predictions[in_group]

    def compute_statistics(self) -> ParameterBatch:
        """Return each submodel's sufficient statistics under the responsibilities in `buffer`."""
        return {
            name: submodel.compute_statistics(self.table_pass.prepared[name], self.workspaces[name], self.buffer)
            for name, submodel in self.table_pass.model.submodels.items()
        }


def map_chunks[T](
    model: MixtureModel,
    parameters: ParameterBatch,
    table: EncodedTable,
    function: Callable[[PassChunk], T],
    predicts_missing: bool = False,
) -> list[T]:
    """Apply `function` to each chunk of `table`. Set `predicts_missing` if it calls `PassChunk.predict_missing`."""
    table_pass = TablePass(model, parameters, table)
    if predicts_missing:
        for name, family in model.families.items():
            family.prepare_prediction(table_pass.prepared[name])
    return map_in_threads(lambda rows: function(table_pass.open_chunk(rows)), table_pass.split_rows())


def map_posterior(
    model: MixtureModel,
    parameters: ParameterBatch,
    table: EncodedTable,
    function: Callable[[PassChunk], Array],
    shape: tuple[int, ...] = (),
    dtype: type = np.float64,
) -> Array:
    """Apply `function`, which returns (*shape, n_chunk_rows), to each chunk, and return (n_rows, *shape)."""
    results: Array = np.empty((len(table.weights), *shape), dtype)
    map_chunks(model, parameters, table, lambda chunk: np.copyto(results[chunk.rows], function(chunk).T))
    return table.remove_padding(results)
