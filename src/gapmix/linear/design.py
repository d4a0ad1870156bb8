"""The design matrix of a linear layer, stored as a dense block and sparse blocks.

Its columns, the *inputs*, are the numeric columns, a missing indicator for each numeric column that had missing values
during fitting, the one-hot levels, a *padding input*, and the intercept. Missing levels point to the padding input,
whose coefficients stay 0.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gapmix.jit.alignment import pad_to_vector_width
from gapmix.linear import sparse_kernels as kernels
from gapmix.parallel.threads import make_slices, sum_in_threads
from gapmix.utils.arrays import concatenate_ranges, make_read_only_view, sum_by_group
from gapmix.utils.typing import Array, BoolArray, FloatArray, IntArray

PADDING_INPUT = -2
INTERCEPT_INPUT = -1

_CELLS_PER_TASK = 1 << 17
_MIN_ROWS_PER_TASK = 256
_MIN_OPERATIONS_FOR_THREADS = 1 << 23


class SparseInputBlock(NamedTuple):
    """A CSR matrix whose column 0 is input `offset`. If `values` is empty, all entries are 1."""

    offset: int
    indptr: IntArray
    indices: IntArray
    values: FloatArray


def make_sparse_block(offset: int, indptr: Array, indices: Array, values: FloatArray) -> SparseInputBlock:
    """Return a block with the dtypes and flags that `sparse_kernels` is compiled for."""
    return SparseInputBlock(
        offset=offset,
        indptr=indptr.astype(np.uint64),
        indices=make_read_only_view(indices.astype(np.uint32, copy=False)),
        values=make_read_only_view(values),
    )


@dataclass(frozen=True)
class BlockDesignMatrix:
    """A design matrix of shape (n_rows, n_inputs).

    Attributes
    ----------
    dense : ndarray of shape (n_rows, n_dense_inputs)
        The leading inputs.
    sparse_blocks : tuple of SparseInputBlock
    n_inputs : int
        Includes the padding input and the intercept.
    is_complete : ndarray of shape (n_rows,)
        True for the rows without missing values.
    """

    dense: FloatArray
    sparse_blocks: tuple[SparseInputBlock, ...]
    n_inputs: int
    is_complete: BoolArray

    def __len__(self) -> int:
        return len(self.dense)

    @classmethod
    def from_dense(cls, matrix: FloatArray) -> BlockDesignMatrix:
        """Return the design whose inputs are the columns of `matrix`, the padding input and the intercept."""
        is_complete = np.ones(len(matrix), dtype=np.bool_)
        return cls(dense=matrix, sparse_blocks=(), n_inputs=matrix.shape[1] + 2, is_complete=is_complete)

    @cached_property
    def cells_per_row(self) -> float:
        """The mean number of stored entries in a row, including the intercept."""
        return 1 + self.dense.shape[1] + sum(len(block.indices) for block in self.sparse_blocks) / len(self)

    def split_rows(self, n_outputs: int) -> list[slice]:
        """Split the rows into chunks whose inputs and `n_outputs` outputs fit in the CPU cache."""
        n_dense = self.dense.shape[1]
        chunk_size = max(_MIN_ROWS_PER_TASK, _CELLS_PER_TASK // (n_dense + 3 * n_outputs))
        if self.sparse_blocks:  # each chunk allocates a gradient with `n_inputs` rows
            chunk_size = max(chunk_size, self.n_inputs // 2)
        if len(self) * n_dense * n_outputs > _MIN_OPERATIONS_FOR_THREADS:
            chunk_size = min(chunk_size, -(-len(self) // 2))
        return make_slices(len(self), chunk_size)

    def multiply_weights(self, rows: slice | IntArray, weights: FloatArray) -> FloatArray:
        """Return ``design[rows] @ weights`` without the intercept. `weights` must be padded to the SIMD width."""
        dense = self.dense[rows]
        product = dense @ weights[: dense.shape[1]]
        for offset, indptr, indices, values in self.sparse_blocks:
            kernels.add_product(indptr, indices, values, _to_row_indices(rows), weights[offset:], product)
        return product

    def add_gradient(self, rows: slice | IntArray, residuals: FloatArray, out: FloatArray) -> None:
        """Add ``design[rows].T @ residuals`` to `out`. Both must be padded to the SIMD width."""
        dense = self.dense[rows]
        out[: dense.shape[1]] += dense.T @ residuals
        for offset, indptr, indices, values in self.sparse_blocks:
            kernels.add_transposed_product(indptr, indices, values, _to_row_indices(rows), residuals, out[offset:])
        out[PADDING_INPUT] = 0.0
        out[INTERCEPT_INPUT] += np.einsum("ro->o", residuals)

    def compute_scores(self, rows: slice | IntArray, coefficients: FloatArray, first_output: int = 0) -> FloatArray:
        """Return ``design[rows] @ coefficients`` as padded scores (see `loss`). Outputs before `first_output` are 0."""
        dense = self.dense[rows]
        n_outputs = coefficients.shape[1]
        scores = np.zeros((n_outputs, pad_to_vector_width(len(dense))))
        active_scores = scores[first_output:, : len(dense)]
        if dense.size:
            np.matmul(coefficients[: dense.shape[1], first_output:].T, dense.T, out=active_scores)
        active_scores += coefficients[INTERCEPT_INPUT, first_output:, None]
        if self.sparse_blocks:
            padded = _pad_columns(coefficients)
            product = np.zeros((len(dense), pad_to_vector_width(n_outputs)))
            for offset, indptr, indices, values in self.sparse_blocks:
                kernels.add_product(indptr, indices, values, _to_row_indices(rows), padded[offset:], product)
            active_scores += product[:, first_output:n_outputs].T
        return scores

    def compute_gradient(self, rows: slice | IntArray, residuals: FloatArray, first_output: int = 0) -> FloatArray:
        """Return ``design[rows].T @ residuals.T``, where `residuals` has the layout of `compute_scores`."""
        dense = self.dense[rows]
        gradient = np.zeros((self.n_inputs, len(residuals)))
        active_residuals = residuals[first_output:, : len(dense)]
        if self.sparse_blocks:
            padded = _pad_columns(active_residuals.T)
            product = np.zeros((self.n_inputs, pad_to_vector_width(len(active_residuals))))
            for offset, indptr, indices, values in self.sparse_blocks:
                kernels.add_transposed_product(indptr, indices, values, _to_row_indices(rows), padded, product[offset:])
            gradient[:PADDING_INPUT, first_output:] = product[:PADDING_INPUT, : len(active_residuals)]
        gradient[: dense.shape[1], first_output:] = (active_residuals @ dense).T
        gradient[INTERCEPT_INPUT, first_output:] = active_residuals.sum(axis=1)
        return gradient

    def densify_rows(self, rows: slice | IntArray) -> FloatArray:
        """Return ``design[rows]`` as a dense array with `n_inputs` columns."""
        row_indices = _to_row_indices(rows)
        matrix = np.zeros((len(row_indices), self.n_inputs))
        matrix[:, : self.dense.shape[1]] = self.dense[rows]
        for offset, indptr, indices, values in self.sparse_blocks:
            lengths = (indptr[row_indices + 1] - indptr[row_indices]).astype(np.intp)
            entries = concatenate_ranges(indptr[row_indices].astype(np.intp), lengths)
            entry_rows = np.arange(len(row_indices)).repeat(lengths)
            matrix[entry_rows, offset + indices[entries]] = values[entries] if len(values) else 1.0
        matrix[:, PADDING_INPUT] = 0.0
        matrix[:, INTERCEPT_INPUT] = 1.0
        return matrix

    def compute_moments(self, weights: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the weighted sum and the weighted sum of squares of each input."""
        moments = np.zeros((2, self.n_inputs))
        moments[:, : self.dense.shape[1]] = sum_in_threads(
            lambda rows: np.array([weights[rows] @ self.dense[rows], weights[rows] @ self.dense[rows] ** 2]),
            self.split_rows(1),
        )
        for offset, indptr, indices, values in self.sparse_blocks:
            terms = weights.repeat(np.diff(indptr).astype(np.intp))
            for moment in moments:
                terms = terms * values if len(values) else terms
                moment[offset:] += sum_by_group(indices, terms, self.n_inputs - offset)
        moments[:, PADDING_INPUT] = 0.0
        moments[:, INTERCEPT_INPUT] = weights.sum()
        return moments[0], moments[1]


def _pad_columns(matrix: FloatArray) -> FloatArray:
    """Append zero columns up to a multiple of the SIMD width."""
    padded = np.zeros((len(matrix), pad_to_vector_width(matrix.shape[1])))
    padded[:, : matrix.shape[1]] = matrix
    return padded


def _to_row_indices(rows: slice | IntArray) -> IntArray:
    return np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows
