"""Operations on arrays, on row weights, and on nested tuples and dicts of arrays."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gapmix.utils.typing import Array, FloatArray, IntArray

UNWEIGHTED = np.empty(0)  # sentinel for a weight of 1 on every row


def map_arrays(function: Callable[..., Array], first: Any, *others: Any) -> Any:
    """Apply `function` to the corresponding arrays of identically nested tuples and dicts, and keep the nesting."""
    if isinstance(first, tuple):
        return tuple.__new__(type(first), [map_arrays(function, *group) for group in zip(first, *others, strict=True)])
    if isinstance(first, dict):
        return {key: map_arrays(function, item, *[other[key] for other in others]) for key, item in first.items()}
    return function(first, *others)


def index_arrays[Nested](batch: Nested, index: Array | slice) -> Nested:
    """Apply `index` to the first axis of every array in `batch`."""
    return map_arrays(lambda array: array[index], batch)


def concatenate_arrays[Nested](batches: list[Nested], axis: int = 0) -> Nested:
    """Concatenate the corresponding arrays of identically nested tuples and dicts."""
    if len(batches) == 1:
        return batches[0]
    return map_arrays(lambda *arrays: np.concatenate(arrays, axis), *batches)


def sum_by_group(groups: IntArray, weights: FloatArray | None, n_groups: int = 0) -> FloatArray:
    """Return the sum of `weights` in each group, or the group sizes if `weights` is None."""
    return np.bincount(groups, weights, n_groups).astype(np.float64, copy=False)


def sum_rows_by_group(groups: IntArray, rows: FloatArray, n_groups: int) -> FloatArray:
    """Sum `rows` of shape (n_rows, ...) by group index, and return shape (n_groups, ...)."""
    row_size = math.prod(rows.shape[1:])
    flat_indices = (groups[:, None] * row_size + np.arange(row_size)).ravel()
    return sum_by_group(flat_indices, rows.ravel(), n_groups * row_size).reshape(n_groups, *rows.shape[1:])


def concatenate_ranges(starts: IntArray | int, lengths: IntArray) -> IntArray:
    """Return the concatenation of ``range(start, start + length)`` over all pairs of `starts` and `lengths`."""
    return np.arange(lengths.sum()) + (starts - lengths.cumsum() + lengths).repeat(lengths)


def log_softmax(scores: FloatArray, axis: int) -> FloatArray:
    """Normalize `scores` to log-probabilities along `axis`."""
    shifted = scores - scores.max(axis=axis, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=axis, keepdims=True))
    return shifted


def softmax(scores: FloatArray, axis: int) -> FloatArray:
    """Normalize `scores` to probabilities along `axis`."""
    probabilities = np.exp(scores - scores.max(axis=axis, keepdims=True))
    probabilities /= probabilities.sum(axis=axis, keepdims=True)
    return probabilities


def rescale_to_unit_mean(weights: FloatArray, reference_weights: FloatArray | None = None) -> FloatArray:
    """Scale `weights` by the factor that gives the nonzero `reference_weights` (default: `weights`) a mean of 1."""
    if reference_weights is None:
        reference_weights = weights
    if not reference_weights.any():
        return weights
    return weights * (np.count_nonzero(reference_weights) / reference_weights.sum())


def expand_weights(weights: FloatArray, n_rows: int) -> FloatArray:
    """Return `weights`, or `n_rows` ones if it is `UNWEIGHTED`."""
    return weights if len(weights) else np.ones(n_rows)


def sum_weights(weights: FloatArray, n_rows: int) -> float:
    """Return the sum of `weights`, or `n_rows` if it is `UNWEIGHTED`."""
    return float(weights.sum()) if len(weights) else n_rows


def make_read_only_view(array: Array) -> Array:
    """Return a read-only view, so that a kernel needs one specialization for both writable and read-only input."""
    view = array.view()
    view.flags.writeable = False
    return view
