"""The joint distribution of a fitted family's columns in each component."""

from collections.abc import Callable, Collection, Sequence
from typing import Self

import numpy as np

from gapmix.data.column import Column
from gapmix.distributions.formulas import sample_indices
from gapmix.mixture.families.marginals import (
    CategoricalMarginal,
    ContinuousMarginal,
    DiscreteMarginal,
    Marginal,
    Region,
)
from gapmix.mixture.submodel import MIN_PROBABILITY
from gapmix.query.density import UNBOUNDED_RANGE, Box, ColumnSamples, RowValues
from gapmix.utils.typing import FloatArray, IntArray


class ComponentDistributions:
    """Conditionally independent columns. A family with dependent columns uses a subclass.

    A `box` may also restrict the columns of other families, and the methods ignore those restrictions. `weights` are
    the mixing weights multiplied by each component's probability of those other restrictions.

    Parameters
    ----------
    column_indices : sequence of int
        The schema indices of the family's columns.
    make_marginal : callable
        Maps an index into `column_indices` to that column's `Marginal`. It is called on first use.

    Attributes
    ----------
    local_indices : dict
        Maps each schema index to its index in `column_indices`.
    has_independent_columns : bool
        Whether the columns are independent given the component.
    """

    has_independent_columns = True

    def __init__(self, column_indices: Sequence[int], make_marginal: Callable[[int], Marginal]) -> None:
        self.local_indices = {column_index: local_index for local_index, column_index in enumerate(column_indices)}
        self._make_marginal = make_marginal
        self._marginals: dict[int, Marginal] = {}

    def get_marginal(self, column_index: int) -> Marginal:
        """Return the marginal distribution of the column with the schema index `column_index`."""
        if column_index not in self._marginals:
            self._marginals[column_index] = self._make_marginal(self.local_indices[column_index])
        return self._marginals[column_index]

    def compute_encoded_covariances(self, column_indices: Sequence[int]) -> FloatArray:
        """Return the covariances (n_components, n, n) of the n columns `column_indices`, on their encoded scale."""
        variances: FloatArray = np.array(
            [self.get_marginal(index).compute_encoded_moments()[1] for index in column_indices]
        )
        return variances.T[:, :, None] * np.eye(len(column_indices))

    def compute_covariances(self) -> FloatArray:
        """Return the covariances of all columns in their original units, or just the variances if independent."""
        return np.array([self.get_marginal(index).compute_moments()[1] for index in self.local_indices]).T

    def select_regions(self, box: Box) -> dict[int, Region]:
        """Return the restrictions of `box` on this family's columns, keyed by column index."""
        regions: dict[int, Region] = {**box.masks, **box.ranges}
        return {index: region for index, region in regions.items() if index in self.local_indices}

    def condition_on(self, values: RowValues) -> tuple[Self, FloatArray | float]:
        """Return the distributions given the `values` of some numeric columns, and the log-density of those values."""
        return self, sum(self.get_marginal(index).compute_log_density(value) for index, value in values.items())

    def compute_resolution(
        self, column_index: int, queried_indices: Collection[int], mixing_weights: FloatArray
    ) -> float:
        """Return the width below which a range on `column_index` should be treated as a point in a query."""
        return 0.0

    def get_probability_tolerance(self, box: Box) -> float:
        """Return the probability below which rounding error dominates `compute_probability` for `box`."""
        return 0.0

    def compute_probability(self, box: Box) -> FloatArray | float:
        """Return each component's probability of `box`, or raise `NoClosedFormError`."""
        probabilities: FloatArray | float = 1.0
        for column_index, region in self.select_regions(box).items():
            probabilities = probabilities * self.get_marginal(column_index).compute_probability(region)
        return probabilities

    def estimate_probability(self, box: Box, weights: FloatArray, n_samples: int) -> FloatArray | float:
        """Return `compute_probability`, or if it has no accurate closed form, an estimate from about `n_samples`."""
        return self.compute_probability(box)

    def compute_value_probabilities(self, box: Box, column_index: int, weights: FloatArray) -> FloatArray:
        """Return the joint probability of `box` and each value of a discrete column, summed over the components."""
        weights = weights * self.compute_probability(box.drop_column(column_index))
        marginal = self.get_marginal(column_index)
        assert isinstance(marginal, DiscreteMarginal)
        return (weights @ marginal.pmf) * box.masks.get(column_index, 1.0)

    def integrate_column(self, box: Box, column_index: int, weights: FloatArray) -> float:
        """Return the partial expectation of a continuous column over `box`, summed over the components."""
        weights = weights * self.compute_probability(box.drop_column(column_index))
        marginal = self.get_marginal(column_index)
        assert isinstance(marginal, ContinuousMarginal)
        return float(marginal.integrate_value(box.ranges.get(column_index, UNBOUNDED_RANGE), weights))

    def sample_columns(
        self, components: IntArray, box: Box, column_indices: Collection[int], rng: np.random.Generator
    ) -> ColumnSamples:
        """Sample `column_indices` for each entry of `components`, within a `box` whose probability tolerance is 0."""
        regions = self.select_regions(box)
        return {
            index: self.get_marginal(index).sample_values(components, regions.get(index), rng)
            for index in column_indices
        }

    def sample_components_and_columns(
        self,
        weights: FloatArray,
        box_probabilities: FloatArray,
        n_samples: int,
        box: Box,
        column_indices: Collection[int],
        rng: np.random.Generator,
    ) -> tuple[IntArray, ColumnSamples]:
        """Sample components and `column_indices` within any `box`, given its estimated `box_probabilities`."""
        components = sample_indices(weights * box_probabilities, n_samples, rng)
        return components, self.sample_columns(components, box, column_indices, rng)


def make_constant_level_components(
    column_index: int, column: Column, level_indices: IntArray
) -> ComponentDistributions:
    """Return the distributions of a `column` that always has level ``level_indices[k]`` in component k."""
    marginal = CategoricalMarginal(column, np.maximum(np.eye(len(column.levels))[level_indices], MIN_PROBABILITY))
    return ComponentDistributions([column_index], lambda _: marginal)
