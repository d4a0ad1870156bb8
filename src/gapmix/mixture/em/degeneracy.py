"""Distinguish a degenerate component from a real class: a cluster of rows that has a constant column."""

import numpy as np

from gapmix.data.column_types import NUMBERS
from gapmix.data.schema.dependencies import get_block_type
from gapmix.mixture.em.driver import EMBatchResult
from gapmix.mixture.em.passes import PassChunk, map_posterior
from gapmix.mixture.em.problem import EMProblem
from gapmix.mixture.em.thresholds import EM_THRESHOLDS
from gapmix.mixture.model import ParameterBatch
from gapmix.utils.typing import BoolArray, FloatArray


def _compute_min_component_size(problem: EMProblem) -> int:
    """Return the number of rows below which a component cannot support a covariance of the numeric columns."""
    column_counts = (
        len(family.columns) for name, family in problem.model.families.items() if get_block_type(name) == NUMBERS
    )
    return 2 * (max(column_counts, default=0) + 1)


def flag_spurious_starts(problem: EMProblem, results: EMBatchResult) -> BoolArray:
    """Flag the starts that ended at a singularity of the likelihood: a degenerate component with very few rows.

    A prior on the variances bounds the likelihood, so no start is spurious under one.
    """
    if problem.model.latent.prior.variance_pseudo_rows > 0:
        return np.zeros(len(results.objective), dtype=np.bool_)
    is_small = results.sizes < _compute_min_component_size(problem)
    return (results.degenerate_gain * is_small).sum(axis=1) > 0


def compute_unexplained_gain(
    problem: EMProblem, parameters: ParameterBatch, component_sizes: FloatArray, degenerate_gain: FloatArray
) -> FloatArray:
    """Return `degenerate_gain`, of shape (n_components,), with 0 for each component that is a real class.

    A component is a real class if its rows are still assigned to it when its lowest-variance column is masked.
    """
    min_size = max(EM_THRESHOLDS.min_real_class_rows, _compute_min_component_size(problem))
    degenerate_components = np.flatnonzero((degenerate_gain > 0) & (component_sizes >= min_size))
    if not len(degenerate_components) or NUMBERS not in problem.model.families:
        return degenerate_gain
    model = problem.model
    distributions = model.families[NUMBERS].build_components(parameters[NUMBERS])
    column_indices = list(distributions.local_indices)
    variances = np.array([distributions.get_marginal(index).compute_encoded_moments()[1] for index in column_indices])
    table = problem.table.subsample_units(EM_THRESHOLDS.degeneracy_check_rows, np.random.default_rng(0))

    def compute_posterior(masked_column: int | None = None) -> FloatArray:
        rows = table if masked_column is None else table.mask_cells(lambda index, _: index == masked_column)
        return map_posterior(model, parameters, rows, PassChunk.compute_posterior, (model.n_components,)).T

    responsibilities = compute_posterior() * table.remove_padding(table.weights)
    unexplained_gain = degenerate_gain.copy()
    for component in degenerate_components:
        masked_posterior = compute_posterior(column_indices[variances[:, component].argmin()])
        overlap = responsibilities[component] @ masked_posterior[component]
        if overlap > EM_THRESHOLDS.min_real_class_overlap * responsibilities[component].sum():
            unexplained_gain[component] = 0.0
    return unexplained_gain
