"""The Beta distribution, the conjugate prior of a success probability."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from gapmix.distributions.dirichlet import Dirichlet
from gapmix.distributions.validation import as_counts, as_float_array, count_levels
from gapmix.utils.errors import InputError
from gapmix.utils.seeds import RandomState
from gapmix.utils.typing import FloatArray


def _stack_outcome_counts(successes: ArrayLike, trials: ArrayLike) -> FloatArray:
    """Return the numbers of successes and failures, stacked on the last axis."""
    n_successes, n_trials = np.broadcast_arrays(as_counts("successes", successes), as_counts("trials", trials))
    is_invalid = n_successes > n_trials
    if is_invalid.any():
        raise InputError(
            f"successes must not exceed trials; got {n_successes[is_invalid][0]:g} of {n_trials[is_invalid][0]:g}."
        )
    return np.stack([n_successes, n_trials - n_successes], axis=-1)


class Beta:
    """A distribution over a success probability: the Dirichlet distribution of success and failure.

    Update methods return a new distribution, so calls can be chained.

    Parameters
    ----------
    a, b : float, default=1.0
        The positive concentration parameters of success and of failure.

    Examples
    --------
    >>> Beta(1, 1).update_binomial(7, 10).mode
    0.7
    """

    def __init__(self, a: float = 1.0, b: float = 1.0) -> None:
        self._dirichlet = Dirichlet([a, b])

    def __repr__(self) -> str:
        return f"Beta({self.a:g}, {self.b:g})"

    @classmethod
    def _from_dirichlet(cls, dirichlet: Dirichlet) -> Self:
        beta = cls()
        beta._dirichlet = dirichlet
        return beta

    @property
    def a(self) -> float:
        """The concentration parameter of success."""
        return float(self._dirichlet.concentration[0])

    @property
    def b(self) -> float:
        """The concentration parameter of failure."""
        return float(self._dirichlet.concentration[1])

    @property
    def mean(self) -> float:
        """The expected success probability, a / (a + b)."""
        return float(self._dirichlet.mean[0])

    @property
    def variance(self) -> float:
        """The variance of the success probability."""
        return float(self._dirichlet.variance[0])

    @property
    def mode(self) -> float:
        """The mode, (a - 1) / (a + b - 2). For parameters below 1, see `Dirichlet.mode`."""
        return float(self._dirichlet.mode[0])

    @property
    def log_marginal_likelihood(self) -> float:
        """The log marginal likelihood, under the initial prior, of the data of all updates."""
        return self._dirichlet.log_marginal_likelihood

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        """Return the equal-tailed credible interval with probability `level`."""
        low, high = self._dirichlet.interval(level)[0].tolist()
        return low, high

    def log_density(self, chances: ArrayLike) -> FloatArray:
        """Return the log-density at each of the success probabilities in `chances`, with the same shape."""
        probabilities = as_float_array("chances", chances)
        return self._dirichlet.log_density(np.stack([probabilities, 1 - probabilities], axis=-1))

    def sample(self, n_samples: int = 1, *, random_state: RandomState = None) -> FloatArray:
        """Sample success probabilities, of shape (n_samples,)."""
        return self._dirichlet.sample(n_samples, random_state=random_state)[:, 0]

    def update_bernoulli(self, data: ArrayLike) -> Self:
        """Return the posterior given `data`, a sequence of 0 and 1. NaN is a missing value."""
        return self._from_dirichlet(self._dirichlet._add_counts(count_levels(data, 2)[::-1]))

    def update_binomial(self, successes: ArrayLike, trials: ArrayLike) -> Self:
        """Return the posterior given `successes` out of `trials`, which are scalars or have shape (n,)."""
        counts = _stack_outcome_counts(successes, trials).reshape(-1, 2)
        return self._from_dirichlet(self._dirichlet.update_multinomial(counts))

    def update_geometric(self, trials: ArrayLike) -> Self:
        """Return the posterior given geometric observations: the `trials` up to and including each success."""
        n_trials = as_counts("trials", trials, minimum=1)
        counts = np.array([n_trials.size, n_trials.sum() - n_trials.size])
        return self._from_dirichlet(self._dirichlet._add_counts(counts))

    def predictive(self, successes: ArrayLike = 1, trials: ArrayLike = 1) -> FloatArray:
        """Return the beta-binomial predictive probability of `successes` out of `trials`."""
        return self._dirichlet.predictive(_stack_outcome_counts(successes, trials))

    def predictive_geometric(self, trials: ArrayLike) -> FloatArray:
        """Return the predictive probability that the next success occurs on exactly trial number `trials`."""
        return self.predictive(1, trials) / as_counts("trials", trials, minimum=1)
