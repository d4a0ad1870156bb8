"""The categorical distribution over the levels 0 to n_levels - 1."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from gapmix.distributions.dirichlet import Dirichlet
from gapmix.distributions.formulas import sample_indices
from gapmix.distributions.validation import as_level_indices, as_vector, count_levels
from gapmix.utils.arrays import log_softmax, softmax
from gapmix.utils.errors import InputError
from gapmix.utils.memory import check_memory
from gapmix.utils.seeds import RandomState, make_rng, resolve_seed
from gapmix.utils.typing import FloatArray, IntArray
from gapmix.utils.validation import check_integer


def _resolve_logits(probabilities: ArrayLike | None, weights: ArrayLike | None, logits: ArrayLike | None) -> FloatArray:
    """Return validated logits from whichever argument is not None."""
    match probabilities, weights, logits:
        case None, None, _ if logits is not None:
            return as_vector("logits", logits, minimum=-np.inf)
        case None, _, None if weights is not None:
            values = as_vector("weights", weights)
        case _, None, None if probabilities is not None:
            values = as_vector("probabilities", probabilities)
            if abs(values.sum() - 1) > 1e-6:
                raise InputError(f"probabilities must sum to 1; got {values.sum():g}. Pass them as weights instead.")
        case _:
            raise InputError("Pass exactly one of probabilities, weights and logits.")
    with np.errstate(divide="ignore"):
        return np.log(values)


class Categorical:
    """A distribution over the levels 0 to n_levels - 1. Pass exactly one of the arguments.

    Parameters
    ----------
    probabilities : array-like of shape (n_levels,)
        Probabilities that sum to 1.
    weights : array-like of shape (n_levels,)
        Non-negative values that are proportional to the probabilities.
    logits : array-like of shape (n_levels,)
        Log-probabilities up to an additive constant. A level with -inf has probability 0.

    Attributes
    ----------
    probabilities : ndarray of shape (n_levels,)

    Examples
    --------
    >>> Categorical.map([0, 0, 2], concentration=2).probabilities.round(2)
    array([0.5 , 0.17, 0.33])
    """

    def __init__(
        self,
        probabilities: ArrayLike | None = None,
        *,
        weights: ArrayLike | None = None,
        logits: ArrayLike | None = None,
    ) -> None:
        scores = _resolve_logits(probabilities, weights, logits)
        if scores.max() == -np.inf:
            raise InputError("At least one level must have a positive probability.")
        self._log_probabilities = log_softmax(scores, axis=0)
        self.probabilities = softmax(scores, axis=0)

    def __repr__(self) -> str:
        return f"Categorical({np.array2string(self.probabilities, precision=4, separator=', ')})"

    @classmethod
    def mle(cls, data: ArrayLike, n_levels: int | None = None) -> Self:
        """Return the maximum likelihood estimate, n_c / n, from the levels in `data`. NaN is a missing value."""
        return cls.map(data, 1.0, n_levels)

    @classmethod
    def map(cls, data: ArrayLike, concentration: ArrayLike, n_levels: int | None = None) -> Self:
        """Return the maximum a posteriori estimate, (n_c + a_c - 1) / sum(n + a - 1), under a Dirichlet prior.

        Parameters
        ----------
        data : array-like of shape (n,)
        concentration : float or array-like of shape (n_levels,)
            A value of 2 gives Laplace smoothing. For values below 1, see `Dirichlet.mode`.
        n_levels : int, default=None
            By default the length of `concentration`, or else the largest level plus one.
        """
        is_scalar = np.ndim(concentration) == 0
        if n_levels is None and not is_scalar:
            n_levels = np.shape(concentration)[0]
        counts = count_levels(data, n_levels)
        prior = Dirichlet(np.full(len(counts), concentration) if is_scalar else concentration)
        return cls(weights=prior.update_multinomial(counts).mode)

    def log_probability(self, levels: ArrayLike) -> FloatArray:
        """Return the log-probability of each of `levels`, with the same shape."""
        return self._log_probabilities[as_level_indices(levels, len(self.probabilities))]

    def sample(self, n_samples: int = 1, *, random_state: RandomState = None) -> IntArray:
        """Sample levels, of shape (n_samples,)."""
        n_bytes = 32.0 * check_integer("n_samples", n_samples, 0)
        check_memory(n_bytes, f"A sample of {n_samples:,}", "Sample in batches.")
        return sample_indices(self.probabilities, n_samples, make_rng(resolve_seed(random_state)))
