"""The preallocated buffers that the tree-growing kernels read and write."""

from typing import NamedTuple

from gapmix.utils.typing import Array, FloatArray, IntArray


class TreeWorkspace(NamedTuple):
    """Scratch arrays of `builder_kernels`, and the tree under construction.

    A *statistics* vector has `width` target sums, then the total weight, then the row count. A *group* is a histogram
    bin of a numeric feature, or a level of a categorical one.
    """

    # One entry for each training row, or for each row of the current node.
    row_indices: Array  # partitioned so that the rows of each node are contiguous
    keys: Array  # the rank, group or split side of the current feature
    class_indices: Array  # the index among the classes that are present in the node
    sort_order: Array
    scratch: Array
    weighted_targets: FloatArray  # weight * centered target; an alias of `weights` in classification
    weights: FloatArray
    # Split search.
    radix_counts: Array
    histogram: FloatArray  # one statistics vector for each group
    entropy_table: FloatArray  # n * log(n), or empty
    node_statistics: FloatArray
    left_statistics: FloatArray
    principal_axis: FloatArray
    score_scale: FloatArray  # entry 0 is the node's weight, or in regression its sum of squared deviations
    # Categorical splits.
    group_levels: Array
    level_groups: Array  # 1 + the group of each level; all zero between calls
    is_left_group: Array
    group_order: Array
    group_scores: FloatArray
    # Growth state.
    candidate_features: IntArray
    rng_state: Array
    counters: IntArray  # the stack size, the node count, and the used length of `category_lists`
    node_stack: IntArray
    node_info: IntArray  # (n_nodes, 4): start and stop in `row_indices`, depth, bit mask of constant features
    # The tree.
    split_gains: FloatArray
    nodes: IntArray
    thresholds: FloatArray  # a float64 view of `nodes`
    category_lists: Array
    # Monotone constraints. The first two are empty if there are none.
    monotone_constraints: IntArray
    value_bounds: FloatArray  # (n_nodes, 2)
    active_constraint: FloatArray  # the current feature's sign, the node's two bounds, and the node's mean target


class BoosterWorkspace(NamedTuple):
    """The training rows and scratch arrays of one booster, for `boosting_kernels`."""

    targets: FloatArray
    weights: FloatArray  # 0 for holdout rows
    n_training_rows: int
    mean_weight: float
    monotone_constraints: IntArray
    predictions: FloatArray  # (n_outputs, n_rows): predicted values, or in classification exp(raw score)
    normalizers: FloatArray  # (n_rows,): the softmax denominators
    mean_abs_gradients: FloatArray  # (n_outputs,): from the previous tree
    noise_gain: FloatArray  # (1,): the expected gain of a split on pure noise
    chunk_bounds: IntArray  # (n_chunks + 1,): the row ranges that threads process
    chunk_totals: FloatArray  # (n_chunks, 2): the number of sampled rows, and the sum of absolute gradients
    row_indices: Array  # the sampled rows, partitioned so that the rows of each node are contiguous
    scratch_row_indices: Array
    gradient_pairs: FloatArray  # (n_rows + 1, 2): the negative gradient and Hessian of each sampled row
    scratch_gradient_pairs: FloatArray
    histograms: FloatArray  # (max_leaf_nodes, 2 * total number of bins)
    bin_scratch: Array  # bins in sorted order, or the split side of each bin
    bin_scores: FloatArray
