"""The fitted base models of a stacked ensemble.

All read the tree feature layout. Their *scores* are log-probabilities of shape (n_rows, n_classes), or in regression
predictions of shape (n_rows, 1).
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from gapmix.stacking.scaler import RobustFeatureScaler
from gapmix.stacking.thresholds import STACKING_THRESHOLDS
from gapmix.trees.boosted_trees import BoostedTrees, convert_to_log_probabilities
from gapmix.trees.ensemble import TreeEnsemble
from gapmix.trees.shapley import compute_tree_shapley_values
from gapmix.utils.records import require_invariant, stored
from gapmix.utils.typing import Array, FloatArray, IntArray


class ProbabilisticClassifier(Protocol):
    """The part of the estimator interface that stacking uses."""

    classes_: Array

    def fit(self, X: FloatArray, y: FloatArray, sample_weight: FloatArray | None = None) -> object: ...

    def predict_proba(self, X: FloatArray) -> FloatArray: ...


def convert_binary_to_log_odds(scores: FloatArray) -> FloatArray:
    """Return each class's log-odds if `scores` has two columns, and otherwise `scores` unchanged."""
    return scores - scores[:, ::-1] if scores.shape[1] == 2 else scores


def _compute_smoothed_log(probabilities: FloatArray, smoothing: float) -> FloatArray:
    """Return the log of `probabilities` after adding `smoothing` to each class and renormalizing."""
    return np.log((probabilities + smoothing) / (1 + smoothing * probabilities.shape[1]))


class StackingBaseModel(ABC):
    """One fitted candidate, averaged over its cross-validation folds."""

    @property
    @abstractmethod
    def n_features(self) -> int:
        """The number of input features."""

    @abstractmethod
    def predict_scores(self, feature_matrix: FloatArray) -> FloatArray:
        """Return the scores of `feature_matrix`, which has shape (n_rows, n_features)."""

    def compute_shapley_values(
        self, feature_matrix: FloatArray, outputs: IntArray, reference_row: FloatArray
    ) -> FloatArray:
        """Attribute score ``outputs[row]``, as log-odds for two classes, to the features and a final baseline column.

        The default changes the features one at a time from `reference_row` to the row's values, in forward and in
        reverse order, and averages the score differences. That is exact if features interact at most in pairs.
        """
        n_features = len(reference_row)
        shapley_values = np.zeros((len(feature_matrix), n_features + 1))
        shapley_values[:, -1] = convert_binary_to_log_odds(self.predict_scores(reference_row[None].copy()))[0, outputs]
        for order in (range(n_features), reversed(range(n_features))):
            current = np.tile(reference_row, (len(feature_matrix), 1))
            previous_scores = shapley_values[:, -1].copy()
            for feature in order:
                changed_rows = np.flatnonzero(feature_matrix[:, feature] != reference_row[feature])
                if not len(changed_rows):
                    continue
                current[:, feature] = feature_matrix[:, feature]
                all_scores = convert_binary_to_log_odds(self.predict_scores(current[changed_rows]))
                scores = all_scores[np.arange(len(changed_rows)), outputs[changed_rows]]
                shapley_values[changed_rows, feature] += (scores - previous_scores[changed_rows]) / 2
                previous_scores[changed_rows] = scores
        return shapley_values


@stored("boosted_member", boosted="boosted_trees", is_class="is_classification")
@dataclass(frozen=True, eq=False)
class BoostedBaseModel(StackingBaseModel):
    """Gradient boosted trees."""

    boosted_trees: BoostedTrees
    is_classification: bool

    @property
    def n_features(self) -> int:
        return self.boosted_trees.n_features

    def convert_raw_scores(self, raw_scores: FloatArray) -> FloatArray:
        """Convert the raw scores of the trees to log-probabilities. Regression scores are returned unchanged."""
        return convert_to_log_probabilities(raw_scores) if self.is_classification else raw_scores

    def predict_scores(self, feature_matrix: FloatArray) -> FloatArray:
        return self.convert_raw_scores(self.boosted_trees.predict_raw_scores(feature_matrix))

    def compute_shapley_values(
        self, feature_matrix: FloatArray, outputs: IntArray, reference_row: FloatArray
    ) -> FloatArray:
        is_binary = self.is_classification and len(self.boosted_trees.trees) == 1
        return self.boosted_trees.compute_shapley_values(feature_matrix, outputs, is_binary)


@stored("forest_member", "trees", least_chance="smoothing")
@dataclass(frozen=True, eq=False)
class ForestBaseModel(StackingBaseModel):
    """A random forest. `smoothing` is added to each class probability, and is 0 in regression."""

    trees: TreeEnsemble
    smoothing: float

    @property
    def n_features(self) -> int:
        return self.trees.n_features

    def predict_scores(self, feature_matrix: FloatArray) -> FloatArray:
        predictions = self.trees.predict(feature_matrix)
        return _compute_smoothed_log(predictions, self.smoothing) if self.smoothing else predictions

    def compute_shapley_values(
        self, feature_matrix: FloatArray, outputs: IntArray, reference_row: FloatArray
    ) -> FloatArray:
        """Return tree Shapley values, rescaled from probability to score by the secant from baseline to prediction."""
        shapley_values = compute_tree_shapley_values(self.trees, feature_matrix, outputs)
        if self.smoothing:
            # Row 0 is the baseline, and row 1 the prediction.
            probabilities = np.array([shapley_values[:, -1], shapley_values.sum(axis=1) + 1e-9])
            scores = np.log(probabilities + self.smoothing)
            if self.trees.leaf_values.shape[1] == 2:
                scores -= np.log(1 - probabilities + self.smoothing)
            shapley_values *= ((scores[1] - scores[0]) / (probabilities[1] - probabilities[0]))[:, None]
            shapley_values[:, -1] = scores[0]
        return shapley_values


@stored("classifier_member", "scaler n_classes", models="classifiers", is_scaled="scale_numeric")
@dataclass(frozen=True, eq=False)
class ClassifierBaseModel(StackingBaseModel):
    """The mean probabilities of one classifier for each fold. Their labels are class indices."""

    classifiers: tuple[ProbabilisticClassifier, ...]
    scaler: RobustFeatureScaler
    scale_numeric: bool
    n_classes: int

    @property
    def n_features(self) -> int:
        return len(self.scaler.n_levels)

    def predict_scores(self, feature_matrix: FloatArray) -> FloatArray:
        table = self.scaler.transform(feature_matrix, self.scale_numeric)
        totals = np.zeros((len(feature_matrix), self.n_classes))
        for classifier in self.classifiers:
            totals[:, classifier.classes_.astype(np.intp)] += classifier.predict_proba(table)
        smoothing = STACKING_THRESHOLDS.classifier_probability_smoothing
        return _compute_smoothed_log(totals / len(self.classifiers), smoothing)


@stored("linear_member", "coefficients scaler")
@dataclass(frozen=True, eq=False)
class LinearBaseModel(StackingBaseModel):
    """A linear regression on `RobustFeatureScaler.build_design`."""

    coefficients: FloatArray
    scaler: RobustFeatureScaler

    def validate_state(self) -> None:
        require_invariant(
            self.coefficients.shape == (self.scaler.n_inputs,), "the linear coefficients have the wrong shape"
        )

    @property
    def n_features(self) -> int:
        return len(self.scaler.n_levels)

    def predict_scores(self, feature_matrix: FloatArray) -> FloatArray:
        return self.scaler.build_design(feature_matrix).multiply_coefficients(self.coefficients)[:, None]
