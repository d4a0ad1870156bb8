"""Running moments of Monte Carlo samples, and confidence intervals for their mean."""

from typing import NamedTuple

import numpy as np
lazy from scipy.special import betaincinv, ndtri, stdtrit

from gapmix.montecarlo.thresholds import THRESHOLDS
from gapmix.utils.errors import InputError
from gapmix.utils.typing import Array, BoolArray, FloatArray

_MAX_TAIL_COLUMNS = 16


class RunningMoments(NamedTuple):
    """The count, the mean, the sums of deviations to the powers 2 to 4, and whether all samples were 0 or 1."""

    n: int
    mean: FloatArray
    second: FloatArray
    third: FloatArray
    fourth: FloatArray
    is_binary: BoolArray

    @classmethod
    def from_values(cls, values: Array) -> RunningMoments:
        """Compute the moments of `values`, of shape (n, ...), along the first axis."""
        n = len(values)
        if values.dtype == np.bool_ or not n:
            n_true = np.count_nonzero(values) if values.ndim == 1 else values.sum(axis=0)
            mean = np.asarray(n_true / max(n, 1))
            second = n * mean * (1 - mean)
            third = second * (1 - 2 * mean)
            fourth = second * (1 - 3 * mean * (1 - mean))
            return cls(n, mean, second, third, fourth, is_binary=np.ones(mean.shape, dtype=np.bool_))
        mean = values.mean(axis=0, dtype=np.float64)
        if not np.isfinite(mean).all():
            raise InputError("A sample is NaN or infinite. Exclude such samples with `given`.")
        deviations = values - mean
        squares = deviations * deviations
        second = np.einsum("i...,i...->...", deviations, deviations)
        third = np.einsum("i...,i...->...", squares, deviations)
        fourth = np.einsum("i...,i...->...", squares, squares)
        is_binary = np.zeros(np.shape(mean), dtype=np.bool_)
        if np.any(np.abs(second - n * mean * (1 - mean)) <= 1e-6 * n):  # the variance of a Bernoulli sample
            is_binary = np.asarray(((values == 0) | (values == 1)).all(axis=0))
        return cls(n, mean, second, third, fourth, is_binary)

    def merge_with(self, other: RunningMoments) -> RunningMoments:
        """Return the moments of the union of both samples."""
        if not (self.n and other.n):
            return self if self.n else other
        mean = self.mean + (other.mean - self.mean) * (other.n / (self.n + other.n))
        second = third = fourth = 0 * mean
        for batch in (self, other):
            shift = batch.mean - mean
            second = second + batch.second + batch.n * shift**2
            third = third + batch.third + 3 * shift * batch.second + batch.n * shift**3
            fourth = fourth + batch.fourth + 4 * shift * batch.third + 6 * shift**2 * batch.second + batch.n * shift**4
        return RunningMoments(self.n + other.n, mean, second, third, fourth, self.is_binary & other.is_binary)

    @property
    def std_error(self) -> FloatArray:
        """The standard error of the mean. For an event that never or always occurred, it is sqrt(2) / (n + 4)."""
        is_constant_event = self.is_binary & (self.second == 0)
        sample_std_error = np.sqrt(self.second / max(self.n - 1, 1) / self.n)
        return np.where(is_constant_event, np.sqrt(2.0) / (self.n + 4), sample_std_error)

    @property
    def variance_sample_size(self) -> FloatArray:
        """The effective sample size of the variance estimate: `n` divided by the kurtosis."""
        return np.where(self.is_binary, np.inf, self.second**2 / np.maximum(self.fourth, 1e-300))

    def compute_interval(self, level: float) -> tuple[FloatArray, FloatArray]:
        """Return the lower and upper confidence bounds of the mean, at confidence `level`."""
        tail = (1 - level) / 2
        event_low, event_high = self._compute_proportion_interval(tail)
        mean_low, mean_high = self._compute_hall_interval(tail)
        return np.where(self.is_binary, event_low, mean_low), np.where(self.is_binary, event_high, mean_high)

    def _compute_proportion_interval(self, tail: float) -> tuple[FloatArray, FloatArray]:
        """Return the Wilson interval, or the Clopper-Pearson interval if either outcome is rare."""
        n = self.n
        proportion = np.clip(self.mean, 0, 1)
        n_events = np.rint(proportion * n)
        exact_low = np.where(n_events > 0, betaincinv(np.maximum(n_events, 1), n - n_events + 1, tail), 0.0)
        exact_high = np.where(n_events < n, betaincinv(n_events + 1, np.maximum(n - n_events, 1), 1 - tail), 1.0)
        wilson_low, wilson_high = compute_wilson_interval(proportion, n, -ndtri(tail))
        is_rare = np.minimum(n_events, n - n_events) < THRESHOLDS.min_events_for_wilson
        return np.where(is_rare, exact_low, wilson_low), np.where(is_rare, exact_high, wilson_high)

    def _compute_hall_interval(self, tail: float) -> tuple[FloatArray, FloatArray]:
        """Return the t interval with Hall's cubic correction for skewness."""
        if self.n <= 1:
            return np.full_like(self.mean, -np.inf), np.full_like(self.mean, np.inf)
        skewness = self.third / np.maximum(self.second, 1e-200) ** 1.5  # of the sample mean
        skewness = np.where(np.abs(skewness) < 1e-6, 1e-6, skewness)
        t_quantile = -stdtrit(np.clip(2 * self.variance_sample_size, 1, self.n - 1), tail)
        low, high = (
            self.mean + self.std_error * (-3 / skewness * (np.cbrt(1 + skewness * (quantile - skewness / 6)) - 1))
            for quantile in (t_quantile, -t_quantile)
        )
        return low, high


def has_heavy_tail(values: FloatArray) -> bool:
    """Return True if the Hill estimate of the tail index of any column suggests an infinite variance."""
    for column in values.reshape(len(values), -1).T[:_MAX_TAIL_COLUMNS]:
        deviations = np.abs(column - np.median(column))
        deviations = deviations[deviations > 0]
        n_tail = min(THRESHOLDS.max_tail_samples, len(deviations) // THRESHOLDS.samples_per_tail_sample)
        if n_tail < THRESHOLDS.min_tail_samples:
            continue
        tail = np.partition(deviations, -n_tail)[-n_tail:]
        if len(np.unique(tail)) < THRESHOLDS.min_distinct_tail_values:
            continue
        if np.log(tail / tail.min()).mean() * THRESHOLDS.min_tail_index > 1:
            return True
    return False


def compute_wilson_interval(proportion: FloatArray | float, n_rows: float, z: float) -> tuple[FloatArray, FloatArray]:
    """Return the Wilson score interval for a `proportion` of `n_rows`, with the normal quantile `z`."""
    correction = z * z / max(n_rows, 1e-100)
    half_width = np.sqrt(correction * np.maximum(proportion * (1 - proportion), 0.0) + correction**2 / 4)
    center = proportion + correction / 2
    return (center - half_width) / (1 + correction), (center + half_width) / (1 + correction)
