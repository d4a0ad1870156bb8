"""Information criteria, entropy and goodness-of-fit statistics of one fitted model."""

import math

import numpy as np
from scipy.special import chdtrc, entr

from gapmix.analysis.latent_class.context import InferenceContext
from gapmix.analysis.latent_class.thresholds import THRESHOLDS
from gapmix.data.column_types import MISSING
from gapmix.mixture.selection.comparison import compute_bic
from gapmix.mixture.simulation import is_identified


def _compute_goodness_of_fit(context: InferenceContext) -> dict[str, float]:
    """Return G² and χ² against the full contingency table, or {} unless the data are complete and categorical."""
    model = context.problem.model
    if (
        not context.problem.table.has_only_levels
        or model.latent.columns
        or model.schema.panel
        or MISSING in model.families
    ):
        return {}
    table = context.problem.table.take_units(np.flatnonzero(context.weights)).deduplicate_rows(always=True)
    if not all(block.values.all() for block in table.blocks.values()):  # level code 0 is a missing value
        return {}
    observed_counts = table.unit_weights
    n_rows = table.total_weight
    log_ratios = np.log(observed_counts / n_rows) - context.mixture.compute_log_density(table)
    level_counts = [float(len(column.levels)) for family in model.families.values() for column in family.columns]
    with np.errstate(over="ignore"):
        n_cells = float(np.prod(level_counts))
        statistics = {
            "g_squared": 2 * float(observed_counts @ log_ratios),
            "chi_squared": float(observed_counts @ np.exp(log_ratios)) - n_rows,
        }
    df = n_cells - 1 - context.model.n_parameters_
    is_testable = df > 0 and n_rows >= THRESHOLDS.min_rows_per_cell * n_cells and not context.design.is_complex
    p_values = {
        f"{name}_p_value": float(chdtrc(df, max(statistic, 0))) if is_testable else math.nan
        for name, statistic in statistics.items()
    }
    return statistics | {"df": df} | p_values


def compute_fit_statistics(context: InferenceContext) -> dict[str, float]:
    """Return the columns of `compare` that depend on a single model."""
    model = context.model
    log_likelihood = model.log_likelihood_
    n_parameters = model.n_parameters_
    bic = compute_bic(log_likelihood, n_parameters, model.n_samples_)
    entropy = float(context.weights @ entr(context.compute_posterior()).sum(axis=1))
    relative_entropy = math.nan
    if model.n_components_ > 1:
        relative_entropy = 1 - entropy / (context.weights.sum() * math.log(model.n_components_))
    start_counts = context.record.start_counts
    statistics = {
        "n_components": model.n_components_,
        "log_likelihood": log_likelihood,
        "n_parameters": n_parameters,
        "aic": -2 * log_likelihood + 2 * n_parameters,
        "bic": bic,
        "sabic": compute_bic(log_likelihood, n_parameters, (model.n_samples_ + 2) / 24),
        "caic": bic + n_parameters,
        "icl": bic + 2 * entropy,
        "entropy": relative_entropy,
        "smallest_class": float(context.mixture.mixing_weights.min()),
        "n_starts": start_counts.n_starts,
        "n_starts_at_best": start_counts.n_at_best,
        "converged": model.converged_,
        "collapsed": bool(context.record.starts.is_degenerate[0]),
        "identified": is_identified(context.problem),
    }
    return statistics | _compute_goodness_of_fit(context)
