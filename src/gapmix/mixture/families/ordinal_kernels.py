"""Kernels for the cumulative logit model ``P(level <= l | k) = expit(threshold[l] - location[k])``.

`theta` is one column's parameter vector: its thresholds, followed by its locations. `counts` has shape (n_starts,
n_components, n_levels), with the levels of all columns concatenated, and `level_bounds` holds the index of each
column's first level, followed by the total number of levels.
"""

import math

import numpy as np

from gapmix.jit.decorators import kernel, subkernel
from gapmix.utils.typing import FloatArray, IntArray

_MAX_NEWTON_STEPS = 60
_MAX_STEP_LENGTH = 4.0
_MIN_GAIN = 1e-11
_MAX_ABS_PARAMETER = 60.0


@subkernel
def _compute_derivatives(
    counts: FloatArray,
    first_level: int,
    n_thresholds: int,
    theta: FloatArray,
    gradient: FloatArray,
    information: FloatArray,
) -> float:
    """Return the log-likelihood, and write its `gradient` and the lower triangle of its negative Hessian."""
    gradient[:] = 0.0
    information[:] = 0.0
    log_likelihood = 0.0
    for i in range(1, n_thresholds):
        if not theta[i] > theta[i - 1]:
            return -math.inf
        weight = 0.0
        for k in range(len(counts)):
            weight += counts[k, first_level + i]
        odds = 1.0 / math.expm1(theta[i] - theta[i - 1])
        log_likelihood -= weight * math.log1p(odds)
        gradient[i] += weight * odds
        gradient[i - 1] -= weight * odds
        information_term = weight * odds * (1.0 + odds)
        information[i, i] += information_term
        information[i - 1, i - 1] += information_term
        information[i, i - 1] -= information_term
    for k in range(len(counts)):
        for i in range(n_thresholds):
            logit = theta[i] - theta[n_thresholds + k]
            min_odds = math.exp(-abs(logit))
            cumulative_probability = 1.0 / (1.0 + min_odds) if logit > 0 else min_odds / (1.0 + min_odds)
            count_below, count_above = counts[k, first_level + i], counts[k, first_level + i + 1]
            log_likelihood -= (count_below + count_above) * math.log1p(min_odds) + (
                count_above * logit if logit > 0 else -count_below * logit
            )
            gradient_term = count_below - (count_below + count_above) * cumulative_probability
            information_term = (count_below + count_above) * min_odds / (1.0 + min_odds) ** 2
            gradient[i] += gradient_term
            gradient[n_thresholds + k] -= gradient_term
            information[i, i] += information_term
            information[n_thresholds + k, n_thresholds + k] += information_term
            information[n_thresholds + k, i] -= information_term
    return log_likelihood


@subkernel
def _solve_cholesky(matrix: FloatArray, right_side: FloatArray, solution: FloatArray) -> None:
    """Solve ``matrix @ solution = right_side``, overwriting `matrix` with its Cholesky factor.

    A small ridge removes the singularity from a common shift of all parameters, which changes no probability.
    """
    n_parameters = len(right_side)
    for i in range(n_parameters):
        ridge = 1e-9 * matrix[i, i] + 1e-12
        for j in range(i + 1):
            residual = matrix[i, j]
            for k in range(j):
                residual -= matrix[i, k] * matrix[j, k]
            matrix[i, j] = residual / matrix[j, j] if j < i else math.sqrt(max(residual, 0.0) + ridge)
        residual = right_side[i]
        for k in range(i):
            residual -= matrix[i, k] * solution[k]
        solution[i] = residual / matrix[i, i]
    for i in range(n_parameters - 1, -1, -1):
        for k in range(i + 1, n_parameters):
            solution[i] -= matrix[k, i] * solution[k]
        solution[i] /= matrix[i, i]


@subkernel
def _maximize_likelihood(
    counts: FloatArray,
    first_level: int,
    n_thresholds: int,
    theta: FloatArray,
    scratch: FloatArray,
    information: FloatArray,
) -> None:
    """Maximize the log-likelihood over `theta`, in place, by Newton's method with step halving."""
    gradient, step, candidate = scratch[0, : len(theta)], scratch[1, : len(theta)], scratch[2, : len(theta)]
    best_value = _compute_derivatives(counts, first_level, n_thresholds, theta, gradient, information)
    for _ in range(_MAX_NEWTON_STEPS):
        _solve_cholesky(information, gradient, step)
        predicted_gain = max_abs_step = 0.0
        for i in range(len(theta)):
            predicted_gain += step[i] * gradient[i]
            max_abs_step = max(max_abs_step, abs(step[i]))
        if not predicted_gain > _MIN_GAIN:
            return
        step_size = min(1.0, _MAX_STEP_LENGTH / max_abs_step)
        while True:
            for i in range(len(theta)):
                candidate[i] = min(max(theta[i] + step_size * step[i], -_MAX_ABS_PARAMETER), _MAX_ABS_PARAMETER)
            value = _compute_derivatives(counts, first_level, n_thresholds, candidate, gradient, information)
            if value >= best_value:
                break
            step_size /= 2
            if step_size * predicted_gain < _MIN_GAIN:
                return
        best_value = value
        for i in range(len(theta)):
            theta[i] = candidate[i]


@kernel
def write_maximizer_or_gradient(
    counts: FloatArray, level_bounds: IntArray, thresholds: FloatArray, locations: FloatArray, maximize: bool
) -> None:
    """Overwrite `thresholds` and `locations` with the maximizer if `maximize`, and otherwise with the gradient.

    The maximizer is normalized so that each column's locations sum to 0.
    """
    n_components = counts.shape[1]
    max_parameters = n_components
    for column in range(len(level_bounds) - 1):
        max_parameters = max(max_parameters, level_bounds[column + 1] - level_bounds[column] + n_components)
    scratch = np.empty((4, max_parameters))
    information = np.empty((max_parameters, max_parameters))
    for start in range(len(counts)):
        for column in range(len(level_bounds) - 1):
            first_level, n_thresholds = level_bounds[column], level_bounds[column + 1] - level_bounds[column] - 1
            theta = scratch[3, : n_thresholds + n_components]
            for i in range(n_thresholds):
                theta[i] = thresholds[start, 0, first_level - column + i]
            for k in range(n_components):
                theta[n_thresholds + k] = locations[start, k, column]
            mean_location = 0.0
            if maximize:
                _maximize_likelihood(counts[start], first_level, n_thresholds, theta, scratch, information)
                for k in range(n_components):
                    mean_location += theta[n_thresholds + k] / n_components
            else:
                _compute_derivatives(counts[start], first_level, n_thresholds, theta, scratch[0], information)
                theta = scratch[0, : n_thresholds + n_components]
            for i in range(n_thresholds):
                thresholds[start, 0, first_level - column + i] = theta[i] - mean_location
            for k in range(n_components):
                locations[start, k, column] = theta[n_thresholds + k] - mean_location
