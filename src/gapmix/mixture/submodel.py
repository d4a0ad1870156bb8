"""The interface that every family and latent structure provides to EM and to inference.

Parameters and statistics are named tuples of arrays whose first two axes are ``(n_starts, n_components)``, so that
many EM starts are updated together. Merging those two axes gives the *flat components*. A chunk's log-densities, and
later its responsibilities, are stored in one buffer with a row for each flat component, padded to the SIMD width.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, Self

import numpy as np

from gapmix.data.column import Column
from gapmix.data.encoding.encoded_table import EncodedTable
from gapmix.jit import replay
from gapmix.mixture.thresholds import MODEL_THRESHOLDS
from gapmix.utils.arrays import map_arrays
from gapmix.utils.typing import BoolArray, FloatArray, IntArray

type ParameterDomain = Literal["real", "probability", "rate", "scale", "correlation"]

MIN_PROBABILITY = 1e-100  # Lower bound on probabilities and rates, which keeps every log-density finite.
LOG_SCALE_DIVISOR = 4  # Makes unconstrained log-scale coordinates comparable to square roots of probabilities.


class ArrayRecord(Protocol):
    """A named tuple of arrays."""

    def __iter__(self) -> Iterator[FloatArray]: ...


@dataclass(frozen=True)
class MixturePrior:
    """Weak conjugate priors, expressed as pseudo-rows that are added to each component's data.

    Attributes
    ----------
    pseudo_rows : float
        The number of pseudo-rows that smooth mixing weights, probabilities and rates toward their overall values.
    variance_pseudo_rows : float or ndarray of shape (n_components, 1)
        The number of pseudo-rows that smooth variances. Only diagonal Gaussian families accept an array.
    variance_ratio : float
        The variance of those pseudo-rows, relative to the column's variance.
    level_pseudo_count : float or None
        If given, the pseudo-count of every level and word, instead of `pseudo_rows` distributed by frequency.
    covariance : ndarray or None
        If given, the matrix that `variance_ratio` scales in a full Gaussian family, instead of the column variances.
    """

    pseudo_rows: float
    variance_pseudo_rows: float | FloatArray
    variance_ratio: float = MODEL_THRESHOLDS.prior_variance_ratio
    level_pseudo_count: float | None = None
    covariance: FloatArray | None = None

    @property
    def precision(self) -> float:
        """The precision of the ridge penalty on log-odds."""
        return MODEL_THRESHOLDS.ridge_per_pseudo_row * self.pseudo_rows

    @classmethod
    def from_strength(cls, strength: float, n_components: int) -> Self:
        """Return the prior that divides `strength` pseudo-rows among `n_components` components.

        Each variance gets all `strength` rows. If its prior weakened with more components, adding empty components
        would raise the likelihood of narrow ones.
        """
        return cls(pseudo_rows=strength / n_components, variance_pseudo_rows=strength)


class ParameterRow(NamedTuple):
    """One parameter's value in every component, in the original units of its column.

    Attributes
    ----------
    column_index : int or None
        The index of the column in the schema, or None for a parameter of the latent structure.
    name : str
        The parameter's key in the parameter table.
    values : ndarray of shape (n_components,)
    domain : str
        Selects the scale of the confidence interval. A probability or a rate may be estimated as 0.
    level : hashable or None
        The level, or the name of a second column, that the parameter refers to.
    caption : str
        If not empty, summaries show the parameter with this label. It replaces the column name if `column_index` is
        None.
    group : hashable or None
        The observed group or the wave that the parameter applies to.
    """

    column_index: int | None
    name: str
    values: FloatArray
    domain: ParameterDomain = "real"
    level: Hashable = None
    caption: str = ""
    group: Hashable = None


class LocalParameterization[Parameters, Statistics](NamedTuple):
    """A coordinate system centered on a fit, with one coordinate for each free parameter.

    Attributes
    ----------
    n_parameters : int
    apply_offsets : callable
        Maps offsets of shape (n_points, n_parameters) to parameters with one start for each point.
    compute_gradient : callable
        Maps statistics, and the offset parameters under which they were computed, to the gradient of the log
        posterior, of shape (n_points, n_parameters), by Fisher's identity.
    """

    n_parameters: int
    apply_offsets: Callable[[FloatArray], Parameters]
    compute_gradient: Callable[[Statistics, Parameters], FloatArray]


@dataclass(frozen=True, eq=False)
class Submodel[Parameters: ArrayRecord, Statistics, Prepared, Chunk](ABC):
    """A factor of a mixture's likelihood, whose `Parameters` are estimated from additive `Statistics`.

    `Prepared` is what `prepare_pass` computes once for each pass over the data, and `Chunk` is what `open_chunk`
    computes once for each chunk of rows.

    Attributes
    ----------
    column_indices : list of int
        The schema indices of the columns that the submodel reads.
    columns : sequence of Column
    n_components : int
    prior : MixturePrior
    is_replayable : bool
        Whether the E-step, `run_m_step`, `to_unconstrained` and `from_unconstrained` do all their arithmetic through
        `gapmix.jit.replay`. A class opts in with ``class Name(Base, replayable=True)``. The flag is never inherited,
        because a replay would silently skip any NumPy arithmetic that a subclass adds.
    """

    column_indices: list[int]
    columns: Sequence[Column]
    n_components: int
    prior: MixturePrior

    is_replayable: ClassVar[bool] = False

    def __init_subclass__(cls, *, replayable: bool = False) -> None:
        super().__init_subclass__()
        cls.is_replayable = replayable

    @property
    @abstractmethod
    def n_parameters(self) -> int:
        """The number of free parameters."""

    @property
    def budget_weight(self) -> float:
        """The amount of the search budget that one row and one component consume in one EM iteration.

        This is a fixed statistical constant, not a speed measurement, although it was scaled so that 1 is about one
        nanosecond. It determines the number of EM starts, the ensemble sizes and the chunk bounds, so changing it
        changes which model is selected. Do not retune it when a kernel becomes faster or slower.
        """
        return float(len(self.columns))

    @abstractmethod
    def make_pooled_parameters(self, n_starts: int) -> Parameters:
        """Return `n_starts` starts in which every component has the distribution of the entire table."""

    @abstractmethod
    def prepare_pass(self, parameters: Parameters) -> Prepared:
        """Return the values derived from `parameters` that all chunks of a pass use."""

    @abstractmethod
    def open_chunk(self, prepared: Prepared, table: EncodedTable, rows: slice) -> Chunk:
        """Return the values derived from `rows` of `table` that both the log-density and the statistics use."""

    @abstractmethod
    def compute_statistics(self, prepared: Prepared, chunk: Chunk, posterior: FloatArray) -> Statistics:
        """Return a chunk's additive statistics. `posterior` is already multiplied by the row weights."""

    @abstractmethod
    def run_m_step(self, statistics: Statistics, previous: Parameters) -> Parameters:
        """Return the posterior mode, or a step toward it, given `statistics` computed under `previous`."""

    @abstractmethod
    def compute_log_prior(self, prepared: Prepared) -> FloatArray:
        """Return the log prior density of each start, up to a constant."""

    def to_unconstrained(self, parameters: Parameters) -> tuple[FloatArray, ...]:
        """Return coordinates in which every point is a valid model. The default is the square root of each array."""
        return tuple(replay.sqrt(array) for array in parameters)

    @abstractmethod
    def from_unconstrained(self, coordinates: tuple[FloatArray, ...]) -> Parameters:
        """Return the parameters at `coordinates`. This is the inverse of `to_unconstrained`."""

    def reorder_components(self, parameters: Parameters, order: IntArray) -> Parameters:
        """Return `parameters` with component ``order[k]`` at index k."""
        return map_arrays(lambda array: array.take(order, 1) if array.shape[1] > 1 else array, parameters)

    def migrate_statistics(
        self, old: Self, parameters: Parameters, statistics: Statistics
    ) -> tuple[Parameters, Statistics]:
        """Convert `statistics`, and the `parameters` they were computed under, from the codecs of the submodel `old`.

        `partial_fit` calls this after a new batch has changed the scaling or the levels of the columns.
        """
        return parameters, statistics

    def build_parameterization(
        self, parameters: Parameters, statistics: Statistics
    ) -> LocalParameterization[Parameters, Statistics]:
        """Return coordinates centered on the single start in `parameters`. Parameters on a boundary are fixed."""
        raise NotImplementedError

    @abstractmethod
    def describe_parameters(self, parameters: Parameters) -> Iterator[ParameterRow]:
        """Yield the parameters of the first start, in the original units."""


# A submodel with its type arguments erased, for containers that hold submodels of several classes.
type ErasedSubmodel = Submodel[Any, Any, Any, Any]


def flatten_components(array: FloatArray) -> FloatArray:
    """Merge the first two axes of `array`, usually (n_starts, n_components), into one."""
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])


def scatter_offsets(offsets: FloatArray, is_free: BoolArray) -> FloatArray:
    """Return an array of shape (n_points, *is_free.shape) with `offsets` (n_points, n_free) at `is_free`, else 0."""
    scattered = np.zeros((len(offsets), *is_free.shape))
    scattered[:, is_free] = offsets
    return scattered
