"""A mixture model: one latent structure, and one family for each block of columns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from gapmix.data.column import Column
from gapmix.data.column_types import LEVELS, NUMBERS
from gapmix.data.encoding.encoded_table import EncodedTable
from gapmix.data.schema.dependencies import get_block_type
from gapmix.data.schema.schema import Schema
from gapmix.mixture.families.family import ErasedFamily
from gapmix.mixture.families.registry import GAUSSIAN_FAMILIES, get_family_factories
from gapmix.mixture.latent.base import ErasedLatentStructure
from gapmix.mixture.latent.covariates import CovariateMixing
from gapmix.mixture.latent.markov import ConstantMarkovChain
from gapmix.mixture.latent.markov_covariates import CovariateMarkovChain
from gapmix.mixture.latent.mixing_weights import ConstantMixing
from gapmix.mixture.submodel import ErasedSubmodel, MixturePrior
from gapmix.mixture.thresholds import MODEL_THRESHOLDS
from gapmix.utils.memory import check_memory
from gapmix.utils.typing import FloatArray

# Parameters or statistics of several starts, keyed by submodel name. Each value is a named tuple of arrays whose first
# axis is the start, and its class depends on the submodel.
type ParameterBatch = dict[str, Any]

LATENT = "latent"
COVARIANCE_TYPES = tuple(GAUSSIAN_FAMILIES)
_FULL_MATRIX_TYPES = ("full", "tied")
_DIAGONAL_TYPES = ("diag", "tied_diag")
_PARAMETER_COPIES_PER_FIT = 30
_BYTES_PER_PARAMETER = 8.0


@dataclass(frozen=True, eq=False)
class MixtureModel:
    """The structure of a mixture, without parameter values.

    Attributes
    ----------
    latent : LatentStructure
    families : dict of Family
        Keyed by the name of the block that each family models.
    """

    latent: ErasedLatentStructure
    families: dict[str, ErasedFamily]

    @classmethod
    def from_schema(cls, schema: Schema, n_components: int, covariance_type: str, prior: MixturePrior) -> Self:
        """Return the model whose submodels match the blocks, covariates and panel structure of `schema`."""
        _check_parameter_memory(schema, n_components, covariance_type)
        factories = get_family_factories(covariance_type)
        families = {
            name: factories[get_block_type(name)](
                column_indices=column_indices,
                columns=schema.get_columns(column_indices),
                n_components=n_components,
                prior=prior,
                block_name=name,
                schema=schema,
            )
            for name, column_indices in schema.blocks.items()
        }
        return cls(_make_latent_structure(schema, n_components, prior), families)

    @cached_property
    def submodels(self) -> dict[str, ErasedSubmodel]:
        """The latent structure followed by the families, keyed by name."""
        return {LATENT: self.latent, **self.families}

    @property
    def schema(self) -> Schema:
        """The schema of the modeled table."""
        return next(iter(self.families.values())).schema

    @property
    def n_components(self) -> int:
        """The number of components."""
        return self.latent.n_components

    @cached_property
    def n_parameters(self) -> int:
        """The number of free parameters."""
        return sum(submodel.n_parameters for submodel in self.submodels.values())

    @cached_property
    def row_budget_weight(self) -> float:
        """The search budget that one row consumes in one iteration of one start. See `Submodel.budget_weight`."""
        return self.n_components * sum(submodel.budget_weight for submodel in self.submodels.values())

    @cached_property
    def supports_batched_e_step(self) -> bool:
        """Whether the model has constant mixing weights and a single family that has `run_batched_e_step`."""
        if not self.latent.is_constant or len(self.families) != 1:
            return False
        (family,) = self.families.values()
        return family.supports_batched_e_step

    def drop_block(self, block_name: str) -> Self:
        """Return the model without the family of `block_name`."""
        return replace(self, families={name: family for name, family in self.families.items() if name != block_name})

    def select_parameters(self, batch: ParameterBatch) -> ParameterBatch:
        """Return the entries of a larger model's `batch` that belong to this model's submodels."""
        return {name: batch[name] for name in self.submodels}

    def with_smoothing(self, pseudo_rows: float) -> Self:
        """Return the model with a prior of `pseudo_rows` rows, for initialization.

        Starts need a prior even for maximum likelihood, because EM cannot leave a probability or a variance of 0.
        """

        def make_prior(submodel: ErasedSubmodel) -> MixturePrior:
            return MixturePrior(
                pseudo_rows=pseudo_rows,
                variance_pseudo_rows=pseudo_rows,
                variance_ratio=MODEL_THRESHOLDS.initial_variance_ratio,
                level_pseudo_count=submodel.prior.level_pseudo_count,
            )

        latent = replace(self.latent, prior=make_prior(self.latent))
        families = {name: replace(family, prior=make_prior(family)) for name, family in self.families.items()}
        return type(self)(latent, families)

    def compute_log_constants(self, table: EncodedTable, rows: slice) -> FloatArray | float:
        """Return the terms of each row's log-density that do not depend on the parameters."""
        return sum(family.compute_log_constant(table, rows) for family in self.families.values())

    def make_pooled_parameters(self, n_starts: int) -> ParameterBatch:
        """Return `n_starts` starts in which every component has the distribution of the entire table."""
        return {name: submodel.make_pooled_parameters(n_starts) for name, submodel in self.submodels.items()}

    def run_m_step(self, statistics: ParameterBatch, previous: ParameterBatch) -> ParameterBatch:
        """Return the updated parameters, given `statistics` computed under `previous`."""
        return {
            name: submodel.run_m_step(statistics[name], previous[name]) for name, submodel in self.submodels.items()
        }

    def to_unconstrained(self, batch: ParameterBatch) -> ParameterBatch:
        """Return the coordinates of `batch` in a space where every point is a valid model."""
        return {name: submodel.to_unconstrained(batch[name]) for name, submodel in self.submodels.items()}

    def from_unconstrained(self, coordinates: ParameterBatch) -> ParameterBatch:
        """Return the parameters at `coordinates`. This is the inverse of `to_unconstrained`."""
        return {name: submodel.from_unconstrained(coordinates[name]) for name, submodel in self.submodels.items()}


