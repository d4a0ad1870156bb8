"""Statistical thresholds of outlier detection."""

from dataclasses import dataclass


@dataclass(frozen=True)
class OutlierThresholds:
    """Thresholds that decide which numeric values are treated as missing during a fit."""

    # Univariate detection.
    # Fewer values do not give reliable quantiles.
    min_univariate_rows: int = 20
    # An outlier has a robust z-score above this value, which a normal sample does not reach.
    min_z_score: float = 7.0
    # Its z-score is also this many times that of the next value, which is not the case in a heavy tail.
    min_z_score_ratio: float = 2.5
    # A high value of a positive column must be extreme on the log scale too, or the column is merely skewed.
    min_log_z_score: float = min_z_score / 1.5
    # More extreme values than this fraction of a column are part of its distribution.
    max_univariate_fraction: float = 0.02
    # Rows that are extreme in two columns together form a class if there are at least this many.
    min_group_rows: int = 5

    # Multivariate detection.
    # The probability that a row of a normal class exceeds the Mahalanobis distance limit.
    tail_probability: float = 1e-8
    # The looser limit with which the pilot fit is trimmed, because outliers inflate its covariance.
    trimming_tail_probability: float = 1e-3
    # A row with more outliers than this is not explained by recording errors.
    max_outliers_per_row: int = 3
    # More outliers than this fraction of the numeric cells are part of the distribution, and none is masked.
    max_multivariate_fraction: float = 0.015
    # In a small table, this many outliers are accepted whatever the fraction.
    min_outlier_limit: int = 3
    # The cap on the correction for the estimation error of a covariance.
    max_covariance_inflation: float = 3.0
    # A smaller component may consist of outliers, so a row is not accepted for being close to it.
    min_class_rows: int = 5
    min_class_weight: float = 0.005

    # The pilot fit only needs the approximate location of the classes and one covariance.
    pilot_rows: int = 2000
    pilot_rows_per_component: int = 30
    max_pilot_components: int = 5
    max_trimming_rounds: int = 3
    # With more numeric columns, a single value has little effect on the Mahalanobis distance of its row.
    max_pilot_columns: int = 100


OUTLIER_THRESHOLDS = OutlierThresholds()
