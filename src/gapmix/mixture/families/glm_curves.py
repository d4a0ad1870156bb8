"""Growth curves of binary outcomes (logit link) and of counts (log link)."""

from abc import abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np
lazy from scipy.special import expit, logit

from gapmix.data.encoding.blocks import Block
from gapmix.data.encoding.encoded_table import EncodedTable
from gapmix.distributions.formulas import log_factorial
from gapmix.linear.newton import compute_newton_step
from gapmix.mixture.families import curve_kernels as kernels
from gapmix.mixture.families.curves import EMPTY_SUMS, MIN_RIDGE, CurveChunk, CurveFamily, CurveStatistics
from gapmix.mixture.families.marginals import CategoricalMarginal
from gapmix.mixture.families.poisson import PoissonMarginal
from gapmix.mixture.submodel import LOG_SCALE_DIVISOR, LocalParameterization, flatten_components
from gapmix.utils.records import stored
from gapmix.utils.typing import Array, FloatArray, IntArray

_MIN_MEAN_COUNT = 1e-9
_MAX_LOG_RATE = 40.0  # NumPy cannot sample from a much larger Poisson rate.


@stored("linked_curves", "coefficients")
class GLMCurveParameters(NamedTuple):
    """The coefficients of the powers of the scaled time, of shape (n_starts, n_components, 1 + degree)."""

    coefficients: FloatArray


class GLMCurves(CurveFamily[GLMCurveParameters]):
    """Base class for curves on the scale of a link function, with a ridge prior. The M-step is a damped Newton step."""

    is_binary: ClassVar[bool]

    @property
    @abstractmethod
    def _pooled_intercept(self) -> float:
        """The link function of the outcome's overall mean."""

    @abstractmethod
    def _sample_outcomes(self, means: FloatArray, rng: np.random.Generator) -> Array:
        """Sample one outcome for each entry of `means`."""

    @cached_property
    def _prior_mean(self) -> FloatArray:
        """The coefficients of a constant curve at the overall mean."""
        return self._pooled_intercept * np.eye(self.n_coefficients)[0]

    @property
    def n_parameters(self) -> int:
        return self.n_components * self.n_coefficients

    def make_pooled_parameters(self, n_starts: int) -> GLMCurveParameters:
        return GLMCurveParameters(np.tile(self._prior_mean, (n_starts, self.n_components, 1)))

    def _run_kernel(
        self, parameters: GLMCurveParameters, chunk: CurveChunk, buffer: FloatArray, sums: FloatArray
    ) -> None:
        series, subject_offsets = chunk
        coefficients = flatten_components(parameters.coefficients)
        kernels.process_glm_curves(
            series.values, series.times, subject_offsets, coefficients, self.is_binary, buffer, sums
        )

    def add_log_density(self, prepared: GLMCurveParameters, chunk: CurveChunk, buffer: FloatArray) -> None:
        self._run_kernel(prepared, chunk, buffer, EMPTY_SUMS)

    def compute_log_constant(self, table: EncodedTable, rows: slice) -> FloatArray:
        series, offsets = self._slice_series(table, rows)
        cumulative_sums = np.append(0.0, log_factorial(series.values[offsets[0] : offsets[-1]]).cumsum())
        return -np.diff(cumulative_sums[offsets - offsets[0]])

    def compute_statistics(
        self, prepared: GLMCurveParameters, chunk: CurveChunk, posterior: FloatArray
    ) -> CurveStatistics:
        n_starts, n_components, n_coefficients = prepared.coefficients.shape
        sums = np.zeros((n_starts, n_components, 1, 3 * n_coefficients))
        self._run_kernel(prepared, chunk, posterior, flatten_components(sums))
        return CurveStatistics(sums, effect_moments=np.zeros(n_starts))

    def _compute_gradient(self, statistics: CurveStatistics, parameters: GLMCurveParameters) -> FloatArray:
        _, cross_products = self._get_normal_equations(statistics)
        return cross_products[:, :, 0] - self.prior.precision * (parameters.coefficients - self._prior_mean)

    def run_m_step(self, statistics: CurveStatistics, previous: GLMCurveParameters) -> GLMCurveParameters:
        gram_matrices, _ = self._get_normal_equations(statistics)
        step = compute_newton_step(
            self._compute_gradient(statistics, previous),
            gram_matrices[:, :, 0],
            measure_step=lambda step: np.abs(step).sum(axis=2, keepdims=True),  # Scaled times lie in [-1, 1].
            ridge=self.prior.precision + MIN_RIDGE,
        )
        return GLMCurveParameters(previous.coefficients + step)

    def compute_log_prior(self, prepared: GLMCurveParameters) -> FloatArray:
        return -0.5 * self.prior.precision * ((prepared.coefficients - self._prior_mean) ** 2).sum(axis=(1, 2))

    def to_unconstrained(self, parameters: GLMCurveParameters) -> tuple[FloatArray, ...]:
        return (parameters.coefficients / LOG_SCALE_DIVISOR,)

    def from_unconstrained(self, coordinates: tuple[FloatArray, ...]) -> GLMCurveParameters:
        return GLMCurveParameters(LOG_SCALE_DIVISOR * coordinates[0])

    def build_parameterization(
        self, parameters: GLMCurveParameters, statistics: CurveStatistics
    ) -> LocalParameterization[GLMCurveParameters, CurveStatistics]:
        def apply_offsets(offsets: FloatArray) -> GLMCurveParameters:
            increments = offsets.reshape(-1, self.n_components, self.n_coefficients)
            return GLMCurveParameters(parameters.coefficients + increments)

        def compute_gradient(statistics: CurveStatistics, point: GLMCurveParameters) -> FloatArray:
            return self._compute_gradient(statistics, point).reshape(-1, self.n_parameters)

        return LocalParameterization(self.n_parameters, apply_offsets, compute_gradient)

    def simulate_block(
        self, parameters: GLMCurveParameters, components: IntArray, table: EncodedTable, rng: np.random.Generator
    ) -> Block:
        series = self.get_series(table)
        measurement_components = components[series.subject_indices]
        means = self.predict_means(parameters, series.times)[measurement_components, np.arange(len(series.times))]
        return replace(series, values=self._sample_outcomes(means, rng).astype(np.float64))


