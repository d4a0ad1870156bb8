"""Multi-start search for the best optimum of an EM problem."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gapmix.data.encoding.encoded_table import EncodedTable
from gapmix.data.partitioning.dataset import Dataset
from gapmix.mixture.em.degeneracy import compute_unexplained_gain, flag_spurious_starts
from gapmix.mixture.em.driver import EMBatchResult, EMDriver, StoppingCriteria, run_em
from gapmix.mixture.em.initialization import StartGenerator
from gapmix.mixture.em.problem import EMProblem
from gapmix.mixture.em.results import INIT_METHODS, EMResult, StartMethod, StartStatus, StartTable
from gapmix.mixture.em.thresholds import EM_THRESHOLDS
from gapmix.mixture.model import ParameterBatch, count_starts
from gapmix.mixture.random_streams import SEARCH_SUBSAMPLE_STREAM
from gapmix.utils.arrays import concatenate_arrays, index_arrays, map_arrays
from gapmix.utils.progress import report_progress
from gapmix.utils.seeds import make_rng
from gapmix.utils.typing import Array, BoolArray, IntArray

_MAX_BATCH_PARAMETERS = 3e7  # bounds the memory of all starts together
_ITERATION_OVERHEAD_ROWS = 100  # the fixed cost of an iteration, as an equivalent number of rows


@dataclass(frozen=True)
class SearchBudget:
    """The computational budget of a multi-start search.

    Attributes
    ----------
    n_starts : int or None
        A fixed number of starts, all of which run to convergence. None derives the number from `cost_per_iter`, and
        drops poor starts early.
    stopping : StoppingCriteria
    cost_per_iter : float
        The budget for one iteration of all starts, in the units of `MixtureModel.row_budget_weight`. Nothing is timed,
        so a search gives the same result on any machine.
    min_starts : int
        The minimum number of starts if `n_starts` is None.
    max_rounds : int
        The maximum number of refinement rounds, which restart from the best optimum with one component moved.
    n_initial_iter : int
        The number of iterations after which poor starts are first dropped.
    """

    n_starts: int | None
    stopping: StoppingCriteria
    cost_per_iter: float = 3e7
    min_starts: int = 18
    max_rounds: int = 16
    n_initial_iter: int = 11


class _StartPool(NamedTuple):
    """The starts that a search has run. The first axis of every array indexes the starts."""

    results: EMBatchResult
    methods: Array  # `StartMethod` values
    is_final_start: BoolArray  # True for a final start: one that was not dropped early


def search_optimum(problem: EMProblem, budget: SearchBudget, seed: int, warm_start: EMResult | None = None) -> EMResult:
    """Generate starts, run EM from them, and return the best result.

    If `budget.n_starts` is None, further starts are derived from `warm_start`, which is a result for this problem or
    for one with one component more or fewer.
    """
    if problem.n_components == 1:
        return fit_from_start(problem, problem.model.make_pooled_parameters(1), budget.stopping, StartMethod.POOLED)
    if budget.n_starts is None:
        return ShortRunSearch(problem, budget, seed).search_optimum(warm_start)
    starts, method_indices = StartGenerator(problem, seed).generate_starts(budget.n_starts)
    return _run_all_starts(problem, starts, budget.stopping, np.array(INIT_METHODS)[method_indices])


def fit_from_start(
    problem: EMProblem, start: ParameterBatch, stopping: StoppingCriteria, method: StartMethod = StartMethod.GIVEN
) -> EMResult:
    """Run EM from a single start."""
    return _run_all_starts(problem, start, stopping, np.array([method]))


def search_from_results(problem: EMProblem, results: Sequence[EMResult], budget: SearchBudget) -> EMResult:
    """Run EM from the classes of `results`, which have the problem's number of components or one more."""
    fits = [(result.problem.model, result.parameters) for result in results]
    starts = StartGenerator(problem, seed=0).generate_starts_from_models(fits)
    return ShortRunSearch(problem, budget, seed=0).search_from_starts(starts)


def refit_on_dataset(result: EMResult, data: Dataset[EncodedTable], stopping: StoppingCriteria) -> EMResult:
    """Continue EM from `result` on all rows of `data`. The table of starts is carried over."""
    report_progress("final iterations")
    refitted = fit_from_start(replace(result.problem, data=data), result.parameters, stopping)
    return replace(refitted, starts=result.starts)