def _check_parameter_memory(schema: Schema, n_components: int, covariance_type: str) -> None:
    """Raise an error if the copies of the parameters that a fit holds would not fit in memory."""
    n_per_component = len(schema.columns) + sum(len(column.levels) for column in schema.get_block_columns(LEVELS))
    if covariance_type in _FULL_MATRIX_TYPES:
        n_per_component += len(schema.get_block_indices(NUMBERS)) ** 2
    check_memory(
        _BYTES_PER_PARAMETER * _PARAMETER_COPIES_PER_FIT * n_components * n_per_component,
        f"Fitting {n_components:,} components of {n_per_component:,} parameters each",
        "Use covariance_type='diag', or fewer columns or components.",
    )


def _make_latent_structure(schema: Schema, n_components: int, prior: MixturePrior) -> ErasedLatentStructure:
    indices = schema.covariate_indices
    covariates = schema.get_columns(indices)
    if schema.panel and not schema.panel.has_curves:
        if indices:
            return CovariateMarkovChain(indices, covariates, n_components, prior, panel=schema.panel)
        return ConstantMarkovChain(indices, covariates, n_components, prior, panel=schema.panel)
    if indices:
        return CovariateMixing(indices, covariates, n_components, prior)
    return ConstantMixing(indices, covariates, n_components, prior)


def count_starts(batch: ParameterBatch) -> int:
    """Return the number of starts in a batch of parameters."""
    return len(batch[LATENT].mixing_weights)


def list_covariance_types(requested: str, schema: Schema, n_rows: float) -> tuple[str, ...]:
    """Return the covariance types to compare: `requested`, or for "auto" the distinct types that can be fitted."""
    if requested != "auto":
        return (requested,)
    columns = schema.get_columns(schema.get_block_type_indices(NUMBERS))
    if not columns:
        return _DIAGONAL_TYPES if schema.has_variances else ("diag",)
    if len(columns) == 1:
        return _FULL_MATRIX_TYPES

    covariance_types: list[str] = []
    n_missing_per_row = sum(column.missing_fraction for column in columns)
    if (
        len(columns) < min(n_rows, MODEL_THRESHOLDS.max_auto_full_columns)
        and n_missing_per_row <= MODEL_THRESHOLDS.max_auto_missing_per_row
    ):
        covariance_types += _FULL_MATRIX_TYPES
    covariance_types += _DIAGONAL_TYPES
    if _has_common_scale(columns):
        covariance_types.append("spherical")
    return tuple(covariance_types)


def _has_common_scale(columns: Sequence[Column]) -> bool:
    """Return True if the numeric `columns` have overlapping ranges, similar scales and no nonlinear transform."""
    codecs = [column.coding for column in columns]
    scales = [codec.scale for codec in codecs]
    return (
        max(codec.minimum for codec in codecs) < min(codec.maximum for codec in codecs)
        and max(scales) < MODEL_THRESHOLDS.max_spherical_scale_ratio * min(scales)
        and not any(codec.is_nonlinear for codec in codecs)
    )
