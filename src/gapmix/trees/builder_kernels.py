"""Kernels that grow one decision tree depth-first, without recursion or allocation.

Every criterion scores one side of a split from a vector of *statistics*: `width` target sums, then the total weight,
then the row count. The target sums are the weight of each class that is present in the node, or in regression the
weighted sum of the centered targets. There are three split searches:

- A large node builds a histogram over its own range of ranks, so that thresholds get finer with depth. With
  `exact_splits` there is one bin for each rank.
- A small node sorts its rows.
- A categorical feature accumulates statistics by level, sorts the levels, and splits that order.

Nodes are written as `node_format` describes.
"""

import math
from collections.abc import Callable
from typing import cast

import numpy as np

from gapmix.jit.decorators import noalloc_kernel, noalloc_subkernel
from gapmix.jit.simd import count_less_than, select_branchless
from gapmix.trees.node_format import (
    CATEGORY_LIST,
    CATEGORY_MASK,
    CHILD_SHIFT,
    FEATURE_SHIFT,
    LEAF,
    LIST_START_SHIFT,
    LOW_WORD,
    MAX_MASK_LEVELS,
    MISSING_RIGHT,
)
from gapmix.trees.params import TreeParams
from gapmix.trees.ranking import RankedFeatures
from gapmix.trees.workspaces import TreeWorkspace
from gapmix.utils.typing import Array, FloatArray, IntArray

MAX_HISTOGRAM_BINS = 128
# The entries of `TreeWorkspace.counters`.
STACK_SIZE, NODE_COUNT, LIST_LENGTH = range(3)
# The columns of `TreeWorkspace.node_info`.
_START, _STOP, _DEPTH, _CONSTANT_FEATURES = range(4)
# The entries of `TreeWorkspace.active_constraint`.
_SIGN, _LOWER_BOUND, _UPPER_BOUND, _NODE_MEAN = range(4)

# Up to this many levels, the best split of a categorical feature overfits about as much as that of a numeric one.
_MAX_LOW_CARDINALITY_LEVELS = 12
_MIN_HISTOGRAM_BINS = 16
_MAX_COUNTING_SORT_ROWS = 32
_ROW_MAJOR_RATIO = 100  # a node with less than 1 / this of all rows reads the row-major ranks
_TIE_TOLERANCE = 1e-11  # relative to the node's score scale, so that rounding error never breaks a tie
_CONSTANT_FEATURE, _NO_SPLIT, _NO_RANK = -math.inf, -1e308, 1 << 30
_to_int64 = cast(Callable[[object], int], np.int64)  # under Numba, int() leaves an unsigned integer unsigned


