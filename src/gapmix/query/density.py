"""The protocol that a model implements to support queries, and the boxes over which it computes probabilities."""

from collections.abc import Collection, Mapping
from typing import NamedTuple, Protocol, Self

import numpy as np

from gapmix.data.schema.schema import Schema
from gapmix.utils.typing import Array, FloatArray

type ValueInterval = tuple[float, float]
type RowValues = Mapping[int, float]  # By column index: a value on the model's scale, or a covariate's number or code.
type ColumnSamples = dict[int, Array]  # By column index, in the form that `ColumnCodec.decode_samples` takes.

UNBOUNDED_RANGE = (-np.inf, np.inf)


class NoClosedFormError(Exception):
    """The result has no closed form and must be estimated by sampling."""


class Box(NamedTuple):
    """A Cartesian product of restrictions on single columns. A column without an entry is unrestricted.

    Attributes
    ----------
    masks : mapping of int to ndarray
        By column index, a 0/1 mask over the support of a discrete column.
    ranges : mapping of int to (float, float)
        By column index, an interval on the model's scale of a continuous column.
    """

    masks: Mapping[int, FloatArray] = frozendict()
    ranges: Mapping[int, ValueInterval] = frozendict()

    @property
    def is_empty(self) -> bool:
        """Whether some column has no permitted value."""
        has_empty_mask = not all(mask.any() for mask in self.masks.values())
        return has_empty_mask or any(low >= high for low, high in self.ranges.values())

    def drop_column(self, column_index: int) -> Box:
        """Return the box without its restriction on the column `column_index`."""
        masks = {index: mask for index, mask in self.masks.items() if index != column_index}
        ranges = {index: bounds for index, bounds in self.ranges.items() if index != column_index}
        return Box(masks, ranges)

    def intersect_with(self, other: Box) -> Box:
        """Return the intersection of this box and `other`."""
        masks = {index: mask * self.masks.get(index, 1.0) for index, mask in other.masks.items()}
        ranges = {}
        for index, (other_low, other_high) in other.ranges.items():
            if (other_low, other_high) != UNBOUNDED_RANGE:
                low, high = self.ranges.get(index, UNBOUNDED_RANGE)
                ranges[index] = max(other_low, low), max(other_low, low, min(other_high, high))
        return Box({**self.masks, **masks}, {**self.ranges, **ranges})


class RegionSampler(Protocol):
    """Samples rows from a density restricted to a union of disjoint boxes.

    Attributes
    ----------
    probability : float
        The exact or estimated probability of the union.
    """

    probability: float

    def sample_columns(self, n_rows: int, column_indices: Collection[int], rng: np.random.Generator) -> ColumnSamples:
        """Sample the columns `column_indices` of `n_rows` rows."""


class Density(Protocol):
    """A distribution over rows. A method that has no closed form for a box raises `NoClosedFormError`."""

    @property
    def schema(self) -> Schema:
        """The schema of the rows."""

    def get_support(self, column_index: int) -> FloatArray | None:
        """Return the sorted values that a discrete column can take, or None for a continuous column."""

    def condition_on(self, values: RowValues) -> tuple[Self, float]:
        """Return the density given `values`, and the log-density of those that are not covariates.

        `values` holds continuous columns, or all covariates.
        """

    def compute_resolution(self, column_index: int, queried_columns: Collection[int]) -> float:
        """Return the width below which an interval is treated as a point, in a query on `queried_columns`."""

    def get_probability_tolerance(self, box: Box) -> float:
        """Return the threshold below which rounding error dominates the probability of `box`."""

    def compute_probability(self, box: Box) -> float:
        """Return the probability of `box`."""

    def compute_value_probabilities(self, box: Box, column_index: int) -> FloatArray:
        """Return the joint probability of `box` and each value in the support of a discrete column."""

    def integrate_column(self, box: Box, column_index: int) -> float:
        """Return the integral over `box` of a continuous column's value times the density."""

    def make_sampler(self, boxes: list[Box]) -> RegionSampler:
        """Return a sampler for the union of the disjoint `boxes`, whose cost does not depend on their probability."""
