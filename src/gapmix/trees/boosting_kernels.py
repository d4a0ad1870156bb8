"""Kernels for gradient boosting on binned features. Each tree is a Newton step, grown leaf-wise on a row sample.

In regression, `BoosterWorkspace.predictions` holds the predicted values. In classification it holds the exponentials of
the raw scores, so that a tree multiplies it, and `normalizers` holds their sum for each row. With two classes the first
class has the raw score 0. A *gradient pair* is a negative gradient and a Hessian, or a sum of them.

A tree under construction is two arrays with one row for each node: the integer `nodes` and the float `node_statistics`.
"""

import math
from collections.abc import Callable
from typing import cast

import numpy as np

from gapmix.jit.decorators import kernel, noalloc_kernel, noalloc_subkernel
from gapmix.jit.simd import add_pair, prefetch_element
from gapmix.trees.binning_kernels import BinMatrix
from gapmix.trees.params import BoostingParams
from gapmix.trees.workspaces import BoosterWorkspace
from gapmix.utils.typing import Array, FloatArray

# The columns of `nodes`. BITSET is the first of four words, which have one bit for each uint8 bin that goes right.
LEFT_CHILD, FEATURE, SPLIT_BIN, DEFAULT_RIGHT, START, STOP, DEPTH, HISTOGRAM_INDEX, BITSET = range(9)
N_NODE_FIELDS = BITSET + 4
# The columns of `node_statistics`.
NEG_GRADIENT, HESSIAN, VALUE, GAIN, LOWER_BOUND, UPPER_BOUND, LEFT_NEG_GRADIENT, LEFT_HESSIAN = range(8)
N_NODE_STATISTICS = 8

_ROWS_PER_BLOCK = 1024
_UNIFORM_SAMPLE_FRACTION = 0.25  # the part of the row sample that is selected regardless of the gradients
_MAX_DELTA_STEP = 4.0  # the bound on a leaf value in classification, before the learning rate
_CATEGORICAL_GAIN_PENALTY = 0.5  # for each level, as a multiple of the gain of a split on noise
_CATEGORICAL_SMOOTHING_ROWS = 8.0  # pseudo-rows at the node's mean that are added to each level before sorting
_to_int64 = cast(Callable[[object], int], np.int64)  # passing a bare literal would compile the callee again


@noalloc_subkernel
def _hash_to_unit_interval(key: int) -> float:
    """Map an integer to a pseudo-random float in [0, 1)."""
    bits = np.uint32(np.uint32(key) * np.uint32(0x9E3779B1))
    bits = np.uint32(np.uint32(bits ^ np.uint32(bits >> np.uint32(15))) * np.uint32(0x85EBCA6B))
    bits = np.uint32(np.uint32(bits ^ np.uint32(bits >> np.uint32(13))) * np.uint32(0xC2B2AE35))
    return np.int32(bits >> np.uint32(1)) * 0.5**31


@noalloc_subkernel
def _is_right_bin(node: Array, n_numeric: int, bin_index: int) -> bool:
    """Return True if the split of `node` sends `bin_index` to the right child."""
    if node[FEATURE] >= n_numeric:
        return node[BITSET + (bin_index >> 6)] >> (bin_index & 63) & 1 == 1
    return bin_index > node[SPLIT_BIN] or (bin_index == 0 and node[DEFAULT_RIGHT] == 1)


