"""`FitRecord`: the state of a fitted latent class model, for summaries, `gapmix.analysis`, reports and the CLI."""

from dataclasses import dataclass

from gapmix.data.encoding.encoded_table import EncodedTable
from gapmix.data.partitioning.dataset import Dataset
from gapmix.data.schema.schema import Schema
from gapmix.mixture.em.driver import StoppingCriteria
from gapmix.mixture.em.problem import EMProblem, EMProblemFactory
from gapmix.mixture.em.results import StartCounts, StartTable, count_independent_starts
from gapmix.mixture.families.curves import CurveFamily
from gapmix.mixture.fitted import FittedMixture
from gapmix.mixture.selection.comparison import CandidateTable, compute_bic
from gapmix.mixture.selection.component_counts import require_known_weight_type
from gapmix.mixture.selection.selector import SelectionInfo
from gapmix.mixture.unit_encoders import UnitEncoder
from gapmix.utils.typing import FloatArray


@dataclass(frozen=True, eq=False, kw_only=True)
class FitRecord:
    """A read-only view of a fitted `Mixture`, `LatentTransition` or `GrowthMixture`.

    Attributes
    ----------
    mixture : FittedMixture
        The schema and the parameters.
    starts : StartTable
    candidates : CandidateTable
    selection : SelectionInfo
    log_likelihood, n_parameters, n_samples, weight_type
        The estimator's fitted attributes of the same names.
    is_weighted : bool
        Whether the training rows had unequal weights.
    warnings : tuple of str
        The warnings of the fit, as in `notes_`.
    ignorable_mixing_weights : ndarray of shape (n_components,) or None
        With ``missing="informative"``, the mixing weights after a refit without the missingness model.
    stopping : StoppingCriteria
        The estimator's stopping criteria, for refits.
    problem_factory : EMProblemFactory
    encoder : UnitEncoder
        Encodes other tables as the training table was encoded.
    """

    mixture: FittedMixture
    starts: StartTable
    candidates: CandidateTable
    selection: SelectionInfo
    log_likelihood: float
    n_parameters: int
    n_samples: float
    weight_type: str
    is_weighted: bool
    warnings: tuple[str, ...]
    ignorable_mixing_weights: FloatArray | None
    stopping: StoppingCriteria
    problem_factory: EMProblemFactory
    encoder: UnitEncoder

    @property
    def n_components(self) -> int:
        """The number of classes."""
        return len(self.mixture.mixing_weights)

    @property
    def bic(self) -> float:
        """The Bayesian information criterion on the training table."""
        return compute_bic(self.log_likelihood, self.n_parameters, self.n_samples)

    @property
    def has_sampling_weights(self) -> bool:
        """Whether the weights are survey weights, which the fit rescaled to a mean of 1."""
        return self.weight_type == "sampling"

    @property
    def start_counts(self) -> StartCounts:
        """The number of independent starts, and how many reached the best optimum or were dropped."""
        return count_independent_starts(self.starts)

    @property
    def curve_families(self) -> list[CurveFamily]:
        """The family of each outcome of a growth mixture. It is empty for other models."""
        return [family for family in self.mixture.model.families.values() if isinstance(family, CurveFamily)]

    def make_problem(self, table: EncodedTable, schema: Schema | None = None) -> EMProblem:
        """Return the problem of fitting this model to `table`. `schema` overrides the model's schema."""
        return self.problem_factory.make_problem(
            schema or self.mixture.schema, Dataset(table), self.n_components, self.mixture.covariance_type
        )

    def require_known_weight_type(self, purpose: str) -> None:
        """Raise `InputError` if the weights could be frequencies or survey weights. `purpose` is a noun phrase."""
        require_known_weight_type(self.weight_type, purpose)
