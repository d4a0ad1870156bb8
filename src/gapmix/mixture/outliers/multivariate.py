"""Detect numeric values that put their row at a large Mahalanobis distance from every class."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
lazy from scipy.special import chdtri

from gapmix.data.column_types import NUMBERS
from gapmix.data.encoding.encoded_table import EncodedTable
from gapmix.data.partitioning.dataset import Dataset
from gapmix.data.schema.dependencies import NO_DEPENDENCIES
from gapmix.data.schema.schema import Schema
from gapmix.jit.alignment import allocate_aligned
from gapmix.mixture.em.driver import StoppingCriteria
from gapmix.mixture.em.passes import PassChunk, map_posterior
from gapmix.mixture.em.problem import EMProblemFactory
from gapmix.mixture.em.results import EMResult
from gapmix.mixture.em.search import SearchBudget, fit_from_start, search_optimum
from gapmix.mixture.families.registry import TIED_COVARIANCE_TYPES
from gapmix.mixture.fitted import FittedMixture
from gapmix.mixture.model import MixtureModel, list_covariance_types
from gapmix.mixture.outliers.thresholds import OUTLIER_THRESHOLDS
from gapmix.mixture.submodel import MixturePrior
from gapmix.utils.records import require_invariant, stored
from gapmix.utils.seeds import make_rng
from gapmix.utils.typing import FloatArray, IntArray

_PILOT_BUDGET = SearchBudget(n_starts=3, stopping=StoppingCriteria(max_iter=12, tol=1e-4))


class OutlierCells(NamedTuple):
    """Cells of a table's numeric block: each one's column index within the block, and its padded row index."""

    local_indices: IntArray
    row_indices: IntArray


@stored("guard", "mixture n_rows", trusted="exempt_indices")
@dataclass(frozen=True, eq=False)
class MahalanobisDetector:
    """Detects outliers by the distance of a row's numeric values from the components of a mixture.

    Attributes
    ----------
    mixture : FittedMixture
    n_rows : float
        The number of rows that `mixture` was fitted to.
    exempt_indices : tuple of int
        The columns whose values are never outliers.
    """

    mixture: FittedMixture
    n_rows: float
    exempt_indices: tuple[int, ...]

    def validate_state(self) -> None:
        """Raise `ValueError` if a loaded detector has no model of numeric columns."""
        require_invariant(
            isinstance(self.mixture, FittedMixture) and NUMBERS in self.mixture.parameters,
            "the outlier detector has no numeric parameters",
        )

    @cached_property
    def _numeric_model(self) -> MixtureModel:
        mixture = self.mixture
        schema = _restrict_to_numeric(mixture.schema)
        n_components = len(mixture.mixing_weights)
        return MixtureModel.from_schema(schema, n_components, mixture.covariance_type, MixturePrior(0.0, 0.0))

    def _compute_squared_distances(self, table: EncodedTable) -> FloatArray:
        """Return the squared Mahalanobis distances over each row's observed values, as (n_rows, n_components).

        A squared distance is twice the drop in log-density from the component's mean to the row.
        """
        model = self._numeric_model
        parameters = self.mixture.parameters[NUMBERS]
        block = table.blocks[NUMBERS]

        def compute_log_joint(numeric_parameters: object, rows: EncodedTable) -> FloatArray:
            batch = model.make_pooled_parameters(1) | {NUMBERS: numeric_parameters}
            return map_posterior(model, batch, rows, PassChunk.compute_log_joint, (model.n_components,))

        # The density at the mean depends only on the missing-value pattern. Multiplying by 0 preserves NaN.
        patterns = table if block.has_missing else table.take_units(np.arange(1))
        zero_rows = replace(patterns, blocks={NUMBERS: replace(block, values=0 * patterns.blocks[NUMBERS].values)})
        log_joint_at_mean = compute_log_joint(parameters._replace(means=0 * parameters.means), zero_rows)
        return 2 * (log_joint_at_mean - compute_log_joint(parameters, table))

    def _compute_distance_ratios(self, table: EncodedTable, tail_probability: float) -> FloatArray:
        """Return each row's squared distance from its nearest class, divided by the chi-squared limit."""
        thresholds = OUTLIER_THRESHOLDS
        block = table.blocks[NUMBERS]
        n_columns = len(block.column_indices)
        mixing_weights = self.mixture.mixing_weights
        class_sizes = mixing_weights * self.n_rows
        is_large = (class_sizes >= thresholds.min_class_rows) & (mixing_weights >= thresholds.min_class_weight)
        is_class = is_large | (mixing_weights == mixing_weights.max())

        # New rows have larger distances than the rows from which a covariance was estimated.
        is_tied = self.mixture.covariance_type in TIED_COVARIANCE_TYPES
        covariance_rows = np.full(len(class_sizes), self.n_rows) if is_tied else class_sizes
        inflation = ((covariance_rows + 20) / np.maximum(covariance_rows - n_columns, 1)) ** 2
        inflation = np.minimum(inflation, thresholds.max_covariance_inflation)

        n_observed: IntArray | int = n_columns
        if block.has_missing:
            n_observed = np.count_nonzero(~np.isnan(block.values[:, : table.n_rows]), axis=0)
        limits = chdtri(np.arange(n_columns + 1).clip(1), tail_probability)[n_observed]
        return (self._compute_squared_distances(table) / inflation)[:, is_class].min(axis=1) / limits

    def detect_outliers(
        self, table: EncodedTable, tail_probability: float = OUTLIER_THRESHOLDS.tail_probability
    ) -> OutlierCells:
        """Return the outliers of `table`.

        In each row beyond the distance limit, the value whose removal reduces the distance most is masked, repeatedly,
        until the row is within the limit.
        """
        block = table.blocks[NUMBERS]
        numeric_table = EncodedTable({NUMBERS: block}, table.weights, len(table.weights))
        rows = np.flatnonzero(self._compute_distance_ratios(numeric_table, tail_probability) > 1)
        rows = rows[table.weights[rows] > 0]
        candidates = np.flatnonzero(~np.isin(block.column_indices, self.exempt_indices))
        cells = [np.empty((2, 0), dtype=np.intp)]
        if not len(rows) or not len(candidates):
            return OutlierCells(*cells[0])
        distant_table = numeric_table.take_units(rows)
        for _ in range(min(OUTLIER_THRESHOLDS.max_outliers_per_row, max(len(candidates) - 1, 1))):
            ratios = np.array(
                [
                    self._compute_distance_ratios(
                        mask_numeric_cells(distant_table, local_index, slice(None)), tail_probability
                    )
                    for local_index in candidates.tolist()
                ]
            )
            ratios[np.isnan(distant_table.blocks[NUMBERS].values[candidates, : len(rows)])] = np.inf
            min_ratios = ratios.min(axis=0)
            outlier_columns = candidates[ratios.argmin(axis=0)]
            cells.append(np.array([outlier_columns, rows])[:, min_ratios < np.inf])
            remaining = np.flatnonzero((min_ratios > 1) & (min_ratios < np.inf))
            if not len(remaining):
                break
            distant_table = mask_numeric_cells(distant_table, outlier_columns, np.arange(len(rows)))
            distant_table = distant_table.take_units(remaining)
            rows = rows[remaining]
        return OutlierCells(*np.hstack(cells))

    def detect_sparse_outliers(self, table: EncodedTable) -> OutlierCells | None:
        """Return the outliers of `table`, or None if there are none or too many to be recording errors."""
        cells = self.detect_outliers(table)
        if not len(cells.row_indices):
            return None
        n_observed = np.count_nonzero(~np.isnan(table.blocks[NUMBERS].values), axis=0) @ table.weights
        max_outliers = max(
            OUTLIER_THRESHOLDS.min_outlier_limit, OUTLIER_THRESHOLDS.max_multivariate_fraction * n_observed
        )
        return cells if table.weights[cells.row_indices].sum() <= max_outliers else None