@kernel
def sample_rows(workspace: BoosterWorkspace, params: BoostingParams, output: int, seed: int, chunk: int) -> None:
    """Sample the rows of one chunk, with probabilities that increase with the absolute gradient.

    The gradient pairs of the sampled rows are stored after division by their inclusion probability.
    """
    start, stop = workspace.chunk_bounds[chunk], workspace.chunk_bounds[chunk + 1]
    neg_gradients, hessians = np.empty(_ROWS_PER_BLOCK), np.empty(_ROWS_PER_BLOCK)
    sampled_offsets = np.empty(_ROWS_PER_BLOCK + 1, dtype=np.uint32)
    pairs = workspace.gradient_pairs
    label, write_index, abs_gradient_sum = output + (params.n_classes == 2), np.uint64(start), 0.0
    gradient_factor = params.subsample * (1 - _UNIFORM_SAMPLE_FRACTION) / workspace.mean_abs_gradients[output]
    min_probability = params.subsample * _UNIFORM_SAMPLE_FRACTION if params.subsample < 1 else 1.0
    for block_start in range(start, stop, _ROWS_PER_BLOCK):
        block_stop = min(block_start + _ROWS_PER_BLOCK, stop)
        predictions = workspace.predictions[output, block_start:block_stop]
        normalizers = workspace.normalizers[block_start:block_stop]
        targets, weights = workspace.targets[block_start:block_stop], workspace.weights[block_start:block_stop]
        if params.n_classes:
            for i in range(len(predictions)):
                probability = min(predictions[i] / normalizers[i], 1.0)
                neg_gradients[i] = weights[i] * ((1.0 if targets[i] == label else 0.0) - probability)
                hessians[i] = weights[i] * (probability * (1 - probability) + 1e-9)
        else:
            for i in range(len(predictions)):
                neg_gradients[i], hessians[i] = weights[i] * (targets[i] - predictions[i]), weights[i]
        for i in range(len(predictions)):
            abs_gradient_sum += abs(neg_gradients[i])
            probability = min(1.0, min_probability + gradient_factor * abs(neg_gradients[i]))
            factor = (1.0 if _hash_to_unit_interval(seed + block_start + i) < probability else 0.0) / probability
            neg_gradients[i] *= factor
            hessians[i] *= factor
        n_sampled = np.uint64(0)
        for i in range(len(predictions)):
            sampled_offsets[n_sampled] = i
            n_sampled += np.uint64(hessians[i] > 0)
        for index in range(n_sampled):
            i = sampled_offsets[index]
            workspace.row_indices[write_index], pairs[write_index, 0], pairs[write_index, 1] = (
                block_start + i,
                neg_gradients[i],
                hessians[i],
            )
            write_index += np.uint64(1)
    workspace.chunk_totals[chunk, 0], workspace.chunk_totals[chunk, 1] = write_index - start, abs_gradient_sum


@noalloc_kernel
def build_histogram(
    bins: BinMatrix, row_indices: Array, gradient_pairs: FloatArray, start: int, stop: int, histogram: FloatArray
) -> None:
    """Sum the gradient pairs of sampled rows `start` to `stop` by bin, overwriting `histogram`."""
    for i in range(len(histogram)):
        histogram[i] = 0.0
    n_features = bins.row_major.shape[1]
    for i in range(np.uint64(start), np.uint64(stop)):
        prefetch_element(bins.row_major, (row_indices[i + np.uint64(16)], 0))
        row_bins, neg_gradient, hessian = bins.row_major[row_indices[i]], gradient_pairs[i, 0], gradient_pairs[i, 1]
        for feature in range(n_features):
            add_pair(histogram, (2 * (bins.bin_offsets[feature] + row_bins[feature]),), neg_gradient, hessian)


@noalloc_subkernel
def _compute_split_score(
    left_neg_gradient: float,
    left_hessian: float,
    statistics: FloatArray,
    l2: float,
    min_hessian: float,
    monotone_sign: int,
) -> float:
    """Return the sum over both children of ``gradient**2 / (hessian + l2)``, or 0 if the split is invalid."""
    right_neg_gradient, right_hessian = statistics[NEG_GRADIENT] - left_neg_gradient, statistics[HESSIAN] - left_hessian
    is_valid = (min(left_hessian, right_hessian) >= min_hessian) & (
        monotone_sign * (right_neg_gradient * (left_hessian + l2) - left_neg_gradient * (right_hessian + l2)) >= 0
    )
    left_term = left_neg_gradient * left_neg_gradient * (right_hessian + l2)
    numerator = left_term + right_neg_gradient * right_neg_gradient * (left_hessian + l2)
    return numerator / ((left_hessian + l2) * (right_hessian + l2)) if is_valid else 0.0


@noalloc_subkernel
def _sort_categorical_bins(
    histogram: FloatArray, statistics: FloatArray, prior_hessian: float, workspace: BoosterWorkspace
) -> int:
    """Write the non-empty bins to `bin_scratch`, sorted by their smoothed leaf values, and return their number."""
    order, scores = workspace.bin_scratch, workspace.bin_scores
    n_sorted = 0
    for bin_index in range(len(histogram) >> 1):
        if histogram[2 * bin_index + 1] > 1e-3 * prior_hessian:
            score = (histogram[2 * bin_index] + prior_hessian * statistics[NEG_GRADIENT] / statistics[HESSIAN]) / (
                histogram[2 * bin_index + 1] + prior_hessian
            )
            j = n_sorted
            while j and scores[j - 1] > score:
                scores[j], order[j] = scores[j - 1], order[j - 1]
                j -= 1
            scores[j], order[j] = score, bin_index
            n_sorted += 1
    return n_sorted


