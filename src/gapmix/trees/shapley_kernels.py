"""Kernels that compute path-dependent Shapley values of trees by Gaussian quadrature.

For one leaf, let r_j be the fraction of the training weight that satisfies the splits on feature j along the leaf's
path (the *cover*), and let a_j be 1 if the row satisfies them, else 0. The leaf contributes to feature i its value
times the integral over t in (0, 1) of ``(a_i - r_i) * prod_{j != i} (r_j + (a_j - r_j) * t)``. One depth-first
traversal propagates that product down at each quadrature point, and the sum over the leaves back up. See `node_format`
for the layout of a node.
"""

import numpy as np

from gapmix.jit.decorators import kernel, noalloc_subkernel
from gapmix.jit.simd import WIDTH, broadcast_scalar, load_vector, store_vector, where_less
from gapmix.trees.node_format import (
    CATEGORY_LIST,
    CATEGORY_MASK,
    CHILD_SHIFT,
    FEATURE_SHIFT,
    LEAF,
    LIST_COUNT_MASK,
    LIST_START_SHIFT,
    LOW_WORD,
    MISSING_RIGHT,
)
from gapmix.utils.typing import Array, FloatArray, IntArray

ROWS_PER_BLOCK = 64
_PARENT, _DEPTH, _FEATURE_COUNT = range(3)
# For a row that satisfies or first violates a feature's splits: the factor of the product, and the integration weight.
_SATISFIED_FACTOR, _VIOLATED_FACTOR, _SATISFIED_WEIGHT, _VIOLATED_WEIGHT = range(4)


@kernel
def compute_path_statistics(
    nodes: IntArray, tree_offsets: IntArray, depths: IntArray, feature_counts: IntArray
) -> None:
    """Write each tree's depth, and the maximum number of distinct features on one of its paths, to zeroed arrays."""
    for tree in range(len(depths)):
        headers = nodes[tree_offsets[tree, 0] : tree_offsets[tree + 1, 0], 1]
        node_info = np.zeros((len(headers), 3), dtype=np.int64)
        for node in range(len(headers)):
            depths[tree] = max(depths[tree], node_info[node, _DEPTH])
            feature_counts[tree] = max(feature_counts[tree], node_info[node, _FEATURE_COUNT])
            if not headers[node] & LEAF:
                feature = (headers[node] & LOW_WORD) >> FEATURE_SHIFT
                ancestor, is_new_feature = node, 1
                while ancestor and is_new_feature:
                    ancestor = node_info[ancestor, _PARENT]
                    is_new_feature = (headers[ancestor] & LOW_WORD) >> FEATURE_SHIFT != feature
                left_child = headers[node] >> CHILD_SHIFT
                for child in range(left_child, left_child + 2):
                    node_info[child, _PARENT], node_info[child, _DEPTH] = node, node_info[node, _DEPTH] + 1
                    node_info[child, _FEATURE_COUNT] = node_info[node, _FEATURE_COUNT] + is_new_feature


@noalloc_subkernel
def _evaluate_split(nodes: IntArray, category_lists: Array, node: int, values: FloatArray, sides: FloatArray) -> None:
    """Set `sides` to 1 for each of the feature's `values` that `node` sends right, and to 0 for the others."""
    payload, header = nodes[node, 0], nodes[node, 1]
    if header & CATEGORY_MASK:
        for row in range(ROWS_PER_BLOCK):
            sides[row] = payload >> (np.int64(values[row]) & 63) & 1
    elif header & CATEGORY_LIST:
        for row in range(ROWS_PER_BLOCK):
            sides[row] = 0.0
        list_start = payload >> LIST_START_SHIFT
        for index in range(list_start, list_start + (payload & LIST_COUNT_MASK)):
            for row in range(ROWS_PER_BLOCK):
                sides[row] += values[row] == category_lists[index]
    else:
        threshold, missing_side = nodes.view(np.float64)[node, 0], 1.0 if header & MISSING_RIGHT else 0.0
        for row in range(ROWS_PER_BLOCK):
            observed_side = 1.0 if values[row] > threshold else 0.0
            sides[row] = missing_side if values[row] != values[row] else observed_side


