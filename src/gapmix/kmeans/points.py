"""A table as points in Euclidean space: distances to centers, cluster means and seeding."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from gapmix.data.column_types import LEVELS
from gapmix.data.encoding.encoded_table import pad_weights
from gapmix.data.encoding.raw_table import RawNumericTable, encode_raw_numeric_table
from gapmix.data.partitioning.partition import Partition
from gapmix.data.schema.schema import Schema
from gapmix.distributions.formulas import compute_posterior_mode, divide_with_fallback
from gapmix.jit.alignment import pad_to_vector_width
from gapmix.kmeans import lloyd_kernels as kernels
from gapmix.kmeans.seeding_kernels import partition_points
from gapmix.parallel.threads import make_slices, map_in_threads, sum_in_threads
from gapmix.utils.arrays import expand_weights
from gapmix.utils.resampling import sample_weighted_rows
from gapmix.utils.typing import Array, FloatArray, IntArray

# Performance constants.
_MAX_ELEMENTS_PER_TASK = 1 << 18
_MAX_OPERATIONS_PER_TASK = 1 << 25
_MIN_THREADED_OPERATIONS = 1 << 21
_MIN_CHUNK_ROWS = 256

# Seeding uses a subsample of the rows, and only the most frequent levels.
_MAX_SEEDING_ROWS = 10_000
_MIN_SEEDING_ROWS_PER_CENTER = 50
_MAX_SEEDING_LEVELS = 200

# The expanded square suffers cancellation if the squared distance of two centers is below this fraction of their norm.
_MIN_RELATIVE_CENTER_DISTANCE = 1e-7
# A running sum retains rounding error after its rows are subtracted. Smaller fractions of the total count as 0.
_RELATIVE_SUM_TOLERANCE = 1e-11


@dataclass(frozen=True)
class PointSet:
    """The rows of a table as weighted points. `lloyd_kernels` describes the layout of centers and sums."""

    schema: Schema
    table: RawNumericTable
    weights: FloatArray

    @classmethod
    def from_partition(cls, partition: Partition, schema: Schema) -> Self:
        """Encode the rows of `partition`."""
        return cls(schema, encode_raw_numeric_table(partition.adapter, schema, partition.weights), partition.weights)

    @cached_property
    def origin(self) -> FloatArray:
        """The mean of each numeric column."""
        return self.schema.scaling.center

    @property
    def n_numeric(self) -> int:
        """The number of numeric columns."""
        return len(self.origin)

    @cached_property
    def _level_counts(self) -> IntArray:
        return np.array([len(column.levels) for column in self.schema.get_block_columns(LEVELS)], dtype=np.intp)

    @property
    def _n_columns(self) -> int:
        return self.n_numeric + len(self._level_counts)

    @cached_property
    def _mean_center(self) -> FloatArray:
        """The mean of all rows, in the layout of a center."""
        frequencies = (column.coding.frequencies for column in self.schema.get_block_columns(LEVELS))
        return np.concatenate([np.zeros(self.n_numeric), *frequencies, [0.0]])

    @property
    def mean_variance(self) -> float:
        """The mean variance of the numeric columns and the one-hot level indicators."""
        scaling = self.schema.scaling
        numeric_variance = (scaling.scale**2 * scaling.has_variation).sum()
        level_variance = (self._mean_center * (1 - self._mean_center)).sum()
        return float(numeric_variance + level_variance) / (len(self._mean_center) - 1)

    def _split_rows(self, n_centers: int) -> list[slice]:
        """Split the rows into chunks that do not depend on the thread count."""
        n_rows, n_columns = len(self.table), self._n_columns
        max_rows = min(_MAX_ELEMENTS_PER_TASK // n_columns, _MAX_OPERATIONS_PER_TASK // (n_columns * n_centers))
        n_chunks = math.ceil(n_rows / max(_MIN_CHUNK_ROWS, max_rows))
        if n_rows * (n_columns + 8) * (n_centers + 4) > _MIN_THREADED_OPERATIONS:
            n_chunks += n_chunks % 2  # an even count balances two threads
        return make_slices(n_rows, math.ceil(n_rows / n_chunks))

    def _take_row_arguments(self, rows: slice | IntArray) -> tuple[FloatArray, Array, FloatArray]:
        """Return the kernel arguments `numbers`, `levels` and `origin` for `rows`."""
        table = self.table.take_rows(rows)
        return table.numbers, table.levels, self.origin

    def _compute_level_distances(self, centers: FloatArray) -> FloatArray:
        distances = np.zeros((self.table.n_levels + 1, pad_to_vector_width(len(centers))))
        level_counts = self._level_counts
        if len(level_counts):
            proportions = centers[:, self.n_numeric : -1].T
            column_norms = np.add.reduceat(proportions**2, level_counts.cumsum() - level_counts)
            distances[:-1, : len(centers)] = 1 - 2 * proportions + column_norms.repeat(level_counts, axis=0)
        return distances

    def _build_center_arguments(self, centers: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray, bool]:
        """Return the kernel arguments `centers`, `center_norms`, `level_distances` and `exact`."""
        numeric_centers = centers[:, : self.n_numeric]
        norms = np.vecdot(numeric_centers, numeric_centers)
        sorted_centers = centers[centers[:, 0].argsort()]
        differences = sorted_centers[1:] - sorted_centers[:-1]
        min_distance = np.vecdot(differences, differences).min(initial=np.inf)
        exact = self.table.has_missing or bool(min_distance < _MIN_RELATIVE_CENTER_DISTANCE * norms.max())
        return centers, norms, self._compute_level_distances(centers), exact

    def _allocate_sums(self, n_centers: int) -> FloatArray:
        return np.zeros((2, n_centers, len(self._mean_center)))

    def _sum_by_label(
        self, rows: slice | IntArray, weights: FloatArray, labels: IntArray, n_centers: int
    ) -> FloatArray:
        sums = self._allocate_sums(n_centers)
        kernels.sum_by_label(*self._take_row_arguments(rows), weights, labels.astype(np.int32), sums)
        return sums

    def _compute_means(self, sums: FloatArray, fallback_centers: FloatArray) -> FloatArray:
        """Convert `sums` to centers. A column that a cluster never observes gets its value in `fallback_centers`."""
        n_numeric = self.n_numeric
        cluster_weights = sums[1, :, -1:]
        tolerance = _RELATIVE_SUM_TOLERANCE * cluster_weights.sum()
        centers = fallback_centers.copy()
        observed_weights = cluster_weights - sums[1, :, :n_numeric]
        observed_weights = np.where(observed_weights > tolerance, observed_weights, 0.0)
        centers[:, :n_numeric] = divide_with_fallback(
            sums[0, :, :n_numeric], observed_weights, fallback_centers[:, :n_numeric]
        )
        if len(self._level_counts):
            counts = sums[0, :, n_numeric:-1]
            centers[:, n_numeric:-1] = compute_posterior_mode(
                np.where(counts > tolerance, counts, 0.0), 0.0, self._level_counts, fallback_centers[:, n_numeric:-1]
            )
        return centers

    def compute_centers(
        self, rows: slice | IntArray, weights: FloatArray, labels: IntArray, n_centers: int
    ) -> FloatArray:
        """Return the mean of `rows` for each label. A column that a cluster never observes gets the table's mean."""
        sums = self._sum_by_label(rows, weights, labels, n_centers)
        return self._compute_means(sums, np.tile(self._mean_center, (n_centers, 1)))

    def seed_centers(self, n_centers: int, use_kmeans_plus_plus: bool, rng: np.random.Generator) -> FloatArray:
        """Return initial centers from greedy k-means++ or from random rows, using a subsample of a large table."""
        n_rows = len(self.table)
        n_rows_within_budget = min(_MAX_SEEDING_ROWS, n_rows // 8 + 1000, 2 * _MAX_ELEMENTS_PER_TASK // self._n_columns)
        sample_size = max(n_rows_within_budget, _MIN_SEEDING_ROWS_PER_CENTER * n_centers)
        rows, weights = sample_weighted_rows(expand_weights(self.weights, n_rows), sample_size, rng)
        points = self._embed_rows(np.resize(rows, pad_to_vector_width(len(rows))))
        labels = np.empty((1, points.shape[1]), np.int64)
        n_trials = 2 + int(math.log(n_centers))
        uniforms = rng.random((1, n_centers, n_trials))
        partition_points(points, pad_weights(weights)[None], uniforms, 1 if use_kmeans_plus_plus else 0, labels)
        return self.compute_centers(rows, weights, labels[0, : len(rows)], n_centers)

    def _embed_rows(self, rows: IntArray) -> FloatArray:
        """Return `rows` as centered points (n_axes, n_rows) within [-1, 1]. Missing values are at the mean."""
        table = self.table.take_rows(rows)
        points = np.subtract(table.numbers.T, self.origin[:, None], order="C")
        if table.has_missing:
            np.nan_to_num(points, copy=False)
        if len(self._level_counts):
            frequent_levels = np.argsort(-self._mean_center[self.n_numeric : -1], kind="stable")[:_MAX_SEEDING_LEVELS]
            codes = table.levels.T[self._level_counts.cumsum().searchsorted(frequent_levels, "right")]
            proportions = self._mean_center[self.n_numeric + frequent_levels, None]
            is_observed = codes < table.n_levels
            points = np.vstack([points, np.where(is_observed, (codes == frequent_levels[:, None]) - proportions, 0.0)])
        points /= max(points.max(), -points.min()) or 1.0
        return points

    def reassign_rows(
        self,
        centers: FloatArray,
        margin_decrements: FloatArray,
        labels: Array,
        margins: FloatArray,
        tracks_sums: bool,
    ) -> tuple[FloatArray, FloatArray]:
        """Update `labels` and `margins` in place. An empty `margins` recomputes the distances of all rows.

        Return the number of changed labels and, if `tracks_sums`, the change in the cluster sums.
        """
        center_arguments = self._build_center_arguments(centers)

        def reassign_chunk(rows: slice) -> tuple[FloatArray, FloatArray]:
            sum_changes = self._allocate_sums(len(centers)) if tracks_sums else np.empty((0, 0, 0))
            chunk_margins = margins[rows] if len(margins) else np.zeros(rows.stop - rows.start)
            numbers, levels, origin = self._take_row_arguments(rows)
            n_changed = kernels.reassign_rows(
                numbers,
                levels,
                origin,
                *center_arguments,
                self.weights[rows],
                margin_decrements,
                labels[rows],
                chunk_margins,
                sum_changes,
            )
            return np.array(n_changed), sum_changes

        return sum_in_threads(reassign_chunk, self._split_rows(len(centers)))

    def find_nearest_centers(self, centers: FloatArray) -> IntArray:
        """Return the index of each row's nearest center."""
        labels = np.full(len(self.table), -1, dtype=np.int32)
        self.reassign_rows(centers, np.zeros(len(centers)), labels, np.empty(0), tracks_sums=False)
        return labels

    def compute_assigned_distances(self, centers: FloatArray, labels: IntArray) -> FloatArray:
        """Return each row's squared distance to the center that `labels` assigns to it."""
        level_distances = self._compute_level_distances(centers)
        distances = np.empty(len(labels))

        def process_chunk(rows: slice) -> None:
            kernels.compute_assigned_distances(
                *self._take_row_arguments(rows), centers, level_distances, labels[rows], distances[rows]
            )

        map_in_threads(process_chunk, self._split_rows(1))
        return distances

    def compute_inertia(self, centers: FloatArray, labels: IntArray) -> float:
        """Return the weighted sum of the squared distances of the rows to their assigned centers."""
        distances = self.compute_assigned_distances(centers, labels)
        return float((distances * self.weights if len(self.weights) else distances).sum())

    def compute_distances(self, centers: FloatArray) -> FloatArray:
        """Return each row's Euclidean distance to each center, as (n_rows, n_centers)."""
        center_arguments = self._build_center_arguments(centers)
        distances = np.empty((len(self.table), len(centers)))

        def process_chunk(rows: slice) -> None:
            numbers, levels, origin = self._take_row_arguments(rows)
            kernels.compute_distances(numbers, levels, origin, *center_arguments, distances[rows])

        map_in_threads(process_chunk, self._split_rows(len(centers)))
        return distances

    def update_centers(self, sums: FloatArray, centers: FloatArray) -> FloatArray:
        """Return the cluster means. An empty cluster is relocated to one of the rows farthest from their center."""
        cluster_weights = sums[1, :, -1]
        empty_clusters = np.flatnonzero(cluster_weights <= _RELATIVE_SUM_TOLERANCE * cluster_weights.sum())
        n_empty = len(empty_clusters)
        if not n_empty:
            return self._compute_means(sums, centers)
        labels = self.find_nearest_centers(centers)
        distances = self.compute_assigned_distances(centers, labels)
        if len(self.weights):
            distances[self.weights == 0] = 0.0
        rows = np.argpartition(distances, -n_empty)[: -n_empty - 1 : -1]
        rows = rows[distances[rows] > 0]
        weights = self.weights[rows] if len(self.weights) else self.weights
        added_sums = self._sum_by_label(rows, weights, empty_clusters[: len(rows)], len(centers))
        removed_sums = self._sum_by_label(rows, weights, labels[rows], len(centers))
        return self._compute_means(sums + added_sums - removed_sums, centers)
