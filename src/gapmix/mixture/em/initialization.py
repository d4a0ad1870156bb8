"""Starting parameters for EM. Each start is one M-step from a set of initial responsibilities."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from gapmix.data.encoding.encoded_table import EncodedTable
from gapmix.data.partitioning.dataset import Dataset
from gapmix.kmeans.seeding_kernels import partition_points
from gapmix.mixture.em.passes import PassChunk, TablePass
from gapmix.mixture.em.problem import EMProblem, ResponsibilityWriter
from gapmix.mixture.em.results import INIT_METHODS, StartMethod
from gapmix.mixture.em.thresholds import EM_THRESHOLDS
from gapmix.mixture.model import MixtureModel, ParameterBatch
from gapmix.mixture.random_streams import FIRST_INIT_METHOD_STREAM, INIT_SUBSAMPLE_STREAM, NEIGHBOR_STREAM
from gapmix.parallel.threads import make_slices, map_in_threads
from gapmix.utils.arrays import concatenate_arrays
from gapmix.utils.seeds import make_rng
from gapmix.utils.typing import BoolArray, FloatArray, IntArray

_MAX_ELEMENTS_PER_TASK = 1 << 17
_MIN_THREADED_ROW_COST = 1e3
_N_SPLIT_KMEANS_ITER = 2


def make_label_writer(problem: EMProblem, labels: IntArray) -> ResponsibilityWriter:
    """Return a writer of the one-hot responsibilities of `labels`, which has shape (n_starts, n_padded)."""
    components = np.arange(problem.n_components)[:, None]

    def write_responsibilities(rows: slice, buffer: FloatArray) -> None:
        responsibilities = buffer.reshape(len(labels), len(components), -1)
        np.multiply(labels[:, None, rows] == components, problem.table.weights[rows], out=responsibilities)

    return write_responsibilities


def initialize_from_labels(problem: EMProblem, labels: IntArray) -> ParameterBatch:
    """Return one start for each row of `labels` (n_starts, n_padded). A label of -1 excludes a table row."""
    pooled = problem.model.make_pooled_parameters(len(labels))
    return problem.model.run_m_step(problem.gather_statistics(pooled, make_label_writer(problem, labels)), pooled)


def initialize_from_user_labels(problem: EMProblem, labels: IntArray) -> ParameterBatch:
    """Return one start, estimated by an M-step from the caller's `labels` (n_rows,)."""
    if problem.model.latent.prior.pseudo_rows == 0 and not problem.hard:
        pseudo_rows = EM_THRESHOLDS.user_label_pseudo_rows * _compute_mean_weight(problem.table)
        problem = replace(problem, model=problem.model.with_smoothing(pseudo_rows))
    return initialize_from_labels(problem, np.resize(labels, (1, len(problem.table.weights))))


def predict_padded_labels(model: MixtureModel, parameters: ParameterBatch, table: EncodedTable) -> IntArray:
    """Return the most probable component of each padded row, for `parameters` of a single start."""
    table_pass = TablePass(model, parameters, table)
    return np.concatenate(
        [table_pass.open_chunk(rows).compute_posterior().argmax(axis=0) for rows in table_pass.split_rows()]
    )


def transfer_classes(
    model: MixtureModel, parameters: ParameterBatch, table: EncodedTable, problem: EMProblem
) -> ParameterBatch:
    """Return a start for `problem` from the classes that `model` assigns to `table`, which has the same rows."""
    return initialize_from_labels(problem, predict_padded_labels(model, parameters, table)[None])


def _compute_mean_weight(table: EncodedTable) -> float:
    """Return the mean weight of the units whose weight is positive."""
    return table.total_weight / np.count_nonzero(table.unit_weights)


