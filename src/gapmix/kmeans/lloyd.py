"""Lloyd's algorithm for k-means, with Hamerly's bounds."""

from typing import NamedTuple

import numpy as np

from gapmix.data.partitioning.dataset import Dataset
from gapmix.kmeans.points import PointSet
from gapmix.parallel.threads import raise_if_cancelled
from gapmix.utils.progress import report_progress
from gapmix.utils.typing import FloatArray, IntArray


class KMeansResult(NamedTuple):
    """The result of `run_lloyd`. `labels` is empty for partitioned data."""

    centers: FloatArray
    labels: IntArray
    inertia: float
    n_iter: int


class ClusterAssignment:
    """The labels of some points, their Hamerly margins, and the running cluster sums.

    For in-memory data it persists between iterations. For partitioned data it is rebuilt in every iteration.
    """

    def __init__(self, points: PointSet) -> None:
        self.points = points
        self.labels = np.full(len(points.table), -1, dtype=np.int32)
        self.margins = np.zeros(len(points.table))
        self.sums: FloatArray | float = 0.0

    def update_labels(self, centers: FloatArray, margin_decrements: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Assign each row to its nearest center, and return the number of changed labels and the cluster sums."""
        n_changed, sum_changes = self.points.reassign_rows(
            centers, margin_decrements, self.labels, self.margins, tracks_sums=True
        )
        self.sums = sums = self.sums + sum_changes
        return n_changed, sums

    def compute_inertia(self, centers: FloatArray, margin_decrements: FloatArray) -> FloatArray:
        """Assign each row to its nearest center, and return the weighted sum of squared distances."""
        self.points.reassign_rows(centers, margin_decrements, self.labels, self.margins, tracks_sums=False)
        return np.array(self.points.compute_inertia(centers, self.labels))


def run_lloyd(data: Dataset[PointSet], centers: FloatArray, max_iter: int, tol: float) -> KMeansResult:
    """Iterate from `centers` until no label changes, or their squared shift is at most `tol` of the mean variance."""
    assignment = data.map(ClusterAssignment)
    margin_decrements = np.zeros(len(centers))
    min_squared_shift = tol * data.sample.mean_variance
    for n_iter in range(1, max_iter + 1):
        raise_if_cancelled()
        report_progress(f"iteration {n_iter}")
        n_changed, sums = assignment.sum(ClusterAssignment.update_labels, centers, margin_decrements)
        new_centers = data.sample.update_centers(sums, centers)
        shifts = np.sqrt(((new_centers - centers) ** 2).sum(axis=1))
        # A margin shrinks by at most the shift of the row's center plus the largest shift of any other center.
        second_shift, max_shift = np.sort(np.append(shifts, 0.0))[-2:]
        margin_decrements = shifts + np.where(shifts == max_shift, second_shift, max_shift)
        centers = new_centers
        if not n_changed or (shifts**2).sum() <= min_squared_shift:
            break
    inertia = float(assignment.sum(ClusterAssignment.compute_inertia, centers, margin_decrements))
    labels = assignment.sample.labels[:0] if data.is_partitioned else assignment.sample.labels
    return KMeansResult(centers=centers, labels=labels, inertia=inertia, n_iter=n_iter)
