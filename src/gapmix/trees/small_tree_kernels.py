"""The prediction kernel for many small single-output trees, as produced by boosting.

Evaluating every node bottom-up for a SIMD vector of rows is faster than traversing a small tree row by row. See
`node_format` for the layout of a node.
"""

import numpy as np

from gapmix.jit.decorators import kernel
from gapmix.jit.simd import WIDTH, broadcast_scalar, load_vector, store_vector, where_bits_overlap, where_less
from gapmix.trees.node_format import CATEGORY_MASK, CHILD_SHIFT, FEATURE_SHIFT, LEAF, LOW_WORD, MISSING_RIGHT
from gapmix.utils.typing import FloatArray, IntArray

MAX_NODES = 64
_TILE_ROWS = 136  # an odd number of vectors, so that the rows of `node_outputs` map to different cache sets


@kernel
def add_predictions(
    nodes: IntArray, leaf_values: FloatArray, tree_offsets: IntArray, feature_matrix: FloatArray, totals: FloatArray
) -> None:
    """Add the predictions of the trees in `tree_offsets` to `totals`. No node may have the flag `CATEGORY_LIST`."""
    thresholds = nodes.view(np.float64)
    n_features = feature_matrix.shape[1]
    tile = np.zeros((2 * n_features, _TILE_ROWS))  # the feature values, followed by ``1 << value`` for each feature
    tile_bits = tile.view(np.int64)
    node_outputs = np.empty((MAX_NODES + 1, _TILE_ROWS))  # the last row accumulates the sum over trees
    for start in range(0, len(feature_matrix), _TILE_ROWS):
        n_rows = _TILE_ROWS if start + _TILE_ROWS < len(feature_matrix) else len(feature_matrix) - start
        for row in range(n_rows):
            node_outputs[MAX_NODES, row] = totals[start + row, 0]
            for feature in range(n_features):
                value = tile[feature, row] = feature_matrix[start + row, feature]
                tile_bits[n_features + feature, row] = 1 << (np.int64(value) if 0 <= value < 64 else 0)
        for tree in range(len(tree_offsets) - 1):
            root = tree_offsets[tree, 0]
            for node in range(tree_offsets[tree + 1, 0] - root - 1, -1, -1):
                header = nodes[root + node, 1]
                if header & LEAF:
                    store_vector(
                        node_outputs,
                        (node, 0),
                        broadcast_scalar(leaf_values[tree_offsets[tree, 2] + nodes[root + node, 0], 0]),
                    )
                    continue
                left, feature = header >> CHILD_SHIFT, (header & LOW_WORD) >> FEATURE_SHIFT
                threshold = thresholds[root + node, 0]
                # A leaf stores one vector for all rows, so its stride is 0.
                left_stride, right_stride = ~nodes[root + left, 1] & LEAF, ~nodes[root + left + 1, 1] & LEAF
                exclusive_threshold = np.nextafter(threshold, np.inf) if header & MISSING_RIGHT else threshold
                for row in range(0, n_rows, WIDTH):
                    left_output = load_vector(node_outputs, (left, row * left_stride))
                    right_output = load_vector(node_outputs, (left + 1, row * right_stride))
                    if header & CATEGORY_MASK:
                        level_bits = load_vector(tile, (n_features + feature, row))
                        output = where_bits_overlap(level_bits, threshold, right_output, left_output)
                    elif header & MISSING_RIGHT:
                        output = where_less(
                            load_vector(tile, (feature, row)), exclusive_threshold, left_output, right_output
                        )
                    else:
                        output = where_less(threshold, load_vector(tile, (feature, row)), right_output, left_output)
                    store_vector(node_outputs, (node, row), output)
            root_stride = ~nodes[root, 1] & LEAF
            for row in range(0, n_rows, WIDTH):
                total = load_vector(node_outputs, (MAX_NODES, row)) + load_vector(node_outputs, (0, row * root_stride))
                store_vector(node_outputs, (MAX_NODES, row), total)
        for row in range(n_rows):
            totals[start + row, 0] = node_outputs[MAX_NODES, row]
