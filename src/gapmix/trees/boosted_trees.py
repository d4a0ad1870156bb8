"""The fitted gradient boosting model, and the conversion of its raw scores to probabilities."""

from dataclasses import dataclass

import numpy as np

from gapmix.trees.ensemble import TreeEnsemble
from gapmix.trees.shapley import compute_tree_shapley_values
from gapmix.utils.arrays import log_softmax, softmax
from gapmix.utils.records import require_invariant, stored
from gapmix.utils.typing import FloatArray, IntArray


@stored("boosted", "intercepts trees")
@dataclass(frozen=True, eq=False)
class BoostedTrees:
    """An intercept and a tree ensemble for each output. The raw score is the intercept plus the mean of the trees.

    Binary classification has one output, the log-odds of the second class.
    """

    intercepts: FloatArray
    trees: tuple[TreeEnsemble, ...]

    def validate_state(self) -> None:
        require_invariant(self.intercepts.shape == (len(self.trees),), "the numbers of intercepts and outputs differ")
        shapes = {(trees.n_features, trees.leaf_values.shape[1]) for trees in self.trees}
        require_invariant(shapes == {(self.n_features, 1)}, "the boosted trees have inconsistent shapes")

    @property
    def n_features(self) -> int:
        """The number of input features."""
        return self.trees[0].n_features

    def predict_raw_scores(self, feature_matrix: FloatArray) -> FloatArray:
        """Return the raw scores, of shape (n_rows, n_outputs)."""
        return self.intercepts + np.hstack([trees.predict(feature_matrix) for trees in self.trees])

    def compute_shapley_values(self, feature_matrix: FloatArray, outputs: IntArray, is_binary: bool) -> FloatArray:
        """Return the Shapley values of raw score ``outputs[row]``, with the baseline last: (n_rows, n_features + 1).

        If `is_binary`, output 1 is the log-odds and output 0 is its negative.
        """
        shapley_values = np.empty((len(feature_matrix), feature_matrix.shape[1] + 1))
        for output in np.unique(outputs).tolist():
            row_mask = outputs == output
            index = 0 if is_binary else output
            tree_outputs = np.zeros(row_mask.sum(), dtype=np.intp)
            values = compute_tree_shapley_values(self.trees[index], feature_matrix[row_mask], tree_outputs)
            values[:, -1] += self.intercepts[index]
            shapley_values[row_mask] = -values if is_binary and output == 0 else values
        return shapley_values


def _to_class_major(scores: FloatArray) -> FloatArray:
    """Return logits of shape (n_classes, n_rows), whose reduction over classes vectorizes."""
    return np.vstack([np.zeros(len(scores)), scores.T]) if scores.shape[1] == 1 else scores.T.copy()


def convert_to_log_probabilities(scores: FloatArray) -> FloatArray:
    """Return the log-softmax of `scores`, of shape (n_rows, n_classes). A single column is read as binary log-odds."""
    return log_softmax(_to_class_major(scores), axis=0).T


def convert_to_probabilities(scores: FloatArray) -> FloatArray:
    """Return the exponential of `convert_to_log_probabilities`, as a C-contiguous array."""
    return np.ascontiguousarray(softmax(_to_class_major(scores), axis=0).T)
