"""Statistical thresholds of the submodels and of the class profiles."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ModelThresholds:
    """Values that affect estimates or their presentation. Constants that affect only speed are not listed here.

    Attributes
    ----------
    ridge_per_pseudo_row : float
        The ridge precision on a log-odds for each pseudo-row of the prior: the information of a Bernoulli trial with
        probability 1/2.
    prior_variance_ratio : float
        The variance of the prior's pseudo-rows relative to the column's. It is small, so that narrow components are
        hardly inflated.
    initial_variance_ratio : float
        The same ratio during initialization. It is larger, because EM cannot recover from a degenerate variance.
    min_expected_count : float
        A probability or rate with a smaller expected count is treated as 0, and has no standard error.
    floor_tolerance : float
        A variance within this factor of its floor is treated as being on the floor, and has no standard error.
    max_degenerate_floor : float
        A variance on a larger floor (on the standardized scale) is not degenerate, because the entire column is then
        about as narrow as its rounding error.
    singular_floor_fraction : float
        A direction is singular in the entire table if the floor is more than this fraction of variance plus floor.
        It is below 1/2, the value for one component, so that a borderline direction is not counted as degenerate.
    max_point_width : float
        A range narrower than this many standard deviations is treated as a point if that gives a query a closed form.
        The density is nearly constant across it.
    max_auto_full_columns : int
        ``covariance_type="auto"`` tries full covariances only for fewer numeric columns, as their cost is quadratic.
    max_auto_missing_per_row : float
        It also requires at most this mean number of missing numeric values per row, in which the cost is cubic.
    max_spherical_scale_ratio : float
        It tries a spherical covariance only if the columns' scales are within this factor, as for similar measures.
    poisson_limit_size : float
        The maximum negative binomial size, multiplied by the column mean if that exceeds 1. The distribution is then
        indistinguishable from a Poisson distribution.
    min_random_effect_ratio : float
        A random effect with a smaller standard deviation, relative to the residual one, is treated as being on the
        boundary, and has no standard error.
    max_embedded_levels : int
        Only this many of a column's most frequent levels affect the distances used for initialization.
    min_distinctive_effect : float
        A class description mentions a column only if the class is this many standard deviations from the overall mean.
    min_indicator_variance : float
        The lower bound on a level's variance in its effect size, so that rare levels do not dominate a description.
    near_certain_probability : float
        From this probability on, a description says that a class has a level, without qualification.
    """

    ridge_per_pseudo_row: float = 0.25
    prior_variance_ratio: float = 0.01
    initial_variance_ratio: float = 0.1
    min_expected_count: float = 1e-3
    floor_tolerance: float = 1.0001
    max_degenerate_floor: float = 0.5
    singular_floor_fraction: float = 1 / 3
    max_point_width: float = 0.4
    max_auto_full_columns: int = 200
    max_auto_missing_per_row: float = 16
    max_spherical_scale_ratio: float = 2.5
    poisson_limit_size: float = 1e8
    min_random_effect_ratio: float = 0.02
    max_embedded_levels: int = 12
    min_distinctive_effect: float = 0.3
    min_indicator_variance: float = 0.05
    near_certain_probability: float = 0.95


MODEL_THRESHOLDS = ModelThresholds()
