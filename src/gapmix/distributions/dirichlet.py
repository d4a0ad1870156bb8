"""The Dirichlet distribution, the conjugate prior for categorical and multinomial data."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy.special import betaincinv, gammaln, xlogy

from gapmix.distributions.formulas import compute_posterior_mode, log_factorial
from gapmix.distributions.validation import as_counts, as_float_array, as_vector, count_levels
from gapmix.utils.errors import InputError, warn_user
from gapmix.utils.memory import check_memory
from gapmix.utils.seeds import RandomState, make_rng, resolve_seed
from gapmix.utils.typing import FloatArray
from gapmix.utils.validation import check_integer, check_number


def _compute_log_beta(concentration: FloatArray) -> FloatArray:
    return gammaln(concentration).sum(axis=-1) - gammaln(concentration.sum(axis=-1))


def _compute_log_multinomial_coefficient(counts: FloatArray) -> FloatArray:
    return log_factorial(counts.sum(axis=-1)) - log_factorial(counts).sum(axis=-1)


class Dirichlet:
    """A distribution over the probability vectors of n_levels levels.

    Update methods return a new distribution, so calls can be chained.

    Parameters
    ----------
    concentration : array-like of shape (n_levels,)
        Positive values. All ones is the uniform distribution.

    Attributes
    ----------
    concentration : ndarray of shape (n_levels,)
    log_marginal_likelihood : float
        The log marginal likelihood, under the initial prior, of the data of all updates.

    Examples
    --------
    >>> Dirichlet([1, 1, 1]).update_multinomial([5, 2, 0]).mean
    array([0.6, 0.3, 0.1])
    """

    def __init__(self, concentration: ArrayLike) -> None:
        self.concentration = as_vector("concentration", concentration)
        if not self.concentration.all():
            raise InputError("concentration must be above 0 for every level.")
        self.log_marginal_likelihood = 0.0

    def __repr__(self) -> str:
        return f"Dirichlet({np.array2string(self.concentration, separator=', ')})"

    @property
    def mean(self) -> FloatArray:
        """The expected probabilities, of shape (n_levels,). They are also the predictive probabilities."""
        return compute_posterior_mode(self.concentration, 0.0)

    @property
    def variance(self) -> FloatArray:
        """The variance of each probability, of shape (n_levels,)."""
        return self.mean * (1 - self.mean) / (self.concentration.sum() + 1)

    @property
    def mode(self) -> FloatArray:
        """The mode, (a - 1) / sum(a - 1), of shape (n_levels,).

        If a concentration is below 1, the density is unbounded as that probability goes to 0. The result then has those
        probabilities at 0 and the others at their mode, with a warning. If the others have no unique mode either, this
        raises `InputError`.
        """
        pseudo_counts = np.maximum(self.concentration - 1, 0.0)
        is_bounded = self.concentration >= 1
        if not pseudo_counts.any() and is_bounded.sum() != 1:
            raise InputError("There is no single mode, because no concentration is above 1. Use the mean, or add data.")
        if not is_bounded.all():
            warn_user("A concentration is below 1, so the density is unbounded where that probability is 0.")
        return compute_posterior_mode(pseudo_counts if pseudo_counts.any() else is_bounded.astype(np.float64), 0.0)

    def interval(self, level: float = 0.95) -> FloatArray:
        """Return each probability's equal-tailed credible interval, of shape (n_levels, 2)."""
        tail = (1 - check_number("level", level, 0, 1)) / 2
        if len(self.concentration) == 1:
            return np.ones((1, 2))
        concentration = self.concentration[:, None]
        return betaincinv(concentration, concentration.sum() - concentration, [tail, 1 - tail])

    def log_density(self, probabilities: ArrayLike) -> FloatArray:
        """Return the log-density at `probabilities` of shape (..., n_levels). It is -inf outside the simplex."""
        points = as_float_array("probabilities", probabilities)
        self._check_last_axis("probabilities", points)
        is_on_simplex = (points.min(axis=-1) >= 0) & (np.abs(points.sum(axis=-1) - 1) < 1e-9)
        log_unnormalized = xlogy(self.concentration - 1, np.abs(points)).sum(axis=-1)
        return np.where(is_on_simplex, log_unnormalized - _compute_log_beta(self.concentration), -np.inf)[()]

    def sample(self, n_samples: int = 1, *, random_state: RandomState = None) -> FloatArray:
        """Sample probability vectors, of shape (n_samples, n_levels)."""
        size = check_integer("n_samples", n_samples, 0) * len(self.concentration)
        check_memory(8.0 * size, f"A sample of {n_samples:,}", "Sample in batches.")
        return make_rng(resolve_seed(random_state)).dirichlet(self.concentration, n_samples)

    def update_categorical(self, data: ArrayLike) -> Self:
        """Return the posterior given `data`, a sequence of levels. NaN is a missing value."""
        return self._add_counts(count_levels(data, len(self.concentration)))

    def update_multinomial(self, counts: ArrayLike) -> Self:
        """Return the posterior given `counts` of shape (n_levels,) or (n, n_levels)."""
        observed_counts = as_counts("counts", counts)
        self._check_last_axis("counts", observed_counts)
        rows = np.atleast_2d(observed_counts)
        return self._add_counts(rows.sum(axis=0), float(_compute_log_multinomial_coefficient(rows).sum()))

    def predictive(self, counts: ArrayLike | None = None) -> FloatArray:
        """Return the predictive probability of each level, or that of future `counts` of shape (..., n_levels)."""
        if counts is None:
            return self.mean
        future_counts = as_counts("counts", counts)
        self._check_last_axis("counts", future_counts)
        return np.exp(
            _compute_log_multinomial_coefficient(future_counts)
            + _compute_log_beta(self.concentration + future_counts)
            - _compute_log_beta(self.concentration)
        )

    def _check_last_axis(self, name: str, values: FloatArray) -> None:
        if values.shape[-1:] != self.concentration.shape:
            n_levels = len(self.concentration)
            raise InputError(f"{name} must have one entry for each of the {n_levels} levels; got shape {values.shape}.")

    def _add_counts(self, counts: FloatArray, log_coefficient: float = 0.0) -> Self:
        posterior = type(self)(self.concentration + counts)
        log_beta_ratio = float(_compute_log_beta(posterior.concentration) - _compute_log_beta(self.concentration))
        posterior.log_marginal_likelihood = self.log_marginal_likelihood + log_beta_ratio + log_coefficient
        return posterior
