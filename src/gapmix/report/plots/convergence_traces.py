"""Convergence plots of EM and of Monte Carlo estimates."""

import numpy as np
from sklearn.utils.validation import check_is_fitted
lazy from matplotlib.axes import Axes

from gapmix.estimators.latent_class_estimator import LatentClassEstimator
from gapmix.montecarlo import Estimate
from gapmix.report.plots.axes import Z_95, get_series_color, get_series_style, prepare_axes
from gapmix.utils.errors import InputError


def _draw_estimate_trace(estimate: Estimate, ax: Axes | None) -> Axes:
    if estimate.trace is None:
        raise InputError("This Estimate is exact, so it has no trace to plot.")
    ax = prepare_axes(ax)
    sample_counts, *series = estimate.trace
    values, std_errors = (array.reshape(len(sample_counts), -1).T for array in series)
    for index, (value, std_error) in enumerate(zip(values, std_errors, strict=True)):
        ax.plot(sample_counts, value, **get_series_style(index), markersize=3)
        low, high = value - Z_95 * std_error, value + Z_95 * std_error
        ax.fill_between(sample_counts, low, high, color=get_series_color(index), alpha=0.2, linewidth=0)
    ax.set(xscale="log", xlabel="number of samples", ylabel="estimate, with its 95% interval")
    return ax


def convergence(result: LatentClassEstimator | Estimate, ax: Axes | None = None) -> Axes:
    """Plot a mixture's objective by EM iteration, or a Monte Carlo `Estimate` by number of samples."""
    if isinstance(result, Estimate):
        return _draw_estimate_trace(result, ax)
    if not isinstance(result, LatentClassEstimator):
        raise InputError(f"result must be a Mixture or an Estimate; got a {type(result).__name__}.")
    check_is_fitted(result)
    ax = prepare_axes(ax)
    ax.plot(np.arange(len(result.history_)) + 1, result.history_, **get_series_style(0), markersize=3)
    ax.set(xlabel="iteration", ylabel="log-likelihood plus log-prior")
    return ax
