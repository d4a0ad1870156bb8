"""Train gradient boosted trees: one booster for each holdout set, with joint early stopping, and then averaged."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from gapmix.parallel.threads import make_slices, map_in_threads, raise_if_cancelled
from gapmix.trees import boosting_kernels as kernels
from gapmix.trees.binned_features import BinnedFeatures
from gapmix.trees.binning_kernels import MAX_BINS
from gapmix.trees.boosted_trees import BoostedTrees, convert_to_log_probabilities
from gapmix.trees.boosting_kernels import (
    BITSET,
    DEFAULT_RIGHT,
    FEATURE,
    GAIN,
    HESSIAN,
    HISTOGRAM_INDEX,
    LEFT_CHILD,
    SPLIT_BIN,
    START,
    STOP,
    VALUE,
)
from gapmix.trees.ensemble import TreeEnsemble
from gapmix.trees.node_format import (
    CATEGORY_LIST,
    CATEGORY_MASK,
    CHILD_SHIFT,
    FEATURE_SHIFT,
    LEAF,
    LIST_START_SHIFT,
    MAX_MASK_LEVELS,
    MISSING_RIGHT,
)
from gapmix.trees.params import BoostingParams
from gapmix.trees.thresholds import TREE_THRESHOLDS
from gapmix.trees.workspaces import BoosterWorkspace
from gapmix.utils.arrays import make_read_only_view, sum_by_group
from gapmix.utils.memory import check_memory
from gapmix.utils.progress import report_progress
from gapmix.utils.seeds import make_rng
from gapmix.utils.typing import Array, BoolArray, FloatArray, IntArray

_ROWS_PER_CHUNK = 1 << 16
_CELLS_PER_TASK = 1 << 17
_MAX_HISTOGRAM_TASKS = 8
_PREFETCH_PADDING = 32


def choose_default_subsample(n_rows: int) -> float:
    """Return the fraction of the rows that each tree samples under ``subsample="auto"``."""
    fraction = TREE_THRESHOLDS.default_subsample
    return float(min(fraction, (TREE_THRESHOLDS.subsample_reference_rows / max(n_rows, 1)) ** 0.5 * fraction))


def choose_max_thresholds(n_rows: int) -> int:
    """Return the number of thresholds that a node evaluates for each numeric feature."""
    return min(max(n_rows // TREE_THRESHOLDS.rows_per_threshold, TREE_THRESHOLDS.min_thresholds), MAX_BINS)


class Booster:
    """One sequence of boosted trees, and its current predictions for all rows.

    Regression targets must be standardized. Rows in `holdout_mask` are predicted but not trained on.
    """

    def __init__(
        self, trainer: BoostingTrainer, holdout_mask: BoolArray, intercepts: FloatArray, seed: int, is_threaded: bool
    ) -> None:
        self.holdout_rows = np.flatnonzero(holdout_mask)
        self._bins = trainer.features.bins
        self._params = trainer.params
        self._rng = np.random.default_rng(seed)
        self._node_batches: list[Array] = []
        self._statistics_batches: list[FloatArray] = []
        n_rows, n_outputs = len(holdout_mask), len(intercepts)
        weights = trainer.weights * ~holdout_mask
        chunk_starts = [chunk.start for chunk in make_slices(n_rows, _ROWS_PER_CHUNK if is_threaded else n_rows)]
        initial_predictions = np.exp(intercepts) if self._params.n_classes else intercepts
        row_indices, scratch_row_indices = np.zeros((2, n_rows + _PREFETCH_PADDING), dtype=np.uint32)
        gradient_pairs, scratch_gradient_pairs = np.empty((2, n_rows + 1, 2))
        self._workspace = BoosterWorkspace(
            targets=make_read_only_view(trainer.targets),
            weights=weights,
            n_training_rows=max(1, int(np.count_nonzero(weights))),
            mean_weight=float(trainer.weights[trainer.weights > 0].mean()),
            monotone_constraints=trainer.monotone_constraints,
            predictions=initial_predictions[:, None].repeat(n_rows, axis=1),
            normalizers=np.empty(n_rows),
            mean_abs_gradients=np.full(n_outputs, 1 / max(n_outputs, 2)),
            noise_gain=np.empty(1),
            chunk_bounds=np.array([*chunk_starts, n_rows]),
            chunk_totals=np.empty((len(chunk_starts), 2)),
            row_indices=row_indices,
            scratch_row_indices=scratch_row_indices,
            gradient_pairs=gradient_pairs,
            scratch_gradient_pairs=scratch_gradient_pairs,
            histograms=np.empty((self._params.max_leaf_nodes, 2 * int(self._bins.bin_offsets[-1]))),
            bin_scratch=np.empty(MAX_BINS, dtype=np.uint8),
            bin_scores=np.empty(MAX_BINS),
        )

    def run_rounds(self, n_rounds: int) -> FloatArray:
        """Run `n_rounds` more rounds, and return the raw scores of the holdout rows: (n_outputs, n_holdout_rows)."""
        raise_if_cancelled()
        workspace, params = self._workspace, self._params
        n_outputs = len(workspace.predictions)
        shape = (n_rounds, n_outputs, 2 * params.max_leaf_nodes - 1)
        nodes = np.zeros((*shape, kernels.N_NODE_FIELDS), dtype=np.int64)
        node_statistics = np.zeros((*shape, kernels.N_NODE_STATISTICS))
        seeds = self._rng.integers(1 << 32, size=(n_rounds, n_outputs))
        if params.n_classes:
            # Recompute the softmax denominators, so that rounding errors do not accumulate.
            workspace.predictions.clip(1e-100, 1e100, out=workspace.predictions)
            reference_class_term = 1.0 if n_outputs == 1 else 0.0
            np.add(workspace.predictions.sum(axis=0), reference_class_term, out=workspace.normalizers)
        if len(workspace.chunk_totals) == 1:
            kernels.run_boosting_rounds(self._bins, workspace, params, seeds, nodes, node_statistics)
        else:
            for round_index, output in np.ndindex(seeds.shape):
                index = (round_index, output)
                self._grow_tree_in_threads(output, int(seeds[index]), nodes[index], node_statistics[index])
        self._node_batches.append(nodes)
        self._statistics_batches.append(node_statistics)
        predictions = workspace.predictions[:, self.holdout_rows]
        return np.log(predictions) if params.n_classes else predictions

    def collect_nodes(self, n_rounds: int) -> Array:
        """Return the `nodes` of the first `n_rounds` rounds: (n_rounds, n_outputs, max_nodes, N_NODE_FIELDS)."""
        return np.concatenate(self._node_batches)[:n_rounds]

    def collect_node_statistics(self, n_rounds: int) -> FloatArray:
        """Return the `node_statistics` that match `collect_nodes`."""
        return np.concatenate(self._statistics_batches)[:n_rounds]

    def _grow_tree_in_threads(self, output: int, seed: int, nodes: Array, node_statistics: FloatArray) -> None:
        bins, workspace, params = self._bins, self._workspace, self._params
        chunks = range(len(workspace.chunk_totals))
        map_in_threads(partial(kernels.sample_rows, workspace, params, output, seed), chunks)
        advance_tree = partial(kernels.advance_tree, bins, workspace, params, output, seed, nodes, node_statistics)
        node = advance_tree(-1)
        while node >= 0:
            self._build_histogram_in_threads(*nodes[node, [START, STOP, HISTOGRAM_INDEX]].tolist())
            node = advance_tree(node)
        map_in_threads(
            partial(kernels.update_predictions, bins, workspace, params, output, nodes, node_statistics), chunks
        )

    def _build_histogram_in_threads(self, start: int, stop: int, histogram_index: int) -> None:
        workspace = self._workspace
        n_cells = (stop - start) * len(self._bins.feature_major)
        n_tasks = 1
        if n_cells >= _CELLS_PER_TASK:
            n_tasks = min(2 + n_cells // (32 * _CELLS_PER_TASK) * 2, _MAX_HISTOGRAM_TASKS)
        histograms = [workspace.histograms[histogram_index], *np.empty((n_tasks - 1, workspace.histograms.shape[1]))]
        bounds = [start + (stop - start) * task // n_tasks for task in range(n_tasks + 1)]
        build_histogram = partial(kernels.build_histogram, self._bins, workspace.row_indices, workspace.gradient_pairs)
        map_in_threads(lambda task: build_histogram(bounds[task], bounds[task + 1], histograms[task]), range(n_tasks))
        for histogram in histograms[1:]:
            histograms[0] += histogram


class BoostingResult(NamedTuple):
    """The result of `BoostingTrainer.train_boosters`.

    Attributes
    ----------
    model : BoostedTrees
    n_rounds : int
        The number of rounds in `model`.
    feature_gains : ndarray of shape (n_features,)
        The total split gain of each feature.
    holdout_scores : ndarray of shape (n_rows, n_outputs)
        The raw score of each row from the booster that held it out, or 0 if none did.
    validation_losses : ndarray of shape (n_evaluations,)
    """

    model: BoostedTrees
    n_rounds: int
    feature_gains: FloatArray
    holdout_scores: FloatArray
    validation_losses: FloatArray


@dataclass(frozen=True)
class BoostingTrainer:
    """The training data and hyperparameters of gradient boosting.

    `weights` are on the scale of row counts. `monotone_constraints` is 1, -1 or 0 (unconstrained) for each feature.
    """

    features: BinnedFeatures
    targets: FloatArray
    weights: FloatArray
    monotone_constraints: IntArray
    params: BoostingParams

    def train_boosters(
        self, holdout_masks: Sequence[BoolArray], max_rounds: int, n_iter_no_change: int, seed: int
    ) -> BoostingResult:
        """Train one booster for each holdout mask, and average them.

        Training stops after `max_rounds`, or when the pooled holdout loss has not improved for `n_iter_no_change`
        rounds. The rounds up to the lowest loss are kept.
        """
        params, n_rows, n_boosters = self.params, len(self.targets), len(holdout_masks)
        n_bins = self.features.bins.bin_offsets[-1]
        check_memory(
            16.0 * n_boosters * (params.max_leaf_nodes * n_bins + params.n_classes * n_rows),
            "Boosting this table",
            "Lower max_leaf_nodes, or use fewer columns or classes.",
        )
        trainer, intercepts, center, scale = self._standardize_targets()
        is_threaded = n_boosters == 1 and n_rows > 2 * _ROWS_PER_CHUNK
        seeds = make_rng(seed).integers(1 << 63, size=n_boosters).tolist()
        boosters = [
            Booster(trainer, mask, intercepts, booster_seed, is_threaded)
            for mask, booster_seed in zip(holdout_masks, seeds, strict=True)
        ]
        holdout_rows = np.concatenate([booster.holdout_rows for booster in boosters])
        n_rounds, best_scores, losses = trainer._run_boosters(boosters, holdout_rows, max_rounds, n_iter_no_change)

        nodes = np.concatenate([booster.collect_nodes(n_rounds) for booster in boosters])
        statistics = np.concatenate([booster.collect_node_statistics(n_rounds) for booster in boosters])
        # `TreeEnsemble` averages its trees, so the leaf values are multiplied by the number of rounds.
        value_factor = scale * params.learning_rate * n_rounds
        trees = tuple(
            _convert_to_ensemble(self.features, nodes[:, output], statistics[:, output], value_factor)
            for output in range(len(intercepts))
        )
        is_split = nodes[..., LEFT_CHILD] > 0
        split_features = nodes[..., FEATURE][is_split].astype(np.intp)
        holdout_scores = np.zeros((n_rows, len(intercepts)))
        holdout_scores[holdout_rows] = center + scale * best_scores
        return BoostingResult(
            model=BoostedTrees(center + scale * intercepts, trees),
            n_rounds=n_rounds,
            feature_gains=sum_by_group(split_features, statistics[..., GAIN][is_split], len(self.monotone_constraints)),
            holdout_scores=holdout_scores,
            validation_losses=scale**2 * np.array(losses),
        )

    def _run_boosters(
        self, boosters: list[Booster], holdout_rows: IntArray, max_rounds: int, n_iter_no_change: int
    ) -> tuple[int, FloatArray, list[float]]:
        """Advance the boosters in lockstep. Return the best round count, its holdout scores, and the loss history."""
        losses: list[float] = []
        best_scores = np.empty(0)
        best_round = last_improvement = 0
        for rounds in make_slices(max_rounds, TREE_THRESHOLDS.rounds_per_validation):
            report_progress(f"{rounds.start} rounds")
            run_rounds = partial(Booster.run_rounds, n_rounds=rounds.stop - rounds.start)
            scores = np.hstack(map_in_threads(run_rounds, boosters)).T
            if not len(holdout_rows):
                best_scores, best_round = scores, rounds.stop
                continue
            previous_best = min(losses, default=np.inf)
            losses.append(self._compute_loss(scores, holdout_rows))
            if losses[-1] < previous_best:
                best_scores, best_round = scores, rounds.stop
            min_improvement = TREE_THRESHOLDS.min_relative_improvement * max(previous_best, losses[0] / 10)
            if len(losses) > 1 and losses[-1] < previous_best - min_improvement:
                last_improvement = rounds.stop
            if len(losses) > 1 and rounds.stop - last_improvement >= n_iter_no_change:
                break
        return best_round, best_scores, losses

    def _standardize_targets(self) -> tuple[Self, FloatArray, float, float]:
        """Return a trainer with standardized regression targets, its intercepts, and the center and scale."""
        targets, weights, n_classes = self.targets, self.weights, self.params.n_classes
        if n_classes:
            class_totals = sum_by_group(targets.astype(np.intp), weights, n_classes)
            log_totals = np.log(class_totals + TREE_THRESHOLDS.class_pseudocount)
            intercepts = log_totals[1:] - log_totals[0] if n_classes == 2 else log_totals - log_totals.max()
            return self, intercepts, 0.0, 1.0
        center = float(np.average(targets, weights=weights))
        scale = float(np.average((targets - center) ** 2, weights=weights)) ** 0.5 or 1.0
        return replace(self, targets=(targets - center) / scale), np.zeros(1), center, scale

    def _compute_loss(self, scores: FloatArray, row_indices: IntArray) -> float:
        """Return the weighted mean log-loss or squared error of the raw `scores` of `row_indices`."""
        targets = self.targets[row_indices]
        if self.params.n_classes:
            losses = -convert_to_log_probabilities(scores)[np.arange(len(row_indices)), targets.astype(np.intp)]
        else:
            losses = (scores[:, 0] - targets) ** 2
        return float((losses * self.weights[row_indices]).sum() / self.weights[row_indices].sum())


def _convert_to_ensemble(
    features: BinnedFeatures, nodes: Array, node_statistics: FloatArray, value_factor: float
) -> TreeEnsemble:
    """Convert trees over bins, of shape (n_trees, max_nodes, ...), to the `node_format` over raw feature values."""
    node_counts = 1 + 2 * np.count_nonzero(nodes[..., LEFT_CHILD], axis=1)
    is_used = np.arange(nodes.shape[1]) < node_counts[:, None]
    tree_indices = np.arange(len(node_counts)).repeat(node_counts)
    nodes, node_statistics = nodes[is_used], node_statistics[is_used]
    split_features = nodes[:, FEATURE]
    is_leaf = nodes[:, LEFT_CHILD] == 0
    n_levels = features.n_levels[split_features]
    flags = np.select(
        [n_levels == 0, n_levels <= MAX_MASK_LEVELS],
        [MISSING_RIGHT * nodes[:, DEFAULT_RIGHT], CATEGORY_MASK],
        CATEGORY_LIST,
    )
    threshold_bits = features.bin_edges[split_features, nodes[:, SPLIT_BIN] - 1].view(np.int64)
    payloads = np.where(n_levels, nodes[:, BITSET], threshold_bits)

    # Expand the bitsets of high-cardinality features into lists of level codes.
    list_nodes = np.flatnonzero((flags == CATEGORY_LIST) & ~is_leaf)
    bits = nodes[list_nodes, BITSET:, None] >> np.arange(64) & 1
    codes = features.bin_edges[split_features[list_nodes], :-1] + 0.5
    goes_right = (bits.reshape(len(list_nodes), MAX_BINS)[:, 1:] > 0) & (codes < np.inf)
    list_lengths = np.zeros(len(nodes), dtype=np.int64)
    list_lengths[list_nodes] = goes_right.sum(axis=1)

    # The three columns count nodes, list entries and leaf values, as in `tree_offsets`.
    increments = np.column_stack([np.ones_like(list_lengths), list_lengths, is_leaf])
    global_offsets = np.vstack([[0, 0, 0], increments.cumsum(axis=0)])
    tree_offsets = global_offsets[np.append(0, node_counts.cumsum())]
    local_offsets = global_offsets[:-1] - tree_offsets[tree_indices]
    payloads[list_nodes] = local_offsets[list_nodes, 1] << LIST_START_SHIFT | list_lengths[list_nodes]
    headers = nodes[:, LEFT_CHILD] << CHILD_SHIFT | split_features << FEATURE_SHIFT | flags
    return TreeEnsemble(
        nodes=np.column_stack([np.where(is_leaf, local_offsets[:, 2], payloads), np.where(is_leaf, LEAF, headers)]),
        category_lists=codes[goes_right].astype(np.uint16),
        leaf_values=value_factor * node_statistics[is_leaf, VALUE, None],
        tree_offsets=tree_offsets,
        node_weights=node_statistics[:, HESSIAN].copy(),
        n_features=len(features.bin_edges),
    )
