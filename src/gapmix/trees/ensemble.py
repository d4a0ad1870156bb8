"""Fitted trees stored as flat arrays, and prediction with them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gapmix.data.cell_kernels import screen_values
from gapmix.parallel.threads import make_slices, map_in_threads, raise_if_cancelled
from gapmix.trees import small_tree_kernels, traversal_kernels
from gapmix.trees.node_format import (
    CATEGORY_LIST,
    CATEGORY_MASK,
    CHILD_SHIFT,
    FEATURE_SHIFT,
    LEAF,
    LIST_COUNT_MASK,
    LIST_START_SHIFT,
    LOW_WORD,
)
from gapmix.utils.arrays import make_read_only_view
from gapmix.utils.records import require_invariant, stored
from gapmix.utils.typing import Array, FloatArray, IntArray

_TRAVERSALS_PER_CALL = 1 << 20
_MIN_TRAVERSALS_FOR_THREADS = 8000
_ROWS_PER_CHUNK_PAIR = 32_768


@stored(
    "trees",
    "nodes n_features",
    lists="category_lists",
    values="leaf_values",
    starts="tree_offsets",
    sizes="node_weights",
)
@dataclass(frozen=True, eq=False)
class TreeEnsemble:
    """One or more trees whose predictions are averaged.

    Attributes
    ----------
    nodes : int64 ndarray of shape (n_nodes, 2)
        See `node_format`.
    category_lists : uint16 ndarray
        The level codes that splits on high-cardinality features send right.
    leaf_values : ndarray of shape (n_values, n_outputs)
        Class proportions, or the mean target.
    tree_offsets : ndarray of shape (n_trees + 1, 3)
        The start of each tree in the three arrays above.
    node_weights : ndarray of shape (n_nodes,) or (0,)
        The total weight of each node's training rows; in boosting, their Hessian sum.
    n_features : int
    """

    nodes: IntArray
    category_lists: Array
    leaf_values: FloatArray
    tree_offsets: IntArray
    node_weights: FloatArray
    n_features: int

    def __len__(self) -> int:
        return len(self.tree_offsets) - 1

    def __getitem__(self, index: int) -> TreeEnsemble:
        offsets = self.tree_offsets[index : index + 2]
        node_slice, list_slice, value_slice = (slice(start, stop) for start, stop in offsets.T.tolist())
        return TreeEnsemble(
            nodes=self.nodes[node_slice],
            category_lists=self.category_lists[list_slice],
            leaf_values=self.leaf_values[value_slice],
            tree_offsets=offsets - self.tree_offsets[index],
            node_weights=self.node_weights[node_slice],
            n_features=self.n_features,
        )

    def validate_state(self) -> None:
        arrays = (self.nodes, self.category_lists, self.leaf_values, self.tree_offsets)
        layouts = [(array.dtype.name, array.ndim) for array in arrays]
        expected_layouts = [("int64", 2), ("uint16", 1), ("float64", 2), ("int64", 2)]
        require_invariant(layouts == expected_layouts, "the tree arrays have the wrong dtypes")
        lengths = [len(array) for array in arrays[:3]]
        tree_lengths = np.diff(self.tree_offsets, axis=0)
        require_invariant(
            self.nodes.shape[1] == 2 and self.tree_offsets[[0, -1]].tolist() == [[0, 0, 0], lengths],
            "the tree offsets do not match the array lengths",
        )
        require_invariant(tree_lengths.min() >= 0 and tree_lengths[:, 0].min() > 0, "a tree is empty")
        require_invariant(len(self.node_weights) in (0, len(self.nodes)), "the node weights have the wrong length")
        for index in range(len(self)):
            self[index]._validate_nodes()

    def _validate_nodes(self) -> None:
        """Check that the nodes of a single tree form a binary tree, and that all their indices are in bounds."""
        payloads, headers = self.nodes.T
        n_nodes = len(headers)
        is_leaf = headers & LEAF > 0
        has_list = headers & CATEGORY_LIST > 0
        left_children = headers >> CHILD_SHIFT
        has_valid_children = (left_children > np.arange(n_nodes)) & (left_children + 1 < n_nodes)
        list_stops = (payloads >> LIST_START_SHIFT) + (payloads & LIST_COUNT_MASK)
        has_valid_list = (payloads >= 0) & (list_stops <= len(self.category_lists))
        is_valid_split = has_valid_children & (self.split_features < self.n_features) & (has_valid_list | ~has_list)
        n_values, n_outputs = self.leaf_values.shape
        is_valid_leaf = (-n_outputs <= payloads) & (payloads < n_values) & (headers == LEAF)
        require_invariant(
            np.where(is_leaf, is_valid_leaf, is_valid_split).all(), "a tree node has an index that is out of bounds"
        )
        n_distinct_children = np.count_nonzero(np.bincount(left_children[~is_leaf]))
        require_invariant(
            n_nodes == 2 * np.count_nonzero(~is_leaf) + 1 == 2 * n_distinct_children + 1,
            "the nodes do not form a binary tree",
        )

    @classmethod
    def from_ensembles(cls, ensembles: Sequence[TreeEnsemble]) -> TreeEnsemble:
        """Concatenate the trees of `ensembles`."""
        tree_lengths = [ensemble.tree_offsets[1:] - ensemble.tree_offsets[:-1] for ensemble in ensembles]
        return cls(
            nodes=np.concatenate([ensemble.nodes for ensemble in ensembles]),
            category_lists=np.concatenate([ensemble.category_lists for ensemble in ensembles]),
            leaf_values=np.concatenate([ensemble.leaf_values for ensemble in ensembles]),
            tree_offsets=np.concatenate([np.zeros((1, 3), dtype=np.int64), *tree_lengths]).cumsum(axis=0),
            node_weights=np.concatenate([ensemble.node_weights for ensemble in ensembles]),
            n_features=ensembles[0].n_features,
        )

    @property
    def split_features(self) -> IntArray:
        """The feature index of each node, which is 0 for a leaf."""
        return (self.nodes[:, 1] & LOW_WORD) >> FEATURE_SHIFT

    @cached_property
    def _has_categorical_splits(self) -> bool:
        return bool(np.bitwise_or.reduce(self.nodes[:, 1]) & (CATEGORY_MASK | CATEGORY_LIST))

    @property
    def _is_input_scan_amortized(self) -> bool:
        """Whether there are enough trees that one extra read of the feature matrix is cheap in comparison."""
        return 4 * len(self) > self.n_features

    @cached_property
    def _should_use_small_tree_kernel(self) -> bool:
        """Whether `small_tree_kernels` supports these trees, and is faster despite copying the feature matrix."""
        payloads, headers = self.nodes.T
        return bool(
            self.leaf_values.shape[1] == 1
            and self._is_input_scan_amortized
            and np.diff(self.tree_offsets[:, 0]).max() <= small_tree_kernels.MAX_NODES
            and not (headers & CATEGORY_LIST).any()
            and (payloads[headers == LEAF] >= 0).all()
        )

    def _choose_traversal_mode(self, feature_matrix: FloatArray) -> int:
        if self._has_categorical_splits:
            return traversal_kernels.CATEGORICAL_MODE
        if self._is_input_scan_amortized and not screen_values(feature_matrix.reshape(-1))[0]:
            return traversal_kernels.NUMERIC_MODE
        return traversal_kernels.MISSING_MODE

    def get_leaf_value(self, leaf: int) -> FloatArray:
        """Return the prediction, of shape (n_outputs,), of node `leaf` of a single tree."""
        payload = self.nodes[leaf, 0]
        return self.leaf_values[payload] if payload >= 0 else np.eye(1, self.leaf_values.shape[1], -1 - payload)[0]

    def find_leaves(self, feature_matrix: FloatArray) -> IntArray:
        """Return the node index of each row's leaf in a single tree."""
        leaves = np.empty(len(feature_matrix), dtype=np.uint32)
        traversal_kernels.find_leaves(
            make_read_only_view(self.nodes),
            make_read_only_view(self.category_lists),
            self._choose_traversal_mode(feature_matrix),
            make_read_only_view(feature_matrix),
            leaves,
        )
        return leaves

    def predict(self, feature_matrix: FloatArray) -> FloatArray:
        """Return the mean prediction of the trees, of shape (n_rows, n_outputs)."""
        means = np.empty((len(feature_matrix), self.leaf_values.shape[1]))
        self._predict_in_chunks(feature_matrix, lambda rows, totals: np.divide(totals, len(self), out=means[rows]))
        return means

    def predict_class_indices(self, feature_matrix: FloatArray) -> IntArray:
        """Return the index of the class with the largest mean probability, of shape (n_rows,)."""
        indices = np.empty(len(feature_matrix), dtype=np.intp)
        self._predict_in_chunks(
            feature_matrix, lambda rows, totals: traversal_kernels.argmax_rows(totals, indices[rows])
        )
        return indices

    def _predict_in_chunks(
        self, feature_matrix: FloatArray, write_result: Callable[[slice, FloatArray], object]
    ) -> None:
        """Call ``write_result(rows, totals)`` for each chunk of rows, with the sum of the trees' predictions."""
        nodes, category_lists, leaf_values, tree_offsets, feature_matrix = map(
            make_read_only_view, (self.nodes, self.category_lists, self.leaf_values, self.tree_offsets, feature_matrix)
        )
        n_rows = len(feature_matrix)
        # Each chunk loads every tree into the cache, so chunks are as large as two threads allow.
        n_chunks = 2 * -(-n_rows // _ROWS_PER_CHUNK_PAIR) if n_rows * len(self) > _MIN_TRAVERSALS_FOR_THREADS else 1

        def predict_chunk(rows: slice) -> None:
            chunk = feature_matrix[rows]
            totals = np.zeros((len(chunk), leaf_values.shape[1]))
            mode = self._choose_traversal_mode(chunk)
            for trees in make_slices(len(self), max(1, _TRAVERSALS_PER_CALL // len(chunk))):
                raise_if_cancelled()
                offsets = tree_offsets[trees.start : trees.stop + 1]
                if self._should_use_small_tree_kernel:
                    small_tree_kernels.add_predictions(nodes, leaf_values, offsets, chunk, totals)
                else:
                    traversal_kernels.add_predictions(nodes, category_lists, leaf_values, offsets, mode, chunk, totals)
            write_result(rows, totals)

        map_in_threads(predict_chunk, make_slices(n_rows, -(-n_rows // n_chunks)))
