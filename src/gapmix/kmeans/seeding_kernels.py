"""Kernels that partition points around seed rows, to initialize k-means and EM.

`points` has shape (n_axes, n_padded). `assignments` has shape (2, n_padded): each point's squared distance to its
nearest center, and the label of that center.
"""

import math

import numpy as np

from gapmix.jit.decorators import kernel, subkernel
from gapmix.jit.simd import WIDTH, broadcast_scalar, load_vector, store_vector, sum_lanes, where_less
from gapmix.utils.typing import FloatArray, IntArray

_UNASSIGNED_DISTANCE = 1e200


@subkernel
def _add_center(
    points: FloatArray, weights: FloatArray, center: FloatArray, label: float, assignments: FloatArray
) -> float:
    """Return the weighted sum of squared distances with `center` added. Update `assignments` unless `label` < 0."""
    inertia = broadcast_scalar(0.0)
    for row in range(0, points.shape[1], WIDTH):
        distance = broadcast_scalar(0.0)
        for axis in range(len(points)):
            difference = load_vector(points, (axis, row)) - center[axis]
            distance += difference * difference
        previous = load_vector(assignments, (0, row))
        min_distance = where_less(distance, previous, distance, previous)
        inertia += min_distance * load_vector(weights, (row,))
        if label >= 0:
            store_vector(assignments, (0, row), min_distance)
            store_vector(
                assignments, (1, row), where_less(distance, previous, label, load_vector(assignments, (1, row)))
            )
    return sum_lanes(inertia)


@subkernel
def _sample_row(weights: FloatArray, assignments: FloatArray, by_distance: bool, uniform: float) -> int:
    """Sample a row that is not a center, in proportion to its weight and, if `by_distance`, its squared distance."""
    sampled_row, threshold = 0, math.inf
    for _ in range(2):  # the first loop computes the total, and the second stops at the fraction `uniform` of it
        cumulative_mass = 0.0
        for row in range(len(weights)):
            mass = weights[row] * (assignments[0, row] if by_distance else assignments[0, row] > 0)
            cumulative_mass += mass
            if mass > 0:
                sampled_row = row
                if cumulative_mass > threshold:
                    break
        threshold = uniform * cumulative_mass
    return sampled_row


@subkernel
def _update_center(
    points: FloatArray, weights: FloatArray, label: float, assignments: FloatArray, center: FloatArray
) -> None:
    """Write the mean of the points with `label` to `center`, followed by their weight. Overwrites the distances."""
    total_weight = 0.0
    for row in range(len(weights)):
        assignments[0, row] = weights[row] if assignments[1, row] == label else 0.0
        total_weight += assignments[0, row]
    for axis in range(len(points)):
        weighted_sum = 0.0
        for row in range(len(weights)):
            weighted_sum += assignments[0, row] * points[axis, row]
        center[axis] = weighted_sum / total_weight
    center[len(points)] = total_weight


@kernel
def partition_points(
    points: FloatArray, start_weights: FloatArray, uniforms: FloatArray, n_iter: int, labels: IntArray
) -> None:
    """Write one labeling of the points for each start to `labels` (n_starts, n_padded).

    `start_weights` has one row per start, or a single row for all. `uniforms` has shape (n_starts, n_centers,
    n_trials). If `n_iter` > 0, the seeds come from greedy k-means++ and `n_iter` k-means iterations follow. Otherwise
    the seeds are random rows.
    """
    n_axes, n_points = points.shape
    n_centers = uniforms.shape[1]
    # The last row of `centers` holds the candidate under trial, and the last column each center's weight.
    centers, assignments = np.empty((n_centers + 1, n_axes + 1)), np.empty((2, n_points))
    for start in range(len(uniforms)):
        weights = start_weights[start % len(start_weights)]
        for row in range(n_points):
            assignments[0, row], assignments[1, row] = _UNASSIGNED_DISTANCE, 0.0
        for k in range(n_centers):
            min_inertia = math.inf
            n_trials = uniforms.shape[2] if k and n_iter else 1
            for trial in range(n_trials):
                row = _sample_row(weights, assignments, n_iter > 0, uniforms[start, k, trial])
                for axis in range(n_axes):
                    centers[n_centers, axis] = points[axis, row]
                inertia = _add_center(points, weights, centers[n_centers], -1.0, assignments) if n_iter else 0.0
                if inertia < min_inertia:
                    min_inertia = inertia
                    for axis in range(n_axes):
                        centers[k, axis] = points[axis, row]
            _add_center(points, weights, centers[k], float(k), assignments)
        for _ in range(n_iter):
            for k in range(n_centers):
                _update_center(points, weights, float(k), assignments, centers[k])
            for row in range(n_points):
                assignments[0, row] = _UNASSIGNED_DISTANCE
            for k in range(n_centers):
                if centers[k, n_axes] > 0:
                    _add_center(points, weights, centers[k], float(k), assignments)
        for row in range(n_points):
            labels[start, row] = int(assignments[1, row])