class BinaryCurves(GLMCurves):
    """Curves of the log-odds of a binary outcome's second level."""

    is_binary = True

    @property
    def _pooled_intercept(self) -> float:
        (column,) = self.columns
        return float(logit(column.coding.frequencies[column.level_order[1]]))

    def _sample_outcomes(self, means: FloatArray, rng: np.random.Generator) -> Array:
        return rng.random(len(means)) < means

    def predict_means(self, parameters: GLMCurveParameters, times: FloatArray) -> FloatArray:
        return expit(self.compute_linear_predictor(parameters, times))

    def build_marginal(self, parameters: GLMCurveParameters, local_index: int) -> CategoricalMarginal:
        """Return the distribution at the midpoint of the time range."""
        (column,) = self.columns
        means = self.predict_means(parameters, np.zeros(1))
        return CategoricalMarginal(column, np.hstack([1 - means, means])[:, column.level_order])


class CountCurves(GLMCurves):
    """Curves of the logarithm of a Poisson rate."""

    is_binary = False

    @property
    def _pooled_intercept(self) -> float:
        return float(np.log(self.columns[0].coding.mean + _MIN_MEAN_COUNT))

    def _sample_outcomes(self, means: FloatArray, rng: np.random.Generator) -> Array:
        return rng.poisson(means)

    def predict_means(self, parameters: GLMCurveParameters, times: FloatArray) -> FloatArray:
        return np.exp(np.minimum(self.compute_linear_predictor(parameters, times), _MAX_LOG_RATE))

    def build_marginal(self, parameters: GLMCurveParameters, local_index: int) -> PoissonMarginal:
        """Return the distribution at the midpoint of the time range."""
        return PoissonMarginal(self.columns[0], self.predict_means(parameters, np.zeros(1))[:, 0])