def mask_numeric_cells(
    table: EncodedTable, local_indices: IntArray | int, row_indices: IntArray | slice
) -> EncodedTable:
    """Return `table` with the given cells of its numeric block set to missing."""
    if not np.size(local_indices):
        return table
    block = table.blocks[NUMBERS]
    values = allocate_aligned(*block.values.shape)
    values[:] = block.values
    values[local_indices, row_indices] = np.nan
    return replace(table, blocks=table.blocks | {NUMBERS: replace(block, values=values, n_incomplete=len(values))})


def _restrict_to_numeric(schema: Schema) -> Schema:
    """Return a schema that models only the numeric block."""
    numeric_schema = schema.restrict_columns(schema.get_block_indices(NUMBERS))
    return replace(numeric_schema, informative=False, dependencies=NO_DEPENDENCIES)


def fit_pilot_detector(
    schema: Schema, table: EncodedTable, exempt_indices: tuple[int, ...]
) -> MahalanobisDetector | None:
    """Fit a detector before model selection. Return None if there are too few rows, or no or too many columns.

    The components share one covariance, so that none can widen to absorb the outliers.
    """
    thresholds = OUTLIER_THRESHOLDS
    numeric_indices = schema.get_block_indices(NUMBERS)
    if (
        set(numeric_indices) <= set(exempt_indices)
        or len(numeric_indices) > thresholds.max_pilot_columns
        or table.total_weight < thresholds.pilot_rows_per_component
    ):
        return None
    schema = _restrict_to_numeric(schema)
    subsample = table.subsample_units(thresholds.pilot_rows, make_rng(0)).select_columns(schema)
    subsample = replace(subsample, covariates=np.empty((0, 0)))
    n_rows = min(subsample.total_weight, max(subsample.n_rows, thresholds.pilot_rows))
    n_components = int(
        np.clip(subsample.n_rows // thresholds.pilot_rows_per_component, 1, thresholds.max_pilot_components)
    )
    # Correlations are estimated only with at least three rows per column.
    covariance_type = "tied" if "tied" in list_covariance_types("auto", schema, n_rows / 3) else "tied_diag"
    problem_factory = EMProblemFactory(prior_strength=1.0, hard=False)
    problem = problem_factory.make_problem(schema, Dataset(subsample), n_components, covariance_type)

    def make_detector(result: EMResult) -> MahalanobisDetector:
        return MahalanobisDetector(FittedMixture(schema, covariance_type, result.parameters), n_rows, exempt_indices)

    result = search_optimum(problem, _PILOT_BUDGET, seed=0)
    # Outliers inflate the covariance and so hide each other. Refitting without the most distant values reveals them.
    for _ in range(thresholds.max_trimming_rounds):
        cells = make_detector(result).detect_outliers(subsample, thresholds.trimming_tail_probability)
        if not len(cells.row_indices):
            break
        trimmed_problem = problem.with_table(mask_numeric_cells(subsample, *cells))
        result = fit_from_start(trimmed_problem, result.parameters, _PILOT_BUDGET.stopping)
    return make_detector(result)