@noalloc_subkernel
def _sample_integer(rng_state: Array, bound: int) -> int:
    """Return a random integer in [0, `bound`), using SplitMix64."""
    rng_state[0] += np.uint64(0x9E3779B97F4A7C15)
    bits = (rng_state[0] ^ (rng_state[0] >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return _to_int64(((bits >> np.uint64(32)) * np.uint64(bound)) >> np.uint64(32))


@noalloc_subkernel
def _compute_xlogx(x: float, entropy_table: FloatArray) -> float:
    if len(entropy_table):
        return entropy_table[np.uint32(x)]
    return x * math.log(x) if x > 0 else 0.0


@noalloc_subkernel
def _is_valid_split(left_weight: float, left_count: float, totals: FloatArray, width: int, params: TreeParams) -> bool:
    """Return True if both children satisfy `min_samples_leaf` and `min_weight_leaf`."""
    right_weight = totals[width] - left_weight
    has_enough_rows = (
        params.min_samples_leaf == 1 or min(left_count, totals[width + 1] - left_count) >= params.min_samples_leaf
    )
    return has_enough_rows and min(left_weight, right_weight) > params.min_weight_leaf


@noalloc_subkernel
def _is_monotone_split(workspace: TreeWorkspace, left_weight: float, width: int) -> bool:
    """Return True if the child means implied by `left_statistics` satisfy `active_constraint`."""
    sign, lower_bound, upper_bound = (
        workspace.active_constraint[_SIGN],
        workspace.active_constraint[_LOWER_BOUND] - workspace.active_constraint[_NODE_MEAN],
        workspace.active_constraint[_UPPER_BOUND] - workspace.active_constraint[_NODE_MEAN],
    )
    left_mean = workspace.left_statistics[width - 1] / left_weight
    right_mean = (workspace.node_statistics[width - 1] - workspace.left_statistics[width - 1]) / (
        workspace.node_statistics[width] - left_weight
    )
    return (
        sign * (right_mean - left_mean) >= 0
        and lower_bound <= min(left_mean, right_mean)
        and max(left_mean, right_mean) <= upper_bound
    )


@noalloc_kernel
def _propagate_value_bounds(
    workspace: TreeWorkspace, targets: FloatArray, weights: FloatArray, node: int, left_child: int, sign: int
) -> None:
    """Copy a node's value bounds to its children. If `sign` is not 0, separate them at the midpoint of their means."""
    bounds, rows = workspace.value_bounds, workspace.row_indices
    midpoint = 0.0
    for child in range(left_child, left_child + 2):
        bounds[child, 0], bounds[child, 1] = bounds[node, 0], bounds[node, 1]
        target_sum = weight = 0.0
        for i in range(workspace.node_info[child, _START], workspace.node_info[child, _STOP]):
            target_sum += weights[rows[i]] * targets[rows[i]]
            weight += weights[rows[i]]
        midpoint += target_sum / weight / 2
    if sign:
        bounds[left_child + (sign < 0), 1] = bounds[left_child + (sign > 0), 0] = midpoint


@noalloc_subkernel
def _compute_split_score(
    left: FloatArray, totals: FloatArray, width: int, params: TreeParams, entropy_table: FloatArray
) -> float:
    """Return the negative weighted impurity of both children up to a constant, or `_NO_SPLIT` if invalid."""
    left_weight, right_weight = left[width], totals[width] - left[width]
    if not _is_valid_split(left_weight, left[width + 1], totals, width, params):
        return _NO_SPLIT
    if params.use_entropy:
        score = 0.0
        for k in range(width):
            score += _compute_xlogx(left[k], entropy_table) + _compute_xlogx(totals[k] - left[k], entropy_table)
        return score - _compute_xlogx(left_weight, entropy_table) - _compute_xlogx(right_weight, entropy_table)
    left_squares = right_squares = 0.0
    for k in range(width):
        left_squares += left[k] * left[k]
        right_squares += (totals[k] - left[k]) * (totals[k] - left[k])
    return (left_squares * right_weight + right_squares * left_weight) / (left_weight * right_weight)


@noalloc_subkernel
def _build_histogram(workspace: TreeWorkspace, n_rows: int, n_groups: int, width: int, params: TreeParams) -> None:
    """Accumulate the statistics of the node's rows into `histogram`, grouped by `keys`."""
    histogram, keys, class_indices = workspace.histogram, workspace.keys, workspace.class_indices
    weighted_targets, stride = workspace.weighted_targets, np.uint32(width + 2)
    length = np.uint32(n_groups * (width + 2))
    # Consecutive rows often update the same entry. Alternating among four copies breaks that dependency.
    copy_stride = length if n_rows > 2 * length and 4 * length <= len(histogram) else np.uint32(0)
    for i in range(length + 3 * copy_stride):
        histogram[i] = 0.0
    if params.n_classes:
        for i in range(0, n_rows - 3, 4):
            for copy in range(4):
                index = np.uint64(i + copy)
                histogram[keys[index] * stride + class_indices[index] + np.uint32(copy) * copy_stride] += (
                    weighted_targets[index]
                )
        for i in range(n_rows & 3):
            index = np.uint64(n_rows - 1 - i)
            histogram[keys[index] * stride + class_indices[index]] += weighted_targets[index]
    else:
        for i in range(n_rows):
            index = keys[i] * stride + np.uint32(i & 3) * copy_stride
            histogram[index] += weighted_targets[i]
            histogram[index + np.uint32(1)] += workspace.weights[i]
    for i in range(copy_stride):
        histogram[i] += histogram[i + copy_stride] + histogram[i + 2 * copy_stride] + histogram[i + 3 * copy_stride]
    if params.n_classes:
        for group in range(n_groups):
            weight = 0.0
            for k in range(width):
                weight += histogram[np.uint32(group * stride + k)]
            histogram[np.uint32(group * stride + width)] = weight
    if params.min_samples_leaf > 1:
        for i in range(n_rows):
            histogram[keys[i] * stride + np.uint32(width + 1)] += 1.0


@noalloc_subkernel
def _add_group_statistics(left: FloatArray, histogram: FloatArray, group: int, width: int, sign: float) -> None:
    for k in range(width + 2):
        left[k] += sign * histogram[np.uint32(group * (width + 2) + k)]


@noalloc_subkernel
def _clear_statistics(statistics: FloatArray, width: int) -> None:
    for k in range(width + 2):
        statistics[k] = 0.0


@noalloc_subkernel
def _find_histogram_split(
    workspace: TreeWorkspace, n_bins: int, width: int, params: TreeParams, tolerance: float
) -> tuple[float, int, bool]:
    """Return the best score, the last bin of the left child, and whether missing values (bin 0) go right."""
    histogram, left = workspace.histogram, workspace.left_statistics
    best_score, best_bin, best_missing_right = _NO_SPLIT, 0, False
    has_missing = histogram[width] > 0
    for missing_right in range(2 if has_missing else 1):
        _clear_statistics(left, width)
        if not missing_right:
            _add_group_statistics(left, histogram, 0, width, 1.0)
        for bin_index in range(1, n_bins - 1 + missing_right):
            if histogram[np.uint32(bin_index * (width + 2) + width)] > 0:
                _add_group_statistics(left, histogram, bin_index, width, 1.0)
                score = _compute_split_score(left, workspace.node_statistics, width, params, workspace.entropy_table)
                if score > best_score + tolerance and (
                    not workspace.active_constraint[_SIGN] or _is_monotone_split(workspace, left[width], width)
                ):
                    best_score, best_bin, best_missing_right = score, bin_index, missing_right == 1
    return best_score, best_bin, best_missing_right


@noalloc_subkernel
def _argsort_keys(workspace: TreeWorkspace, n_rows: int) -> None:
    """Write the stable argsort of the first `n_rows` 16-bit `keys` to `sort_order`."""
    keys, order, scratch, counts = workspace.keys, workspace.sort_order, workspace.scratch, workspace.radix_counts
    if n_rows <= _MAX_COUNTING_SORT_ROWS:  # counting the smaller keys has no branch to mispredict
        for i in range(n_rows):
            scratch[i] = keys[i] << 8 | i
        for i in range(n_rows, n_rows + 8):
            scratch[i] = 0xFFFFFFF
        for i in range(n_rows):
            order[np.uint32(count_less_than(scratch, n_rows, scratch[i]))] = i
        return
    # Radix sort on the low byte, then on the high byte.
    for digit in range(512):
        counts[digit] = 0
    for i in range(n_rows):
        counts[keys[i] & 255] += 1
        counts[256 + (keys[i] >> 8)] += 1
    low_offset = high_offset = 0
    for digit in range(256):
        counts[digit], low_offset = low_offset, low_offset + counts[digit]
        counts[256 + digit], high_offset = high_offset, high_offset + counts[256 + digit]
    for i in range(n_rows):
        scratch[counts[keys[i] & 255]] = i
        counts[keys[i] & 255] += 1
    for i in range(n_rows):
        digit = 256 + (keys[scratch[i]] >> 8)
        order[counts[digit]] = scratch[i]
        counts[digit] += 1


@noalloc_subkernel
def _find_sorted_split(
    workspace: TreeWorkspace, n_rows: int, width: int, params: TreeParams, tolerance: float
) -> tuple[float, int, bool]:
    """Scan the rows in `sort_order`. Return the best score, the last rank on the left, and whether rank 0 goes right.

    The score is updated incrementally, so the cost for each row does not depend on the number of classes.
    """
    keys, order, left = workspace.keys, workspace.sort_order, workspace.left_statistics
    totals, table = workspace.node_statistics, workspace.entropy_table
    best_score, best_packed_split, n_missing = _NO_SPLIT, 0.0, 0
    is_constrained = (
        params.min_samples_leaf > 1
        or params.min_weight_leaf > 1e-9 * totals[width]
        or workspace.active_constraint[_SIGN] != 0
    )
    while keys[order[n_missing]] == 0:
        n_missing += 1
    for missing_right in range(2 if n_missing else 1):
        left_term = right_term = left_weight = 0.0
        for k in range(width):
            left[k] = 0.0
            right_term += _compute_xlogx(totals[k], table) if params.use_entropy else totals[k] * totals[k]
        first_index = n_missing * missing_right
        for sorted_index in range(first_index, n_rows - 1 + missing_right):
            i = order[np.uint32(sorted_index)]
            k, increment = workspace.class_indices[i], workspace.weighted_targets[i]
            left_sum, right_sum = left[k], totals[k] - left[k]
            left[k] = left_sum + increment
            left_weight += workspace.weights[i]
            right_weight = totals[width] - left_weight
            if params.use_entropy:
                left_term += _compute_xlogx(left_sum + increment, table) - _compute_xlogx(left_sum, table)
                right_term += _compute_xlogx(right_sum - increment, table) - _compute_xlogx(right_sum, table)
                score = (
                    left_term + right_term - _compute_xlogx(left_weight, table) - _compute_xlogx(right_weight, table)
                )
            else:
                left_term += increment * (2 * left_sum + increment)
                right_term -= increment * (2 * right_sum - increment)
                score = (left_term * right_weight + right_term * left_weight) / (left_weight * right_weight)
            is_candidate = (keys[i] > 0) & (
                (sorted_index == n_rows - 1) | (keys[i] != keys[order[np.uint32(min(sorted_index + 1, n_rows - 1))]])
            )
            if is_constrained:
                is_candidate &= _is_valid_split(left_weight, sorted_index + 1.0 - first_index, totals, width, params)
                is_candidate &= not workspace.active_constraint[_SIGN] or _is_monotone_split(
                    workspace, left_weight, width
                )
            is_better = (score > best_score + tolerance) & is_candidate & (right_weight > params.min_weight_leaf)
            best_score = select_branchless(is_better, score, best_score)
            best_packed_split = select_branchless(is_better, 2.0 * keys[i] + missing_right, best_packed_split)
    return best_score, int(best_packed_split) >> 1, int(best_packed_split) & 1 == 1


@noalloc_subkernel
def _find_numeric_split(
    workspace: TreeWorkspace, n_rows: int, width: int, params: TreeParams, tolerance: float
) -> tuple[float, int, bool]:
    """Return the best score for the ranks in `keys`, the last rank on the left, and whether missing values go right."""
    keys = workspace.keys
    min_rank_offset, max_key, min_key = np.uint32(0xFFFFFFFF), np.uint32(0), np.uint32(0xFFFFFFFF)
    for i in range(n_rows):
        min_rank_offset = min(min_rank_offset, np.uint32(keys[i] - np.uint32(1)))  # key 0 (missing) wraps around
        max_key = max(max_key, keys[i])
        min_key = min(min_key, keys[i])
    if min_key == max_key:
        return _CONSTANT_FEATURE, 0, False
    min_rank, rank_range, shift = _to_int64(min_rank_offset) + 1, _to_int64(max_key) - _to_int64(min_rank_offset) - 1, 0
    while not params.exact_splits and rank_range >> shift >= min(
        max(n_rows >> 5, _MIN_HISTOGRAM_BINS), MAX_HISTOGRAM_BINS
    ):
        shift += 1
    n_bins = (rank_range >> shift) + 2
    if n_bins * (width + 2) > min(4 * n_rows, len(workspace.histogram)):
        _argsort_keys(workspace, n_rows)
        return _find_sorted_split(workspace, n_rows, width, params, tolerance)
    origin, shift_bits = np.uint32(min_rank), np.uint32(shift)
    for i in range(n_rows):
        keys[i] = np.uint32(np.uint32(keys[i] - origin) >> shift_bits) + np.uint32(1) if keys[i] else np.uint32(0)
    _build_histogram(workspace, n_rows, n_bins, width, params)
    score, bin_index, missing_right = _find_histogram_split(workspace, n_bins, width, params, tolerance)
    return score, min_rank + (bin_index << shift) - 1, missing_right


@noalloc_subkernel
def _argsort_values(values: FloatArray, order: IntArray, length: int) -> None:
    """Write the argsort of the first `length` values to `order`, using Shell sort."""
    for i in range(length):
        order[i] = i
    gap = length
    while gap > 1:
        gap = gap * 5 // 11 if gap > 12 else 1
        for i in range(gap, length):
            current, j = order[i], i
            while j >= gap and values[order[j - gap]] > values[current]:
                order[j] = order[j - gap]
                j -= gap
            order[j] = current


@noalloc_subkernel
def _project_group_means(workspace: TreeWorkspace, n_groups: int, width: int) -> None:
    """Write to `group_scores` the projection of each group's mean target on the first principal axis of the means."""
    histogram, totals, axis = workspace.histogram, workspace.node_statistics, workspace.principal_axis
    next_axis, stride = workspace.left_statistics, width + 2
    majority_class = 0
    for k in range(width):
        axis[k] = 0.01 * k
        majority_class = k if totals[k] > totals[majority_class] else majority_class
    axis[majority_class] = 1.0
    for _ in range(4 if width > 2 else 1):  # power iteration
        node_projection = norm = 0.0
        for k in range(width):
            node_projection += axis[k] * totals[k] / totals[width]
            next_axis[k] = 0.0
        for group in range(n_groups):
            projection, weight = 0.0, histogram[group * stride + width]
            for k in range(width):
                projection += axis[k] * histogram[group * stride + k]
            workspace.group_scores[group] = projection / weight - node_projection if weight > 0 else 0.0
            for k in range(width):
                next_axis[k] += workspace.group_scores[group] * histogram[group * stride + k]
        for k in range(width):
            norm += abs(next_axis[k])
        if norm > 0:
            for k in range(width):
                axis[k] = next_axis[k] / norm


@noalloc_subkernel
def _find_ordered_group_split(
    workspace: TreeWorkspace, n_groups: int, width: int, params: TreeParams, tolerance: float
) -> tuple[float, int]:
    """Sort the groups by `group_scores`. Return the best split score, and the number of groups on the left."""
    order, group_scores, left = workspace.group_order, workspace.group_scores, workspace.left_statistics
    _argsort_values(group_scores, order, n_groups)
    _clear_statistics(left, width)
    best_score, n_left_groups = _NO_SPLIT, 0
    for i in range(n_groups - 1):
        _add_group_statistics(left, workspace.histogram, order[i], width, 1.0)
        if group_scores[order[i]] < group_scores[order[i + 1]]:
            score = _compute_split_score(left, workspace.node_statistics, width, params, workspace.entropy_table)
            if score > best_score + tolerance:
                best_score, n_left_groups = score, i + 1
    return best_score, n_left_groups


@noalloc_subkernel
def _factorize_levels(workspace: TreeWorkspace, n_rows: int) -> int:
    """Renumber the levels in `keys` by first appearance, list them in `group_levels`, and return their number."""
    n_groups = 0
    for i in range(n_rows):
        level = workspace.keys[i]
        if workspace.level_groups[level] == 0:
            workspace.group_levels[n_groups] = level
            n_groups += 1
            workspace.level_groups[level] = n_groups
        workspace.keys[i] = workspace.level_groups[level] - 1
    for group in range(n_groups):
        workspace.level_groups[workspace.group_levels[group]] = 0
    return n_groups


@noalloc_subkernel
def _find_categorical_split(
    workspace: TreeWorkspace, n_rows: int, n_groups: int, width: int, params: TreeParams, tolerance: float
) -> float:
    """Return the best score for the groups in `keys`, and write that split to `is_left_group`."""
    _build_histogram(workspace, n_rows, n_groups, width, params)
    best_score, n_nonempty = _NO_SPLIT, 0
    for group in range(n_groups):
        n_nonempty += workspace.histogram[group * (width + 2) + width] > 0
    if n_nonempty < 2:
        return _CONSTANT_FEATURE
    # For two classes or regression, the best subset is a prefix of the sorted groups, unless min_samples_leaf binds.
    if params.exact_splits and n_groups <= _MAX_LOW_CARDINALITY_LEVELS and (width > 2 or params.min_samples_leaf > 1):
        left = workspace.left_statistics
        _clear_statistics(left, width)
        subset = best_subset = 0
        for step in range(1, 1 << (n_groups - 1)):  # consecutive Gray codes differ in one group
            group = 0
            while not step >> group & 1:
                group += 1
            subset ^= 1 << group
            _add_group_statistics(left, workspace.histogram, group, width, 1.0 if subset >> group & 1 else -1.0)
            score = _compute_split_score(left, workspace.node_statistics, width, params, workspace.entropy_table)
            if score > best_score + tolerance:
                best_score, best_subset = score, subset
        for group in range(n_groups):
            workspace.is_left_group[group] = best_subset >> group & 1
        return best_score
    _project_group_means(workspace, n_groups, width)
    best_score, n_left_groups = _find_ordered_group_split(workspace, n_groups, width, params, tolerance)
    for i in range(n_groups):
        workspace.is_left_group[workspace.group_order[i]] = i < n_left_groups
    return best_score


@noalloc_subkernel
def _compute_cross_fitted_score(
    workspace: TreeWorkspace, n_rows: int, n_groups: int, width: int, params: TreeParams, tolerance: float
) -> float:
    """Score a high-cardinality feature, sorting the levels of each random half of the rows by the other half's means.

    Levels that are sorted by their in-sample means get a high score even if they are pure noise.
    """
    random_bits = 0
    for i in range(n_rows):
        random_bits = random_bits >> 1 if i & 31 else _sample_integer(workspace.rng_state, 1 << 32)
        workspace.keys[i] = 2 * workspace.keys[i] + (random_bits & 1)
    _build_histogram(workspace, n_rows, 2 * n_groups, width, params)
    _project_group_means(workspace, 2 * n_groups, width)
    n_nonempty = 0
    for group in range(0, 2 * n_groups, 2):
        first_weight = workspace.histogram[group * (width + 2) + width]
        second_weight = workspace.histogram[(group + 1) * (width + 2) + width]
        prior_weight = 2 * workspace.node_statistics[width] / n_rows
        first_mean = workspace.group_scores[group] * first_weight / (first_weight + prior_weight)
        second_mean = workspace.group_scores[group + 1] * second_weight / (second_weight + prior_weight)
        workspace.group_scores[group], workspace.group_scores[group + 1] = second_mean, first_mean
        n_nonempty += first_weight + second_weight > 0
    if n_nonempty > 1:
        return _find_ordered_group_split(workspace, 2 * n_groups, width, params, tolerance)[0]
    return _CONSTANT_FEATURE


@noalloc_subkernel
def _score_categorical_feature(
    workspace: TreeWorkspace, n_rows: int, n_levels: int, width: int, params: TreeParams, tolerance: float
) -> float:
    """Return the split score of the level codes in `keys`, on the same scale as that of the other features."""
    # In a large node, a few empty groups cost less than renumbering the levels.
    is_large_node = n_rows > 32 * n_levels and not params.exact_splits
    n_groups = n_levels + 1 if is_large_node else _factorize_levels(workspace, n_rows)
    if n_groups < 2:
        return _CONSTANT_FEATURE
    if n_levels > _MAX_LOW_CARDINALITY_LEVELS:
        return _compute_cross_fitted_score(workspace, n_rows, n_groups, width, params, tolerance)
    return _find_categorical_split(workspace, n_rows, n_groups, width, params, tolerance)


@noalloc_subkernel
def _load_node_statistics(
    workspace: TreeWorkspace, start: int, n_rows: int, targets: FloatArray, row_weights: FloatArray, params: TreeParams
) -> int:
    """Fill the per-row buffers and `node_statistics` for a node. Return `width`, or 0 if the node is pure."""
    rows, totals, width, node_weight = workspace.row_indices, workspace.node_statistics, 0, 0.0
    if params.n_classes:
        class_start, last_label = 0, targets[rows[np.uint32(start + n_rows - 1)]]
        while class_start < n_rows:  # rows are sorted by class, so binary search finds the last row of each class
            label = targets[rows[np.uint32(start + class_start)]]
            class_last, remaining = (n_rows - 1, 1) if label == last_label else (class_start, n_rows - 1 - class_start)
            while remaining > 1:
                half = remaining >> 1
                class_last += half * (targets[rows[np.uint32(start + class_last + half)]] == label)
                remaining -= half
            class_weight = 0.0
            for i in range(np.uint32(class_start), np.uint32(class_last + 1)):
                row_weight = row_weights[rows[np.uint32(start + i)]]
                workspace.class_indices[i], workspace.weights[i] = width, row_weight
                class_weight += row_weight
            totals[width] = class_weight
            width, node_weight, class_start = width + 1, node_weight + class_weight, class_last + 1
        totals[width], totals[width + 1] = node_weight, n_rows
        workspace.score_scale[0] = node_weight
        return width if width > 1 else 0
    first_target, target_sum, is_impure = targets[rows[start]], 0.0, False
    for i in range(n_rows):
        row = rows[np.uint32(start + i)]
        workspace.class_indices[i], workspace.weighted_targets[i], workspace.weights[i] = (
            0,
            targets[row] - first_target,
            row_weights[row],
        )
        node_weight += row_weights[row]
        target_sum += row_weights[row] * (targets[row] - first_target)
        is_impure |= targets[row] != first_target
    sum_of_squares = 0.0
    for i in range(n_rows):
        residual = workspace.weighted_targets[i] - target_sum / node_weight
        workspace.weighted_targets[i] = residual * workspace.weights[i]
        sum_of_squares += residual * residual * workspace.weights[i]
    workspace.active_constraint[_NODE_MEAN] = first_target + target_sum / node_weight
    totals[0], totals[1], totals[2], workspace.score_scale[0] = 0.0, node_weight, n_rows, sum_of_squares
    return 1 if is_impure else 0


@noalloc_subkernel
def _gather_ranks(workspace: TreeWorkspace, features: RankedFeatures, feature: int, start: int, n_rows: int) -> None:
    """Copy one feature's ranks for the rows of a node to `keys`."""
    rows = workspace.row_indices
    # In a small node each row costs a cache line in either layout, and a row-major line also serves other features.
    if n_rows * _ROW_MAJOR_RATIO < len(features.row_major_ranks):
        for i in range(n_rows):
            workspace.keys[i] = features.row_major_ranks[rows[np.uint32(start + i)], np.uint32(feature)]
    else:
        for i in range(n_rows):
            workspace.keys[i] = features.ranks[np.uint32(feature), rows[np.uint32(start + i)]]


@noalloc_subkernel
def _partition_rows(workspace: TreeWorkspace, start: int, n_rows: int) -> tuple[int, float]:
    """Stably move the rows whose key is 0 to the front of the node. Return their number and total weight."""
    rows, left_stop, n_right, left_weight = workspace.row_indices, np.uint64(start), np.uint64(0), 0.0
    for i in range(n_rows):
        row, goes_right = rows[np.uint32(start + i)], np.uint64(workspace.keys[i])
        rows[left_stop] = workspace.scratch[n_right] = row
        left_stop, n_right = left_stop + np.uint64(1) - goes_right, n_right + goes_right
        left_weight += workspace.weights[i] * np.int32(1 - workspace.keys[i])
    for i in range(_to_int64(n_right)):
        rows[left_stop + np.uint64(i)] = workspace.scratch[i]
    return _to_int64(left_stop) - start, left_weight


@noalloc_subkernel
def _apply_numeric_split(
    workspace: TreeWorkspace, node: int, start: int, n_rows: int, width: int, split_rank: int, missing_right: bool
) -> tuple[int, int]:
    """Partition a node after `split_rank`. Return the number of rows on the left, and the node's flags.

    The payload temporarily holds the two ranks around the split; see `_convert_ranks_to_thresholds`. If the node has no
    missing values, they are sent to the child with more weight.
    """
    max_left_rank, min_right_rank, has_missing = 0, _NO_RANK, False
    for i in range(n_rows):
        rank = _to_int64(workspace.keys[i])
        max_left_rank = max(max_left_rank, rank if rank <= split_rank else 0)
        min_right_rank = min(min_right_rank, rank if rank > split_rank else _NO_RANK)
        has_missing |= rank == 0
        workspace.keys[i] = (rank > split_rank) | ((rank == 0) & missing_right)
    workspace.nodes[node, 0] = max_left_rank << 32 | min_right_rank
    n_left, left_weight = _partition_rows(workspace, start, n_rows)
    sends_missing_right = missing_right if has_missing else 2 * left_weight < workspace.node_statistics[width]
    return n_left, MISSING_RIGHT if sends_missing_right else 0


@noalloc_subkernel
def _apply_categorical_split(
    workspace: TreeWorkspace, n_levels: int, node: int, start: int, n_rows: int, n_groups: int, width: int
) -> tuple[int, int]:
    """Partition a node by `is_left_group`. Return the number of rows on the left, and the node's flags.

    The side with less weight becomes the right child, so that levels absent from the node go to the larger child.
    """
    is_left_group, group_levels, order = workspace.is_left_group, workspace.group_levels, workspace.group_order
    left_weight = 0.0
    for group in range(n_groups):
        left_weight += workspace.histogram[group * (width + 2) + width] * is_left_group[group]
    swap_sides = 2 * left_weight < workspace.node_statistics[width]
    for i in range(n_rows):
        workspace.keys[i] = is_left_group[workspace.keys[i]] == swap_sides
    if n_levels <= MAX_MASK_LEVELS:
        workspace.nodes[node, 0] = 0
        for group in range(n_groups):
            workspace.nodes[node, 0] |= np.int64(is_left_group[group] == swap_sides) << group_levels[group]
    else:
        list_start = list_stop = workspace.counters[LIST_LENGTH]
        for group in range(n_groups):
            workspace.group_scores[group] = group_levels[group]
        _argsort_values(workspace.group_scores, order, n_groups)
        for i in range(n_groups):
            if is_left_group[order[i]] == swap_sides:
                workspace.category_lists[list_stop] = group_levels[order[i]]
                list_stop += 1
        workspace.nodes[node, 0] = list_start << LIST_START_SHIFT | (list_stop - list_start)
        workspace.counters[LIST_LENGTH] = list_stop
    flags = CATEGORY_MASK if n_levels <= MAX_MASK_LEVELS else CATEGORY_LIST
    return _partition_rows(workspace, start, n_rows)[0], flags


@noalloc_subkernel
def _convert_ranks_to_thresholds(workspace: TreeWorkspace, features: RankedFeatures) -> None:
    """Replace the two ranks of each numeric split by the midpoint of their values.

    Doing this for all nodes in one loop overlaps the cache misses.
    """
    for node in range(workspace.counters[NODE_COUNT]):
        if not workspace.nodes[node, 1] & (LEAF | CATEGORY_MASK | CATEGORY_LIST):
            feature, packed_ranks = (workspace.nodes[node, 1] & LOW_WORD) >> FEATURE_SHIFT, workspace.nodes[node, 0]
            threshold = math.inf
            if packed_ranks & LOW_WORD < _NO_RANK:
                left_value = features.rank_bounds[feature, (packed_ranks >> 32) - 1, -1]
                right_value = features.rank_bounds[feature, (packed_ranks & LOW_WORD) - 1, 0]
                threshold = left_value + (right_value - left_value) / 2
                threshold = threshold if threshold < right_value else left_value
            workspace.thresholds[node, 0] = threshold


@noalloc_kernel
def grow_nodes(
    features: RankedFeatures,
    targets: FloatArray,
    row_weights: FloatArray,
    params: TreeParams,
    workspace: TreeWorkspace,
    cell_budget: int,
) -> None:
    """Split nodes until the stack is empty, `cell_budget` cells have been read, or `category_lists` could overflow.

    All state is in `workspace`, so another call resumes the tree.
    """
    counters, candidates, node_info = workspace.counters, workspace.candidate_features, workspace.node_info
    totals, entropy_table = workspace.node_statistics, workspace.entropy_table
    while (
        counters[STACK_SIZE]
        and cell_budget > 0
        and counters[LIST_LENGTH] + len(workspace.group_levels) <= len(workspace.category_lists)
    ):
        counters[STACK_SIZE] -= 1
        node = workspace.node_stack[counters[STACK_SIZE]]
        start, depth = node_info[node, _START], node_info[node, _DEPTH]
        n_rows = node_info[node, _STOP] - start
        workspace.nodes[node, 1] = LEAF
        if n_rows < params.min_samples_split or depth >= params.max_depth:
            continue
        width = _load_node_statistics(workspace, start, n_rows, targets, row_weights, params)
        if not width:
            continue
        parent_score = -_compute_xlogx(totals[width], entropy_table) if params.use_entropy else 0.0
        for k in range(width):
            total = totals[k]
            parent_score += (
                _compute_xlogx(total, entropy_table) if params.use_entropy else total * total / totals[width]
            )
        tolerance = _TIE_TOLERANCE * workspace.score_scale[0]
        perfect_score = 0.0 if params.use_entropy else workspace.score_scale[0]

        # Sample features without replacement, by a partial Fisher-Yates shuffle.
        best_score, best_feature, best_rank, best_missing_right = _NO_SPLIT, -1, 0, False
        constant_features = node_info[node, _CONSTANT_FEATURES]
        for n_sampled in range(len(candidates)):
            if (n_sampled >= params.max_features and best_feature >= 0) or best_score >= perfect_score - tolerance:
                break
            swap_index = n_sampled + _sample_integer(workspace.rng_state, len(candidates) - n_sampled)
            feature = candidates[swap_index]
            candidates[swap_index], candidates[n_sampled] = candidates[n_sampled], feature
            feature_bit = (feature < 63) << (feature & 63)  # only the first 63 features are tracked
            if constant_features & feature_bit:
                continue
            _gather_ranks(workspace, features, feature, start, n_rows)
            cell_budget -= n_rows + 20
            if len(workspace.monotone_constraints):
                workspace.active_constraint[_SIGN] = workspace.monotone_constraints[feature]
                workspace.active_constraint[_LOWER_BOUND] = workspace.value_bounds[node, 0]
                workspace.active_constraint[_UPPER_BOUND] = workspace.value_bounds[node, 1]
            if features.n_levels[feature]:
                n_levels = features.n_levels[feature]
                score = _score_categorical_feature(workspace, n_rows, n_levels, width, params, tolerance)
                split_rank, missing_right = 0, False
            else:
                score, split_rank, missing_right = _find_numeric_split(workspace, n_rows, width, params, tolerance)
            constant_features |= feature_bit * (score == _CONSTANT_FEATURE)
            if score > best_score + tolerance:
                best_score, best_feature, best_rank, best_missing_right = score, feature, split_rank, missing_right
        if best_feature < 0 or best_score - parent_score + tolerance < params.min_split_gain:
            continue

        # Apply the best split, and push the children.
        _gather_ranks(workspace, features, best_feature, start, n_rows)
        if features.n_levels[best_feature]:
            n_groups = _factorize_levels(workspace, n_rows)
            if _find_categorical_split(workspace, n_rows, n_groups, width, params, tolerance) <= _NO_SPLIT:
                continue
            n_left, flags = _apply_categorical_split(
                workspace, features.n_levels[best_feature], node, start, n_rows, n_groups, width
            )
        else:
            n_left, flags = _apply_numeric_split(workspace, node, start, n_rows, width, best_rank, best_missing_right)
        left_child = counters[NODE_COUNT]
        workspace.nodes[node, 1] = left_child << CHILD_SHIFT | best_feature << FEATURE_SHIFT | flags
        workspace.split_gains[node] = best_score - parent_score
        for side in range(1, -1, -1):
            child = left_child + side
            node_info[child, _START] = start + n_left * side
            node_info[child, _STOP] = start + (n_rows if side else n_left)
            node_info[child, _DEPTH], node_info[child, _CONSTANT_FEATURES] = depth + 1, constant_features
            workspace.node_stack[counters[STACK_SIZE]] = child
            counters[STACK_SIZE] += 1
        if len(workspace.monotone_constraints):
            sign = workspace.monotone_constraints[best_feature]
            _propagate_value_bounds(workspace, targets, row_weights, node, left_child, sign)
        counters[NODE_COUNT] += 2
    if not counters[STACK_SIZE]:
        _convert_ranks_to_thresholds(workspace, features)
