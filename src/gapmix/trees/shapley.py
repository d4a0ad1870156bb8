"""Exact path-dependent Shapley values of trees: absent features are marginalized using the node weights."""

import numpy as np

from gapmix.parallel.threads import make_slices, map_in_threads, raise_if_cancelled
from gapmix.trees.ensemble import TreeEnsemble
from gapmix.trees.shapley_kernels import ROWS_PER_BLOCK, add_shapley_values, compute_path_statistics
from gapmix.utils.arrays import make_read_only_view
from gapmix.utils.errors import InputError
from gapmix.utils.typing import FloatArray, IntArray

_NODES_PER_CALL = 1 << 16


def _build_quadrature_table(point_counts: IntArray) -> FloatArray:
    """Return an array whose entry n holds the n Gauss-Legendre points and weights on (0, 1), for each count n."""
    table = np.zeros((point_counts.max() + 1, 2, point_counts.max()))
    for n_points in np.unique(point_counts).tolist():
        points, weights = np.polynomial.legendre.leggauss(n_points)
        table[n_points, :, :n_points] = (points + 1) / 2, weights / 2
    return table


def compute_tree_shapley_values(trees: TreeEnsemble, feature_matrix: FloatArray, outputs: IntArray) -> FloatArray:
    """Return the Shapley values of output ``outputs[row]`` of `trees.predict`.

    The result has shape (n_rows, n_features + 1). The last column is the baseline, and each row sums to its prediction.
    """
    if not len(trees.node_weights):
        raise InputError("This forest was saved without the node weights that contributions require. Fit it again.")
    nodes, category_lists, leaf_values, tree_offsets, node_weights = map(
        make_read_only_view,
        (trees.nodes, trees.category_lists, trees.leaf_values, trees.tree_offsets, trees.node_weights),
    )
    depths, feature_counts = np.zeros((2, len(trees)), dtype=np.int64)
    compute_path_statistics(nodes, tree_offsets, depths, feature_counts)
    # Gaussian quadrature with n points is exact for a path that splits on up to 2n distinct features.
    point_counts = feature_counts // 2 + 1
    quadrature = _build_quadrature_table(point_counts)
    tree_batches = make_slices(len(trees), max(1, _NODES_PER_CALL * len(trees) // len(nodes)))
    shapley_values = np.empty((len(feature_matrix), trees.n_features + 1))

    def compute_block_shapley_values(rows: slice) -> None:
        padded_rows = np.resize(np.arange(rows.start, rows.stop), ROWS_PER_BLOCK)
        block = np.ascontiguousarray(feature_matrix[padded_rows].T)
        block_outputs = outputs[padded_rows].astype(np.int64)
        totals = np.zeros((len(block) + 1, ROWS_PER_BLOCK))
        for batch in tree_batches:
            raise_if_cancelled()
            add_shapley_values(
                nodes,
                category_lists,
                leaf_values,
                node_weights,
                tree_offsets[batch],
                depths[batch],
                point_counts[batch],
                quadrature,
                block,
                block_outputs,
                totals,
            )
        shapley_values[rows] = totals.T[: rows.stop - rows.start] / len(trees)

    map_in_threads(compute_block_shapley_values, make_slices(len(feature_matrix), ROWS_PER_BLOCK))
    return shapley_values
