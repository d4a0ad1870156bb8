"""Refit a model with group-specific or wave-specific columns from starts whose class labels are aligned.

Random starts seldom reach the best optimum in all groups at once, or give a class the same meaning in each group.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
lazy from scipy.optimize import linear_sum_assignment

from gapmix.data.adapters.base import TableAdapter
from gapmix.data.encoding.encoded_table import EncodedTable
from gapmix.data.encoding.encoder import encode_table
from gapmix.data.partitioning.dataset import Dataset
from gapmix.data.schema.schema import Schema
from gapmix.mixture.em.passes import PassChunk, map_posterior
from gapmix.mixture.em.problem import EMProblem, EMProblemFactory
from gapmix.mixture.em.results import EMResult
from gapmix.mixture.em.search import SearchBudget, fit_from_start, search_optimum
from gapmix.mixture.model import MixtureModel
from gapmix.mixture.selection.comparison import ModelChoice, compute_penalized_bic, select_lowest_bic
from gapmix.mixture.selection.thresholds import SELECTION_THRESHOLDS
from gapmix.utils.typing import FloatArray, IntArray

_N_INITIAL_M_STEPS = 5  # some submodels' M-step is one Newton step, and needs repeating


class _GroupProblems(NamedTuple):
    """The EM problems of one table, with and without group-specific parameters."""

    full: EMProblem  # the model to fit
    invariant: EMProblem  # without group-specific columns
    ungrouped: EMProblem  # also without the group and all other covariates


def align_candidates_across_groups(
    choice: ModelChoice,
    problem_factory: EMProblemFactory,
    schema: Schema,
    table: EncodedTable,
    adapter: TableAdapter,
    budget: SearchBudget,
    seed: int,
) -> ModelChoice:
    """Refit the candidates of the chosen covariance type from aligned starts, and select again by BIC.

    `table` is the encoding of `adapter` by `schema`.
    """
    invariant_schema = replace(schema, dependencies=schema.dependencies._replace(group_specific=()))
    invariant_table = replace(encode_table(adapter, invariant_schema), weights=table.weights)
    ungrouped_dependencies = invariant_schema.dependencies._replace(direct_effects=(), group=None)
    ungrouped_schema = replace(invariant_schema, dependencies=ungrouped_dependencies).without_covariates()
    ungrouped_table = replace(encode_table(adapter, ungrouped_schema), weights=table.weights)
    fits = dict(choice.fits)
    for key, fit in choice.fits.items():
        n_components, covariance_type = key
        if n_components > 1 and covariance_type == choice.covariance_type:
            problems = _GroupProblems(
                full=problem_factory.make_problem(schema, Dataset(table), *key),
                invariant=problem_factory.make_problem(invariant_schema, Dataset(invariant_table), *key),
                ungrouped=problem_factory.make_problem(ungrouped_schema, Dataset(ungrouped_table), *key),
            )
            fits[key] = _align_classes_across_groups(fit, problems, budget, seed)
    return select_lowest_bic(fits)


def _align_classes_across_groups(
    result: EMResult, problems: _GroupProblems, budget: SearchBudget, seed: int
) -> EMResult:
    """Return the best of `result` and two refits: from the invariant model, and from matched per-group fits."""
    problem, invariant, ungrouped = problems
    invariant_result = search_optimum(invariant.with_table(invariant.table.deduplicate_rows()), budget, seed)
    invariant_posterior = _compute_posterior(invariant_result, invariant.table)
    matched_posterior = invariant_posterior.copy()
    groups = problem.table.remove_padding(problem.table.labels)
    reference_centers = None  # those of the largest group
    for group in np.argsort(-np.bincount(groups[groups >= 0])):
        rows = np.flatnonzero((groups == group) & (invariant.table.unit_weights > 0))
        if len(rows) <= problem.n_components:
            continue
        table = ungrouped.table.take_units(rows)
        group_result = search_optimum(ungrouped.with_table(table.deduplicate_rows()), budget, seed)
        posterior = _compute_posterior(group_result, table)
        centers = _compute_class_centers(_embed_rows(ungrouped.model, table), table.unit_weights, posterior)
        if reference_centers is None:
            reference_centers = centers
        matched_posterior[rows] = posterior[:, _match_classes(reference_centers, centers)]
    return _select_aligned_fit(result, problem, (invariant_posterior, matched_posterior), budget)


def align_across_waves(result: EMResult, invariant: EMProblem, budget: SearchBudget, seed: int) -> EMResult:
    """Try two more starts for a model with wave-specific columns, and return the best fit.

    One is the optimum of `invariant`, which models the same rows without wave-specific columns. The other is `result`
    with each wave's classes matched to those of the first wave.
    """
    table = result.problem.table
    posterior = _compute_posterior(result, table)
    waves = table.remove_padding(table.labels)
    weights = table.remove_padding(table.weights)
    points = _embed_rows(invariant.model, invariant.table)
    reference_centers = None
    for wave in np.unique(waves):
        rows = np.flatnonzero(waves == wave)
        centers = _compute_class_centers(points[rows], weights[rows] + 1e-12, posterior[rows])
        if reference_centers is None:
            reference_centers = centers
        posterior[rows] = posterior[rows][:, _match_classes(reference_centers, centers)]
    invariant_posterior = _compute_posterior(search_optimum(invariant, budget, seed), invariant.table)
    return _select_aligned_fit(result, result.problem, (invariant_posterior, posterior), budget)


def _compute_posterior(result: EMResult, table: EncodedTable) -> FloatArray:
    model = result.problem.model
    return map_posterior(model, result.parameters, table, PassChunk.compute_posterior, (model.n_components,))


def _embed_rows(model: MixtureModel, table: EncodedTable) -> FloatArray:
    """Return the rows as Euclidean points, of shape (n_rows, n_axes)."""
    embedding = np.concatenate([family.compute_embedding(table) for family in model.families.values()])
    return table.remove_padding(embedding.T)


def _compute_class_centers(points: FloatArray, weights: FloatArray, posterior: FloatArray) -> FloatArray:
    """Return each class's mean of the centered `points`, as (n_components, n_axes)."""
    responsibilities = posterior.T * weights + 1e-12
    centered_points = points - np.average(points, axis=0, weights=weights)
    return responsibilities @ centered_points / responsibilities.sum(axis=1)[:, None]


