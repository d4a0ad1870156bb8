"""Fit a separate mixture to each class of a classifier, and merge the fits into one labeled mixture."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gapmix.data.column_types import NUMBERS
from gapmix.data.encoding.encoded_table import EncodedTable
from gapmix.data.partitioning.dataset import Dataset
from gapmix.data.schema.schema import Schema
from gapmix.mixture.em.driver import StoppingCriteria, run_em
from gapmix.mixture.em.problem import EMProblem
from gapmix.mixture.em.search import SearchBudget, search_optimum
from gapmix.mixture.latent.mixing_weights import LabeledMixingStatistics
from gapmix.mixture.model import LATENT, MixtureModel, ParameterBatch
from gapmix.mixture.selection.comparison import compute_penalized_bic
from gapmix.mixture.selection.thresholds import SELECTION_THRESHOLDS
from gapmix.mixture.submodel import MixturePrior
from gapmix.parallel.threads import map_in_threads
from gapmix.utils.arrays import map_arrays
from gapmix.utils.progress import report_progress
from gapmix.utils.typing import FloatArray

_AUTO_COMPONENT_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_COST_PER_ITER = 1e5
_MIN_STARTS = 3
_MAX_SERIAL_ROWS = 2000


def list_component_counts(n_components: int | None, n_rows: int) -> list[int]:
    """Return the component counts to try for a class of `n_rows` rows. `n_components=None` means automatic."""
    if n_components is not None:
        return [max(1, min(n_components, n_rows))]
    rows_per_component = SELECTION_THRESHOLDS.rows_per_class_component
    return [count for count in _AUTO_COMPONENT_COUNTS if count == 1 or count * rows_per_component <= n_rows]


def fit_class_mixtures(
    schema: Schema,
    table: EncodedTable,
    covariance_type: str,
    component_counts: Sequence[Sequence[int]],
    prior: MixturePrior,
    budget: SearchBudget,
    seed: int,
) -> list[ParameterBatch]:
    """Return the parameters of each class, at the last of its `component_counts` before BIC stops decreasing."""
    n_classes = len(component_counts)

    def fit_class(class_index: int) -> ParameterBatch:
        label = f"{covariance_type} covariance" if schema.get_block_indices(NUMBERS) else ""
        report_progress(label, class_index / n_classes)
        rows = np.flatnonzero((table.labels == class_index) & (table.weights > 0))
        if not len(rows):
            model = MixtureModel.from_schema(schema, component_counts[class_index][0], covariance_type, prior)
            return model.make_pooled_parameters(1)
        data = Dataset(table.take_units(rows))
        best = None
        for n_components in component_counts[class_index]:
            problem = EMProblem(MixtureModel.from_schema(schema, n_components, covariance_type, prior), data)
            result = search_optimum(problem, _build_class_budget(budget, problem.model, len(rows)), seed + class_index)
            if best is not None and compute_penalized_bic(result) >= compute_penalized_bic(best):
                break
            best = result
        assert best is not None
        return best.parameters

    return map_in_threads(fit_class, range(n_classes), parallel=n_classes > 2 and table.n_rows > _MAX_SERIAL_ROWS)


def _build_class_budget(budget: SearchBudget, model: MixtureModel, n_rows: int) -> SearchBudget:
    """Return the budget for one class: several short runs if they cost under `_COST_PER_ITER`, else one start."""
    n_starts = budget.n_starts
    if n_starts is None and _MIN_STARTS * model.row_budget_weight * n_rows >= _COST_PER_ITER:
        n_starts = 1
    return SearchBudget(n_starts, budget.stopping, cost_per_iter=_COST_PER_ITER, min_starts=_MIN_STARTS, max_rounds=0)


def merge_class_mixtures(
    problem: EMProblem, class_parameters: Sequence[ParameterBatch], stopping: StoppingCriteria
) -> ParameterBatch:
    """Concatenate the components of all classes into one start for the labeled `problem`."""
    table = problem.table
    pooled = problem.model.make_pooled_parameters(1)
    class_weights = np.bincount(table.labels + 1, table.weights, len(class_parameters) + 1)[1:]
    component_sizes = np.hstack(
        [
            parameters[LATENT].mixing_weights * weight
            for parameters, weight in zip(class_parameters, class_weights, strict=True)
        ]
    )
    statistics = LabeledMixingStatistics(component_sizes, component_sizes / 2)

    def merge_arrays(template: FloatArray, *arrays: FloatArray) -> FloatArray:
        is_tied = template.shape[1] < problem.n_components
        return arrays[int(class_weights.argmax())] if is_tied else np.concatenate(arrays, axis=1)

    start = {LATENT: problem.model.latent.run_m_step(statistics, pooled[LATENT])}
    for name in problem.model.families:
        start[name] = map_arrays(merge_arrays, pooled[name], *(parameters[name] for parameters in class_parameters))
    if all(array.shape[1] == problem.n_components for arrays in start.values() for array in arrays):
        return start
    # A tied covariance was copied from the largest class, and must be re-estimated from all classes.
    return run_em(replace(problem, hard=False), start, stopping).parameters
