"""Statistical thresholds of stacking. The hyperparameters of each candidate are in `candidates`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class StackingThresholds:
    """Thresholds that affect the fitted ensemble."""

    # Above this many rows one holdout set estimates the weights well enough, so five folds are not needed.
    max_cross_validation_rows: int = 100_000
    # The precision of a normal prior on the weights. It equals the information in a few rows.
    weight_prior_precision: float = 10.0
    # A base model with a smaller weight is dropped: it costs prediction time and changes almost nothing.
    min_weight: float = 0.005
    # The probability floors model label noise, as a fraction of each class's prior probability. The linear penalty
    # keeps them near 0 unless the holdout rows include labels that no feature explains.
    floor_penalty: float = 3.0
    max_floor_fraction: float = 0.4
    # Added to the probabilities of a base classifier, so that one confident error has a bounded log-loss.
    classifier_probability_smoothing: float = 1e-4
    # The total added to a forest's class probabilities. It is larger because pure leaves give exact zeros.
    forest_probability_smoothing: float = 0.01
    # The L2 penalty search starts here, and continues while the holdout loss falls below this fraction of the best.
    initial_penalty: float = 10.0
    weaker_penalties: tuple[float, ...] = (2.0, 0.4, 0.08)
    stronger_penalties: tuple[float, ...] = (50.0, 250.0, 1250.0)
    penalty_improvement_ratio: float = 0.999
    # Standardized values are soft-clipped to (-bound, bound), to limit the influence of outliers.
    soft_clip_bound: int = 3
    # The neural network needs about this many rows to improve on the linear model.
    min_network_rows: int = 1000
    # A full covariance matrix for each class is poorly estimated with more numeric columns.
    max_mixture_numeric_columns: int = 50
    # The lower bound on a predicted error scale, relative to the average, which keeps normalized residuals finite.
    min_relative_error_scale: float = 0.05


STACKING_THRESHOLDS = StackingThresholds()