def _match_classes(reference_centers: FloatArray, centers: FloatArray) -> IntArray:
    """Return the permutation of `centers` with the least total squared distance to `reference_centers`."""
    return linear_sum_assignment(((reference_centers[:, None] - centers) ** 2).sum(axis=2))[1]


def _select_aligned_fit(
    result: EMResult, problem: EMProblem, posteriors: Sequence[FloatArray], budget: SearchBudget
) -> EMResult:
    """Return the best fit that starts from one of `posteriors`, unless `result` has a BIC lower by `same_bic_atol`."""
    fits = (_fit_from_posterior(problem, posterior, budget) for posterior in posteriors)
    best = min(fits, key=compute_penalized_bic)
    if compute_penalized_bic(best) < compute_penalized_bic(result) + SELECTION_THRESHOLDS.same_bic_atol:
        return replace(best, starts=result.starts)
    return result


def _fit_from_posterior(problem: EMProblem, posterior: FloatArray, budget: SearchBudget) -> EMResult:
    """Run EM from `posterior`, of shape (n_rows, n_components)."""
    table = problem.table
    responsibilities = np.full((problem.n_components, len(table.weights)), 1 / problem.n_components)
    responsibilities[:, table.remove_padding(np.arange(len(table.weights)))] = posterior.T + 1e-6
    responsibilities *= table.weights
    start = problem.model.make_pooled_parameters(1)
    for _ in range(_N_INITIAL_M_STEPS):
        statistics = problem.gather_statistics(start, lambda rows, out: np.copyto(out, responsibilities[:, rows]))
        start = problem.model.run_m_step(statistics, start)
    return fit_from_start(problem, start, budget.stopping)
