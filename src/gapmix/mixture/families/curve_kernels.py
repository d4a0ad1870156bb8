"""Kernels for polynomial growth curves over each subject's measurements, in the layout of `SeriesBlock`.

If `sums` is empty, a kernel adds each subject's log-density to `buffer`. Otherwise it reads the responsibilities from
`buffer` and accumulates statistics. For a curve with p coefficients, the last axis of `sums` holds the weighted powers
0 to 2p - 2 of the time, then the powers 0 to p - 1 times the residual, and, for a normal outcome, the expected squared
residual.
"""

import math

from gapmix.jit.decorators import noalloc_kernel, noalloc_subkernel
from gapmix.utils.typing import FloatArray, IntArray

_MAX_LINEAR_PREDICTOR = 200.0
_MAX_RUNNING_PRODUCT = 1e150


@noalloc_subkernel
def _evaluate_polynomial(coefficients: FloatArray, component: int, time: float) -> float:
    value = 0.0
    for power in range(coefficients.shape[1] - 1, -1, -1):
        value = value * time + coefficients[component, power]
    return value


@noalloc_subkernel
def _accumulate_powers(
    sums: FloatArray, component: int, wave: int, n_coefficients: int, time: float, weight: float, residual: float
) -> None:
    """Add the powers of `time`, multiplied by `weight` and by the weighted `residual`, to ``sums[component, wave]``."""
    for power in range(2 * n_coefficients - 1):
        sums[component, wave, power] += weight
        weight *= time
    for power in range(n_coefficients):
        sums[component, wave, 2 * n_coefficients - 1 + power] += residual
        residual *= time


@noalloc_kernel
def process_normal_curves(
    values: FloatArray,
    times: FloatArray,
    waves: IntArray,
    subject_offsets: IntArray,
    coefficients: FloatArray,
    precisions: FloatArray,
    log_sds: FloatArray,
    factors: FloatArray,
    buffer: FloatArray,
    sums: FloatArray,
    effect_moments: FloatArray,
) -> None:
    """Compute the log-densities or the statistics of a normal outcome, with the random effects integrated out.

    The random intercept and slope are `factors` (n_flat_components, 2, 2) times two standard normal variables.
    `effect_moments` (n_flat_components, 6) receives the total weight, and the weighted posterior first and second
    moments of those variables.
    """
    n_coefficients = coefficients.shape[1]
    for component in range(len(coefficients)):
        # `f00` is 0 if there are no random effects.
        f00, f10, f11 = factors[component, 0, 0], factors[component, 1, 0], factors[component, 1, 1]
        for row in range(buffer.shape[1]):
            first_index, end_index = subject_offsets[row], subject_offsets[row + 1]
            # The posterior of the standard normal variables has precision p, covariance c and mean m = c @ u.
            p00, p01, p11, u0, u1, fixed_loss = 1.0, 0.0, 1.0, 0.0, 0.0, 0.0
            if f00 or not len(sums):
                for measurement in range(first_index, end_index):
                    time, precision = times[measurement], precisions[component, waves[measurement]]
                    residual = values[measurement] - _evaluate_polynomial(coefficients, component, time)
                    fixed_loss += 0.5 * precision * residual * residual + log_sds[component, waves[measurement]]
                    if f00:
                        z0, z1 = f00 + f10 * time, f11 * time
                        p00, p01, p11 = p00 + precision * z0 * z0, p01 + precision * z0 * z1, p11 + precision * z1 * z1
                        u0, u1 = u0 + precision * residual * z0, u1 + precision * residual * z1
            inverse_determinant = 1.0 / (p00 * p11 - p01 * p01)
            c00, c01, c11 = p11 * inverse_determinant, -p01 * inverse_determinant, p00 * inverse_determinant
            m0, m1 = c00 * u0 + c01 * u1, c01 * u0 + c11 * u1
            if not len(sums):
                buffer[component, row] += (
                    0.5 * (m0 * u0 + m1 * u1 + (math.log(inverse_determinant) if f00 else 0.0)) - fixed_loss
                )
                continue
            weight = buffer[component, row]
            for measurement in range(first_index, end_index):
                time = times[measurement]
                z0, z1 = f00 + f10 * time, f11 * time
                residual = values[measurement] - _evaluate_polynomial(coefficients, component, time) - z0 * m0 - z1 * m1
                _accumulate_powers(sums, component, waves[measurement], n_coefficients, time, weight, weight * residual)
                sums[component, waves[measurement], 3 * n_coefficients - 1] += weight * (
                    residual * residual + z0 * (z0 * c00 + 2 * z1 * c01) + z1 * z1 * c11
                )
            if f00 and end_index > first_index:
                for index, moment in enumerate((1.0, m0, m1, m0 * m0 + c00, m0 * m1 + c01, m1 * m1 + c11)):
                    effect_moments[component, index] += weight * moment


@noalloc_kernel
def process_glm_curves(
    values: FloatArray,
    times: FloatArray,
    subject_offsets: IntArray,
    coefficients: FloatArray,
    is_binary: bool,
    buffer: FloatArray,
    sums: FloatArray,
) -> None:
    """Compute the log-densities or the statistics of a binary outcome (logit link) or a Poisson one (log link)."""
    for component in range(len(coefficients)):
        for row in range(buffer.shape[1]):
            # A binary outcome's normalizers are multiplied, which saves a logarithm for each measurement.
            weight, log_density, normalizer = buffer[component, row], 0.0, 1.0
            for measurement in range(subject_offsets[row], subject_offsets[row + 1]):
                predictor = min(
                    _evaluate_polynomial(coefficients, component, times[measurement]), _MAX_LINEAR_PREDICTOR
                )
                mean = math.exp(predictor)
                if len(sums):
                    variance_to_mean = 1.0 / (1.0 + mean) if is_binary else 1.0
                    mean *= variance_to_mean
                    _accumulate_powers(
                        sums,
                        component,
                        0,
                        coefficients.shape[1],
                        times[measurement],
                        weight * mean * variance_to_mean,
                        weight * (values[measurement] - mean),
                    )
                    continue
                log_density += values[measurement] * predictor - (0.0 if is_binary else mean)
                normalizer *= 1.0 + (mean if is_binary else 0.0)
                if normalizer > _MAX_RUNNING_PRODUCT:
                    log_density, normalizer = log_density - math.log(normalizer), 1.0
            if not len(sums):
                buffer[component, row] += log_density - math.log(normalizer)