@noalloc_kernel
def _find_best_split(
    bins: BinMatrix, workspace: BoosterWorkspace, params: BoostingParams, node: Array, statistics: FloatArray, seed: int
) -> None:
    """Write a leaf's best split to `node` and `statistics`, searching a random subset of features and thresholds."""
    statistics[GAIN] = 0.0
    n_rows = node[STOP] - node[START]
    if n_rows < 2 * params.min_samples_leaf or node[DEPTH] >= params.max_depth:
        return
    # Histograms have no row counts, so min_samples_leaf is converted to a minimum Hessian sum.
    hessian_per_row, l2 = statistics[HESSIAN] / (n_rows * workspace.mean_weight), params.l2_regularization
    min_hessian = hessian_per_row * params.min_samples_leaf * (1 - 1e-9)
    parent_score = statistics[NEG_GRADIENT] ** 2 / (statistics[HESSIAN] + l2)
    n_features = bins.row_major.shape[1]
    n_features_to_sample = params.max_features
    for feature in range(n_features):
        if _hash_to_unit_interval(seed + 2 * feature) * (n_features - feature) >= n_features_to_sample:
            continue
        n_features_to_sample -= 1
        histogram = workspace.histograms[
            node[HISTOGRAM_INDEX], 2 * bins.bin_offsets[feature] : 2 * bins.bin_offsets[feature + 1]
        ]
        n_bins = len(histogram) >> 1
        best_score, best_bin, best_default_right, best_neg_gradient, best_hessian = 0.0, 0, 0, 0.0, 0.0
        baseline_score = parent_score
        if feature < bins.n_numeric:
            stride = (n_bins - 2) // params.max_thresholds + 1
            first_candidate = 1 + int(_hash_to_unit_interval(seed + 2 * feature + 1) * stride)
            has_missing, sign = histogram[1] > 1e-3 * hessian_per_row, workspace.monotone_constraints[feature]
            for default_right in range(2 if has_missing else 1):
                neg_gradient, hessian = (0.0, 0.0) if default_right else (histogram[0], histogram[1])
                next_candidate = first_candidate
                for split_bin in range(1, n_bins - 1 + default_right):
                    neg_gradient += histogram[np.uint32(2 * split_bin)]
                    hessian += histogram[np.uint32(2 * split_bin + 1)]
                    if split_bin == next_candidate or split_bin == n_bins - 1:
                        next_candidate += stride
                        score = _compute_split_score(neg_gradient, hessian, statistics, l2, min_hessian, sign)
                        if score > best_score:
                            best_score, best_bin, best_default_right = score, split_bin, default_right
                            best_neg_gradient, best_hessian = neg_gradient, hessian
            best_default_right = best_default_right if has_missing else 2 * best_hessian < statistics[HESSIAN]
        else:
            prior_hessian = _CATEGORICAL_SMOOTHING_ROWS * hessian_per_row
            n_bins = _sort_categorical_bins(histogram, statistics, prior_hessian, workspace)
            neg_gradient = hessian = 0.0
            for split_bin in range(n_bins - 1):
                neg_gradient += histogram[2 * workspace.bin_scratch[split_bin]]
                hessian += histogram[2 * workspace.bin_scratch[split_bin] + 1]
                score = _compute_split_score(neg_gradient, hessian, statistics, l2, min_hessian, 0)
                if score > best_score:
                    best_score, best_bin, best_neg_gradient, best_hessian = score, split_bin, neg_gradient, hessian
            # Sorted by their in-sample values, levels of pure noise gain this much more than a numeric feature.
            baseline_score += _CATEGORICAL_GAIN_PENALTY * max(n_bins - 3, 0) * workspace.noise_gain[0]
        if best_score - baseline_score > statistics[GAIN]:
            statistics[GAIN] = best_score - baseline_score
            statistics[LEFT_NEG_GRADIENT], statistics[LEFT_HESSIAN] = best_neg_gradient, best_hessian
            node[FEATURE], node[SPLIT_BIN], node[DEFAULT_RIGHT] = feature, best_bin, best_default_right
            if feature >= bins.n_numeric:
                _write_bitset(workspace.bin_scratch, n_bins, best_bin, node, statistics)


