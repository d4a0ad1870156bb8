"""A fitted mixture: its parameters, its per-row predictions, and its density for queries."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Self

import numpy as np

from gapmix.data.adapters.base import TableAdapter
from gapmix.data.column import Column
from gapmix.data.column_types import NUMBERS
from gapmix.data.encoding.decoding import write_imputations
from gapmix.data.encoding.encoded_table import EncodedTable
from gapmix.data.encoding.encoder import encode_table
from gapmix.data.schema.dependencies import get_block_group
from gapmix.data.schema.schema import Schema
from gapmix.mixture.density import MixtureDensity
from gapmix.mixture.em.passes import PassChunk, map_chunks, map_posterior
from gapmix.mixture.families.components import ComponentDistributions
from gapmix.mixture.model import COVARIANCE_TYPES, LATENT, MixtureModel, ParameterBatch
from gapmix.mixture.submodel import MixturePrior
from gapmix.query.density import RowValues
from gapmix.utils.arrays import concatenate_arrays, index_arrays
from gapmix.utils.records import require_invariant, stored
from gapmix.utils.typing import Array, FloatArray, Frame, IntArray

_MAX_SORT_PARAMETERS = 16
_SORT_DECIMALS = 6  # Rounding keeps floating-point noise from deciding the order of the components.


@stored("mixture", "schema covariance_type parameters")
@dataclass(frozen=True, eq=False)
class FittedMixture:
    """The `parameters`, with a single start, of the model defined by `schema` and `covariance_type`."""

    schema: Schema
    covariance_type: str
    parameters: ParameterBatch

    def validate_state(self) -> None:
        """Raise ValueError unless the loaded parameters have the types and shapes that the kernels expect."""
        require_invariant(self.covariance_type in COVARIANCE_TYPES, "covariance_type is unknown")
        template = self.model.make_pooled_parameters(1)
        require_invariant(self.parameters.keys() == template.keys(), "the parameters do not match the model's blocks")
        for name, expected_record in template.items():
            record = self.parameters[name]
            require_invariant(type(record) is type(expected_record), "the parameters belong to the wrong family")
            for array, expected in zip(record, expected_record, strict=True):
                require_invariant(
                    array.shape == expected.shape and array.dtype == np.float64,
                    "the parameters have the wrong shape or dtype",
                )
                require_invariant(
                    array.flags.c_contiguous and np.isfinite(array).all(),
                    "the parameters are not finite or not contiguous",
                )

    def __getstate__(self) -> dict[str, object]:
        """Return the fields for pickling, without the cached properties."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    def mixing_weights(self) -> FloatArray:
        """The proportion of all rows in each component."""
        return self.parameters[LATENT].mixing_weights[0]

    @property
    def initial_mixing_weights(self) -> FloatArray:
        """The proportion of the units' first rows in each component."""
        return self.model.latent.compute_mixing_weights(self.parameters[LATENT])[0]

    @cached_property
    def model(self) -> MixtureModel:
        """The model that `parameters` belong to. Its prior is empty, because prediction does not use one."""
        prior = MixturePrior(pseudo_rows=0.0, variance_pseudo_rows=0.0)
        return MixtureModel.from_schema(self.schema, len(self.mixing_weights), self.covariance_type, prior)

    @cached_property
    def components(self) -> dict[str, ComponentDistributions]:
        """The component distributions of each family, keyed by block name."""
        return {name: family.build_components(self.parameters[name]) for name, family in self.model.families.items()}

    @property
    def density(self) -> MixtureDensity:
        """The joint distribution that queries and sampling use."""
        families = tuple(self.get_group_components(0))
        return MixtureDensity(self.schema, self.mixing_weights, families, self._condition_on_covariates)

    def get_group_components(self, group_index: int) -> list[ComponentDistributions]:
        """Return the distributions that apply to the observed group `group_index`, or all if there are no groups."""
        return [family for name, family in self.components.items() if get_block_group(name) in (None, group_index)]

    def _condition_on_covariates(self, covariates: RowValues) -> tuple[FloatArray, list[ComponentDistributions]]:
        """Return the mixing weights and the component distributions of rows with the given `covariates`."""
        group_column = self.schema.dependencies.group
        group_index = None if group_column is None else int(covariates[group_column]) - 1
        families = [
            family.build_conditional_components(self.parameters[name], covariates)
            for name, family in self.model.families.items()
            if get_block_group(name) in (None, group_index)
        ]
        return self.model.latent.compute_mixing_weights(self.parameters[LATENT], covariates).ravel(), families

    def compute_canonical_order(self) -> IntArray:
        """Return the component indices by decreasing mixing weight. The first family's parameters break ties."""
        first_array, *_ = self.parameters[next(iter(self.model.families))]
        tie_breakers = first_array[0].reshape(len(self.mixing_weights), -1)[:, :_MAX_SORT_PARAMETERS]
        return np.lexsort(  # The last key has the highest priority.
            (
                *tie_breakers.T[::-1].round(_SORT_DECIMALS),
                -self.mixing_weights.round(_SORT_DECIMALS),
                -self.initial_mixing_weights.round(_SORT_DECIMALS),
            )
        )

    def reorder_components(self, order: IntArray) -> Self:
        """Return the same mixture with component ``order[k]`` at index k."""
        parameters = {
            name: submodel.reorder_components(self.parameters[name], order)
            for name, submodel in self.model.submodels.items()
        }
        return replace(self, parameters=parameters)

    def compute_numeric_moments(self) -> tuple[FloatArray, FloatArray]:
        """Return the means and the covariances of the continuous columns, in their original units.

        For conditionally independent columns, the second array holds only the variances.
        """
        numeric = self.components.get(NUMBERS)
        if numeric is None:
            n_components = len(self.mixing_weights)
            return np.empty((n_components, 0)), np.empty((n_components, 0, 0))
        means = [numeric.get_marginal(column_index).compute_moments()[0] for column_index in numeric.local_indices]
        return np.stack(means, axis=1), numeric.compute_covariances()

    def map_posterior(
        self, table: EncodedTable, function: Callable[[PassChunk], Array], *shape: int, dtype: type = float
    ) -> Array:
        """Apply `function` to each chunk of `table`, and return the results with shape (n_rows, *shape)."""
        return map_posterior(self.model, self.parameters, table, function, shape, dtype)

    def compute_log_density(self, table: EncodedTable) -> FloatArray:
        """Return the log-density of each row's observed cells, of shape (n_rows,)."""

        def score_chunk(chunk: PassChunk) -> FloatArray:
            return chunk.compute_log_likelihood()[0] + self.model.compute_log_constants(table, chunk.rows)

        return self.map_posterior(table, score_chunk)

    def compute_posterior(self, table: EncodedTable) -> FloatArray:
        """Return each row's posterior probability of each component, of shape (n_rows, n_components)."""
        return self.map_posterior(table, PassChunk.compute_posterior, len(self.mixing_weights))

    def predict_components(self, table: EncodedTable) -> IntArray:
        """Return each row's most probable component, of shape (n_rows,)."""
        return self.map_posterior(table, PassChunk.predict_components, dtype=int)

    def score_rows(self, adapter: TableAdapter, weights: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return each row's log-density and its weight. A row with no observed cell has weight 0."""
        table = encode_table(adapter, self.schema, weights)
        return self.compute_log_density(table), table.unit_weights

    def impute_table(self, adapter: TableAdapter) -> Frame:
        """Return the table of `adapter` with each missing value replaced by its point imputation."""
        return write_imputations(
            adapter, self.schema, self.compute_point_imputations(encode_table(adapter, self.schema))
        )

    def compute_point_imputations(self, table: EncodedTable) -> dict[int, tuple[IntArray, Array]]:
        """Return the row indices and the point imputations of the missing values, keyed by column index."""
        return self.predict_missing(table, lambda column, moments: column.coding.compute_point_imputation(moments))

    def predict_missing(
        self, table: EncodedTable, summarize: Callable[[Column, FloatArray], Array]
    ) -> dict[int, tuple[IntArray, Array]]:
        """Return the row indices and the predictions of the missing values, keyed by column index.

        `summarize` maps a column and the output of its `Marginal.predict_missing` to the returned predictions.
        """
        components = self.components
        # Padding may duplicate rows that have missing values. It gets the row index -1, and is dropped.
        unpadded_indices = np.full(len(table.weights), -1)
        unpadded_indices[table.remove_padding(np.arange(len(unpadded_indices)))] = np.arange(table.n_rows)

        def predict_chunk(chunk: PassChunk) -> list[tuple[int, tuple[IntArray, Array]]]:
            results = []
            for column_index, chunk_rows, prediction in chunk.predict_missing(components):
                row_indices = unpadded_indices[chunk.rows].take(chunk_rows)
                result = (row_indices, summarize(self.schema.columns[column_index], prediction))
                if row_indices.min(initial=0) < 0:
                    result = index_arrays(result, row_indices >= 0)
                results.append((column_index, result))
            return results

        results_by_column = defaultdict(list)
        for chunk_results in map_chunks(self.model, self.parameters, table, predict_chunk, predicts_missing=True):
            for column_index, result in chunk_results:
                results_by_column[column_index].append(result)
        return {column_index: concatenate_arrays(results) for column_index, results in results_by_column.items()}
