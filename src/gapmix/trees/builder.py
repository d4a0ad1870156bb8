"""The CART tree builder, used by single trees, forests and the imputer."""

import numpy as np

from gapmix.parallel.threads import raise_if_cancelled
from gapmix.trees import builder_kernels, pruning_kernels, traversal_kernels
from gapmix.trees.builder_kernels import LIST_LENGTH, MAX_HISTOGRAM_BINS, NODE_COUNT, STACK_SIZE
from gapmix.trees.ensemble import TreeEnsemble
from gapmix.trees.params import TreeParams
from gapmix.trees.ranking import RankedFeatures
from gapmix.trees.workspaces import TreeWorkspace
from gapmix.utils.arrays import make_read_only_view
from gapmix.utils.progress import report_progress
from gapmix.utils.typing import Array, BoolArray, FloatArray, IntArray

NO_MONOTONE_CONSTRAINTS = np.empty(0, dtype=np.int64)
_NO_PRUNING = np.empty(0, dtype=np.bool_)
_CELLS_PER_CALL = 1 << 23  # short kernel calls keep Ctrl-C and the progress bar responsive
_MAX_ENTROPY_TABLE_SIZE = 1 << 22
_EXACT_HISTOGRAM_SIZE = 1 << 17
_SIMD_PADDING = 8


def build_entropy_table(total_weight: float, has_integer_weights: bool) -> FloatArray:
    """Return ``n * log(n)`` for n up to `total_weight`, or an empty array if the kernels must compute logarithms."""
    if not has_integer_weights or total_weight >= _MAX_ENTROPY_TABLE_SIZE:
        return np.empty(0)
    counts = np.arange(int(total_weight) + 1, dtype=float)
    return counts * np.log(np.maximum(counts, 1.0))


def argsort_targets(targets: FloatArray, n_classes: int) -> IntArray:
    """Return the stable argsort of `targets`. Class indices are cast to a small integer type, which sorts faster."""
    return np.argsort(targets.astype(np.min_scalar_type(n_classes)) if n_classes else targets, kind="stable")


def _allocate_workspace(
    features: RankedFeatures,
    params: TreeParams,
    entropy_table: FloatArray,
    excluded_feature: int,
    monotone_constraints: IntArray,
) -> TreeWorkspace:
    """Allocate buffers that are large enough for any tree on `features`."""
    n_features, n_rows = features.ranks.shape
    n_statistics = max(params.n_classes, 1) + 2
    max_groups = int(features.n_levels.max()) + 2
    histogram_size = max(2 * min(max_groups, n_rows), 4 * (MAX_HISTOGRAM_BINS + 2)) * n_statistics
    if params.exact_splits:
        histogram_size = max(histogram_size, _EXACT_HISTOGRAM_SIZE)
    max_nodes = min(2 * n_rows + 1, 2 << min(params.max_depth, 40))
    is_constrained = monotone_constraints.any()

    nodes = np.empty((max_nodes, 2), dtype=np.int64)
    weights = np.empty(n_rows)
    row_indices, keys, class_indices, sort_order, scratch = np.empty((5, n_rows + _SIMD_PADDING), dtype=np.uint32)
    node_statistics, left_statistics, principal_axis, score_scale = np.empty((4, n_statistics))
    group_levels, level_groups, is_left_group = np.zeros((3, max_groups), dtype=np.uint32)
    return TreeWorkspace(
        row_indices=row_indices,
        keys=keys,
        class_indices=class_indices,
        sort_order=sort_order,
        scratch=scratch,
        weighted_targets=weights if params.n_classes else np.empty(n_rows),
        weights=weights,
        radix_counts=np.empty(2 * 256, dtype=np.uint32),
        histogram=np.empty(histogram_size),
        entropy_table=entropy_table,
        node_statistics=node_statistics,
        left_statistics=left_statistics,
        principal_axis=principal_axis,
        score_scale=score_scale,
        group_levels=group_levels,
        level_groups=level_groups,
        is_left_group=is_left_group,
        group_order=np.empty(2 * max_groups, dtype=np.uint32),
        group_scores=np.empty(2 * max_groups),
        candidate_features=np.flatnonzero(np.arange(n_features) != excluded_feature),
        rng_state=np.empty(1, dtype=np.uint64),
        counters=np.empty(3, dtype=np.int64),
        node_stack=np.empty(max_nodes, dtype=np.int64),
        node_info=np.empty((max_nodes, 4), dtype=np.int64),
        split_gains=np.empty(max_nodes),
        nodes=nodes,
        thresholds=nodes.view(np.float64),
        category_lists=np.empty(4 * max_groups, dtype=np.uint16),
        monotone_constraints=monotone_constraints if is_constrained else NO_MONOTONE_CONSTRAINTS,
        value_bounds=np.tile([-np.inf, np.inf], (max_nodes, 1)) if is_constrained else np.empty((0, 2)),
        active_constraint=np.zeros(4),
    )


