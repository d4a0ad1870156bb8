"""Statistical defaults of the tree methods."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TreeThresholds:
    """Defaults that affect the fitted model. Performance constants are in the modules that use them."""

    # Pruning a single tree holds out one of this many folds, which leaves most rows for growing it.
    pruning_folds: int = 4
    # Bin edges are quantiles, which a sample of this size estimates well enough for 256 bins.
    binning_sample_size: int = 100_000
    # Added to each class's total weight, so that an absent class has a finite intercept.
    class_pseudocount: float = 1e-3
    # The row fraction of a boosted tree, up to `subsample_reference_rows` rows. In larger tables it falls with the
    # square root of the row count, because a smaller fraction finds nearly the same splits.
    default_subsample: float = 0.6
    subsample_reference_rows: int = 30_000
    # A node evaluates one threshold for this many rows: on small tables, a few random thresholds give a smoother fit.
    rows_per_threshold: int = 100
    min_thresholds: int = 6
    # The validation loss is noisy from round to round, so it is only evaluated at this interval.
    rounds_per_validation: int = 10
    # An evaluation counts as an improvement if it lowers the loss by this fraction of the best loss, or of a tenth of
    # the first loss if that is larger. The second bound stops training when the loss is converging to 0.
    min_relative_improvement: float = 3e-4
    # The limit of n_estimators="auto" at `reference_learning_rate`. Lower rates need proportionally more rounds.
    max_rounds: int = 1000
    reference_learning_rate: float = 0.1
    # n_estimators="auto" when there are no holdout rows; scikit-learn's default.
    rounds_without_validation: int = 100
    # Up to this size a single holdout set is too noisy for early stopping, so five boosters are cross-validated.
    max_cross_validation_rows: int = 5000
    # At the round limit, a final loss below this fraction of the loss ten evaluations earlier means underfitting.
    unconverged_loss_ratio: float = 0.995


TREE_THRESHOLDS = TreeThresholds()
