"""The result of an EM search: the best start, and a table of each start's objective and status."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from gapmix.mixture.em.problem import EMProblem
from gapmix.mixture.model import ParameterBatch
from gapmix.utils.records import stored
from gapmix.utils.typing import Array, BoolArray, FloatArray, IntArray


class StartMethod(StrEnum):
    """How a start was initialized. The values appear in `starts_` and in model files."""

    KMEANS = "k-means"
    RANDOM_ROWS = "random rows"
    RANDOM_RESPONSIBILITIES = "random responsibilities"
    POOLED = "pooled"
    GIVEN = "given"
    MOVED_COMPONENT = "moved component"
    SCREENING = "screening"


class StartStatus(StrEnum):
    """Why a start ended. The values appear in `starts_` and in model files."""

    CONVERGED = "converged"
    STOPPED = "stopped"
    DROPPED = "dropped"


INIT_METHODS = (StartMethod.KMEANS, StartMethod.RANDOM_ROWS, StartMethod.RANDOM_RESPONSIBILITIES)


@stored("starts", "method objective log_likelihood status reached_best", passes="n_iter", collapsed="is_degenerate")
class StartTable(NamedTuple):
    """The outcome of each start, best first.

    The scores of a start that was dropped on a subsample are scaled to the weight of the full table.
    """

    method: Array  # `StartMethod` values
    objective: FloatArray
    log_likelihood: FloatArray
    n_iter: IntArray  # the number of iterations
    status: Array  # `StartStatus` values
    is_degenerate: BoolArray  # whether a component is degenerate
    reached_best: BoolArray

    def to_columns(self) -> dict[str, Array]:
        """Return the fields, keyed by the public column names of `starts_`."""
        names = ("method", "objective", "log_likelihood", "passes", "status", "collapsed", "reached_best")
        return dict(zip(names, self, strict=True))


class StartCounts(NamedTuple):
    """The number of independent starts, and how many of them reached the best optimum or were dropped early."""

    n_starts: int
    n_at_best: int
    n_dropped: int


def count_independent_starts(starts: StartTable) -> StartCounts:
    """Count the starts that were not derived from an earlier result."""
    is_independent = np.isin(starts.method, (*INIT_METHODS, StartMethod.POOLED, StartMethod.GIVEN))
    return StartCounts(
        n_starts=int(is_independent.sum()),
        n_at_best=int(starts.reached_best[is_independent].sum()),
        n_dropped=int((starts.status[is_independent] == StartStatus.DROPPED).sum()),
    )


@dataclass(frozen=True)
class EMResult:
    """The best start of a search. `log_likelihood` and `objective_history` include `EMProblem.log_constant`.

    Attributes
    ----------
    sizes : ndarray of shape (n_components,)
        The expected number of rows in each component.
    degenerate_gain : ndarray of shape (n_components,)
        The log-likelihood that each component gains from degenerate variances.
    is_spurious : bool
        Whether the optimum is a singularity of the likelihood.
    """

    problem: EMProblem
    parameters: ParameterBatch
    log_likelihood: float
    sizes: FloatArray
    degenerate_gain: FloatArray
    is_spurious: bool
    n_iter: int
    converged: bool
    objective_history: FloatArray
    starts: StartTable
