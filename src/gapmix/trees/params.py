"""Hyperparameters of the tree builder and of gradient boosting, in the form that the kernels read."""

from typing import NamedTuple

from gapmix.trees.binning_kernels import MAX_BINS

NO_LIMIT = 1 << 30


class TreeParams(NamedTuple):
    """Hyperparameters of `TreeBuilder`.

    Attributes
    ----------
    n_classes : int
        0 for regression.
    use_entropy : bool
        Use entropy as the impurity instead of the Gini index or the squared error.
    exact_splits : bool
        Evaluate every threshold, even in large nodes.
    max_features, max_depth, min_samples_split, min_samples_leaf : int
        As in scikit-learn.
    min_weight_leaf : float
        The total weight of a leaf must exceed this value.
    min_split_gain : float
        The minimum decrease in weighted impurity for a split.
    max_leaf_nodes : int
        The grown tree is pruned to the leaves that best-first growth would produce.
    ccp_alpha : float
        The cost of a leaf in cost-complexity pruning, in units of weighted impurity. Applied after `max_leaf_nodes`.
    store_node_weights : bool
        Store the training weight of each node, which Shapley values require.
    """

    n_classes: int
    use_entropy: bool
    exact_splits: bool
    max_features: int
    max_depth: int = NO_LIMIT
    min_samples_split: int = 2
    min_samples_leaf: int = 1
    min_weight_leaf: float = 0.0
    min_split_gain: float = 0.0
    max_leaf_nodes: int = NO_LIMIT
    ccp_alpha: float = 0.0
    store_node_weights: bool = False


class BoostingParams(NamedTuple):
    """Hyperparameters of `BoostingTrainer`, as in `GradientBoostingClassifier`.

    `n_classes` is 0 for regression. A node evaluates at most `max_thresholds` thresholds of each numeric feature.
    """

    n_classes: int
    learning_rate: float
    max_leaf_nodes: int
    max_features: int
    subsample: float
    l2_regularization: float
    min_samples_leaf: int
    max_thresholds: int = MAX_BINS
    max_depth: int = NO_LIMIT