@noalloc_subkernel
def _write_bitset(sorted_bins: Array, n_bins: int, split_index: int, node: Array, statistics: FloatArray) -> None:
    """Set the bits of the bins that go right. Bin 0 always goes left; empty bins go to the larger child."""
    for word in range(BITSET, N_NODE_FIELDS):
        node[word] = -1 if 2 * statistics[LEFT_HESSIAN] < statistics[HESSIAN] else 0
    for index in range(n_bins):
        word, bit = BITSET + (sorted_bins[index] >> 6), np.int64(1) << (sorted_bins[index] & 63)
        node[word] = node[word] | bit if index > split_index else node[word] & ~bit
    if node[BITSET] & 1:
        for word in range(BITSET, N_NODE_FIELDS):
            node[word] = ~node[word]
        statistics[LEFT_NEG_GRADIENT] = statistics[NEG_GRADIENT] - statistics[LEFT_NEG_GRADIENT]
        statistics[LEFT_HESSIAN] = statistics[HESSIAN] - statistics[LEFT_HESSIAN]


@noalloc_subkernel
def _partition_rows(bins: BinMatrix, workspace: BoosterWorkspace, node: Array) -> int:
    """Stably partition the sampled rows of a leaf by its split, and return the start of the right child."""
    feature, bin_sides = node[FEATURE], workspace.bin_scratch
    for bin_index in range(bins.bin_offsets[feature + 1] - bins.bin_offsets[feature]):
        bin_sides[bin_index] = _is_right_bin(node, bins.n_numeric, bin_index)
    feature_bins, rows, pairs = bins.feature_major[feature], workspace.row_indices, workspace.gradient_pairs
    right_rows, right_pairs = workspace.scratch_row_indices, workspace.scratch_gradient_pairs
    left_stop, n_right = np.uint64(node[START]), np.uint64(0)
    for i in range(np.uint64(node[START]), np.uint64(node[STOP])):
        row, neg_gradient, hessian = rows[i], pairs[i, 0], pairs[i, 1]
        rows[left_stop] = right_rows[n_right] = row
        pairs[left_stop, 0] = right_pairs[n_right, 0] = neg_gradient
        pairs[left_stop, 1] = right_pairs[n_right, 1] = hessian
        side = np.uint64(bin_sides[feature_bins[row]])
        left_stop, n_right = left_stop + np.uint64(1) - side, n_right + side
    for i in range(n_right):
        rows[left_stop + i] = right_rows[i]
        pairs[left_stop + i, 0], pairs[left_stop + i, 1] = right_pairs[i, 0], right_pairs[i, 1]
    return _to_int64(left_stop)


@noalloc_subkernel
def _initialize_root(
    workspace: BoosterWorkspace, params: BoostingParams, output: int, node: Array, statistics: FloatArray
) -> None:
    """Concatenate the row samples of all chunks, and compute the statistics of the root."""
    rows, pairs, chunk_bounds = workspace.row_indices, workspace.gradient_pairs, workspace.chunk_bounds
    n_sampled, abs_gradient_sum = np.uint64(0), 0.0
    neg_gradient = hessian = squared_gradient_sum = 0.0
    for chunk in range(len(workspace.chunk_totals)):
        abs_gradient_sum += workspace.chunk_totals[chunk, 1]
        for i in range(
            np.uint64(chunk_bounds[chunk]), np.uint64(chunk_bounds[chunk] + workspace.chunk_totals[chunk, 0])
        ):
            rows[n_sampled], pairs[n_sampled, 0], pairs[n_sampled, 1] = rows[i], pairs[i, 0], pairs[i, 1]
            neg_gradient += pairs[n_sampled, 0]
            squared_gradient_sum += pairs[n_sampled, 0] ** 2
            hessian += pairs[n_sampled, 1]
            n_sampled += np.uint64(1)
    workspace.mean_abs_gradients[output] = abs_gradient_sum / workspace.n_training_rows + 1e-300
    workspace.noise_gain[0] = squared_gradient_sum / (hessian + 1e-300)
    node[STOP] = n_sampled
    statistics[NEG_GRADIENT], statistics[HESSIAN] = neg_gradient, hessian + 1e-300
    statistics[LOWER_BOUND], statistics[UPPER_BOUND] = -math.inf, math.inf
    if params.n_classes:
        statistics[LOWER_BOUND], statistics[UPPER_BOUND] = -_MAX_DELTA_STEP, _MAX_DELTA_STEP
    value = neg_gradient / (statistics[HESSIAN] + params.l2_regularization)
    statistics[VALUE] = min(max(value, statistics[LOWER_BOUND]), statistics[UPPER_BOUND])


