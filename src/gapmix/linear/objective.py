"""The penalized loss of softmax regression, with its gradient and Hessian."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from gapmix.data.partitioning.dataset import Dataset
from gapmix.distributions.formulas import compute_softmax_hessian
from gapmix.jit.softmax_kernels import apply_softmax_in_place, compute_cross_entropy
from gapmix.linear.design import PADDING_INPUT, BlockDesignMatrix
from gapmix.parallel.threads import make_slices, map_in_threads, sum_in_threads
from gapmix.utils.resampling import sample_weighted_rows
from gapmix.utils.typing import Array, FloatArray, IntArray

_HESSIAN_CELLS_PER_TASK = 1 << 17
_MIN_HESSIAN_ROWS_PER_TASK = 512
_SUBSAMPLE_PENALTY = 0.1  # relative to the smallest row weight


class SoftmaxExamples(NamedTuple):
    """The design matrix, class indices and weights of one partition of the rows."""

    design: BlockDesignMatrix
    targets: Array
    weights: FloatArray

    def sum_weights(self) -> FloatArray:
        """Return the total weight, as a 0-dimensional array."""
        return np.asarray(self.weights.sum())

    def compute_batch_loss(
        self, rows: slice | IntArray, coefficients: FloatArray, first_free_class: int
    ) -> tuple[FloatArray, FloatArray]:
        """Return the weighted cross-entropy of `rows`, and its gradient with respect to `coefficients`."""
        scores = self.design.compute_scores(rows, coefficients, first_free_class)
        loss = compute_cross_entropy(scores, self.targets[rows], self.weights[rows])
        return np.array(loss), self.design.compute_gradient(rows, scores, first_free_class)

    def compute_loss(self, coefficients: FloatArray, first_free_class: int) -> tuple[FloatArray, FloatArray]:
        """Return `compute_batch_loss` summed over all rows."""
        chunks = self.design.split_rows(coefficients.shape[1])
        return sum_in_threads(lambda rows: self.compute_batch_loss(rows, coefficients, first_free_class), chunks)


@dataclass(frozen=True)
class SoftmaxObjective:
    """The weighted cross-entropy plus ``0.5 * sum(penalties[:, None] * coefficients**2)``.

    Coefficients have shape (n_inputs, n_classes). With two classes, the first column is fixed at 0. The value and
    gradient use all rows of `data`; the Hessian and its approximations use only its in-memory sample.
    """

    data: Dataset[SoftmaxExamples]
    n_classes: int
    penalties: FloatArray

    @classmethod
    def from_arrays(
        cls, design: BlockDesignMatrix, targets: Array, weights: FloatArray, n_classes: int, penalties: FloatArray
    ) -> Self:
        """Return the objective of rows that are in memory."""
        return cls(Dataset(SoftmaxExamples(design, targets, weights)), n_classes, penalties)

    @property
    def design(self) -> BlockDesignMatrix:
        """The design matrix of the sample."""
        return self.data.sample.design

    @property
    def targets(self) -> Array:
        """The class indices of the sample."""
        return self.data.sample.targets

    @cached_property
    def weights(self) -> FloatArray:
        """The weights of the sample, scaled to sum to the total weight of all rows."""
        weights = self.data.sample.weights
        if not self.data.is_partitioned:
            return weights
        return weights * float(self.data.sum(SoftmaxExamples.sum_weights) / weights.sum())

    @cached_property
    def free_classes(self) -> slice:
        """The classes whose coefficients are estimated."""
        return slice(1 if self.n_classes <= 2 else 0, self.n_classes)

    @property
    def n_free_classes(self) -> int:
        """The length of `free_classes`."""
        return self.n_classes - self.free_classes.start

    def with_weights(self, weights: FloatArray) -> Self:
        """Return the objective of the sample alone, with other row weights."""
        return replace(self, data=Dataset(self.data.sample._replace(weights=weights)))

    def __call__(self, coefficients: FloatArray) -> tuple[float, FloatArray]:
        """Return the value and the gradient at `coefficients`."""
        loss, gradient = self.data.sum(SoftmaxExamples.compute_loss, coefficients, self.free_classes.start)
        penalty_gradient = self.penalties[:, None] * coefficients
        return float(loss + 0.5 * np.vdot(penalty_gradient, coefficients)), gradient + penalty_gradient

    def _compute_chunk_probabilities(self, rows: slice, coefficients: FloatArray) -> FloatArray:
        scores = self.design.compute_scores(rows, coefficients, self.free_classes.start)
        apply_softmax_in_place(scores)
        return scores[:, : rows.stop - rows.start]

    def compute_probabilities(self, coefficients: FloatArray) -> FloatArray:
        """Return the class probabilities of the sample, of shape (n_classes, n_rows)."""
        chunks = self.design.split_rows(self.n_classes)
        return np.hstack(map_in_threads(lambda rows: self._compute_chunk_probabilities(rows, coefficients), chunks))

    def subsample_rows(self, n_rows: int) -> SoftmaxObjective:
        """Return an approximation on at most `n_rows` rows, with an extra penalty that keeps its minimum finite."""
        rows, weights = sample_weighted_rows(self.weights, n_rows, np.random.default_rng(0))
        extra_penalties = np.append(np.full(len(self.penalties) - 1, _SUBSAMPLE_PENALTY * weights.min()), 0.0)
        design = BlockDesignMatrix.from_dense(self.design.densify_rows(rows)[:, :PADDING_INPUT])
        penalties = self.penalties + extra_penalties
        return SoftmaxObjective.from_arrays(design, self.targets[rows], weights, self.n_classes, penalties)

    def compute_hessian(self, coefficients: FloatArray) -> FloatArray:
        """Return the exact Hessian. Its axes run over the free classes, and within each class over the inputs."""

        def compute_chunk_hessian(rows: slice) -> FloatArray:
            inputs = np.ascontiguousarray(self.design.densify_rows(rows).T)
            probabilities = self._compute_chunk_probabilities(rows, coefficients)[self.free_classes]
            return compute_softmax_hessian(probabilities, inputs, self.weights[rows])

        n_coefficients = self.n_free_classes * self.design.n_inputs
        chunk_size = max(_MIN_HESSIAN_ROWS_PER_TASK, _HESSIAN_CELLS_PER_TASK // n_coefficients)
        hessian = sum_in_threads(compute_chunk_hessian, make_slices(len(self.design), chunk_size))
        hessian.flat[:: len(hessian) + 1] += np.tile(self.penalties, self.n_free_classes)
        return hessian
