"""Select the number of classes under misspecification, where BIC alone keeps adding classes.

Candidates are scored by their BIC gain, and by whether their classes persist when the assumption of equal variances
is changed. The candidate with the lowest BIC gets a higher score if it appears to be correctly specified.
"""

import math
from typing import NamedTuple

import numpy as np

from gapmix.data.column_types import NUMBERS
from gapmix.mixture.em.initialization import predict_padded_labels
from gapmix.mixture.selection.comparison import (
    CandidateFits,
    CandidateKey,
    CandidateSearch,
    ModelChoice,
    compute_gain_fractions,
    compute_penalized_bic,
    list_top_candidates,
    rank_by_bic,
)
from gapmix.mixture.selection.thresholds import SELECTION_THRESHOLDS
from gapmix.utils.text import format_count
from gapmix.utils.typing import FloatArray, IntArray

# The same covariance structure with the opposite assumption on whether the classes have equal variances.
_COUNTERPART_COVARIANCE_TYPES = {
    "full": "tied",
    "tied": "full",
    "diag": "tied_diag",
    "tied_diag": "diag",
    "spherical": "tied_diag",
}


class RobustSelection(NamedTuple):
    """The selected candidate, and an explanation for the summary."""

    key: CandidateKey
    reason: str


def compute_adjusted_rand_index(first: IntArray, second: IntArray, weights: FloatArray) -> float:
    """Return the weighted adjusted Rand index of two labelings: 1 if they agree, and about 0 if they are unrelated."""
    n_labels = max(first.max(), second.max()) + 1
    counts = np.bincount(first * n_labels + second, weights, n_labels * n_labels).reshape(n_labels, n_labels)
    joint_pairs, first_pairs, second_pairs, all_pairs = (
        float((sums * (sums - 1)).sum()) for sums in (counts, counts.sum(axis=1), counts.sum(axis=0), counts.sum())
    )
    expected_pairs = first_pairs * second_pairs / all_pairs
    return (joint_pairs - expected_pairs) / ((first_pairs + second_pairs) / 2 - expected_pairs or np.inf)


def describe_lowest_bic(n_components: int) -> str:
    """Return the reason for selecting the candidate with the lowest BIC."""
    return f"BIC is lowest with {format_count(n_components, 'class', 'classes')}."


def _compute_bic_evidence(fits: CandidateFits) -> float:
    """Return a score >= 0 for the evidence that the lowest-BIC model is correctly specified.

    It is positive if the likelihood gain of extra classes is below `max_null_gain` times their BIC penalty.
    """
    n_components, covariance_type = best_key = rank_by_bic(fits)[0]
    best_bic = compute_penalized_bic(fits[best_key])
    larger_fit = fits.get((n_components + 2, covariance_type)) or fits.get((n_components + 1, covariance_type))
    alternative_fit = (
        fits.get((n_components - 1, _COUNTERPART_COVARIANCE_TYPES[covariance_type])) if n_components > 2 else None
    )
    has_close_alternative = (
        alternative_fit is not None
        and compute_penalized_bic(alternative_fit) < best_bic + SELECTION_THRESHOLDS.max_bic_difference
    )
    if larger_fit is None or has_close_alternative:
        return 0.0
    n_extra_parameters = larger_fit.problem.model.n_parameters - fits[best_key].problem.model.n_parameters
    penalty = n_extra_parameters * math.log(larger_fit.problem.total_weight)
    gain_to_penalty_ratio = 1 + (best_bic - compute_penalized_bic(larger_fit)) / penalty
    return 2 * max(SELECTION_THRESHOLDS.max_null_gain - gain_to_penalty_ratio, 0.0)


