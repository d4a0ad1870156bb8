"""The distribution of one column in each component, as used by queries, sampling, imputation and summaries."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gapmix.data.codecs.continuous import AffineCodec
from gapmix.data.codecs.levels import CategoricalCodec
from gapmix.data.column import Column
from gapmix.distributions import truncated_normal
from gapmix.distributions.formulas import sample_indices_by_row, sample_standard_normal
from gapmix.query.density import UNBOUNDED_RANGE, NoClosedFormError, ValueInterval
from gapmix.utils.typing import Array, FloatArray, IntArray

# A mask over the support of a discrete column, or a range on the modeled scale of a continuous one.
type Region = FloatArray | ValueInterval

_MAX_SUPPORT_SIZE = 2_000_000
_MAX_PMF_ELEMENTS = 50_000_000
_MAX_TAIL_MASS = 1e-15
_SUPPORT_SDS = 12
_SUPPORT_MARGIN = 40
_INTEGRATION_SDS = 9
_MIN_RELATIVE_WEIGHT = 1e-12
_MAX_ABS_STANDARD_VALUE = 100.0  # Replaces an infinite bound on the modeled scale.
_BIN_Z_SCORES = np.linspace(-3, 3, 13)


@dataclass(frozen=True, eq=False)
class Marginal(ABC):
    """The distribution of `column` in each component. Unless stated otherwise, results are (n_components,)."""

    column: Column

    @property
    def support(self) -> FloatArray | None:
        """The sorted values that can be sampled, or None for a continuous column."""
        return None

    @abstractmethod
    def compute_moments(self) -> tuple[FloatArray, FloatArray]:
        """Return the means and the variances in the column's original units."""

    def compute_encoded_moments(self) -> tuple[FloatArray, FloatArray]:
        """Return the means and the variances on the scale of the encoded block."""
        return self.compute_moments()

    @property
    def bin_probabilities(self) -> FloatArray:
        """The probabilities (n_components, n_bins) of a partition of the column, by default from a normal model."""
        means, variances = self.compute_encoded_moments()
        sds = np.sqrt(variances + 1e-300)[:, None]
        inner_edges = np.sort((means[:, None] + sds * _BIN_Z_SCORES).ravel())
        edges = np.concatenate([[-np.inf], inner_edges, [np.inf]])
        return truncated_normal.compute_bin_probabilities((edges - means[:, None]) / sds)

    def compute_log_density(self, value: float) -> FloatArray:
        """Return the log-density at `value`. A column of levels has none, and is conditioned through a mask."""
        raise NotImplementedError

    @abstractmethod
    def compute_probability(self, region: Region) -> FloatArray:
        """Return the probability of `region`."""

    @abstractmethod
    def sample_values(self, components: IntArray, region: Region | None, rng: np.random.Generator) -> Array:
        """Sample one value for each entry of `components`, restricted to `region` unless that is None."""

    def predict_missing(self, posterior: FloatArray) -> FloatArray:
        """Return the predictive means and variances (n_missing, 2), given a `posterior` (n_components, n_missing)."""
        means, variances = self.compute_moments()
        return compute_mixture_moments(posterior, means[:, None], variances[:, None])


def compute_mixture_moments(weights: FloatArray, means: FloatArray, variances: FloatArray) -> FloatArray:
    """Return the mean and the variance (n, 2) of n mixtures. The arguments broadcast to (n_components, n)."""
    mean = (weights * means).sum(axis=0)
    variance = (weights * (variances + (means - mean) ** 2)).sum(axis=0)
    return np.stack([mean, variance], axis=1)


class DiscreteMarginal(Marginal):
    """A distribution whose support can be enumerated."""

    @property
    @abstractmethod
    def support(self) -> FloatArray: ...

    @property
    @abstractmethod
    def pmf(self) -> FloatArray:
        """The probability of each value in `support`, of shape (n_components, n_values)."""

    def compute_probability(self, region: Region) -> FloatArray:
        return self.pmf @ region

    def sample_values(self, components: IntArray, region: Region | None, rng: np.random.Generator) -> Array:
        weights = self.pmf if region is None else self.pmf * region + 1e-320  # The offset avoids a total of 0.
        return self.support.take(sample_indices_by_row(weights, components, rng))


@dataclass(frozen=True, eq=False)
class CategoricalMarginal(DiscreteMarginal):
    """A distribution over levels or bins, with `probabilities` of shape (n_components, n_levels)."""

    column: Column[CategoricalCodec]
    probabilities: FloatArray

    @property
    def support(self) -> FloatArray:
        return self.column.coding.outcomes[0]

    @property
    def bin_probabilities(self) -> FloatArray:
        """The level probabilities."""
        return self.probabilities

    @cached_property
    def pmf(self) -> FloatArray:
        _, level_indices, within_level_probabilities = self.column.coding.outcomes
        return self.probabilities.take(level_indices, axis=1) * within_level_probabilities

    def compute_moments(self) -> tuple[FloatArray, FloatArray]:
        values = self.column.coding.level_values.mean(axis=1)
        means = self.probabilities @ values
        return means, ((values - means[:, None]) ** 2 * self.probabilities).sum(axis=1)

    def predict_missing(self, posterior: FloatArray) -> FloatArray:
        """Return the predictive level probabilities (n_missing, n_levels), instead of moments."""
        return np.einsum("kr,kl->rl", posterior, self.probabilities)


