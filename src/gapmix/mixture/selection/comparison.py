"""Fit a candidate model for each number of components and covariance type, and compare the candidates by BIC."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np

from gapmix.mixture.em.problem import EMProblem
from gapmix.mixture.em.results import EMResult
from gapmix.mixture.em.search import SearchBudget, search_from_results, search_optimum
from gapmix.mixture.selection.thresholds import SELECTION_THRESHOLDS
from gapmix.utils.progress import report_progress
from gapmix.utils.records import stored
from gapmix.utils.typing import Array, BoolArray, FloatArray, IntArray

type CandidateKey = tuple[int, str]  # (n_components, covariance_type)
type CandidateFits = dict[CandidateKey, EMResult]

_SPURIOUS_PENALTY = 1e12  # ranks a spurious optimum after every other
_BIC_DECIMALS = 3  # BICs that agree to this precision belong to the same model


@stored("candidates", "n_components covariance_type log_likelihood n_parameters bic chosen", collapsed="is_degenerate")
class CandidateTable(NamedTuple):
    """The log-likelihood and the BIC of each candidate model, with one entry per candidate in each field."""

    n_components: IntArray
    covariance_type: Array
    log_likelihood: FloatArray
    n_parameters: IntArray
    bic: FloatArray
    is_degenerate: BoolArray  # whether a component is degenerate
    chosen: BoolArray

    def to_columns(self) -> dict[str, Array]:
        """Return the fields, keyed by the public column names of `candidates_`."""
        names = ("n_components", "covariance_type", "log_likelihood", "n_parameters", "bic", "collapsed", "chosen")
        return dict(zip(names, self, strict=True))

    def shift_scores_to_result(self, result: EMResult) -> Self:
        """Shift all rows equally, so that the chosen row has the values of the final fit `result`."""
        (index,) = np.flatnonzero(self.chosen)
        return self._replace(
            log_likelihood=self.log_likelihood + (result.log_likelihood - self.log_likelihood[index]),
            n_parameters=self.n_parameters + (result.problem.model.n_parameters - self.n_parameters[index]),
            bic=self.bic + (_compute_result_bic(result) - self.bic[index]),
        )


class ModelChoice(NamedTuple):
    """The candidates that were compared, and the key of the chosen one."""

    fits: CandidateFits
    best_key: CandidateKey

    @property
    def result(self) -> EMResult:
        """The fit of the chosen candidate."""
        return self.fits[self.best_key]

    @property
    def covariance_type(self) -> str:
        """The covariance type of the chosen candidate."""
        return self.best_key[1]

    @property
    def candidates(self) -> CandidateTable:
        """A table of all candidates, ordered by the number of components."""
        keys = sorted(self.fits, key=lambda key: key[0])
        fits = [self.fits[key] for key in keys]
        return CandidateTable(
            n_components=np.array([n_components for n_components, _ in keys]),
            covariance_type=np.array([covariance_type for _, covariance_type in keys]),
            log_likelihood=np.array([fit.log_likelihood for fit in fits]),
            n_parameters=np.array([fit.problem.model.n_parameters for fit in fits]),
            bic=np.array([_compute_result_bic(fit) for fit in fits]),
            is_degenerate=np.array([fit.degenerate_gain.any() for fit in fits]),
            chosen=np.array([key == self.best_key for key in keys]),
        )


def compute_bic(log_likelihood: float, n_parameters: int, n_rows: float) -> float:
    """Return the Bayesian information criterion. Lower is better."""
    return -2 * log_likelihood + n_parameters * math.log(n_rows)


def _compute_result_bic(result: EMResult) -> float:
    return compute_bic(result.log_likelihood, result.problem.model.n_parameters, result.problem.total_weight)


def compute_penalized_bic(result: EMResult) -> float:
    """Return the BIC of `result` without the log-likelihood gained by degenerate components. Lower is better."""
    penalty = _SPURIOUS_PENALTY if result.is_spurious else 0.0
    return _compute_result_bic(result) + 2 * float(result.degenerate_gain.sum()) + penalty


class CandidateSearch:
    """Fits every candidate with a light search, and repeats the full search only for those that may be selected.

    Parameters
    ----------
    make_problem : callable
        Returns the `EMProblem` for a number of components and a covariance type.
    budget : SearchBudget
        The budget of the full search.
    seed : int
    light_budget : SearchBudget, default=None
        The budget of the light search. By default it is derived from `budget`.
    """

    def __init__(
        self,
        make_problem: Callable[[int, str], EMProblem],
        budget: SearchBudget,
        seed: int,
        light_budget: SearchBudget | None = None,
    ) -> None:
        self.make_problem = make_problem
        self.budget = budget
        self.light_budget = light_budget or SearchBudget(
            n_starts=None,
            stopping=budget.stopping.relax_tolerance(SELECTION_THRESHOLDS.light_tol),
            cost_per_iter=SELECTION_THRESHOLDS.light_cost_per_iter,
            min_starts=6,
            max_rounds=0,
        )
        self.seed = seed
        self.fits: CandidateFits = {}
        self._refined_keys: set[CandidateKey] = set()

    def screen_candidates(
        self, component_counts: Sequence[int], covariance_types: Sequence[str], open_ended: bool
    ) -> Self:
        """Fit each candidate. If `open_ended`, prune a covariance type once more components stop lowering its BIC."""
        uses_full_search = self.budget.n_starts is not None or len(component_counts) * len(covariance_types) == 1
        if uses_full_search:
            self.light_budget = self.budget
        for index, n_components in enumerate(component_counts):
            fraction_done = index / (len(component_counts) + 1) if len(component_counts) > 1 else None
            report_progress(f"trying {n_components} components", fraction_done)
            warm_start = self._find_best_fit(n_components - 1)
            remaining_types = [
                covariance_type
                for covariance_type in covariance_types
                if not (open_ended and _should_prune_covariance_type(self.fits, covariance_type))
            ]
            for covariance_type in remaining_types:
                problem = self.make_problem(n_components, covariance_type)
                fit = search_optimum(problem, self.light_budget, self.seed, warm_start)
                self.fits[n_components, covariance_type] = fit
        if uses_full_search:
            self._refined_keys.update(self.fits)
        else:
            max_components = rank_by_bic(self.fits)[0][0] + 1 if open_ended else max(component_counts)
            self._refit_candidates_descending(max_components, skip_poor_fits=open_ended)
        return self

    def _refit_candidates_descending(self, max_components: int, skip_poor_fits: bool) -> None:
        """Refit the candidates up to `max_components` with `refit_from_neighbors`, largest first.

        The light search can miss an optimum that it found for a neighboring candidate.
        """
        keys = [key for key in self.fits if 1 < key[0] <= max_components]
        min_gain_fraction = SELECTION_THRESHOLDS.min_refit_gain_fraction
        for key in sorted(keys, key=lambda key: -key[0]):
            if not skip_poor_fits or compute_gain_fractions(self.fits).get(key, 1.0) > min_gain_fraction:
                self.refit_from_neighbors(key)

    def _find_best_fit(self, n_components: int) -> EMResult | None:
        return next((self.fits[key] for key in rank_by_bic(self.fits) if key[0] == n_components), None)

    def refit_from_neighbors(self, key: CandidateKey) -> None:
        """Fit or improve candidate `key`, starting from the other covariance types and the best next larger model."""
        n_components, covariance_type = key
        neighbors = [fit for other, fit in self.fits.items() if other[0] == n_components and other != key]
        if (larger_fit := self._find_best_fit(n_components + 1)) is not None:
            neighbors.append(larger_fit)
        if neighbors:
            problem = self.make_problem(n_components, covariance_type)
            self._update_best_fit(key, search_from_results(problem, neighbors, self.light_budget))

    def _update_best_fit(self, key: CandidateKey, fit: EMResult) -> None:
        if key not in self._refined_keys:
            self.fits[key] = min(self.fits.get(key, fit), fit, key=compute_penalized_bic)

    def refine_candidates(self, list_keys: Callable[[CandidateFits], Iterable[CandidateKey]]) -> None:
        """Run the full search on each candidate from `list_keys`, and repeat until it returns no unrefined one."""
        fits = self.fits
        while key := next((key for key in list_keys(fits) if key not in self._refined_keys), None):
            n_components, covariance_type = key
            report_progress(f"refining {n_components} components", 0.9)
            fits[key] = search_optimum(fits[key].problem, self.budget, self.seed, warm_start=fits[key])
            self._refined_keys.add(key)
            # The refined optimum is also a good start for one component more or fewer.
            for neighbor in [(n_components - 1, covariance_type), (n_components + 1, covariance_type)]:
                if neighbor in fits and neighbor not in self._refined_keys:
                    fit = search_optimum(fits[neighbor].problem, self.light_budget, self.seed + 1, warm_start=fits[key])
                    self._update_best_fit(neighbor, fit)

    def select_by_bic(self, refine_all_counts: bool = False) -> ModelChoice:
        """Select the lowest BIC. With `refine_all_counts`, every candidate of its covariance type is refined."""

        def list_keys(fits: CandidateFits) -> list[CandidateKey]:
            top_candidates = list_top_candidates(fits)
            if not refine_all_counts:
                return top_candidates
            return top_candidates + [key for key in fits if key[1] == top_candidates[0][1]]

        self.refine_candidates(list_keys)
        return select_lowest_bic(self.fits)


def list_top_candidates(fits: CandidateFits) -> list[CandidateKey]:
    """Return up to `max_top_candidates` distinct keys within `max_bic_difference` of the lowest BIC, best first."""
    top_keys = rank_by_bic(fits)[: SELECTION_THRESHOLDS.max_top_candidates]
    max_bic = compute_penalized_bic(fits[top_keys[0]]) + SELECTION_THRESHOLDS.max_bic_difference
    # With one component or one column, two covariance types can be the same model.
    key_by_bic: dict[float, CandidateKey] = {}
    for key in top_keys:
        if (bic := compute_penalized_bic(fits[key])) < max_bic:
            key_by_bic.setdefault(round(bic, _BIC_DECIMALS), key)
    return list(key_by_bic.values())


def compute_gain_fractions(fits: CandidateFits) -> dict[CandidateKey, float]:
    """Return each candidate's BIC gain over one class, as a fraction of the best gain. Empty if one class is best."""
    bics = {key: compute_penalized_bic(fit) for key, fit in fits.items()}
    one_class_bic = min(bic for (n_components, _), bic in bics.items() if n_components == 1)
    best_gain = one_class_bic - min(bics.values())
    return {key: (one_class_bic - bic) / best_gain for key, bic in bics.items()} if best_gain else {}


