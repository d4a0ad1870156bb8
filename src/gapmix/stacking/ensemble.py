"""Fit and apply stacking weights. They need not sum to 1, so they also calibrate the base models."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
lazy from scipy.optimize import minimize

from gapmix.parallel.threads import limit_blas_threads
from gapmix.stacking.base_models import StackingBaseModel, convert_binary_to_log_odds
from gapmix.stacking.candidates import StackingCandidate, StackingCandidateResult
from gapmix.stacking.cross_validation import CrossValidationData
from gapmix.stacking.thresholds import STACKING_THRESHOLDS
from gapmix.trees.boosted_trees import convert_to_log_probabilities, convert_to_probabilities
from gapmix.utils.arrays import sum_by_group
from gapmix.utils.errors import suppress_warnings
from gapmix.utils.progress import report_progress
from gapmix.utils.records import require_invariant, stored
from gapmix.utils.typing import FloatArray, IntArray

_INITIAL_FLOOR_FRACTION = 0.01
_MIN_FLOOR_FRACTION = 1e-6


@stored(
    "blend",
    "weights",
    members="base_models",
    floors="probability_floors",
    baseline="baseline_scores",
    typical="reference_row",
)
@dataclass(frozen=True, eq=False)
class StackedEnsemble:
    """The model ``baseline_scores + sum(weight * (base model scores - baseline_scores))``.

    Attributes
    ----------
    base_models : tuple of StackingBaseModel
    weights : ndarray of shape (n_base_models,)
    probability_floors : ndarray of shape (n_classes,)
        The minimum probability of each class, which models label noise. Empty in regression.
    baseline_scores : ndarray of shape (n_outputs,)
        The log class priors, or the mean target.
    reference_row : ndarray of shape (n_features,)
        The features against which Shapley values of base models other than trees are computed.
    """

    base_models: tuple[StackingBaseModel, ...]
    weights: FloatArray
    probability_floors: FloatArray
    baseline_scores: FloatArray
    reference_row: FloatArray

    def validate_state(self) -> None:
        require_invariant(
            self.weights.shape == (len(self.base_models),), "the numbers of base models and stacking weights differ"
        )
        require_invariant(
            all(model.n_features == len(self.reference_row) for model in self.base_models),
            "the base models have different numbers of features",
        )

    def predict_scores(self, feature_matrix: FloatArray) -> FloatArray:
        """Return log-probabilities of shape (n_rows, n_classes), or in regression predictions of shape (n_rows, 1)."""
        scores = np.tile(self.baseline_scores, (len(feature_matrix), 1))
        with suppress_warnings():
            for model, weight in zip(self.base_models, self.weights, strict=True):
                scores += weight * (model.predict_scores(feature_matrix) - self.baseline_scores)
        floors = self.probability_floors
        if len(floors) < 2:
            return scores
        return np.logaddexp(convert_to_log_probabilities(scores) + np.log1p(-floors.sum()), np.log(floors + 1e-300))

    def compute_shapley_values(
        self, feature_matrix: FloatArray, outputs: IntArray, totals: FloatArray, score_offsets: FloatArray
    ) -> FloatArray:
        """Return the weighted sum of the base models' Shapley values, adjusted so that each row sums to `totals`.

        `outputs` selects each row's score. `totals` includes `score_offsets`, a constant for each output, which goes
        into the final baseline column. The remaining difference is distributed in proportion to the absolute values.
        """
        shapley_values = np.zeros((len(feature_matrix), len(self.reference_row) + 1))
        baseline = convert_binary_to_log_odds(self.baseline_scores[None])[0, outputs]
        shapley_values[:, -1] = (1 - self.weights.sum()) * baseline
        with suppress_warnings():
            for model, weight in zip(self.base_models, self.weights, strict=True):
                shapley_values += weight * model.compute_shapley_values(feature_matrix, outputs, self.reference_row)
        if len(self.baseline_scores) > 2:
            log_priors = convert_to_log_probabilities((self.baseline_scores + score_offsets)[None])
            shapley_values[:, -1] = log_priors[0, outputs]
        else:
            shapley_values[:, -1] += convert_binary_to_log_odds(score_offsets[None])[0, outputs]
        magnitudes = np.abs(shapley_values)
        magnitudes[:, -1] = np.where(magnitudes[:, :-1].any(axis=1), 0.0, 1.0)  # used only if all features are 0
        return shapley_values + magnitudes * ((totals - shapley_values.sum(axis=1)) / magnitudes.sum(axis=1))[:, None]


def fit_stacking_weights(
    data: CrossValidationData, holdout_scores: Sequence[FloatArray], prior_weights: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the non-negative weights and probability floors that maximize the penalized holdout likelihood.

    `holdout_scores` and `prior_weights` have one entry for each candidate.
    """
    n_classes, n_candidates = data.n_classes, len(prior_weights)
    if not len(data.holdout_rows) or not n_candidates:
        return prior_weights, np.zeros(n_classes)
    score_deviations = np.array(holdout_scores) - data.baseline_scores
    targets, row_weights = data.targets[data.holdout_rows], data.weights[data.holdout_rows]
    noise_variance = min(map(data.compute_holdout_loss, holdout_scores)) + 1e-12 * targets.var() or 1.0
    class_priors = np.exp(data.baseline_scores) if n_classes else np.empty(0)

    # Both return the loss, the unweighted gradient for each score, and the gradient for the floors.
    def compute_log_loss(scores: FloatArray, floors: FloatArray) -> tuple[float, FloatArray, FloatArray]:
        labels = targets.astype(np.intp)
        score_gradient = convert_to_probabilities(scores)
        probabilities = score_gradient[np.arange(len(labels)), labels]
        likelihoods = (1 - floors.sum()) * probabilities + floors[labels] + 1e-30
        scaled_weights = row_weights / likelihoods
        floor_gradient = scaled_weights @ probabilities - sum_by_group(labels, scaled_weights, n_classes)
        score_gradient[np.arange(len(labels)), labels] -= 1
        score_gradient *= ((1 - floors.sum()) * probabilities / likelihoods)[:, None]
        return float(-np.log(likelihoods) @ row_weights), score_gradient, floor_gradient

    def compute_squared_loss(scores: FloatArray, floors: FloatArray) -> tuple[float, FloatArray, FloatArray]:
        residuals = scores - targets[:, None]
        return float(residuals[:, 0] ** 2 @ row_weights / noise_variance / 2), residuals / noise_variance, np.empty(0)

    compute_loss = compute_log_loss if n_classes else compute_squared_loss
    floor_penalty = STACKING_THRESHOLDS.floor_penalty

    def compute_objective(parameters: FloatArray) -> tuple[float, FloatArray]:
        weights, floor_fractions = np.split(parameters, [n_candidates])
        scores = data.baseline_scores + np.tensordot(weights, score_deviations, 1)
        loss, score_gradient, floor_gradient = compute_loss(scores, floor_fractions * class_priors)
        prior_gradient = STACKING_THRESHOLDS.weight_prior_precision * (weights - prior_weights)
        weight_gradient = np.tensordot(score_deviations, score_gradient * row_weights[:, None], 2) + prior_gradient
        penalty = prior_gradient @ (weights - prior_weights) / 2 + floor_penalty * floor_fractions.sum()
        return loss + float(penalty), np.append(weight_gradient, floor_gradient * class_priors + floor_penalty)

    start = np.append(prior_weights, np.full(n_classes, _INITIAL_FLOOR_FRACTION))
    bounds = [(0, np.inf)] * n_candidates + [(_MIN_FLOOR_FRACTION, STACKING_THRESHOLDS.max_floor_fraction)] * n_classes
    with limit_blas_threads():
        solution = minimize(compute_objective, start, jac=True, method="L-BFGS-B", bounds=bounds).x
    weights, floor_fractions = np.split(solution, [n_candidates])
    return np.where(weights < STACKING_THRESHOLDS.min_weight, 0.0, weights), floor_fractions * class_priors


