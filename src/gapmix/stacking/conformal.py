"""Conformal prediction intervals, from out-of-fold residuals that are normalized by a model of their scale."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gapmix.stacking.candidates import choose_boosting_params
from gapmix.stacking.cross_validation import CONFORMAL_STREAM, CrossValidationData
from gapmix.stacking.thresholds import STACKING_THRESHOLDS
from gapmix.trees.boosted_trees import BoostedTrees
from gapmix.trees.boosting import BoostingTrainer
from gapmix.utils.records import require_invariant, stored
from gapmix.utils.resampling import make_holdout_masks
from gapmix.utils.seeds import make_rng
from gapmix.utils.typing import FloatArray, IntArray

_QUANTILE_GRID = np.linspace(0, 1, 401)
MAX_COVERAGE = 0.995  # a wider interval would reach the first and last grid point, which are sample extremes


@stored("spread", "quantiles", sizes="scale_model", least="min_scale")
@dataclass(frozen=True, eq=False)
class ConformalIntervals:
    """The distribution of a regressor's residuals, as a function of the features.

    Attributes
    ----------
    scale_model : BoostedTrees
        Predicts the square root of the absolute residual. The square of its output is the row's scale.
    min_scale : float
    quantiles : ndarray of shape (401,)
        Evenly spaced quantiles of ``residual / scale``.
    """

    scale_model: BoostedTrees
    min_scale: float
    quantiles: FloatArray

    def validate_state(self) -> None:
        require_invariant(self.quantiles.shape == _QUANTILE_GRID.shape, "the residual quantiles have the wrong shape")

    @classmethod
    def from_residuals(cls, data: CrossValidationData, residuals: FloatArray, groups: IntArray) -> Self:
        """Calibrate on the `residuals` of `data.holdout_rows`. Rows with equal `groups` are in the same fold."""
        rows = data.holdout_rows
        root_errors, weights = np.zeros((2, len(data.targets)))
        root_errors[rows], weights[rows] = np.sqrt(np.abs(residuals)), data.weights[rows]
        strata = np.where(weights > 0, 0, -1)
        holdout_masks = make_holdout_masks(strata, groups, len(weights), make_rng(data.seed, CONFORMAL_STREAM))
        params = choose_boosting_params(data, is_shallow=True)
        trainer = BoostingTrainer(
            features=data.binned_features,
            targets=root_errors,
            weights=weights,
            monotone_constraints=np.zeros(data.n_features, dtype=np.int64),
            params=params._replace(min_samples_leaf=15, max_features=-(-data.n_features // 2)),
        )
        result = trainer.train_boosters(holdout_masks, max_rounds=300, n_iter_no_change=20, seed=data.seed)
        average_scale = float(np.average(root_errors, weights=weights)) ** 2
        min_scale = STACKING_THRESHOLDS.min_relative_error_scale * average_scale + 1e-300
        normalized = residuals / np.maximum(result.holdout_scores[rows, 0].clip(0) ** 2, min_scale)
        order = np.argsort(normalized)
        # A new residual is equally likely to fall in each of the n + 1 intervals between the observed ones.
        probabilities = weights[rows][order].cumsum() / weights.sum() * len(rows) / (len(rows) + 1)
        return cls(result.model, min_scale, np.interp(_QUANTILE_GRID, probabilities, normalized[order]))

    def compute_offsets(self, feature_matrix: FloatArray, coverage: float) -> FloatArray:
        """Return the lower and upper bound of each row's interval relative to its prediction: (n_rows, 2)."""
        scales = np.maximum(self.scale_model.predict_raw_scores(feature_matrix).clip(0) ** 2, self.min_scale)
        return scales * np.interp([(1 - coverage) / 2, (1 + coverage) / 2], _QUANTILE_GRID, self.quantiles)