def _compute_counterpart_agreement(search: CandidateSearch, key: CandidateKey) -> float:
    """Return the adjusted Rand index between the classes of `key` and of its counterpart, which is fitted if needed."""
    n_components, covariance_type = key
    counterpart = (n_components, _COUNTERPART_COVARIANCE_TYPES[covariance_type])
    problem = search.fits[key].problem
    n_numeric = len(problem.model.schema.get_block_type_indices(NUMBERS))
    min_rows = SELECTION_THRESHOLDS.min_rows_per_numeric_column * n_components * n_numeric
    if _COUNTERPART_COVARIANCE_TYPES[covariance_type] == "full" and problem.table.total_weight < min_rows:
        return SELECTION_THRESHOLDS.default_agreement
    if counterpart not in search.fits:
        search.refit_from_neighbors(counterpart)
    labels, counterpart_labels = (
        predict_padded_labels(fit.problem.model, fit.parameters, problem.table)
        for fit in (search.fits[key], search.fits[counterpart])
    )
    return compute_adjusted_rand_index(labels, counterpart_labels, problem.table.weights)


def _select_candidate_by_agreement(search: CandidateSearch, base_scores: dict[CandidateKey, float]) -> CandidateKey:
    """Return the candidate with the highest sum of its base score and its counterpart agreement."""
    scores: dict[CandidateKey, float] = {}
    for key in sorted(base_scores, key=lambda key: -base_scores[key]):
        # The agreement is at most 1 and may need a fit, so it is skipped if it cannot change the result.
        if base_scores[key] + 1 > max(scores.values(), default=0.0):
            scores[key] = base_scores[key] + _compute_counterpart_agreement(search, key)
    return max(scores, key=scores.__getitem__)


def _select_candidate(search: CandidateSearch, has_independent_columns: bool) -> RobustSelection:
    thresholds = SELECTION_THRESHOLDS
    fits = search.fits
    bic_key = rank_by_bic(fits)[0]
    bic_selection = RobustSelection(bic_key, describe_lowest_bic(bic_key[0]))
    if bic_key[0] == 1:
        return bic_selection
    bic_evidence = 0.0 if has_independent_columns else _compute_bic_evidence(fits)
    gain_fractions = {
        key: fraction
        for key, fraction in compute_gain_fractions(fits).items()
        if fraction >= thresholds.min_gain_fraction and key[0] <= bic_key[0]
    }
    if len({covariance_type for _, covariance_type in fits}) == 1:
        if bic_evidence > thresholds.min_bic_evidence:
            return bic_selection
        key = min(key for key, fraction in gain_fractions.items() if fraction >= thresholds.sufficient_gain_fraction)
        justification = f"are the fewest with {thresholds.sufficient_gain_fraction:.0%} of the BIC gain over one class"
    else:
        base_scores = {key: thresholds.gain_fraction_weight * fraction for key, fraction in gain_fractions.items()}
        base_scores[bic_key] += bic_evidence
        key = _select_candidate_by_agreement(search, base_scores)
        justification = (
            f"have {gain_fractions[key]:.0%} of the BIC gain over one class, and are less sensitive to the assumption "
            "of equal variances"
        )
    if key[0] == bic_key[0]:
        return bic_selection
    return RobustSelection(
        key,
        f"BIC is lowest with {bic_key[0]} classes, but it also rewards classes that only correct the shape of others. "
        f"These {key[0]} classes {justification}. To select by BIC alone, pass a range as n_components.",
    )


def select_robust_model(search: CandidateSearch, has_independent_columns: bool) -> tuple[ModelChoice, str]:
    """Select among the screened candidates, which must start at one component, and return the reason too.

    If `are_columns_independent`, classes may only be approximating marginal distributions, so
    `_compute_bic_evidence` is not added to the score of the lowest-BIC candidate.
    """

    def list_keys(fits: CandidateFits) -> list[CandidateKey]:
        key = _select_candidate(search, has_independent_columns).key
        return list_top_candidates(fits) if key == rank_by_bic(fits)[0] else [key]

    search.refine_candidates(list_keys)
    key, reason = _select_candidate(search, has_independent_columns)
    return ModelChoice(search.fits, key), reason
