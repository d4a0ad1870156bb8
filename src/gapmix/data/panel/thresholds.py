"""Statistical thresholds for the time structure of longitudinal tables."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PanelThresholds:
    """Thresholds whose values affect how times and columns are interpreted."""

    # Times are waves of a Markov chain if this fraction of a subject's consecutive rows is at adjacent times.
    # Interview dates, for example, are not.
    min_adjacent_fraction: float = 0.3
    # An interval may differ from a multiple of the step by this fraction of it, since months and visits vary.
    step_tolerance: float = 0.25
    # Times are irregular if more intervals than this exceed the tolerance.
    max_irregular_fraction: float = 0.05
    # With longer intervals, in steps, most steps would be unobserved and the step is probably wrong.
    max_mean_interval: int = 5
    max_median_interval: int = 2
    # With no more pairs of consecutive rows than this, a column can be constant or follow the time at random.
    min_row_pairs: int = 10
    # A column such as age is determined by the time if this fraction of its rates of change is within the tolerance
    # of their median, which allows for rounding and leap years.
    min_constant_rate_fraction: float = 0.8
    rate_tolerance: float = 0.005


THRESHOLDS = PanelThresholds()