@noalloc_subkernel
def _split_leaf(
    bins: BinMatrix,
    workspace: BoosterWorkspace,
    params: BoostingParams,
    nodes: Array,
    node_statistics: FloatArray,
    parent: int,
    left: int,
) -> int:
    """Create the children `left` and ``left + 1`` of `parent`, and return the one with fewer rows.

    The larger child reuses the parent's histogram buffer.
    """
    node, statistics = nodes[parent], node_statistics[parent]
    right = left + 1
    right_start = _partition_rows(bins, workspace, node)
    smaller_child = right if 2 * right_start > node[START] + node[STOP] else left
    node[LEFT_CHILD] = left
    nodes[left, START], nodes[left, STOP] = node[START], right_start
    nodes[right, START], nodes[right, STOP] = right_start, node[STOP]
    node_statistics[left, NEG_GRADIENT] = statistics[LEFT_NEG_GRADIENT]
    node_statistics[left, HESSIAN] = statistics[LEFT_HESSIAN]
    node_statistics[right, NEG_GRADIENT] = statistics[NEG_GRADIENT] - statistics[LEFT_NEG_GRADIENT]
    node_statistics[right, HESSIAN] = statistics[HESSIAN] - statistics[LEFT_HESSIAN]
    for child in range(left, left + 2):
        nodes[child, DEPTH] = node[DEPTH] + 1
        nodes[child, HISTOGRAM_INDEX] = right >> 1 if child == smaller_child else node[HISTOGRAM_INDEX]
        value = node_statistics[child, NEG_GRADIENT] / (node_statistics[child, HESSIAN] + params.l2_regularization)
        node_statistics[child, VALUE] = min(max(value, statistics[LOWER_BOUND]), statistics[UPPER_BOUND])
        node_statistics[child, LOWER_BOUND] = statistics[LOWER_BOUND]
        node_statistics[child, UPPER_BOUND] = statistics[UPPER_BOUND]
    sign = workspace.monotone_constraints[node[FEATURE]]
    if sign:
        midpoint = (node_statistics[left, VALUE] + node_statistics[right, VALUE]) / 2
        lower_child, upper_child = (left, right) if sign > 0 else (right, left)
        node_statistics[lower_child, UPPER_BOUND] = node_statistics[upper_child, LOWER_BOUND] = midpoint
    return smaller_child


@noalloc_kernel
def advance_tree(
    bins: BinMatrix,
    workspace: BoosterWorkspace,
    params: BoostingParams,
    output: int,
    seed: int,
    nodes: Array,
    node_statistics: FloatArray,
    last_node: int,
) -> int:
    """Split the best leaf. Return the node whose histogram the caller must build next, or -1 if the tree is complete.

    `last_node` is the previous return value. For a new tree it is -1, and `nodes` is all zeros.
    """
    if last_node < 0:
        _initialize_root(workspace, params, output, nodes[0], node_statistics[0])
        return 0
    first_new_node = last_node - 1 + (last_node & 1) if last_node else 0
    n_nodes = first_new_node + 2 if last_node else 1
    if last_node:  # the sibling's histogram is the parent's minus that of `last_node`
        sibling_histogram = workspace.histograms[nodes[2 * first_new_node + 1 - last_node, HISTOGRAM_INDEX]]
        histogram = workspace.histograms[nodes[last_node, HISTOGRAM_INDEX]]
        for i in range(len(sibling_histogram)):
            sibling_histogram[i] -= histogram[i]
    for node in range(first_new_node, n_nodes):
        node_seed = ~seed + 2 * node * bins.row_major.shape[1]
        _find_best_split(bins, workspace, params, nodes[node], node_statistics[node], node_seed)
    best_leaf, best_gain = -1, 1e-9 * workspace.noise_gain[0]
    for node in range(n_nodes):
        if not nodes[node, LEFT_CHILD] and node_statistics[node, GAIN] > best_gain:
            best_leaf, best_gain = node, node_statistics[node, GAIN]
    if best_leaf < 0:
        return -1
    smaller_child = _split_leaf(bins, workspace, params, nodes, node_statistics, best_leaf, n_nodes)
    return smaller_child if n_nodes + 2 < len(nodes) else -1