class CountMarginal(DiscreteMarginal):
    """A distribution over the nonnegative integers. Its `support` omits tails of negligible probability."""

    @abstractmethod
    def compute_log_pmf(self, counts: FloatArray) -> FloatArray:
        """Return the log-probabilities of `counts`, of shape (n_components, n_counts)."""

    @abstractmethod
    def sample_counts(self, components: IntArray, rng: np.random.Generator) -> Array:
        """Sample one count for each entry of `components`."""

    def compute_log_density(self, value: float) -> FloatArray:
        """Return the log-probability of the count `value`, which need not be in `support`."""
        return self.compute_log_pmf(np.array([value]))[:, 0]

    @cached_property
    def support(self) -> FloatArray:
        """The counts of non-negligible probability. If there are too many, this raises `NoClosedFormError`."""
        means, variances = self.compute_moments()
        low = max(0, int((means - _SUPPORT_SDS * np.sqrt(variances)).min()))
        high = int((means + _SUPPORT_SDS * np.sqrt(variances)).max()) + _SUPPORT_MARGIN
        while high - low <= min(_MAX_SUPPORT_SIZE, _MAX_PMF_ELEMENTS // len(means)):
            if high * np.exp(self.compute_log_pmf(np.array([float(high)])).max()) < _MAX_TAIL_MASS:
                return np.arange(low, high, dtype=np.float64)
            high += (high - low) // 4
        raise NoClosedFormError

    @cached_property
    def pmf(self) -> FloatArray:
        return np.exp(self.compute_log_pmf(self.support))

    def sample_values(self, components: IntArray, region: Region | None, rng: np.random.Generator) -> Array:
        if region is None:
            return self.sample_counts(components, rng).astype(np.float64)
        return super().sample_values(components, region, rng)


class ContinuousMarginal(Marginal):
    """A continuous distribution on a column's modeled scale."""

    @abstractmethod
    def compute_log_density(self, value: float) -> FloatArray:
        """Return the log-density at `value`."""

    @abstractmethod
    def integrate_value(self, region: ValueInterval, weights: FloatArray) -> float:
        """Return ``sum(weights[k] * E[value * (value in region) | k])``, with the value in its original units."""


@dataclass(frozen=True, eq=False)
class NormalMarginal(ContinuousMarginal):
    """Normal distributions on the modeled scale, with `means` and `variances` of shape (n_components,)."""

    column: Column[AffineCodec]
    means: FloatArray
    variances: FloatArray

    @cached_property
    def sds(self) -> FloatArray:
        """The standard deviations."""
        return np.sqrt(self.variances)

    def standardize_bounds(self, region: Region) -> FloatArray:
        """Return the z-scores of the lower and the upper bound of `region`, of shape (2, n_components)."""
        return (np.array(region, dtype=np.float64)[:, None] - self.means) / self.sds

    def compute_moments(self) -> tuple[FloatArray, FloatArray]:
        return self.column.coding.compute_moments(self.means, self.variances)

    def compute_encoded_moments(self) -> tuple[FloatArray, FloatArray]:
        return self.means, self.variances

    def compute_log_density(self, value: float) -> FloatArray:
        return -0.5 * ((value - self.means) / self.sds) ** 2 - np.log(self.sds * (2 * np.pi) ** 0.5)

    def compute_probability(self, region: Region) -> FloatArray:
        return truncated_normal.compute_interval_probability(*self.standardize_bounds(region))

    def sample_values(self, components: IntArray, region: Region | None, rng: np.random.Generator) -> FloatArray:
        if region is None or region == UNBOUNDED_RANGE:
            samples = sample_standard_normal(1, len(components), rng)[0]
        else:
            low, high = self.standardize_bounds(region)[:, components]
            samples = truncated_normal.sample_truncated_normal(low, high, rng)
        samples *= self.sds.take(components, mode="wrap")
        samples += self.means.take(components, mode="wrap")
        return samples

    def integrate_value(self, region: ValueInterval, weights: FloatArray) -> float:
        """Integrate piecewise, between the breakpoints of the column's codec."""
        codec = self.column.coding.unrounded_codec
        is_relevant = weights > _MIN_RELATIVE_WEIGHT * weights.sum()
        if not is_relevant.any():
            return 0.0
        means = self.means[is_relevant, None]
        sds = self.sds[is_relevant, None]
        low, high = region
        breakpoints = codec.compute_breakpoints(
            float((means - _INTEGRATION_SDS * sds).min()), float((means + _INTEGRATION_SDS * sds).max())
        )
        edges = np.concatenate([[low], breakpoints[(low < breakpoints) & (breakpoints < high)], [high]])
        z_scores = (edges - means) / sds
        probabilities = truncated_normal.compute_bin_probabilities(z_scores)
        pdf_differences = np.diff(truncated_normal.compute_normal_pdf(z_scores), axis=1)
        masses = weights[is_relevant] @ probabilities
        partial_expectations = weights[is_relevant] @ (means * probabilities - sds * pdf_differences)
        bin_means = np.clip(partial_expectations / np.maximum(masses, 1e-300), edges[:-1], edges[1:])
        # The mean of a bin that spans several integers is not rounded.
        finite_edges = np.clip(edges, -_MAX_ABS_STANDARD_VALUE, _MAX_ABS_STANDARD_VALUE)
        is_narrow = np.diff(codec.from_standard(finite_edges)) < 1 + 1e-6
        return float(masses @ codec.round_and_clip_values(codec.from_standard(bin_means), rounded=is_narrow))
