"""A fitted mixture as a `Density`: each query is a weighted sum over components of products over families."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from gapmix.data.column import Column
from gapmix.data.schema.schema import Schema
from gapmix.distributions.formulas import sample_indices
from gapmix.mixture.families.components import ComponentDistributions, make_constant_level_components
from gapmix.query.density import Box, ColumnSamples, RowValues
from gapmix.utils.arrays import concatenate_arrays, index_arrays, softmax
from gapmix.utils.typing import FloatArray, IntArray

_N_UNION_PILOT_SAMPLES = 1 << 17  # The estimated probabilities of several boxes set their proportions in a sample.


@dataclass(frozen=True, eq=False)
class MixtureDensity:
    """The `Density` of a fitted mixture. The protocol documents the methods that have no docstring here.

    Attributes
    ----------
    schema : Schema
    mixing_weights : ndarray of shape (n_components,)
    families : tuple of ComponentDistributions
        The distributions of each block of columns in every component.
    condition_on_covariates : callable
        Returns the mixing weights and the families at given values of the covariates.
    """

    schema: Schema
    mixing_weights: FloatArray
    families: tuple[ComponentDistributions, ...]
    condition_on_covariates: Callable[[RowValues], tuple[FloatArray, list[ComponentDistributions]]]

    def get_family(self, column_index: int) -> ComponentDistributions:
        """Return the family that models the column `column_index`."""
        return next(family for family in self.families if column_index in family.local_indices)

    def compute_component_masses(self, box: Box, excluded: ComponentDistributions | None = None) -> FloatArray:
        """Return each component's mixing weight times its probability of `box`, ignoring the family `excluded`."""
        masses = self.mixing_weights
        for family in self.families:
            if family is not excluded:
                masses = masses * family.compute_probability(box)
        return masses

    def with_label(self, label: Column, component_classes: IntArray) -> Self:
        """Return the density with the added column `label`, whose level in each component is in `component_classes`."""
        schema = replace(self.schema, columns=(*self.schema.columns, label), names=(*self.schema.names, label.name))
        label_family = make_constant_level_components(len(schema.names) - 1, label, component_classes)
        return replace(self, schema=schema, families=(*self.families, label_family))

    def get_support(self, column_index: int) -> FloatArray | None:
        for family in self.families:
            if column_index in family.local_indices:
                return family.get_marginal(column_index).support
        return None

    def condition_on(self, values: RowValues) -> tuple[Self, float]:
        mixing_weights = self.mixing_weights
        families = list(self.families)
        covariates = {index: values[index] for index in self.schema.covariate_indices if index in values}
        if covariates:
            mixing_weights, families = self.condition_on_covariates(covariates)
            for index, code in covariates.items():
                column = self.schema.columns[index]
                if column.levels:
                    level_indices = np.full(len(mixing_weights), int(code) - 1)
                    families.append(make_constant_level_components(index, column, level_indices))
        log_masses = np.log(np.maximum(mixing_weights, 1e-300))
        for family_index, family in enumerate(families):
            evidence = {
                index: value
                for index, value in values.items()
                if index in family.local_indices and index not in covariates
            }
            if evidence:
                families[family_index], log_densities = family.condition_on(evidence)
                log_masses = log_masses + log_densities
        conditioned = replace(self, mixing_weights=softmax(log_masses, axis=0), families=tuple(families))
        return conditioned, float(np.logaddexp.reduce(log_masses))

    def compute_resolution(self, column_index: int, queried_columns: Collection[int]) -> float:
        return self.get_family(column_index).compute_resolution(column_index, queried_columns, self.mixing_weights)

    def get_probability_tolerance(self, box: Box) -> float:
        return max(family.get_probability_tolerance(box) for family in self.families)

    def compute_probability(self, box: Box) -> float:
        return float(self.compute_component_masses(box).sum())

    def compute_value_probabilities(self, box: Box, column_index: int) -> FloatArray:
        family = self.get_family(column_index)
        return family.compute_value_probabilities(box, column_index, self.compute_component_masses(box, family))

    def integrate_column(self, box: Box, column_index: int) -> float:
        family = self.get_family(column_index)
        return family.integrate_column(box, column_index, self.compute_component_masses(box, family))

    def make_sampler(self, boxes: list[Box]) -> BoxSampler:
        return BoxSampler(self, boxes)

    def sample_from_components(
        self, components: IntArray, box: Box, column_indices: Collection[int], rng: np.random.Generator
    ) -> ColumnSamples:
        """Sample the columns `column_indices` within `box`, with one row for each entry of `components`."""
        samples: ColumnSamples = {}
        for family in self.families:
            if family_indices := [index for index in column_indices if index in family.local_indices]:
                samples |= family.sample_columns(components, box, family_indices, rng)
        return samples


class _BoxMasses(NamedTuple):
    """The component masses of `box`, as the product of two factors of shape (n_components,).

    `family_probabilities` belongs to `family`, the only one whose probabilities may be estimates. `other_masses` holds
    the mixing weights times the probabilities of all other families.
    """

    box: Box
    family: ComponentDistributions
    family_probabilities: FloatArray
    other_masses: FloatArray


class BoxSampler:
    """Samples from a mixture restricted to a union of disjoint `boxes`, whose total is `probability`."""

    def __init__(self, density: MixtureDensity, boxes: list[Box]) -> None:
        self.density = density
        n_pilot_samples = _N_UNION_PILOT_SAMPLES if len(boxes) > 1 else 0
        self._box_masses = [self._compute_masses(box, n_pilot_samples) for box in boxes]
        self._box_probabilities = np.array([item.other_masses @ item.family_probabilities for item in self._box_masses])
        self.probability = float(self._box_probabilities.sum())

    def _compute_masses(self, box: Box, n_pilot_samples: int) -> _BoxMasses:
        """Factor the component masses of `box` around the family with the least precise probabilities."""
        family = max(self.density.families, key=lambda candidate: candidate.get_probability_tolerance(box))
        other_masses = self.density.compute_component_masses(box, family)
        probabilities = family.estimate_probability(box, other_masses, n_pilot_samples)
        return _BoxMasses(box, family, np.broadcast_to(probabilities, other_masses.shape), other_masses)

    def _sample_box(
        self, masses: _BoxMasses, n_rows: int, column_indices: Collection[int], rng: np.random.Generator
    ) -> ColumnSamples:
        """Sample `n_rows` rows within one box."""
        box, family, family_probabilities, other_masses = masses
        if not family.get_probability_tolerance(box):
            components = sample_indices(other_masses * family_probabilities, n_rows, rng)
            return self.density.sample_from_components(components, box, column_indices, rng)
        family_indices = [index for index in column_indices if index in family.local_indices]
        components, samples = family.sample_components_and_columns(
            other_masses, family_probabilities, n_rows, box, family_indices, rng
        )
        other_indices = [index for index in column_indices if index not in samples]
        return samples | self.density.sample_from_components(components, box, other_indices, rng)

    def sample_columns(self, n_rows: int, column_indices: Collection[int], rng: np.random.Generator) -> ColumnSamples:
        """Sample the columns `column_indices` of `n_rows` rows."""
        row_counts = rng.multinomial(n_rows, self._box_probabilities / self.probability).tolist()
        batches = [
            self._sample_box(masses, row_count, column_indices, rng)
            for masses, row_count in zip(self._box_masses, row_counts, strict=True)
            if row_count
        ]
        return batches[0] if len(batches) == 1 else index_arrays(concatenate_arrays(batches), rng.permutation(n_rows))