def _run_all_starts(problem: EMProblem, starts: ParameterBatch, stopping: StoppingCriteria, methods: Array) -> EMResult:
    """Run every start until `stopping` applies, and return the best."""
    pool = _StartPool(run_em(problem, starts, stopping), methods, np.ones(len(methods), dtype=np.bool_))
    return _select_best_start(problem, pool)


class ShortRunSearch:
    """Runs many starts for a few iterations and only the best to convergence, on a subsample if the table is large.

    Attributes
    ----------
    search_problem : EMProblem
        `problem`, or the same model on a subsample of its rows.
    n_starts : int
        The number of independent starts.
    """

    def __init__(self, problem: EMProblem, budget: SearchBudget, seed: int) -> None:
        self.problem = problem
        self.budget = budget
        n_parameters = problem.model.n_parameters
        n_rows = max(EM_THRESHOLDS.min_search_rows, EM_THRESHOLDS.search_rows_per_parameter * n_parameters)
        self.is_subsampled = problem.table.n_rows > 2 * n_rows
        self.search_problem = problem
        if self.is_subsampled:
            subsample = problem.table.subsample_units(n_rows, make_rng(seed, SEARCH_SUBSAMPLE_STREAM))
            self.search_problem = problem.with_table(subsample)
        start_cost = problem.model.row_budget_weight * (self.search_problem.table.n_rows + _ITERATION_OVERHEAD_ROWS)
        n_within_budget = int(np.clip(budget.cost_per_iter / start_cost, budget.min_starts, EM_THRESHOLDS.max_starts))
        self.n_starts = max(len(INIT_METHODS), min(n_within_budget, int(_MAX_BATCH_PARAMETERS // n_parameters)))
        self._generator = StartGenerator(self.search_problem, seed)
        self._driver = EMDriver(self.search_problem, problem.model.make_pooled_parameters(1))

    def search_optimum(self, warm_start: EMResult | None) -> EMResult:
        """Run independent starts and starts derived from `warm_start`, refine the best, and return it."""
        starts, method_indices = self._generator.generate_starts(self.n_starts)
        pool = self._run_and_prune_starts(starts, np.array(INIT_METHODS)[method_indices])
        if warm_start is not None:
            pool = concatenate_arrays([pool, self._run_warm_start(warm_start)])
        pool = self._refine_best_optimum(pool)
        return self._finalize_pool(pool, self.n_starts)

    def search_from_starts(self, starts: ParameterBatch) -> EMResult:
        """Run EM from only `starts`, without refinement, and return the best result."""
        return self._finalize_pool(
            self._run_and_prune_starts(starts, StartMethod.MOVED_COMPONENT), count_starts(starts)
        )

    def _run_warm_start(self, warm_start: EMResult) -> _StartPool:
        if warm_start.problem.n_components == self.problem.n_components:
            return self._run_and_prune_starts(warm_start.parameters, StartMethod.SCREENING)
        starts = self._generator.generate_neighbors(
            warm_start.problem.model, warm_start.parameters, self.n_starts, round_index=0
        )
        return self._run_and_prune_starts(starts, StartMethod.MOVED_COMPONENT)

    def _run_and_prune_starts(self, starts: ParameterBatch, method: Array | StartMethod) -> _StartPool:
        """Run all starts briefly, continue the best third, and run the best tenth to convergence."""
        problem = self.search_problem
        stopping = self.budget.stopping
        if self.is_subsampled:
            stopping = stopping.relax_tolerance(EM_THRESHOLDS.subsample_tol)
        n_starts = count_starts(starts)
        methods = np.broadcast_to(method, n_starts)

        def limit_iterations(max_iter: int) -> StoppingCriteria:
            return replace(stopping, max_iter=min(max_iter, stopping.max_iter))

        results = self._driver.run_starts(starts, limit_iterations(self.budget.n_initial_iter))

        # The methods converge at different rates, so the first pruning is done within each method.
        ranking = _rank_starts(problem, results)
        method_rankings = [ranking[methods[ranking] == name] for name in np.unique(methods)]
        retained_starts = np.concatenate([indices[: math.ceil(len(indices) / 3)] for indices in method_rankings])
        _resume_starts(self._driver, results, retained_starts, limit_iterations(4 * self.budget.n_initial_iter))

        retained_starts = retained_starts[_rank_starts(problem, index_arrays(results, retained_starts))][
            : math.ceil(n_starts / 10)
        ]
        # The ranking discounts degenerate gains, which may belong to a real class, so retain the top objective too.
        objectives = np.fmax(results.objective, -np.inf) - 1e300 * flag_spurious_starts(problem, results)
        retained_starts = np.union1d(retained_starts, [np.argmax(objectives)])
        _resume_starts(self._driver, results, retained_starts, stopping)
        return _StartPool(results, methods, results.converged | np.isin(np.arange(n_starts), retained_starts))

    def _refine_best_optimum(self, pool: _StartPool) -> _StartPool:
        """Add rounds of starts near the best optimum, for as long as few independent starts have reached it."""
        problem = self.search_problem
        n_failed_rounds = 0
        for round_index in range(1, self.budget.max_rounds + 1):
            best = _rank_starts(problem, pool.results, pool.is_final_start)[0]
            is_at_best = _flag_same_optimum(problem, pool.results, best)
            if is_at_best[pool.methods != StartMethod.MOVED_COMPONENT].mean() > EM_THRESHOLDS.rare_optimum_fraction:
                break
            # After an unsuccessful round, the neighbors of a lower optimum may reach a higher objective.
            origin = _find_nth_optimum(pool, n_failed_rounds // 2) if n_failed_rounds else best
            origin_parameters = index_arrays(pool.results.parameters, np.array([origin]))
            starts = self._generator.generate_neighbors(
                problem.model, origin_parameters, self.n_starts // 3, round_index
            )
            pool = concatenate_arrays([pool, self._run_and_prune_starts(starts, StartMethod.MOVED_COMPONENT)])
            is_at_previous_best = _flag_same_optimum(problem, pool.results, best)
            new_best = _rank_starts(problem, pool.results, pool.is_final_start)[0]
            n_failed_rounds = n_failed_rounds + 1 if is_at_previous_best[new_best] else 0
            if n_failed_rounds > self._compute_max_failed_rounds(pool, is_at_previous_best):
                break
        return pool

    def _compute_max_failed_rounds(self, pool: _StartPool, is_at_best: BoolArray) -> int:
        """Return the tolerated rounds without improvement: 0, unless starts are cheap and final starts disagree."""
        if self.n_starts != EM_THRESHOLDS.max_starts:
            return 0
        agreement = is_at_best[pool.is_final_start & (pool.methods != StartMethod.MOVED_COMPONENT)].mean()
        return (
            EM_THRESHOLDS.max_rounds_without_improvement if agreement < EM_THRESHOLDS.min_final_start_agreement else 0
        )

    def _finalize_pool(self, pool: _StartPool, n_starts: int) -> EMResult:
        """Return the best start. After a search on a subsample, first continue the best few on the full table."""
        if not self.is_subsampled:
            return _select_best_start(self.problem, pool)
        results = pool.results
        final_starts = _rank_starts(self.search_problem, results, pool.is_final_start)[: max(1, n_starts // 6)]
        final_starts = np.union1d(final_starts, np.flatnonzero(pool.methods == StartMethod.SCREENING))
        # Objectives on the subsample are not comparable with those on the full table, so the histories restart.
        results.converged[:] = False
        results.n_iter[final_starts] = 0
        for start in final_starts:
            results.objective_history[start] = np.empty(0)
        _resume_starts(EMDriver(self.problem, results.parameters), results, final_starts, self.budget.stopping)
        is_final_start = np.isin(np.arange(len(pool.methods)), final_starts)
        return _select_best_start(self.problem, pool._replace(is_final_start=is_final_start))


def _rank_starts(problem: EMProblem, results: EMBatchResult, is_final_start: BoolArray | None = None) -> IntArray:
    """Return the start indices by descending objective less degenerate gain, with spurious and dropped starts last."""
    adjusted_objectives = np.fmax(results.objective - results.degenerate_gain.sum(axis=1), -np.inf)
    sort_keys: list[Array] = [-adjusted_objectives, flag_spurious_starts(problem, results)]
    if is_final_start is not None:
        sort_keys.append(~is_final_start)
    return np.lexsort(sort_keys)


def _find_nth_optimum(pool: _StartPool, rank: int) -> int:
    """Return the index of a final start at the distinct optimum of `rank` (0 is the best), which wraps around."""
    _, first_indices = np.unique(-pool.results.objective[pool.is_final_start].round(2), return_index=True)
    return int(np.flatnonzero(pool.is_final_start)[first_indices[rank % len(first_indices)]])


def _flag_same_optimum(problem: EMProblem, results: EMBatchResult, start_index: int) -> BoolArray:
    """Flag the starts whose objective equals that of `start_index`, within tolerance."""
    tolerance = EM_THRESHOLDS.same_optimum_atol + EM_THRESHOLDS.same_optimum_atol_per_row * problem.total_weight
    return np.abs(results.objective - results.objective[start_index]) <= tolerance


def _resume_starts(
    driver: EMDriver, results: EMBatchResult, start_indices: IntArray, stopping: StoppingCriteria
) -> None:
    """Continue the unconverged `start_indices` up to `stopping.max_iter` iterations in total, and update `results`."""
    start_indices = start_indices[~results.converged[start_indices]]
    if not len(start_indices):
        return
    n_remaining = stopping.max_iter - int(results.n_iter[start_indices].max())
    if n_remaining <= 0:
        return
    starts = index_arrays(results.parameters, start_indices)
    resumed = driver.run_starts(starts, replace(stopping, max_iter=n_remaining))
    resumed.n_iter[:] += results.n_iter[start_indices]
    histories = resumed.objective_history
    for index, start in enumerate(start_indices):
        histories[index] = np.concatenate([results.objective_history[start], histories[index]])

    def write_rows(target: Array, rows: Array) -> Array:
        target[start_indices] = rows
        return target

    map_arrays(write_rows, results, resumed)


def _clear_explained_gains(problem: EMProblem, pool: _StartPool) -> None:
    """Set the degenerate gains of real classes to 0, in place, for the few final starts with the highest objective."""
    results = pool.results
    for start in np.argsort(-results.objective)[: EM_THRESHOLDS.n_degeneracy_check_starts].tolist():
        if results.degenerate_gain[start].any() and pool.is_final_start[start]:
            parameters = index_arrays(results.parameters, slice(start, start + 1))
            results.degenerate_gain[start] = compute_unexplained_gain(
                problem, parameters, results.sizes[start], results.degenerate_gain[start]
            )


def _tabulate_starts(problem: EMProblem, ranked_pool: _StartPool) -> StartTable:
    results, methods, is_final_start = ranked_pool
    unconverged_status = np.where(is_final_start, StartStatus.STOPPED, StartStatus.DROPPED)
    return StartTable(
        method=methods,
        objective=results.objective + problem.log_constant,
        log_likelihood=results.log_likelihood + problem.log_constant,
        n_iter=results.n_iter,
        status=np.where(results.converged, StartStatus.CONVERGED, unconverged_status),
        is_degenerate=results.degenerate_gain.sum(axis=1) > 0,
        reached_best=_flag_same_optimum(problem, results, 0) & is_final_start,
    )


def _select_best_start(problem: EMProblem, pool: _StartPool) -> EMResult:
    """Rank the starts of `pool`, and return the best with a table of all starts."""
    _clear_explained_gains(problem, pool)
    if len(pool.methods) > 1:
        pool = index_arrays(pool, _rank_starts(problem, pool.results, pool.is_final_start))
    results = pool.results
    parameters = map_arrays(np.copy, index_arrays(results.parameters, slice(1)))
    log_likelihood = results.log_likelihood
    if problem.hard:
        log_likelihood = replace(problem, hard=False).run_e_step(parameters).log_likelihood
    return EMResult(
        problem=problem,
        parameters=parameters,
        log_likelihood=float(log_likelihood[0]) + problem.log_constant,
        sizes=results.sizes[0],
        degenerate_gain=compute_unexplained_gain(problem, parameters, results.sizes[0], results.degenerate_gain[0]),
        is_spurious=bool(flag_spurious_starts(problem, results)[0]),
        n_iter=int(results.n_iter[0]),
        converged=bool(results.converged[0]),
        objective_history=results.objective_history[0] + problem.log_constant,
        starts=_tabulate_starts(problem, pool),
    )
