"""Kernels that prune a grown tree and compute its leaf values.

`node_ranges[node, :2]` are the start and stop of a node's training rows in `row_indices`. See `node_format` for the
layout of a node.
"""

import heapq

import numpy as np

from gapmix.jit.decorators import kernel, noalloc_subkernel
from gapmix.jit.simd import prefetch_element
from gapmix.trees.node_format import CHILD_SHIFT, FEATURE_SHIFT, LEAF, LOW_WORD
from gapmix.utils.typing import Array, BoolArray, FloatArray, IntArray


@noalloc_subkernel
def _compute_node_value(
    row_indices: Array,
    start: int,
    stop: int,
    targets: FloatArray,
    weights: FloatArray,
    is_classification: bool,
    value: FloatArray,
) -> float:
    """Write the class proportions or mean target of a node's rows to `value`, and return their total weight."""
    for output in range(len(value)):
        value[output] = 0.0
    total_weight, first_target = 0.0, targets[row_indices[start]]
    for i in range(start, stop):
        row = row_indices[i]
        value[int(targets[row]) if is_classification else 0] += weights[row] * (
            1.0 if is_classification else targets[row] - first_target
        )
        total_weight += weights[row]
    for output in range(len(value)):
        value[output] = value[output] / total_weight + (0.0 if is_classification else first_target)
    return total_weight


@kernel
def prune_by_holdout_error(
    nodes: IntArray,
    node_ranges: IntArray,
    row_indices: Array,
    targets: FloatArray,
    weights: FloatArray,
    is_classification: bool,
    value: FloatArray,
    holdout_ranges: IntArray,
    holdout_targets: FloatArray,
    holdout_weights: FloatArray,
    is_pruned: BoolArray,
) -> None:
    """Set `is_pruned` for each node whose squared holdout error as a leaf is at most that of its subtree.

    `value` is a scratch array of shape (n_outputs,).
    """
    losses = np.empty(len(nodes))
    for node in range(len(nodes) - 1, -1, -1):  # children have higher indices than their parents
        loss = 0.0
        if holdout_ranges[node, 1] > holdout_ranges[node, 0]:
            start, stop = node_ranges[node, 0], node_ranges[node, 1]
            _compute_node_value(row_indices, start, stop, targets, weights, is_classification, value)
            brier_constant = 1.0
            for output in range(len(value)):
                brier_constant += value[output] ** 2
            for i in range(holdout_ranges[node, 0], holdout_ranges[node, 1]):
                if is_classification:
                    error = brier_constant - 2 * value[int(holdout_targets[i])]
                else:
                    error = (holdout_targets[i] - value[0]) ** 2
                loss += holdout_weights[i] * error
        left_child = nodes[node, 1] >> CHILD_SHIFT
        is_pruned[node] = nodes[node, 1] & LEAF or loss <= losses[left_child] + losses[left_child + 1]
        losses[node] = loss if is_pruned[node] else losses[left_child] + losses[left_child + 1]


@kernel
def prune_by_complexity(
    nodes: IntArray, split_gains: FloatArray, max_leaf_nodes: int, ccp_alpha: float, is_pruned: BoolArray
) -> None:
    """Update `is_pruned`: keep the first `max_leaf_nodes` leaves in best-first order, then apply `ccp_alpha`."""
    is_split = np.zeros(len(nodes), dtype=np.bool_)
    heap, n_leaves = [(0.0, 0)], 1
    while heap and n_leaves < max_leaf_nodes:
        node = heapq.heappop(heap)[1]
        if not (nodes[node, 1] & LEAF or is_pruned[node]):
            is_split[node], n_leaves = True, n_leaves + 1
            left_child = nodes[node, 1] >> CHILD_SHIFT
            for child in range(left_child, left_child + 2):
                if not nodes[child, 1] & LEAF:
                    heapq.heappush(heap, (-split_gains[child], child))
    net_gains = np.zeros(len(nodes))
    for node in range(len(nodes) - 1, -1, -1):
        if is_split[node]:
            child = nodes[node, 1] >> CHILD_SHIFT
            net_gains[node] = max(split_gains[node] - ccp_alpha + net_gains[child] + net_gains[child + 1], 0.0)
        is_pruned[node] = not is_split[node] or (ccp_alpha > 0 and net_gains[node] == 0)


@kernel
def finalize_tree(
    nodes: IntArray,
    node_ranges: IntArray,
    split_gains: FloatArray,
    row_indices: Array,
    targets: FloatArray,
    weights: FloatArray,
    is_classification: bool,
    is_pruned: BoolArray,
    value_bounds: FloatArray,
    out_nodes: IntArray,
    leaf_values: FloatArray,
    node_weights: FloatArray,
    importances: FloatArray,
) -> tuple[int, int]:
    """Copy a tree to `out_nodes` breadth-first, turning pruned nodes into leaves. Return the node and value counts.

    The gain of each remaining split is added to `importances`. `value_bounds` clips the last output of each leaf.
    `is_pruned`, `value_bounds` and the output `node_weights` are optional: pass an empty array to omit one.
    """
    queue = np.empty(len(nodes), dtype=np.int64)
    queue[0], n_nodes, n_values, out_index = 0, 1, 0, 0
    while out_index < n_nodes:
        node = queue[out_index]
        header = nodes[node, 1]
        start, stop = node_ranges[node, 0], node_ranges[node, 1]
        # The rows of a leaf are sorted by class, so it is pure if its first and last rows have the same class.
        if (
            header & LEAF
            and is_classification
            and not len(value_bounds)
            and targets[row_indices[start]] == targets[row_indices[stop - 1]]
        ):
            out_nodes[out_index, 0], out_nodes[out_index, 1] = -1 - int(targets[row_indices[start]]), LEAF
            if len(node_weights):
                weight = 0.0
                for i in range(start, stop):
                    weight += weights[row_indices[i]]
                node_weights[out_index] = weight
        elif header & LEAF or (len(is_pruned) and is_pruned[node]):
            weight = _compute_node_value(
                row_indices, start, stop, targets, weights, is_classification, leaf_values[n_values]
            )
            if len(value_bounds):
                clipped = min(max(leaf_values[n_values, -1], value_bounds[node, 0]), value_bounds[node, 1])
                leaf_values[n_values, 0] = 1 - clipped
                leaf_values[n_values, -1] = clipped
            label = int(targets[row_indices[start]]) if is_classification else 0
            is_pure = is_classification and leaf_values[n_values, label] > 1 - 1e-14
            out_nodes[out_index, 0], out_nodes[out_index, 1] = -1 - label if is_pure else n_values, LEAF
            if not is_pure:
                n_values += 1
            if len(node_weights):
                node_weights[out_index] = weight
        else:
            left_child = header >> CHILD_SHIFT
            out_nodes[out_index, 0] = nodes[node, 0]
            out_nodes[out_index, 1] = n_nodes << CHILD_SHIFT | (header & LOW_WORD)
            queue[n_nodes], queue[n_nodes + 1] = left_child, left_child + 1
            prefetch_element(nodes, (left_child, 0))
            prefetch_element(node_ranges, (left_child, 0))
            importances[(header & LOW_WORD) >> FEATURE_SHIFT] += max(split_gains[node], 0.0)
            n_nodes += 2
        out_index += 1
    for out_index in range(min(n_nodes, len(node_weights)) - 1, -1, -1):
        if not out_nodes[out_index, 1] & LEAF:
            left_child = out_nodes[out_index, 1] >> CHILD_SHIFT
            node_weights[out_index] = node_weights[left_child] + node_weights[left_child + 1]
    return n_nodes, n_values