@kernel
def update_predictions(
    bins: BinMatrix,
    workspace: BoosterWorkspace,
    params: BoostingParams,
    output: int,
    nodes: Array,
    node_statistics: FloatArray,
    chunk: int,
) -> None:
    """Add a tree to the predictions of one chunk. Each split is one loop over a column, which vectorizes."""
    split_nodes, updates = np.zeros(len(nodes) >> 1, dtype=np.int64), np.empty(len(nodes))
    n_splits = 0
    for index in range(len(nodes)):
        step = params.learning_rate * node_statistics[index, VALUE]
        updates[index] = math.exp(step) if params.n_classes else step
        if nodes[index, LEFT_CHILD]:
            split_nodes[nodes[index, LEFT_CHILD] >> 1] = index
            n_splits += 1
    row_nodes = np.empty(4 * _ROWS_PER_BLOCK, dtype=np.uint16)
    for block_start in range(workspace.chunk_bounds[chunk], workspace.chunk_bounds[chunk + 1], len(row_nodes)):
        block_stop = min(block_start + len(row_nodes), workspace.chunk_bounds[chunk + 1])
        for i in range(block_stop - block_start):
            row_nodes[i] = 0
        for split in range(n_splits):
            node, parent = nodes[split_nodes[split]], np.uint16(split_nodes[split])
            feature, left_child = node[FEATURE], np.uint16(node[LEFT_CHILD])
            feature_bins = bins.feature_major[feature, block_start:block_stop]
            if feature < bins.n_numeric:
                shift = np.uint8(node[DEFAULT_RIGHT])  # subtracting 1 wraps the missing bin around to the largest
                split_bin = np.uint8(node[SPLIT_BIN] - shift)
                for i in range(len(feature_bins)):
                    child = np.uint16(left_child + np.uint16(np.uint8(feature_bins[i] - shift) > split_bin))
                    row_nodes[i] = child if row_nodes[i] == parent else row_nodes[i]
                continue
            for word in range((bins.bin_offsets[feature + 1] - bins.bin_offsets[feature] + 31) >> 5):
                bits, word_index = np.uint32(node[BITSET + (word >> 1)] >> (32 * (word & 1))), np.uint8(word)
                for i in range(len(feature_bins)):
                    side = np.uint32(bits >> np.uint32(feature_bins[i] & np.uint8(31))) & np.uint32(1)
                    is_affected = (row_nodes[i] == parent) & (np.uint8(feature_bins[i] >> np.uint8(5)) == word_index)
                    row_nodes[i] = np.uint16(left_child + np.uint16(side)) if is_affected else row_nodes[i]
        predictions = workspace.predictions[output, block_start:block_stop]
        normalizers = workspace.normalizers[block_start:block_stop]
        if params.n_classes:
            for i in range(len(predictions)):
                updated = predictions[i] * updates[row_nodes[i]]
                normalizers[i] += updated - predictions[i]
                predictions[i] = updated
        else:
            for i in range(len(predictions)):
                predictions[i] += updates[row_nodes[i]]


@kernel
def run_boosting_rounds(
    bins: BinMatrix,
    workspace: BoosterWorkspace,
    params: BoostingParams,
    seeds: Array,
    nodes: Array,
    node_statistics: FloatArray,
) -> None:
    """Grow and apply one tree for each entry of `seeds`, of shape (n_rounds, n_outputs), on a single thread."""
    for round_index in range(len(seeds)):
        for output in range(seeds.shape[1]):
            seed = seeds[round_index, output]
            tree_nodes, tree_statistics = nodes[round_index, output], node_statistics[round_index, output]
            sample_rows(workspace, params, output, seed, _to_int64(0))
            node_index = _to_int64(-1)
            while True:
                node_index = advance_tree(
                    bins, workspace, params, output, seed, tree_nodes, tree_statistics, node_index
                )
                if node_index < 0:
                    break
                node = tree_nodes[node_index]
                histogram = workspace.histograms[node[HISTOGRAM_INDEX]]
                build_histogram(
                    bins, workspace.row_indices, workspace.gradient_pairs, node[START], node[STOP], histogram
                )
            update_predictions(bins, workspace, params, output, tree_nodes, tree_statistics, _to_int64(0))
