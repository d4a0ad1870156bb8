"""Softmax kernels, shared by the E-step, by prediction and by softmax regression."""

import numpy as np

from gapmix.jit.decorators import kernel
from gapmix.jit.simd import WIDTH, broadcast_scalar, exp, load_vector, log, maximum, store_vector, sum_lanes, where_less
from gapmix.utils.typing import FloatArray, IntArray


@kernel
def normalize_scores(
    scores: FloatArray, n_classes: int, weights: FloatArray, hard: bool, log_sums: FloatArray, totals: FloatArray
) -> None:
    """Replace each group of `n_classes` log-scores by its softmax, multiplied by the row's weight.

    Parameters
    ----------
    scores : ndarray of shape (n_groups * n_classes or more, n_rows)
    n_classes : int
    weights : ndarray of shape (n_rows,)
    hard : bool
        If True, assign each row's whole weight to its first highest class, and use the maximum as the log-sum-exp.
    log_sums : ndarray of shape (n_groups, n_rows)
        Output: each row's log-sum-exp.
    totals : ndarray of shape (n_groups,)
        Output: the weighted sum of `log_sums`.
    """
    for group in range(len(log_sums)):
        first_class = group * n_classes
        accumulator = broadcast_scalar(0.0)
        for row in range(0, scores.shape[1], WIDTH):
            weight = load_vector(weights, (row,))
            max_score = load_vector(scores, (first_class, row))
            for k in range(first_class + 1, first_class + n_classes):
                max_score = maximum(load_vector(scores, (k, row)), max_score)
            log_sum = max_score
            if hard:
                unassigned_weight = weight
                for k in range(first_class, first_class + n_classes):
                    assigned_weight = where_less(load_vector(scores, (k, row)), max_score, 0.0, unassigned_weight)
                    store_vector(scores, (k, row), assigned_weight)
                    unassigned_weight -= assigned_weight
            else:
                normalizer = broadcast_scalar(0.0)
                for k in range(first_class, first_class + n_classes):
                    term = exp(load_vector(scores, (k, row)) - max_score)
                    store_vector(scores, (k, row), term)
                    normalizer += term
                scale = weight / normalizer
                for k in range(first_class, first_class + n_classes):
                    store_vector(scores, (k, row), load_vector(scores, (k, row)) * scale)
                log_sum += log(normalizer)
            store_vector(log_sums, (group, row), log_sum)
            accumulator += where_less(0.0, weight, weight * log_sum, 0.0)
        totals[group] = sum_lanes(accumulator)


@kernel
def compute_cross_entropy(scores: FloatArray, labels: IntArray, weights: FloatArray) -> float:
    """Return the weighted cross-entropy of `scores` (n_classes, n_padded_rows), and overwrite them by its gradient."""
    log_sum_row, weight_row, label_score_row = 0, 1, 2
    scratch = np.zeros((3, scores.shape[1]))
    for row in range(len(labels)):
        scratch[weight_row, row] = weights[row]
        scratch[label_score_row, row] = scores[labels[row], row]
    normalize_scores(scores, len(scores), scratch[weight_row], False, scratch[:1], np.empty(1))
    loss = 0.0
    for row in range(len(labels)):
        scores[labels[row], row] -= weights[row]
        loss += weights[row] * (scratch[log_sum_row, row] - scratch[label_score_row, row])
    return loss


@kernel
def _write_argmax(scores: FloatArray, labels: IntArray) -> None:
    lane_labels = np.empty(WIDTH)
    for row in range(0, scores.shape[1], WIDTH):
        max_score = load_vector(scores, (0, row))
        label = broadcast_scalar(0.0)
        for k in range(1, len(scores)):
            score = load_vector(scores, (k, row))
            label = where_less(max_score, score, k, label)
            max_score = maximum(score, max_score)
        store_vector(lane_labels, (0,), label)
        for lane in range(WIDTH):
            labels[row + lane] = int(lane_labels[lane])


def argmax_classes(scores: FloatArray) -> IntArray:
    """Return the index of the first maximum in each column of `scores` (n_classes, n_padded_rows)."""
    labels = np.empty(scores.shape[1], dtype=np.int64)
    _write_argmax(scores, labels)
    return labels


def apply_softmax_in_place(scores: FloatArray) -> FloatArray:
    """Overwrite `scores` (n_classes, n_padded_rows) by probabilities, and return each row's log-sum-exp."""
    log_sums = np.empty((1, scores.shape[1]))
    normalize_scores(scores, len(scores), np.ones(scores.shape[1]), False, log_sums, np.empty(1))
    return log_sums.ravel()