class StackingResult(NamedTuple):
    """The result of `fit_stacked_ensemble`.

    Attributes
    ----------
    ensemble : StackedEnsemble
    weights : dict of str to float
        The weight of each candidate, including those with weight 0.
    losses : dict of str to float
        The holdout loss of each candidate, and last that of the intercept-only model, "baseline".
    feature_gains : list of ndarray of shape (n_features,)
        One array for each tree candidate.
    holdout_scores : ndarray of shape (n_holdout_rows, n_outputs)
        The weighted sum of the out-of-fold scores, before normalization and probability floors.
    """

    ensemble: StackedEnsemble
    weights: dict[str, float]
    losses: dict[str, float]
    feature_gains: list[FloatArray]
    holdout_scores: FloatArray


def fit_stacked_ensemble(data: CrossValidationData, candidates: Mapping[str, StackingCandidate]) -> StackingResult:
    """Cross-validate `candidates`, and stack those that get a positive weight."""
    results: list[StackingCandidateResult] = []
    for name, candidate in candidates.items():
        report_progress(name, len(results) / len(candidates))
        results.append(candidate.fit(data))
    prior_weights = np.array([candidate.prior_weight + 1e-9 for candidate in candidates.values()])
    candidate_scores = [result.holdout_scores for result in results]
    weights, probability_floors = fit_stacking_weights(data, candidate_scores, prior_weights / prior_weights.sum())
    ensemble = StackedEnsemble(
        base_models=tuple(result.base_model for result, weight in zip(results, weights, strict=True) if weight),
        weights=weights[weights > 0],
        probability_floors=probability_floors,
        baseline_scores=data.baseline_scores,
        reference_row=data.build_reference_row(),
    )
    baseline = np.tile(data.baseline_scores, (len(data.holdout_rows), 1))
    scores_by_name = dict(zip(candidates, candidate_scores, strict=True)) | {"baseline": baseline}
    deviations = (weight * (scores - baseline) for scores, weight in zip(candidate_scores, weights, strict=True))
    return StackingResult(
        ensemble=ensemble,
        weights=dict(zip(candidates, weights.tolist(), strict=True)),
        losses={name: data.compute_holdout_loss(scores) for name, scores in scores_by_name.items()},
        feature_gains=[result.feature_gains for result in results if result.feature_gains is not None],
        holdout_scores=sum(deviations, baseline),
    )