class StartGenerator:
    """Generates starts for a problem from a subsample of its rows."""

    def __init__(self, problem: EMProblem, seed: int) -> None:
        n_rows = max(EM_THRESHOLDS.min_init_rows, EM_THRESHOLDS.init_rows_per_component * problem.n_components)
        table = problem.table.subsample_units(n_rows, make_rng(seed, INIT_SUBSAMPLE_STREAM))
        # One pseudo-row, but at most a twentieth of an average component.
        pseudo_rows = min(_compute_mean_weight(table), table.total_weight / (20 * problem.n_components))
        self.problem = EMProblem(problem.model.with_smoothing(pseudo_rows), Dataset(table))
        self.seed = seed

    @cached_property
    def _embedding(self) -> FloatArray:
        """The rows as points in Euclidean space, of shape (n_axes, n_padded)."""
        families = self.problem.model.families.values()
        return np.concatenate([family.compute_embedding(self.problem.table) for family in families])

    def generate_starts(self, n_starts: int) -> tuple[ParameterBatch, IntArray]:
        """Return `n_starts` starts, divided evenly among `INIT_METHODS`, and the method index of each."""
        n_elements = len(self.problem.table.weights) * self.problem.n_components
        starts_per_task = max(1, _MAX_ELEMENTS_PER_TASK // n_elements)
        tasks = [
            (method_index, start_slice)
            for method_index in range(min(len(INIT_METHODS), n_starts))
            for start_slice in make_slices(len(range(method_index, n_starts, len(INIT_METHODS))), starts_per_task)
        ]
        is_parallel = n_starts * self.problem.model.row_budget_weight > _MIN_THREADED_ROW_COST
        batches = map_in_threads(lambda task: self._generate_start_batch(*task), tasks, parallel=is_parallel)
        method_indices = np.repeat(
            [index for index, _ in tasks], [start_slice.stop - start_slice.start for _, start_slice in tasks]
        )
        return concatenate_arrays(batches), method_indices

    def generate_start(self, method_index: int) -> ParameterBatch:
        """Return a single start from the method ``INIT_METHODS[method_index]``."""
        return self._generate_start_batch(method_index, slice(0, 1))

    def _generate_start_batch(self, method_index: int, start_slice: slice) -> ParameterBatch:
        rng = make_rng(self.seed, FIRST_INIT_METHOD_STREAM + method_index, start_slice.start)
        n_starts = start_slice.stop - start_slice.start
        method = INIT_METHODS[method_index]
        if method is StartMethod.RANDOM_RESPONSIBILITIES:
            return self._generate_random_responsibility_starts(n_starts, rng)
        weights = self.problem.table.weights
        n_components = self.problem.n_components
        n_trials = 2 + int(math.log(n_components))  # candidates per center in greedy k-means++
        uniforms = rng.random((n_starts, n_components, n_trials))
        labels = np.empty((n_starts, len(weights)), dtype=np.int64)
        n_kmeans_iter = EM_THRESHOLDS.n_kmeans_iter if method is StartMethod.KMEANS else 0
        partition_points(self._embedding, weights[None], uniforms, n_kmeans_iter, labels)
        return initialize_from_labels(self.problem, labels)

    def _generate_random_responsibility_starts(self, n_starts: int, rng: np.random.Generator) -> ParameterBatch:
        problem = self.problem
        weights = problem.table.weights
        # Evenly distributed responsibilities over many rows make all components nearly equal, and EM separates those
        # slowly. A high exponent concentrates each component on a few dozen rows.
        exponents = rng.uniform(1.0, max(1.0, 0.7 * math.log(len(weights))), size=(n_starts, 1, 1))
        shape = (n_starts, problem.n_components, len(weights))
        responsibilities = rng.standard_exponential(shape) ** exponents * weights
        component_size = problem.table.total_weight / problem.n_components
        responsibilities *= component_size / responsibilities.sum(axis=2, keepdims=True)
        flat_responsibilities = responsibilities.reshape(-1, len(weights))
        pooled = problem.model.make_pooled_parameters(n_starts)
        statistics = problem.gather_statistics(
            pooled, lambda rows, buffer: np.copyto(buffer, flat_responsibilities[:, rows])
        )
        return problem.model.run_m_step(statistics, pooled)

    def _open_full_chunk(self, model: MixtureModel, parameters: ParameterBatch) -> PassChunk:
        table = self.problem.table
        return TablePass(model, parameters, table).open_chunk(slice(0, len(table.weights)))

    def generate_starts_from_models(self, fits: Sequence[tuple[MixtureModel, ParameterBatch]]) -> ParameterBatch:
        """Return starts from the class assignments of other fitted models of the same columns.

        A model with the same number of components gives one start. A model with one component more gives several,
        each of which merges a pair of overlapping components.
        """
        weights = self.problem.table.weights
        n_components = self.problem.n_components
        label_sets = []
        for model, parameters in fits:
            posterior = self._open_full_chunk(model, parameters).compute_posterior()
            labels = posterior.argmax(axis=0)
            if model.n_components == n_components:
                label_sets.append(labels)
                continue
            products = posterior * weights @ posterior.T + 1e-12
            overlaps = np.triu(products / np.sqrt(np.outer(products.diagonal(), products.diagonal())), 1)
            n_pairs = min(EM_THRESHOLDS.n_merged_pairs, n_components * (n_components + 1) // 2)
            for pair_index in np.argsort(-overlaps, axis=None)[:n_pairs].tolist():
                merged_label, freed_label = divmod(pair_index, n_components + 1)
                merged_labels = np.where(labels == freed_label, merged_label, labels)
                label_sets.append(np.where(merged_labels == n_components, freed_label, merged_labels))
        return initialize_from_labels(self.problem, np.array(label_sets))

    def generate_neighbors(
        self, model: MixtureModel, parameters: ParameterBatch, n_starts: int, round_index: int
    ) -> ParameterBatch:
        """Return starts near a fitted model, by deleting, splitting or adding a component.

        `model` may have one component more or fewer than the problem. Unless it has fewer, each start deletes a random
        component and reassigns its rows to their second-best component. Unless it has more, each start adds a
        component by splitting another in two. After round 0, half of the starts instead add a small component around
        a random row.
        """
        rng = make_rng(self.seed, NEIGHBOR_STREAM, round_index)
        n_components = self.problem.n_components
        log_joint = self._open_full_chunk(model, parameters).compute_log_joint()
        top_components = np.argsort(-log_joint, axis=0)[:2]
        if model.n_components < n_components:
            freed_labels = np.full((n_starts, 1), model.n_components)
        else:
            freed_labels = rng.integers(model.n_components, size=(n_starts, 1))
        labels = np.where(top_components[0] == freed_labels, top_components[-1], top_components[0])
        if model.n_components > n_components:
            labels = np.where(labels == n_components, freed_labels, labels)
        else:
            n_small = n_starts // 2 if round_index else 0
            in_new_component = np.vstack(
                [self._sample_neighborhoods(n_small, rng), self._sample_component_splits(labels[n_small:], rng)]
            )
            labels = np.where(in_new_component, freed_labels, labels)
        start_slices = make_slices(n_starts, max(1, _MAX_ELEMENTS_PER_TASK // labels[0].size // n_components))
        return concatenate_arrays(
            [initialize_from_labels(self.problem, labels[start_slice]) for start_slice in start_slices]
        )

    def _sample_neighborhoods(self, n_starts: int, rng: np.random.Generator) -> BoolArray:
        """Return masks (n_starts, n_padded) of a random row and its nearest neighbors, up to a tenth of the rows."""
        has_weight = self.problem.table.weights > 0
        points = self._embedding
        centers = points[:, rng.choice(np.flatnonzero(has_weight), n_starts)].T
        distances = (points**2).sum(axis=0) - 2 * centers @ points + (centers**2).sum(axis=1, keepdims=True)
        # The jitter breaks ties between identical rows.
        distances = np.where(has_weight, (np.abs(distances) + 1e-9) * rng.uniform(0.9, 1, distances.shape), np.inf)
        n_neighbors = (rng.random(n_starts) ** 2 * np.count_nonzero(has_weight) / 10).astype(np.intp)
        return distances <= np.sort(distances)[np.arange(n_starts), n_neighbors, None]

    def _sample_component_splits(self, labels: IntArray, rng: np.random.Generator) -> BoolArray:
        """Return, for each row of `labels`, a mask of one side of a 2-means split of a component sampled by size."""
        weights = self.problem.table.weights
        n_starts = len(labels)
        split_labels = labels[np.arange(n_starts), rng.choice(len(weights), n_starts, p=weights / weights.sum())]
        is_member = labels == split_labels[:, None]
        sides = np.empty(labels.shape, dtype=np.int64)
        uniforms = rng.random((n_starts, 2, 1))
        partition_points(self._embedding, weights * is_member, uniforms, _N_SPLIT_KMEANS_ITER, sides)
        return is_member & (sides == 1)
