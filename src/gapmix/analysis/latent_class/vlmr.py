"""The Vuong-Lo-Mendell-Rubin (VLMR) test of k - 1 against k classes, as Mplus computes it."""

import math
from typing import NamedTuple

import numpy as np
from scipy.integrate import quad

from gapmix.analysis.latent_class.context import InferenceContext
from gapmix.utils.typing import FloatArray


class VLMRResult(NamedTuple):
    """The VLMR test, the mean and SD of its null distribution, and the adjusted (LMR) test. NaN if not computed."""

    vlmr_statistic: float = math.nan
    vlmr_mean: float = math.nan
    vlmr_sd: float = math.nan
    vlmr_p: float = math.nan
    lmr_statistic: float = math.nan
    lmr_p: float = math.nan


def compute_weighted_chi_squared_tail(weights: FloatArray, threshold: float) -> float:
    """Return P(Q > threshold), where Q is a weighted sum of independent χ² variables with 1 df (Imhof, 1961)."""
    scale = np.abs(weights).max()
    weights = weights / scale
    threshold = threshold / scale

    def compute_amplitude(u: float, trig_function: np.ufunc) -> float:
        phase = np.arctan(weights * u).sum() / 2
        return float(trig_function(phase) * np.exp(-np.log1p((weights * u) ** 2).sum() / 4) / u)

    def compute_integrand(u: float) -> float:
        angle = threshold * u / 2
        return compute_amplitude(u, np.sin) * math.cos(angle) - compute_amplitude(u, np.cos) * math.sin(angle)

    # After the first few oscillations, the integrand is a smooth function times a sine or cosine, for which `quad`
    # has a Fourier method. `full_output` suppresses its integration warnings.
    split_point = 20 / max(abs(threshold), 1.0)
    frequency = threshold / 2 or 1e-9
    head = quad(compute_integrand, 0, split_point, limit=200, full_output=True)[0]
    cosine_tail, sine_tail = (
        quad(compute_amplitude, split_point, np.inf, (function,), weight=weight, wvar=frequency, full_output=True)[0]
        for function, weight in ((np.sin, "cos"), (np.cos, "sin"))
    )
    probability = round(0.5 + (head + cosine_tail - sine_tail) / math.pi, 7)
    return float(np.clip(probability, 0.0, 1.0)) + 0.0  # adding 0.0 turns -0.0 into 0.0


def run_vlmr_test(null: InferenceContext, alternative: InferenceContext) -> VLMRResult:
    """Test the `null` model against the `alternative`, which has one more class."""
    statistic = max(2 * (alternative.model.log_likelihood_ - null.model.log_likelihood_), 0.0)
    df = alternative.model.n_parameters_ - null.model.n_parameters_
    adjusted_statistic = statistic / (1 + 1 / (max(df, 1) * math.log(max(null.model.n_samples_, 2))))

    contexts = (alternative, null)
    score_variance = alternative.design.compute_variance(
        lambda rows: np.hstack([context.parameterization.compute_unit_scores(rows) for context in contexts])
    )
    n_parameters = alternative.parameterization.n_parameters
    signed_sandwich = np.zeros(score_variance.shape)
    for context, block, sign in ((alternative, slice(n_parameters), 1), (null, slice(n_parameters, None), -1)):
        inverse = context.inverse_information.matrix
        signed_sandwich[block, block] = sign * inverse @ score_variance[block, block] @ inverse
    eigenvalues = np.linalg.eigvals(score_variance @ signed_sandwich).real

    is_testable = df > 0 and eigenvalues.any()
    return VLMRResult(
        vlmr_statistic=statistic,
        vlmr_mean=float(eigenvalues.sum()),
        vlmr_sd=float(np.sqrt(2 * eigenvalues @ eigenvalues)),
        vlmr_p=compute_weighted_chi_squared_tail(eigenvalues, statistic) if is_testable else math.nan,
        lmr_statistic=adjusted_statistic,
        lmr_p=compute_weighted_chi_squared_tail(eigenvalues, adjusted_statistic) if is_testable else math.nan,
    )