class TreeBuilder:
    """Grows trees one at a time on a single thread, reusing its workspace.

    Parameters
    ----------
    features : RankedFeatures
    targets : ndarray of shape (n_rows,)
        Class indices as floats, or regression targets.
    params : TreeParams
    entropy_table : ndarray
        From `build_entropy_table`.
    excluded_feature : int, default=-1
        A feature that is never split on.
    monotone_constraints : ndarray of shape (n_features,) or (0,)
        1 for an increasing feature, -1 for a decreasing one, and 0 for no constraint.
    """

    def __init__(
        self,
        features: RankedFeatures,
        targets: FloatArray,
        params: TreeParams,
        entropy_table: FloatArray,
        excluded_feature: int = -1,
        monotone_constraints: IntArray = NO_MONOTONE_CONSTRAINTS,
    ) -> None:
        self._features = features
        self._targets = make_read_only_view(targets)
        self._params = params
        # The kernels require the rows to be sorted by class.
        self._needs_sorting = params.n_classes > 0 and (targets[1:] < targets[:-1]).any()
        self._workspace = _allocate_workspace(features, params, entropy_table, excluded_feature, monotone_constraints)

    def grow_tree(self, weights: FloatArray, seed: int) -> None:
        """Grow a tree on the rows with positive `weights`. Call `export_tree` to obtain it."""
        self._weights = make_read_only_view(weights)
        row_indices = np.flatnonzero(weights > 0)
        if self._needs_sorting:
            row_indices = row_indices[argsort_targets(self._targets[row_indices], self._params.n_classes)]
        workspace = self._workspace
        workspace.row_indices[: len(row_indices)] = row_indices
        workspace.rng_state[0] = seed
        counters = workspace.counters
        counters[STACK_SIZE], counters[NODE_COUNT], counters[LIST_LENGTH] = 1, 1, 0
        workspace.node_stack[0] = 0
        workspace.node_info[0] = (0, len(row_indices), 0, 0)
        while counters[STACK_SIZE]:
            raise_if_cancelled()
            report_progress()
            capacity = len(workspace.category_lists)
            if counters[LIST_LENGTH] + len(workspace.group_levels) > capacity:
                category_lists = np.resize(workspace.category_lists, 2 * capacity)
                workspace = self._workspace = workspace._replace(category_lists=category_lists)
            builder_kernels.grow_nodes(
                self._features, self._targets, self._weights, self._params, workspace, _CELLS_PER_CALL
            )

    def _get_training_arguments(self) -> tuple[Array, FloatArray, FloatArray, bool]:
        """Return the arguments `row_indices`, `targets`, `weights` and `is_classification` of `pruning_kernels`."""
        return self._workspace.row_indices, self._targets, self._weights, self._params.n_classes > 0

    def export_tree(self, is_pruned: BoolArray = _NO_PRUNING, importances: FloatArray | None = None) -> TreeEnsemble:
        """Return the last grown tree with the nodes in `is_pruned` as leaves. Add its split gains to `importances`."""
        workspace, params = self._workspace, self._params
        n_features = len(self._features.ranks)
        _, n_grown_nodes, list_length = workspace.counters.tolist()
        grown_nodes = workspace.nodes[:n_grown_nodes]
        if params.ccp_alpha or n_grown_nodes >= 2 * params.max_leaf_nodes:
            is_pruned = is_pruned.copy() if len(is_pruned) else np.zeros(n_grown_nodes, dtype=np.bool_)
            pruning_kernels.prune_by_complexity(
                grown_nodes, workspace.split_gains, params.max_leaf_nodes, params.ccp_alpha, is_pruned
            )
        nodes = np.empty((n_grown_nodes, 2), dtype=np.int64)
        node_weights = np.empty(n_grown_nodes if params.store_node_weights else 0)
        leaf_values = np.empty((n_grown_nodes // 2 + 1, max(params.n_classes, 1)))
        n_nodes, n_values = pruning_kernels.finalize_tree(
            grown_nodes,
            workspace.node_info,
            workspace.split_gains,
            *self._get_training_arguments(),
            is_pruned,
            workspace.value_bounds,
            nodes,
            leaf_values,
            node_weights,
            np.zeros(n_features) if importances is None else importances,
        )
        return TreeEnsemble(
            nodes=nodes[:n_nodes],
            category_lists=workspace.category_lists[:list_length].copy(),
            leaf_values=leaf_values[:n_values].copy(),
            tree_offsets=np.array([[0, 0, 0], [n_nodes, list_length, n_values]]),
            node_weights=node_weights[:n_nodes].copy(),
            n_features=n_features,
        )

    def find_pruned_nodes(self, feature_matrix: FloatArray, targets: FloatArray, weights: FloatArray) -> BoolArray:
        """Return the mask of nodes that reduced-error pruning on the given holdout rows turns into leaves."""
        workspace = self._workspace
        n_nodes = int(workspace.counters[NODE_COUNT])
        nodes = workspace.nodes[:n_nodes]
        node_ranges = workspace.node_info[:n_nodes]
        leaves = np.empty(len(feature_matrix), dtype=np.uint32)
        traversal_kernels.find_leaves(
            make_read_only_view(nodes),
            make_read_only_view(workspace.category_lists),
            traversal_kernels.CATEGORICAL_MODE,
            make_read_only_view(feature_matrix),
            leaves,
        )
        # Sorting by the start of each leaf's training rows makes the holdout rows of every node contiguous.
        order = np.argsort(node_ranges[leaves, 0], kind="stable")
        holdout_ranges = node_ranges[leaves[order], 0].searchsorted(node_ranges[:, :2])
        is_pruned = np.empty(n_nodes, dtype=np.bool_)
        pruning_kernels.prune_by_holdout_error(
            nodes,
            node_ranges,
            *self._get_training_arguments(),
            np.empty(max(self._params.n_classes, 1)),
            holdout_ranges,
            targets[order],
            weights[order],
            is_pruned,
        )
        return is_pruned