def _should_prune_covariance_type(fits: CandidateFits, covariance_type: str) -> bool:
    """Return True if adding components no longer lowers BIC, or lowers it too slowly to reach the best fit."""
    max_steps = SELECTION_THRESHOLDS.max_steps_without_improvement
    bics = [compute_penalized_bic(fit) for (_, fit_type), fit in fits.items() if fit_type == covariance_type]
    if len(bics) <= max_steps:
        return False
    steps_since_best = len(bics) - 1 - int(np.argmin(bics))
    recent_improvement = bics[-1 - max_steps] - min(bics)
    bic_deficit = min(bics) - min(map(compute_penalized_bic, fits.values()))
    return steps_since_best >= max_steps or bic_deficit > SELECTION_THRESHOLDS.max_deficit_ratio * recent_improvement


def rank_by_bic(fits: CandidateFits) -> list[CandidateKey]:
    """Return the keys by ascending BIC. Equivalent models, such as one full or tied component, retain their order."""
    return sorted(fits, key=lambda key: round(compute_penalized_bic(fits[key]), _BIC_DECIMALS))


def select_lowest_bic(fits: CandidateFits) -> ModelChoice:
    """Return a `ModelChoice` whose `best_key` has the lowest penalized BIC in `fits`."""
    return ModelChoice(fits, rank_by_bic(fits)[0])
