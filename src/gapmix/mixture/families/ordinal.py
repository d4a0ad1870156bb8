"""The proportional odds family: thresholds that are common to all components, and a location for each component."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
lazy from scipy.special import expit, logit

from gapmix.data.encoding.encoded_table import EncodedTable
from gapmix.mixture.families import ordinal_kernels as kernels
from gapmix.mixture.families.categorical import CategoricalStatistics, IndependentLevelFamily
from gapmix.mixture.submodel import MIN_PROBABILITY, LocalParameterization, ParameterRow, scatter_offsets
from gapmix.utils.records import stored
from gapmix.utils.typing import FloatArray, IntArray

_MIN_LEVEL_COUNT = 1e-9  # Keeps the thresholds around an empty level distinct.
_MIN_THRESHOLD_SPACING = 1e-12
_MIN_CUMULATIVE_PROBABILITY = 1e-12


@stored("ordinal_levels", "probabilities thresholds locations")
class OrdinalParameters(NamedTuple):
    """The parameters of cumulative logit models, and the level probabilities that they imply.

    Attributes
    ----------
    probabilities : ndarray of shape (n_starts, n_components, n_levels)
    thresholds : ndarray of shape (n_starts, 1, n_levels - n_columns)
    locations : ndarray of shape (n_starts, n_components, n_columns)
    """

    probabilities: FloatArray
    thresholds: FloatArray
    locations: FloatArray


class OrdinalFamily(IndependentLevelFamily[OrdinalParameters]):
    """Categorical distributions whose probabilities are constrained to a cumulative logit model."""

    @cached_property
    def _level_bounds(self) -> IntArray:
        return np.append(self.level_offsets, self.level_counts.sum()).astype(np.int64)

    @cached_property
    def _threshold_columns(self) -> IntArray:
        """The local column index of each threshold."""
        return np.arange(len(self.level_counts)).repeat(self.level_counts - 1)

    @property
    def n_parameters(self) -> int:
        return len(self._threshold_columns) + (self.n_components - 1) * int(np.count_nonzero(self.level_counts > 1))

    def _make_parameters(self, thresholds: FloatArray, locations: FloatArray) -> OrdinalParameters:
        """Compute the level probabilities for increasing `thresholds`, and return the complete record."""
        logits = thresholds - locations[:, :, self._threshold_columns]
        levels_below = np.arange(len(self._threshold_columns)) + self._threshold_columns
        upper = np.full((*locations.shape[:2], len(self.frequencies)), np.inf)
        lower = -upper
        upper[:, :, levels_below] = lower[:, :, levels_below + 1] = logits
        probabilities = expit(upper) * expit(-lower) * -np.expm1(lower - upper)  # expit(upper) - expit(lower)
        arrays = np.maximum(probabilities, MIN_PROBABILITY), thresholds, locations
        return OrdinalParameters(*map(np.ascontiguousarray, arrays))

    def make_pooled_parameters(self, n_starts: int) -> OrdinalParameters:
        cumulative = np.concatenate([column.cumsum()[:-1] for column in self.split_by_column(self.frequencies)])
        thresholds = logit(cumulative.clip(_MIN_CUMULATIVE_PROBABILITY, 1 - _MIN_CUMULATIVE_PROBABILITY))
        locations = np.zeros((n_starts, self.n_components, len(self.level_counts)))
        return self.from_unconstrained((np.tile(thresholds, (n_starts, 1, 1)), locations))

    def _run_kernel(
        self, statistics: CategoricalStatistics, parameters: OrdinalParameters, *, maximize: bool
    ) -> tuple[FloatArray, FloatArray]:
        """Return the optimal thresholds and locations if `maximize`, and otherwise their gradients at `parameters`."""
        thresholds, locations = parameters.thresholds.copy(), parameters.locations.copy()
        counts = statistics.counts + (self.pseudo_counts + _MIN_LEVEL_COUNT)
        kernels.write_maximizer_or_gradient(counts, self._level_bounds, thresholds, locations, maximize)
        return thresholds, locations

    def run_m_step(self, statistics: CategoricalStatistics, previous: OrdinalParameters) -> OrdinalParameters:
        return self._make_parameters(*self._run_kernel(statistics, previous, maximize=True))

    def to_unconstrained(self, parameters: OrdinalParameters) -> tuple[FloatArray, ...]:
        return parameters.thresholds, parameters.locations

    def from_unconstrained(self, coordinates: tuple[FloatArray, ...]) -> OrdinalParameters:
        """Return the parameters at `coordinates`, with each column's thresholds sorted if they are not increasing."""
        thresholds, locations = coordinates
        thresholds = thresholds.copy()
        successors = np.flatnonzero(np.diff(self._threshold_columns) == 0) + 1
        if (thresholds[:, :, successors] - thresholds[:, :, successors - 1] < _MIN_THRESHOLD_SPACING).any():
            for column_view in np.split(thresholds, np.cumsum(self.level_counts - 1)[:-1], axis=2):
                column_view[:] = np.sort(column_view) + _MIN_THRESHOLD_SPACING * np.arange(column_view.shape[2])
        return self._make_parameters(thresholds, locations)

    def compute_embedding(self, table: EncodedTable) -> FloatArray:
        """Return the standardized midrank of each cell's level, with 0 for a missing value."""
        dimensions = []
        for frequencies, codes in zip(
            self.split_by_column(self.frequencies), self.get_block(table).values, strict=True
        ):
            midranks = frequencies.cumsum() - frequencies / 2 - 0.5
            sd = np.sqrt(frequencies @ midranks**2) or 1.0
            dimensions.append(np.append(0.0, midranks / sd)[codes])
        return np.array(dimensions)

    def build_parameterization(
        self, parameters: OrdinalParameters, statistics: CategoricalStatistics
    ) -> LocalParameterization[OrdinalParameters, CategoricalStatistics]:
        """Parameterize by the thresholds, and by the locations of all components except the largest."""
        n_thresholds = len(self._threshold_columns)
        largest_component = statistics.counts[0].sum(axis=1).argmax()
        is_free = np.outer(np.arange(self.n_components) != largest_component, self.level_counts > 1)

        def apply_offsets(offsets: FloatArray) -> OrdinalParameters:
            locations = parameters.locations + scatter_offsets(offsets[:, n_thresholds:], is_free)
            return self.from_unconstrained((parameters.thresholds + offsets[:, None, :n_thresholds], locations))

        def compute_gradient(statistics: CategoricalStatistics, point: OrdinalParameters) -> FloatArray:
            threshold_gradient, location_gradient = self._run_kernel(statistics, point, maximize=False)
            return np.hstack([threshold_gradient[:, 0], location_gradient[:, is_free]])

        return LocalParameterization(n_thresholds + int(is_free.sum()), apply_offsets, compute_gradient)

    def describe_parameters(self, parameters: OrdinalParameters) -> Iterator[ParameterRow]:
        """Yield the probabilities, then the locations and thresholds relative to the first component's location."""
        yield from super().describe_parameters(parameters)
        for local_index, (column_index, column) in enumerate(zip(self.column_indices, self.columns, strict=True)):
            locations = parameters.locations[0, :, local_index]
            yield ParameterRow(column_index, "location", locations - locations[0], caption="location")
            thresholds = parameters.thresholds[0, 0, self._threshold_columns == local_index]
            for level, threshold in zip(column.levels[:-1], thresholds, strict=True):
                values = np.full(len(locations), threshold - locations[0])
                yield ParameterRow(column_index, "threshold", values, level=level)
