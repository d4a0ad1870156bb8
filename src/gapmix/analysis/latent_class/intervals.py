"""Confidence intervals that respect a parameter's domain, including probabilities of 0 or 1."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.special import betaincinv, expit, logit, stdtrit

from gapmix.analysis.latent_class.context import InferenceContext
from gapmix.analysis.latent_class.thresholds import THRESHOLDS
from gapmix.mixture.em.driver import StoppingCriteria, run_em
from gapmix.mixture.model import MixtureModel, ParameterBatch
from gapmix.utils.typing import Array, BoolArray, FloatArray

# Maps a batch of parameters to derived quantities of shape (n_starts, n_quantities).
type QuantityFunction = Callable[[ParameterBatch], FloatArray]

_JEFFREYS_PSEUDO_COUNT = 0.5
_STOPPING = StoppingCriteria(1000, 1e-10)


def compute_wald_intervals(
    domains: Array, values: FloatArray, std_errors: FloatArray, level: float, df: FloatArray | float
) -> FloatArray:
    """Return interval bounds (2, n) that are symmetric on the logit, log, Fisher z or identity scale, by domain."""
    offsets = stdtrit(df, (1 + level) / 2) * std_errors * np.array([[-1], [1]])
    with np.errstate(all="ignore"):
        bounds_by_domain = [
            (domains == "probability", expit(logit(values) + offsets / (values * (1 - values)))),
            (np.isin(domains, ("scale", "rate")), values * np.exp(offsets / values)),
            (domains == "correlation", np.tanh(np.arctanh(values) + offsets / (1 - values**2))),
        ]
    return np.select(
        [has_domain & (std_errors > 0) for has_domain, _ in bounds_by_domain],
        [bounds for _, bounds in bounds_by_domain],
        values + offsets,
    )


def is_near_boundary(probabilities: FloatArray, std_errors: FloatArray, class_sizes: FloatArray) -> BoolArray:
    """Return a mask of the probabilities whose rarer outcome has too small a count for a Wald interval.

    The count is estimated both from the standard error and from the number of rows in the class.
    """
    min_count = THRESHOLDS.min_wald_expected_count
    distances = np.minimum(probabilities, 1 - probabilities)
    return (distances**2 * (1 - distances) < min_count * std_errors**2) | (distances * class_sizes < min_count)


def _add_jeffreys_prior(model: MixtureModel) -> MixtureModel:
    latent = replace(model.latent, prior=replace(model.latent.prior, level_pseudo_count=_JEFFREYS_PSEUDO_COUNT))
    families = {
        name: replace(family, prior=replace(family.prior, level_pseudo_count=_JEFFREYS_PSEUDO_COUNT))
        for name, family in model.families.items()
    }
    return MixtureModel(latent, families)


def compute_jeffreys_intervals(
    context: InferenceContext, compute_probabilities: QuantityFunction, level: float
) -> FloatArray:
    """Return interval bounds (2, n) for probabilities, from their posterior under the Jeffreys prior.

    The information matrix is degenerate at a probability of 0 or 1, but not after adding half a count to each level.
    The posterior is approximated by a beta distribution with the same mode and Hessian on the logit scale, which
    includes the uncertainty of class membership.
    """
    problem = replace(context.problem, model=_add_jeffreys_prior(context.problem.model))
    parameters = run_em(problem.with_table(problem.table.deduplicate_rows()), context.parameters, _STOPPING).parameters
    smoothed = context.with_refit(problem, parameters)
    jacobian = smoothed.parameterization.compute_jacobian(compute_probabilities)
    variances = np.einsum("aq,aq->q", jacobian, smoothed.inverse_information.matrix @ jacobian)
    if context.design.is_complex:
        variances *= max(context.scaling_correction, 1.0)
    modes = compute_probabilities(smoothed.parameters)[0]
    with np.errstate(all="ignore"):
        effective_counts = modes * (1 - modes) / variances
        quantiles = np.array([[1 - level], [1 + level]]) / 2
        return betaincinv(modes * effective_counts, (1 - modes) * effective_counts, quantiles)
