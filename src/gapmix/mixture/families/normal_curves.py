"""Growth curves of a normal outcome, with optional random intercepts and slopes."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gapmix.data.encoding.blocks import Block
from gapmix.data.encoding.encoded_table import EncodedTable
from gapmix.data.panel.encoding import SeriesBlock
from gapmix.distributions.formulas import divide_with_fallback
from gapmix.mixture.families import curve_kernels as kernels
from gapmix.mixture.families.curves import (
    COEFFICIENT_NAMES,
    EMPTY_SUMS,
    MIN_RIDGE,
    CurveChunk,
    CurveFamily,
    CurveStatistics,
)
from gapmix.mixture.families.gaussian import sum_degenerate_gains
from gapmix.mixture.families.marginals import NormalMarginal
from gapmix.mixture.submodel import LocalParameterization, ParameterRow, flatten_components, scatter_offsets
from gapmix.mixture.thresholds import MODEL_THRESHOLDS
from gapmix.utils.records import stored
from gapmix.utils.typing import BoolArray, FloatArray, IntArray

_MIN_FACTOR_DIAGONAL = 1e-5
_MIN_VARIANCE = 1e-12
# Starting values for a standardized outcome with random effects.
_INITIAL_RESIDUAL_VARIANCE = 0.3
_INITIAL_FACTOR = np.diag([0.8, 0.4])
# The layout of `CurveStatistics.effect_moments`: the weight, two first moments, and three second moments.
_STANDARD_NORMAL_MOMENTS = np.array([1.0, 0, 0, 1, 0, 1])
_SECOND_MOMENT_INDICES = [[3, 4], [4, 5]]


@stored("normal_curves", "coefficients variances factors")
class NormalCurveParameters(NamedTuple):
    """The parameters for a standardized outcome.

    Attributes
    ----------
    coefficients : ndarray of shape (n_starts, n_components, 1 + degree)
    variances : ndarray of shape (n_starts, n_components, n_waves or 1)
        The residual variances.
    factors : ndarray of shape (n_starts, n_components, 2, 2)
        The Cholesky factors of the covariance of the random intercept and slope. An absent effect has a row of zeros.
    """

    coefficients: FloatArray
    variances: FloatArray
    factors: FloatArray


class NormalCurves(CurveFamily[NormalCurveParameters]):
    """A linear mixed model in each component: normal residuals around each subject's curve.

    The M-step uses parameter expansion: it estimates a mean for the random effects, and then adds it to the curve.
    """

    @property
    def _n_variances(self) -> int:
        return len(self.panel.waves) if self.panel.variance_by_wave else 1

    @cached_property
    def _factor_mask(self) -> BoolArray:
        """The entries of a Cholesky factor that are parameters."""
        return np.tri(2, dtype=bool) & (np.arange(2) < self.panel.n_random)[:, None]

    @property
    def _variance_floor(self) -> float:
        """The variance of the outcome's rounding error."""
        return max(self.columns[0].coding.step ** 2 / 12, _MIN_VARIANCE)

    @property
    def _prior_rows(self) -> FloatArray | float:
        return self.prior.variance_pseudo_rows / self._n_variances

    @property
    def _prior_variance(self) -> float:
        return self.prior.variance_ratio * self.panel.residual_variance_fractions[self.column_indices[0]]

    @property
    def n_parameters(self) -> int:
        return self.n_components * (self.n_coefficients + self._n_variances + int(self._factor_mask.sum()))

    def _constrain_parameters(
        self, coefficients: FloatArray, variances: FloatArray, factors: FloatArray
    ) -> NormalCurveParameters:
        """Apply the variance floor, and give each factor a positive diagonal and zeros outside `_factor_mask`."""
        factors = factors * np.where(factors.diagonal(axis1=2, axis2=3) < 0, -1, 1)[:, :, None]
        factors = np.where(np.eye(2, dtype=bool), np.maximum(factors, _MIN_FACTOR_DIAGONAL), factors)
        arrays = coefficients, np.maximum(variances, self._variance_floor), factors * self._factor_mask
        return NormalCurveParameters(*map(np.ascontiguousarray, arrays))

    def make_pooled_parameters(self, n_starts: int) -> NormalCurveParameters:
        shape = (n_starts, self.n_components)
        return self._constrain_parameters(
            coefficients=np.zeros((*shape, self.n_coefficients)),
            variances=np.full((*shape, self._n_variances), _INITIAL_RESIDUAL_VARIANCE if self.panel.n_random else 1.0),
            factors=np.tile(_INITIAL_FACTOR, (*shape, 1, 1)),
        )

    def add_log_density(self, prepared: NormalCurveParameters, chunk: CurveChunk, buffer: FloatArray) -> None:
        _run_kernel(prepared, chunk, buffer, EMPTY_SUMS, np.empty((0, 0)))

    def compute_log_constant(self, table: EncodedTable, rows: slice) -> FloatArray:
        n_measurements = np.diff(self._slice_series(table, rows).subject_offsets)
        return -n_measurements * np.log(self.columns[0].coding.scale * np.sqrt(2 * np.pi))

    def compute_statistics(
        self, prepared: NormalCurveParameters, chunk: CurveChunk, posterior: FloatArray
    ) -> CurveStatistics:
        sums = np.zeros((*prepared.variances.shape, 3 * self.n_coefficients))
        effect_moments = np.zeros((*prepared.variances.shape[:2], len(_STANDARD_NORMAL_MOMENTS)))
        _run_kernel(prepared, chunk, posterior, flatten_components(sums), flatten_components(effect_moments))
        return CurveStatistics(sums, effect_moments)

    def run_m_step(self, statistics: CurveStatistics, previous: NormalCurveParameters) -> NormalCurveParameters:
        # Update the curves by weighted least squares, given the previous variances.
        gram_matrices, cross_products = self._get_normal_equations(statistics)
        information = (gram_matrices / previous.variances[..., None, None]).sum(axis=2)
        gradient = (cross_products / previous.variances[..., None]).sum(axis=2)
        step = np.linalg.solve(information + MIN_RIDGE * np.eye(self.n_coefficients), gradient[..., None])[..., 0]
        coefficients = previous.coefficients + step

        # Update the variances from the residuals about the new curves.
        projected_step = np.einsum("skwpq,skq->skwp", gram_matrices, step)
        squares = statistics.sums[..., -1] + np.einsum("skp,skwp->skw", step, projected_step - 2 * cross_products)
        variances = divide_with_fallback(
            squares + self._prior_rows * self._prior_variance,
            statistics.sums[..., 0] + self._prior_rows,
            previous.variances,
        )

        # Absorb the mean and the covariance of the standardized random effects into the curves and the factors.
        factors = previous.factors
        n_random = self.panel.n_random
        if n_random:
            effect_moments = statistics.effect_moments
            moments = divide_with_fallback(effect_moments, effect_moments[..., :1], _STANDARD_NORMAL_MOMENTS)
            means = moments[..., 1:3, None]
            coefficients[..., :n_random] += (factors @ means)[..., :n_random, 0]
            covariances = moments[..., _SECOND_MOMENT_INDICES] - means * means.mT
            factors = factors @ np.linalg.cholesky(covariances + _MIN_VARIANCE * np.eye(2))
        return self._constrain_parameters(coefficients, variances, factors)

    def compute_log_prior(self, prepared: NormalCurveParameters) -> FloatArray:
        terms = np.log(prepared.variances) + self._prior_variance / prepared.variances
        return -0.5 * self._prior_rows * terms.sum(axis=(1, 2))

    def compute_degenerate_gain(self, statistics: CurveStatistics, parameters: NormalCurveParameters) -> FloatArray:
        weights = statistics.sums[..., 0]
        ml_variances = divide_with_fallback(statistics.sums[..., -1], weights, 1.0)
        is_degenerate = ml_variances < min(self._variance_floor, MODEL_THRESHOLDS.max_degenerate_floor)
        return sum_degenerate_gains(weights, parameters.variances, is_degenerate)

    def to_unconstrained(self, parameters: NormalCurveParameters) -> tuple[FloatArray, ...]:
        return parameters.coefficients, np.sqrt(parameters.variances), parameters.factors

    def from_unconstrained(self, coordinates: tuple[FloatArray, ...]) -> NormalCurveParameters:
        coefficients, sds, factors = coordinates
        return self._constrain_parameters(coefficients, sds**2, factors)

    def build_parameterization(
        self, parameters: NormalCurveParameters, statistics: CurveStatistics
    ) -> LocalParameterization[NormalCurveParameters, CurveStatistics]:
        """Parameterize by coefficients, log-variances, and lower triangles T that map each factor L to L (I + T).

        Variances on their floor and negligible random effects are fixed.
        """
        coefficients, variances, factors = parameters
        is_variance_free = variances[0] > MODEL_THRESHOLDS.floor_tolerance * self._variance_floor
        min_residual_sds = np.sqrt(variances[0].min(axis=1, keepdims=True))
        min_effect_sds = np.maximum(
            MODEL_THRESHOLDS.min_random_effect_ratio * min_residual_sds, 2 * _MIN_FACTOR_DIAGONAL
        )
        is_factor_free = self._factor_mask & (factors[0].diagonal(axis1=1, axis2=2) > min_effect_sds)[:, :, None]
        split_indices = np.cumsum([coefficients.size, is_variance_free.sum()])
        padding = np.diag(np.where(self._factor_mask.diagonal(), 0.0, 1.0))  # Makes the factors invertible.

        def apply_offsets(offsets: FloatArray) -> NormalCurveParameters:
            shifts, log_factors, triangles = np.split(offsets, split_indices, axis=1)
            return NormalCurveParameters(
                coefficients=coefficients + shifts.reshape(-1, *coefficients.shape[1:]),
                variances=variances * np.exp(scatter_offsets(log_factors, is_variance_free)),
                factors=factors @ (np.eye(2) + scatter_offsets(triangles, is_factor_free)),
            )

        def compute_gradient(statistics: CurveStatistics, point: NormalCurveParameters) -> FloatArray:
            sums, effect_moments = statistics
            _, cross_products = self._get_normal_equations(statistics)
            curve_gradient = (cross_products / point.variances[..., None]).sum(axis=2)
            squares = sums[..., -1] + self._prior_rows * self._prior_variance
            variance_gradient = 0.5 * (squares / point.variances - sums[..., 0] - self._prior_rows)
            residuals = effect_moments[..., _SECOND_MOMENT_INDICES] - effect_moments[..., :1, None] * np.eye(2)
            factor_gradient = (factors + padding).mT @ np.linalg.solve((point.factors + padding).mT, residuals)
            return np.hstack(
                [
                    curve_gradient.reshape(len(curve_gradient), -1),
                    variance_gradient[:, is_variance_free],
                    factor_gradient[:, is_factor_free],
                ]
            )

        return LocalParameterization(int(split_indices[-1] + is_factor_free.sum()), apply_offsets, compute_gradient)

    def compute_raw_coefficients(self, parameters: NormalCurveParameters) -> FloatArray:
        codec = self.columns[0].coding
        intercept_shift = codec.center * np.eye(self.n_coefficients)[0]
        return super().compute_raw_coefficients(parameters) * codec.scale + intercept_shift

    def decode_outcomes(self, series: SeriesBlock) -> FloatArray:
        return self.columns[0].coding.from_standard(series.values)

    def predict_means(self, parameters: NormalCurveParameters, times: FloatArray) -> FloatArray:
        return self.columns[0].coding.from_standard(self.compute_linear_predictor(parameters, times))

    def build_marginal(self, parameters: NormalCurveParameters, local_index: int) -> NormalMarginal:
        """Return the distribution at the midpoint of the time range."""
        coefficients, variances, factors = (array[0] for array in parameters)
        return NormalMarginal(self.columns[0], coefficients[:, 0], variances.mean(axis=1) + factors[:, 0, 0] ** 2)

    def simulate_block(
        self, parameters: NormalCurveParameters, components: IntArray, table: EncodedTable, rng: np.random.Generator
    ) -> Block:
        series = self.get_series(table)
        measurement_components = components[series.subject_indices]
        n_measurements = len(measurement_components)
        subject_effects = parameters.factors[0, components] @ rng.standard_normal((len(components), 2, 1))
        random_intercepts, random_slopes = subject_effects[series.subject_indices, :, 0].T
        curves = self.compute_linear_predictor(parameters, series.times)[
            measurement_components, np.arange(n_measurements)
        ]
        residuals = np.sqrt(parameters.variances[0, measurement_components, series.waves]) * rng.standard_normal(
            n_measurements
        )
        return replace(series, values=curves + random_intercepts + random_slopes * series.times + residuals)

    def describe_parameters(self, parameters: NormalCurveParameters) -> Iterator[ParameterRow]:
        """Yield the coefficients, the residual SDs, and the SDs and correlation of the random effects at the origin."""
        yield from super().describe_parameters(parameters)
        (column_index,), scale = self.column_indices, self.columns[0].coding.scale
        wave_names = self.panel.wave_names if self.panel.variance_by_wave else [None]
        for wave_name, variances in zip(wave_names, parameters.variances[0].T, strict=True):
            yield ParameterRow(column_index, "sd", scale * np.sqrt(variances), "scale", group=wave_name)

        time_center, time_scale = self.panel.time_scale
        raw_time_transform = np.array([[1, (self.panel.origin - time_center) / time_scale], [0, 1 / time_scale]])
        factors = scale * raw_time_transform @ parameters.factors[0]
        effect_sds = np.linalg.norm(factors, axis=2)
        for name, values in zip(COEFFICIENT_NAMES[: self.panel.n_random], effect_sds.T, strict=False):
            yield ParameterRow(column_index, f"{name}_sd", values, "scale")
        if self.panel.n_random == 2:
            correlations = (factors[:, 0] * factors[:, 1]).sum(axis=1) / effect_sds.prod(axis=1)
            yield ParameterRow(column_index, "intercept_slope_correlation", correlations, "correlation")


def _run_kernel(
    parameters: NormalCurveParameters, chunk: CurveChunk, buffer: FloatArray, sums: FloatArray, moments: FloatArray
) -> None:
    series, subject_offsets = chunk
    coefficients, variances, factors = map(flatten_components, parameters)
    kernels.process_normal_curves(
        series.values,
        series.times,
        series.waves,
        subject_offsets,
        coefficients,
        1 / variances,
        0.5 * np.log(variances),
        factors,
        buffer,
        sums,
        moments,
    )
