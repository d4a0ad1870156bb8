"""Kernels that route rows through trees and sum the leaf values. See `node_format` for the layout of a node."""

import numpy as np

from gapmix.jit.decorators import kernel, noalloc_subkernel, subkernel
from gapmix.jit.simd import prefetch_element
from gapmix.trees.node_format import (
    CATEGORY_LIST,
    CATEGORY_MASK,
    CHILD_SHIFT,
    FEATURE_SHIFT,
    LEAF,
    LIST_COUNT_MASK,
    LIST_START_SHIFT,
)
from gapmix.utils.typing import Array, FloatArray, IntArray

# Traversal modes. Each also handles the cases of the previous ones, and is slower.
NUMERIC_MODE, MISSING_MODE, CATEGORICAL_MODE = range(3)
_ROWS_PER_BLOCK = 128
_STEPS_PER_LEAF_CHECK = 4


@noalloc_subkernel
def _is_in_category_list(category_lists: Array, payload: int, code: float) -> bool:
    """Return True if binary search finds `code` in the range of `category_lists` that `payload` refers to."""
    low = payload >> LIST_START_SHIFT
    high = low + (payload & LIST_COUNT_MASK)
    while low < high:
        middle = (low + high) >> 1
        if category_lists[middle] == code:
            return True
        low, high = (middle + 1, high) if category_lists[middle] < code else (low, middle)
    return False


@noalloc_subkernel
def _advance_cursors(
    nodes: IntArray,
    thresholds: FloatArray,
    category_lists: Array,
    feature_matrix: FloatArray,
    cursors: IntArray,
    n_active: int,
    mode: int,
) -> None:
    """Move each cursor, ``row << 32 | node``, to the child that its row selects. Cursors at a leaf do not move."""
    for i in range(n_active):
        node = np.uint32(cursors[i])
        header = nodes[node, 1]
        value = feature_matrix[np.uint64(cursors[i]) >> np.uint64(32), np.uint32(header) >> np.uint32(FEATURE_SHIFT)]
        side = np.int64(value > thresholds[node, 0])
        if mode >= MISSING_MODE:
            side |= np.int64(value != value) & (header >> 1)  # the MISSING_RIGHT bit
        if mode == CATEGORICAL_MODE:
            side ^= (side ^ nodes[node, 0] >> (np.int64(value) & 63)) & (header // CATEGORY_MASK) & 1
            if header & CATEGORY_LIST:
                side = np.int64(_is_in_category_list(category_lists, nodes[node, 0], value))
        offset = ((header >> CHILD_SHIFT) + side - np.int64(node)) & ((header & LEAF) - 1)
        cursors[i] += offset
        prefetch_element(nodes, (np.int64(node) + offset, 0))


@subkernel
def _traverse_block(
    nodes: IntArray, category_lists: Array, feature_matrix: FloatArray, mode: int, cursors: IntArray, leaves: Array
) -> None:
    """Write the leaf index of each row of a block to the start of `leaves`.

    All rows descend in lockstep and without branches, so that their cache misses overlap.
    """
    thresholds, n_active, n_steps = nodes.view(np.float64), len(feature_matrix), 0
    for i in range(n_active):
        cursors[i] = i << 32
    # The first check for finished rows comes at the depth of a balanced tree of this size.
    while 2 << n_steps <= len(nodes):
        n_steps += 1
    while n_active:
        for _ in range(n_steps):
            if mode == CATEGORICAL_MODE:  # a constant argument compiles a specialized loop for each mode
                _advance_cursors(nodes, thresholds, category_lists, feature_matrix, cursors, n_active, CATEGORICAL_MODE)
            elif mode == MISSING_MODE:
                _advance_cursors(nodes, thresholds, category_lists, feature_matrix, cursors, n_active, MISSING_MODE)
            else:
                _advance_cursors(nodes, thresholds, category_lists, feature_matrix, cursors, n_active, NUMERIC_MODE)
        n_unfinished, n_steps = 0, _STEPS_PER_LEAF_CHECK
        for i in range(n_active):
            cursor = cursors[i]
            leaves[np.uint32(cursor >> 32)] = cursors[np.uint32(n_unfinished)] = cursor
            n_unfinished += ~nodes[np.uint32(cursor), 1] & LEAF
        n_active = n_unfinished


@kernel
def find_leaves(nodes: IntArray, category_lists: Array, mode: int, feature_matrix: FloatArray, leaves: Array) -> None:
    """Write the index of each row's leaf in a single tree to the uint32 array `leaves`."""
    cursors = np.empty(_ROWS_PER_BLOCK, dtype=np.int64)
    for start in range(0, len(feature_matrix), _ROWS_PER_BLOCK):
        block = feature_matrix[start : start + _ROWS_PER_BLOCK]
        _traverse_block(nodes, category_lists, block, mode, cursors, leaves[start:])


@kernel
def add_predictions(
    nodes: IntArray,
    category_lists: Array,
    leaf_values: FloatArray,
    tree_offsets: IntArray,
    mode: int,
    feature_matrix: FloatArray,
    totals: FloatArray,
) -> None:
    """Add the predictions of the trees in `tree_offsets` to `totals`, of shape (n_rows, n_outputs)."""
    cursors, leaves = np.empty(_ROWS_PER_BLOCK, dtype=np.int64), np.empty(_ROWS_PER_BLOCK, dtype=np.uint32)
    for tree in range(len(tree_offsets) - 1):
        tree_nodes = nodes[tree_offsets[tree, 0] : tree_offsets[tree + 1, 0]]
        tree_lists = category_lists[tree_offsets[tree, 1] :]
        tree_values = leaf_values[tree_offsets[tree, 2] :]
        for start in range(0, len(feature_matrix), _ROWS_PER_BLOCK):
            block_totals = totals[start : start + _ROWS_PER_BLOCK]
            block = feature_matrix[start : start + _ROWS_PER_BLOCK]
            _traverse_block(tree_nodes, tree_lists, block, mode, cursors, leaves)
            for row in range(len(block_totals)):
                payload = tree_nodes[leaves[row], 0]
                if payload < 0:
                    block_totals[row, np.uint64(-1 - payload)] += 1.0
                else:
                    for output in range(block_totals.shape[1]):
                        block_totals[row, output] += tree_values[np.uint64(payload), output]


@kernel
def argmax_rows(totals: FloatArray, out: IntArray) -> None:
    """Write ``totals.argmax(axis=1)`` to `out`. NumPy is slow at this for short rows."""
    for row in range(len(totals)):
        index, maximum = 0, totals[row, 0]
        for output in range(1, totals.shape[1]):
            index += (output - index) * (totals[row, output] > maximum)
            maximum = max(maximum, totals[row, output])
        out[row] = index
