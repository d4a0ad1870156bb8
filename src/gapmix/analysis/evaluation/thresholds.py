"""The statistical thresholds of cross-validation."""

from dataclasses import dataclass


@dataclass(frozen=True)
class EvaluationThresholds:
    """Thresholds for the number of folds, the width of intervals, and the warnings of `evaluate`."""

    # Further folds barely narrow the intervals once this many rows are scored.
    sufficient_rows: int = 10_000
    # The same limit for the number of subjects, and for the rows of the median minority class.
    sufficient_class_rows: int = 1000
    # In forward validation this earliest proportion of the rows is never tested, so the first fold has enough data.
    initial_training_proportion: float = 0.4
    # Folds share training rows, which correlates their errors. At worst, as on pure noise, that doubles the variance.
    interval_inflation: float = 1.25
    # With less variation in the predicted log-odds, the calibration coefficient is mostly noise.
    min_calibration_logit_sd: float = 0.05
    # A legitimate feature rarely explains this much of the held-out squared error on its own.
    min_classification_leakage_r2: float = 0.8
    min_regression_leakage_r2: float = 0.9
    # Prediction intervals get a warning only if their coverage is significantly this far below the nominal level.
    max_coverage_deficit: float = 0.03


THRESHOLDS = EvaluationThresholds()
