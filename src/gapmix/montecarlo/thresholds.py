"""The statistical thresholds of Monte Carlo estimation."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MonteCarloThresholds:
    """Thresholds that affect an estimate, its interval or its warnings."""

    min_events_for_wilson: int = 100  # with fewer events, the Wilson interval undercovers
    min_accepted_to_stop: int = 1000  # stopping on a noisy standard error biases the estimate
    min_variance_sample_size: int = 20  # a variance that a few samples dominate is unreliable
    max_accepted_for_variance: int = 10**6  # past this, stop even if a few samples dominate the variance
    max_samples_without_acceptance: int = 10**7  # past this, the condition is considered impossible
    min_tail_index: float = 2.1  # the variance is infinite below 2, and the margin allows for estimation error
    samples_per_tail_sample: int = 50  # the Hill estimator is biased unless it uses only the extreme tail
    min_tail_samples: int = 20  # with fewer, the Hill estimator is too noisy
    max_tail_samples: int = 1000  # more would add bias and little precision
    min_distinct_tail_values: int = 6  # a tail with fewer values is discrete and bounded


THRESHOLDS = MonteCarloThresholds()