@kernel
def add_shapley_values(
    nodes: IntArray,
    category_lists: Array,
    leaf_values: FloatArray,
    node_weights: FloatArray,
    tree_offsets: IntArray,
    depths: IntArray,
    point_counts: IntArray,
    quadrature: FloatArray,
    block: FloatArray,
    outputs: IntArray,
    out: FloatArray,
) -> None:
    """Add the Shapley values of the trees in `tree_offsets` for one block of rows to `out`.

    `block` has shape (n_features, ROWS_PER_BLOCK), and `out` has one more row for the baseline. `outputs` is the output
    to explain for each row. ``quadrature[n]`` holds the points and weights of the n-point quadrature.
    """
    # These arrays are indexed by depth. A row's state for the feature at that depth is 2 if it satisfies all splits on
    # the feature so far, 1 if this split is the first that it violates, and 0 if it violated an earlier one.
    n_depths, max_points = depths.max() + 2, point_counts.max()
    path, previous_depths = np.zeros(n_depths, dtype=np.int64), np.zeros(n_depths, dtype=np.int64)
    covers = np.ones(n_depths)
    states, sides = np.full((n_depths, ROWS_PER_BLOCK), 2.0), np.empty((n_depths, ROWS_PER_BLOCK))
    products = np.ones((n_depths, max_points, ROWS_PER_BLOCK))
    subtree_sums = np.empty((n_depths, max_points, ROWS_PER_BLOCK))
    factors = np.empty((n_depths, max_points, 4))
    last_split_depths, row_values = np.zeros(len(block), dtype=np.int64), np.empty(ROWS_PER_BLOCK)
    for tree in range(len(tree_offsets)):
        tree_nodes, tree_lists = nodes[tree_offsets[tree, 0] :], category_lists[tree_offsets[tree, 1] :]
        weights = node_weights[tree_offsets[tree, 0] :]
        n_points, depth, node = point_counts[tree], 0, 0
        while True:
            path[depth] = node
            if depth:  # update the products for the edge from the parent
                parent_header = tree_nodes[path[depth - 1], 1]
                feature, side = (parent_header & LOW_WORD) >> FEATURE_SHIFT, node - (parent_header >> CHILD_SHIFT)
                previous_depth = previous_depths[depth] = last_split_depths[feature]
                last_split_depths[feature] = depth
                ratio = max(weights[node] / weights[path[depth - 1]], 1e-100)
                old_cover = covers[previous_depth]
                cover = covers[depth] = old_cover * ratio
                for point in range(n_points):
                    t, weight = quadrature[n_points, 0, point], quadrature[n_points, 1, point]
                    old_inverse, new_term = 1 / (old_cover + (1 - old_cover) * t), cover + (1 - cover) * t
                    factors[depth, point, _SATISFIED_FACTOR] = new_term * old_inverse
                    factors[depth, point, _VIOLATED_FACTOR] = cover * (1 - t) * old_inverse
                    factors[depth, point, _SATISFIED_WEIGHT] = weight * (
                        (1 - cover) / new_term - (1 - old_cover) * old_inverse
                    )
                    factors[depth, point, _VIOLATED_WEIGHT] = weight * (-1 / (1 - t) - (1 - old_cover) * old_inverse)
                for row in range(0, ROWS_PER_BLOCK, WIDTH):
                    edge_state = load_vector(sides, (depth - 1, row)) * (2 * side - 1) + (2 - side)
                    state = where_less(load_vector(states, (previous_depth, row)), 1.5, 0.0, edge_state)
                    store_vector(states, (depth, row), state)
                    for point in range(n_points):
                        factor = where_less(
                            state,
                            1.5,
                            factors[depth, point, _VIOLATED_FACTOR],
                            factors[depth, point, _SATISFIED_FACTOR],
                        )
                        product = load_vector(products, (depth - 1, point, row)) * where_less(state, 0.5, ratio, factor)
                        store_vector(products, (depth, point, row), product)
            if not tree_nodes[node, 1] & LEAF:
                feature_values = block[(tree_nodes[node, 1] & LOW_WORD) >> FEATURE_SHIFT]
                _evaluate_split(tree_nodes, tree_lists, node, feature_values, sides[depth])
                node, depth = tree_nodes[node, 1] >> CHILD_SHIFT, depth + 1
                continue
            payload, leaf_fraction = tree_nodes[node, 0], weights[node] / weights[0]
            for row in range(ROWS_PER_BLOCK):
                if payload >= 0:
                    row_values[row] = leaf_values[tree_offsets[tree, 2] + payload, outputs[row]]
                else:
                    row_values[row] = outputs[row] == -1 - payload
                out[len(block), row] += leaf_fraction * row_values[row]
            for point in range(n_points):
                for row in range(0, ROWS_PER_BLOCK, WIDTH):
                    leaf_term = load_vector(products, (depth, point, row)) * load_vector(row_values, (row,))
                    store_vector(subtree_sums, (depth, point, row), leaf_term)
            while depth:  # backtrack to the next unvisited right child
                parent_header = tree_nodes[path[depth - 1], 1]
                feature = (parent_header & LOW_WORD) >> FEATURE_SHIFT
                is_right_child = path[depth] - (parent_header >> CHILD_SHIFT)
                last_split_depths[feature] = previous_depths[depth]
                for row in range(0, ROWS_PER_BLOCK, WIDTH):
                    if_satisfied, if_violated = broadcast_scalar(0.0), broadcast_scalar(0.0)
                    for point in range(n_points):
                        subtree_sum = load_vector(subtree_sums, (depth, point, row))
                        if_satisfied += subtree_sum * factors[depth, point, _SATISFIED_WEIGHT]
                        if_violated += subtree_sum * factors[depth, point, _VIOLATED_WEIGHT]
                        store_vector(
                            subtree_sums,
                            (depth - 1, point, row),
                            subtree_sum + load_vector(subtree_sums, (depth - 1, point, row))
                            if is_right_child
                            else subtree_sum,
                        )
                    state = load_vector(states, (depth, row))
                    contribution = where_less(state, 0.5, 0.0, where_less(state, 1.5, if_violated, if_satisfied))
                    store_vector(out, (feature, row), load_vector(out, (feature, row)) + contribution)
                if not is_right_child:
                    node = path[depth] + 1
                    break
                depth -= 1
            if not depth:
                break
