"""The base class of growth curve families, in which each component's mean is a polynomial in time.

Each encoded row is one subject, with all of its measurements.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from gapmix.data.encoding.encoded_table import EncodedTable
from gapmix.data.panel.encoding import SeriesBlock
from gapmix.data.schema.panel_spec import PanelSpec
from gapmix.mixture.families.family import Family
from gapmix.mixture.submodel import ArrayRecord, ParameterRow
from gapmix.utils.typing import FloatArray, IntArray

COEFFICIENT_NAMES = ("intercept", "slope", "quadratic", "cubic")
EMPTY_SUMS = np.empty((0, 0, 0))  # Makes `curve_kernels` compute log-densities instead of statistics.
MIN_RIDGE = 1e-9
_DEFAULT_N_WAVES = 6  # Used in `budget_weight` if the subjects have no common waves.


class CurveRecord(ArrayRecord, Protocol):
    """The parameters of any growth curve family."""

    @property
    def coefficients(self) -> FloatArray:
        """The coefficients of the powers of the scaled time, of shape (n_starts, n_components, 1 + degree)."""


class CurveStatistics(NamedTuple):
    """The arrays of the same names in `curve_kernels`."""

    sums: FloatArray
    effect_moments: FloatArray


class CurveChunk(NamedTuple):
    """The measurements of the entire table, and the offsets at which the chunk's subjects begin and end."""

    series: SeriesBlock
    subject_offsets: IntArray


class CurveFamily[Parameters: CurveRecord = CurveRecord](Family[Parameters, CurveStatistics, Parameters, CurveChunk]):
    """Base class for the growth curves of one outcome column."""

    @cached_property
    def panel(self) -> PanelSpec:
        """The time structure of the table."""
        assert self.schema.panel is not None
        return self.schema.panel

    @property
    def n_coefficients(self) -> int:
        """The number of coefficients of one curve."""
        return (self.panel.degree or 0) + 1

    @property
    def budget_weight(self) -> float:
        return 12.0 * (len(self.panel.waves) or _DEFAULT_N_WAVES)

    def get_series(self, table: EncodedTable) -> SeriesBlock:
        """Return the outcome's block of `table`."""
        block = self.get_block(table)
        assert isinstance(block, SeriesBlock)
        return block

    def _slice_series(self, table: EncodedTable, rows: slice) -> CurveChunk:
        series = self.get_series(table)
        return CurveChunk(series, series.starts[rows.start : rows.stop + 1])

    def prepare_pass(self, parameters: Parameters) -> Parameters:
        return parameters

    def open_chunk(self, prepared: Parameters, table: EncodedTable, rows: slice) -> CurveChunk:
        return self._slice_series(table, rows)

    def _get_normal_equations(self, statistics: CurveStatistics) -> tuple[FloatArray, FloatArray]:
        """Return each wave's weighted Gram matrix of the time powers, and their cross products with the residuals."""
        powers = np.arange(self.n_coefficients)
        gram_matrices = statistics.sums[..., powers[:, None] + powers]
        return gram_matrices, statistics.sums[..., 2 * self.n_coefficients - 1 + powers]

    def should_iterate_m_step(self, table: EncodedTable) -> bool:
        return True

    def compute_embedding(self, table: EncodedTable) -> FloatArray:
        """Return each subject's ridge coefficients of its residuals from the overall curve, one power at a time."""
        series = self.get_series(table)
        time_powers = series.times ** np.arange(self.n_coefficients)[:, None]
        residuals = series.values - np.linalg.lstsq(time_powers.T, series.values)[0] @ time_powers
        residuals /= np.sqrt(residuals @ residuals / max(len(residuals), 1)) or 1.0
        dimensions = []
        for term in time_powers:
            cross_products = np.bincount(series.subject_indices, term * residuals, len(table.weights))
            squares = np.bincount(series.subject_indices, term * term, len(table.weights))
            dimensions.append(cross_products / (1 + squares))
        return np.array(dimensions)

    @cached_property
    def raw_time_transform(self) -> FloatArray:
        """The matrix that converts coefficients of the scaled time to coefficients of the time since the origin."""
        center, scale = self.panel.time_scale
        center -= self.panel.origin
        powers = range(self.n_coefficients)
        return np.array([[math.comb(k, j) * (-center) ** max(k - j, 0) / scale**k for j in powers] for k in powers])

    def compute_raw_coefficients(self, parameters: Parameters) -> FloatArray:
        """Return the first start's coefficients (n_components, 1 + degree) in the units of the time and the outcome."""
        return parameters.coefficients[0] @ self.raw_time_transform

    def decode_outcomes(self, series: SeriesBlock) -> FloatArray:
        """Return the values of `series` on the scale of `predict_means`."""
        return series.values

    def compute_linear_predictor(self, parameters: Parameters, times: FloatArray) -> FloatArray:
        """Return the first start's polynomials at the scaled `times`, of shape (n_components, n_times)."""
        return parameters.coefficients[0] @ times ** np.arange(self.n_coefficients)[:, None]

    @abstractmethod
    def predict_means(self, parameters: Parameters, times: FloatArray) -> FloatArray:
        """Return the outcome's means (n_components, n_times) at the scaled `times`, in its original units.

        For a binary outcome, these are the probabilities of its second level.
        """

    def describe_parameters(self, parameters: Parameters) -> Iterator[ParameterRow]:
        for power, values in enumerate(self.compute_raw_coefficients(parameters).T):
            name = COEFFICIENT_NAMES[power] if power < len(COEFFICIENT_NAMES) else f"power_{power}"
            yield ParameterRow(self.column_indices[0], name, values)
