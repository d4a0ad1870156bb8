"""The training data and folds that all candidates share."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gapmix.stacking.scaler import RobustFeatureScaler
from gapmix.trees.binned_features import BinnedFeatures
from gapmix.trees.training_set import TrainingSet
from gapmix.utils.arrays import expand_weights, sum_by_group
from gapmix.utils.seeds import make_rng
from gapmix.utils.typing import BoolArray, FloatArray, IntArray

# Random streams of the ensemble's seed.
HOLDOUT_STREAM, _BINNING_STREAM, CONFORMAL_STREAM = 1, 2, 3
_SCALER_SAMPLE_ROWS = 50_000


@dataclass(frozen=True)
class CrossValidationData:
    """A training set, the holdout mask of each fold, and lazily computed inputs for the candidates."""

    training_set: TrainingSet
    holdout_masks: list[BoolArray]
    seed: int

    @property
    def n_classes(self) -> int:
        """The number of classes, which is 0 in regression."""
        return self.training_set.n_classes

    @property
    def targets(self) -> FloatArray:
        """Class indices as floats, or regression targets."""
        return self.training_set.targets

    @cached_property
    def feature_matrix(self) -> FloatArray:
        """The raw features, of shape (n_training_rows, n_features)."""
        return self.training_set.build_feature_matrix()

    @property
    def n_features(self) -> int:
        """The number of features."""
        return self.feature_matrix.shape[1]

    @cached_property
    def weights(self) -> FloatArray:
        """Row weights on the scale of counts. Unlabeled rows have weight 0."""
        return self.training_set.compute_count_weights()

    @cached_property
    def n_labeled_rows(self) -> int:
        """The number of rows with nonzero weight."""
        return int(np.count_nonzero(self.weights))

    @cached_property
    def is_unlabeled(self) -> BoolArray:
        """The mask of rows with a positive sample weight and no target. A frequency table has none."""
        if self.training_set.expanded_rows is not None:
            return np.zeros(len(self.targets), dtype=np.bool_)
        return (self.weights == 0) & (expand_weights(self.training_set.sample_weight, len(self.targets)) > 0)

    @cached_property
    def holdout_rows(self) -> IntArray:
        """The holdout row indices of all folds, concatenated. Arrays of holdout scores follow this order."""
        return np.concatenate([np.flatnonzero(mask) for mask in self.holdout_masks])

    @cached_property
    def baseline_scores(self) -> FloatArray:
        """The scores of an intercept-only model: the log class priors, or the mean target."""
        if not self.n_classes:
            return np.array([np.average(self.targets, weights=self.weights)])
        class_totals = sum_by_group(self.targets.astype(np.intp), self.weights, self.n_classes) + 1e-9
        return np.log(class_totals / class_totals.sum())

    @cached_property
    def binned_features(self) -> BinnedFeatures:
        """The input of the boosting candidates."""
        rng = make_rng(self.seed, _BINNING_STREAM)
        return BinnedFeatures.from_feature_matrix(self.feature_matrix, self.training_set.n_levels, self.weights, rng)

    @cached_property
    def scaler(self) -> RobustFeatureScaler:
        """The scaler of the candidates that are not trees, fitted to evenly spaced labeled rows."""
        rows = np.flatnonzero(self.weights)[:: self.n_labeled_rows // _SCALER_SAMPLE_ROWS + 1]
        return RobustFeatureScaler.from_feature_matrix(self.feature_matrix[rows], self.training_set.n_levels)

    def build_reference_row(self) -> FloatArray:
        """Return the median of each numeric feature, followed by the most frequent code of each categorical one."""
        level_codes = self.feature_matrix[self.weights > 0, self.scaler.n_numeric :].astype(np.intp)
        return np.append(self.scaler.centers, [np.bincount(codes).argmax() for codes in level_codes.T])

    def compute_holdout_loss(self, holdout_scores: FloatArray) -> float:
        """Return the weighted mean log-loss, or squared error, of the scores of `holdout_rows`."""
        targets, weights = self.targets[self.holdout_rows], self.weights[self.holdout_rows]
        if self.n_classes:
            losses = -holdout_scores[np.arange(len(targets)), targets.astype(np.intp)]
        else:
            losses = (holdout_scores[:, 0] - targets) ** 2
        return float(losses @ weights / (weights.sum() or 1.0))
