"""The base class of the diagonal and the full Gaussian families, which both model standardized columns."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gapmix.data.codecs.continuous import ColumnScaling
from gapmix.data.encoding.encoded_table import EncodedTable
from gapmix.jit import replay
from gapmix.mixture.families import gaussian_kernels
from gapmix.mixture.families.family import Family
from gapmix.mixture.submodel import ArrayRecord, ParameterRow
from gapmix.utils.typing import BoolArray, FloatArray

_MIN_VARIANCE = 1e-26  # A smaller variance of standardized values cannot be resolved in float64.
_NO_SHARED_SCALES = np.empty(0)


@dataclass(frozen=True, eq=False)
class GaussianFamily[Parameters: ArrayRecord, Statistics, Prepared, Chunk](
    Family[Parameters, Statistics, Prepared, Chunk]
):
    """Gaussian components with a flat prior on the means and a conjugate prior on the variances.

    Attributes
    ----------
    has_shared_variance : bool
        For a diagonal family, whether all columns have the same variance (spherical). For a full family, whether all
        components have the same covariance (tied).
    """

    has_shared_variance: bool

    @cached_property
    def scaling(self) -> ColumnScaling:
        """The standardization of each column."""
        return ColumnScaling.from_codecs([column.coding for column in self.columns])

    @cached_property
    def _nonlinear_indices(self) -> list[int]:
        """The local indices of the columns with a nonlinear transform."""
        return [local_index for local_index, column in enumerate(self.columns) if column.coding.is_nonlinear]

    @cached_property
    def variance_floors(self) -> FloatArray:
        """The variance of each column's rounding error."""
        return np.maximum(self.scaling.step**2 / 12, _MIN_VARIANCE)

    @cached_property
    def _floor_terms(self) -> FloatArray:
        decay_rates, decay_origins = np.array([column.coding.step_decay for column in self.columns]).T
        return np.array([self.variance_floors, decay_rates, decay_origins, np.full(len(decay_rates), _MIN_VARIANCE)])

    def compute_variance_floors(
        self, means: FloatArray, n_sets: int, shared_scales: FloatArray = _NO_SHARED_SCALES
    ) -> FloatArray:
        """Return the floors (n_starts, n_sets, n_columns) for components with the given `means`.

        `n_sets` is 1 or the number of components. `gaussian_kernels.write_floors` describes `shared_scales`.
        """
        floors = np.empty((len(means), n_sets, means.shape[2]))
        replay.call_kernel(
            gaussian_kernels.write_floors, np.ascontiguousarray(means), self._floor_terms, shared_scales, floors
        )
        return floors

    @cached_property
    def prior_variances(self) -> FloatArray:
        """The variance of the prior's pseudo-rows in each column."""
        return self.prior.variance_ratio * self.scaling.robust_scale**2

    @cached_property
    def _cell_log_constants(self) -> FloatArray:
        """The constant in the log-density of an observed cell, without the log-Jacobian of a nonlinear column."""
        log_jacobians = -np.log(self.scaling.scale)
        log_jacobians[self._nonlinear_indices] = 0.0
        return log_jacobians - 0.5 * np.log(2 * np.pi)

    def compute_log_constant(self, table: EncodedTable, rows: slice) -> FloatArray | float:
        block = self.get_block(table)
        values = block.values[:, rows]
        if block.has_missing:
            constants = np.einsum("c,cr->r", self._cell_log_constants, ~np.isnan(values))
        else:
            constants = float(self._cell_log_constants.sum())
        for local_index in self._nonlinear_indices:
            log_jacobians = self.columns[local_index].coding.compute_log_jacobian(values[local_index])
            constants = constants + np.where(np.isnan(values[local_index]), 0.0, log_jacobians)
        return constants

    def compute_embedding(self, table: EncodedTable) -> FloatArray:
        return np.nan_to_num(self.get_block(table).values)

    def describe_parameters(self, parameters: Parameters) -> Iterator[ParameterRow]:
        components = self.build_components(parameters)
        covariances = components.compute_covariances()
        for i, column_index in enumerate(self.column_indices):
            means, variances = components.get_marginal(column_index).compute_moments()
            yield ParameterRow(column_index, "mean", means)
            yield ParameterRow(column_index, "sd", np.sqrt(variances), "scale")
            if components.has_independent_columns:
                continue
            for j in range(i):
                correlations = covariances[:, i, j] / np.sqrt(variances * covariances[:, j, j])
                yield ParameterRow(column_index, "correlation", correlations, "correlation", level=self.columns[j].name)


def sum_degenerate_gains(weights: FloatArray, variances: FloatArray, is_degenerate: BoolArray) -> FloatArray:
    """Return the log-likelihood gain of the degenerate `variances` over a variance of 1, summed over the last axis.

    `weights` is the total weight of the rows that each variance applies to.
    """
    gains = 0.5 * weights * (1.0 + np.maximum(-np.log(variances), 0.0))
    return np.where(is_degenerate, gains, 0.0).sum(axis=-1)
