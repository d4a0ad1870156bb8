"""Feature screening: find the columns that are associated with another column or are multimodal.

On any other column, classes could only approximate the shape of its marginal distribution.
"""

from typing import NamedTuple

import numpy as np
lazy from scipy.special import chdtrc, ndtri

from gapmix.data.adapters.base import TableAdapter
from gapmix.data.column_types import MULTINOMIAL
from gapmix.data.schema.schema import Schema
from gapmix.mixture.selection.thresholds import SCREENING_THRESHOLDS
from gapmix.utils.typing import BoolArray, FloatArray, IntArray

# The pairwise tests cost n_rows * (n_columns * n_levels) ** 2 multiplications.
_MAX_MULTIPLICATIONS = 1e10
_MAX_COLUMNS = 300
_HISTOGRAM_BIN_COUNTS = (6, 12, 24, 48, 96)
_MAX_WINDOW_BINS = 3
_SPACING_NEIGHBOR_COUNTS = (3, 7, 20)
_ANSCOMBE_OFFSET = 0.375


class ScreeningResult(NamedTuple):
    """The indices of the columns that are associated with another column, and of those that are multimodal."""

    associated: list[int]
    multimodal: list[int]


def screen_columns(schema: Schema, adapter: TableAdapter, weights: FloatArray) -> ScreeningResult | None:
    """Test the modeled columns and covariates, with `weights` as the rows' frequencies.

    Return None if the tests do not apply: to very wide tables, multinomial columns, or informative missingness.
    """
    thresholds = SCREENING_THRESHOLDS
    column_indices = schema.used_indices
    n_columns = len(column_indices)
    if n_columns > _MAX_COLUMNS or MULTINOMIAL in schema.blocks or schema.informative:
        return None
    adapter = schema.apply_parsers(adapter)
    rows = _sample_rows(weights, n_columns)
    max_levels = max(thresholds.max_levels, weights.sum() / thresholds.min_rows_per_level)
    alpha = thresholds.multimodality_alpha / n_columns**thresholds.multimodality_exponent
    weights = weights[rows]
    bins = np.full((n_columns, len(rows)), -1)
    ranks = np.full(bins.shape, np.nan)
    multimodal = []
    for local_index, column_index in enumerate(column_indices):
        column = schema.columns[column_index]
        if column.is_categorical:
            values = adapter.get_factor(column_index).codes[rows]
            is_observed = values > 0
        else:
            values = adapter.read_numbers([column_index])[0, rows]
            is_observed = ~np.isnan(values)
        if (column.is_categorical and len(column.levels) > max_levels) or not is_observed.any():
            continue
        values, observed_weights = values[is_observed], weights[is_observed]
        bins[local_index, is_observed], ranks[local_index, is_observed] = _compute_bins_and_ranks(
            values, observed_weights, is_ordered=not column.is_categorical
        )
        if column.role == "modelled" and not column.levels and _is_multimodal(values, observed_weights, alpha):
            multimodal.append(column_index)
    is_associated = _flag_associated_columns(bins, ranks, weights)
    return ScreeningResult([column_indices[index] for index in np.flatnonzero(is_associated)], multimodal)


def _sample_rows(weights: FloatArray, n_columns: int) -> IntArray:
    """Return the indices of the rows with positive weight, or of a fixed random subset if there are too many."""
    thresholds = SCREENING_THRESHOLDS
    n_rows_within_budget = _MAX_MULTIPLICATIONS / (thresholds.max_levels * n_columns) ** 2
    max_rows = int(np.clip(n_rows_within_budget, thresholds.min_rows, thresholds.max_rows))
    rows = np.flatnonzero(weights)
    if len(rows) <= max_rows:
        return rows
    return np.sort(np.random.default_rng(0).choice(rows, max_rows, replace=False))


def _is_multimodal(values: FloatArray, weights: FloatArray, alpha: float) -> bool:
    spacings = np.diff(np.unique(values))
    resolution = float(spacings.min()) if len(spacings) else 0.0
    return has_density_dip(values, weights, resolution, alpha) or has_large_spacing(values, resolution, alpha)


def has_density_dip(values: FloatArray, weights: FloatArray, resolution: float, alpha: float) -> bool:
    """Return True if an interval holds significantly fewer values than an equally wide interval on each side of it.

    `resolution` is the rounding step of `values`, and `alpha` is the significance level.
    """
    low, high = np.quantile(values, [0.005, 0.995])
    is_inside = (values >= low) & (values <= high)
    offsets = values[is_inside] - low + resolution / 2
    weights = weights[is_inside]
    for n_bins in _HISTOGRAM_BIN_COUNTS:
        bin_width = (high - low) / n_bins
        if resolution:
            bin_width = np.ceil(bin_width / resolution) * resolution
        if not bin_width:
            continue
        counts = np.bincount((offsets / bin_width).astype(np.intp), weights)
        # Each side contributes the maximum of many windows. The first term corrects for that, and was fitted to
        # simulations of a uniform density.
        bonferroni_alpha = alpha / SCREENING_THRESHOLDS.n_effective_scales / len(counts)
        critical_value = 0.35 * np.log(len(counts) / 20) - ndtri(bonferroni_alpha)
        for window in range(1, min(_MAX_WINDOW_BINS, len(counts) // 3) + 1):
            sums = np.convolve(counts, np.ones(window), "valid")
            left_peaks = np.maximum.accumulate(sums)[: -2 * window]
            right_peaks = np.maximum.accumulate(sums[::-1])[::-1][2 * window :]
            # The square root of a Poisson count has a variance of 1/4, whatever its mean.
            peak_roots = np.sqrt(np.minimum(left_peaks, right_peaks) + _ANSCOMBE_OFFSET)
            z_scores = np.sqrt(2) * (peak_roots - np.sqrt(sums[window:-window] + _ANSCOMBE_OFFSET))
            if z_scores.max() > critical_value:
                return True
    return False


def has_large_spacing(values: FloatArray, resolution: float, alpha: float) -> bool:
    """Return True if the spacing of two adjacent values is significantly larger than the spacings around it.

    This detects small groups, which `has_density_dip` misses.
    """
    distinct = np.unique(values)
    n_distinct = len(distinct)
    for n_neighbors in _SPACING_NEIGHBOR_COUNTS:
        if n_distinct <= 2 * n_neighbors + 1:
            continue
        indices = np.arange(n_neighbors, n_distinct - n_neighbors - 1)
        spacings = np.maximum(distinct[indices + 1] - distinct[indices] - resolution, 0.0)
        # Under a uniform density, a spacing's fraction of the range around it has a beta distribution.
        ranges = distinct[indices + n_neighbors + 1] - distinct[indices - n_neighbors]
        p_values = (1 - spacings / ranges) ** (2 * n_neighbors)
        # A weighted Bonferroni correction, which favors the tails, where a split leaves a small group.
        tail_sizes = np.minimum(indices + 1, n_distinct - 1 - indices)
        corrections = len(_SPACING_NEIGHBOR_COUNTS) * 2 * tail_sizes * np.log(n_distinct / n_neighbors)
        if (p_values * corrections).min() < alpha:
            return True
    return False


def _compute_bins_and_ranks(
    values: FloatArray, weights: FloatArray, is_ordered: bool
) -> tuple[IntArray, FloatArray | float]:
    """Return each value's bin index and its midrank between 0 and 1.

    Ordered and binary values get up to 6 quantile bins. Unordered values get one bin for each frequent level, and the
    rank NaN.
    """
    _, codes = np.unique(values, return_inverse=True)
    counts = np.bincount(codes, weights)
    if not is_ordered and len(counts) > 2:
        frequency_ranks = np.argsort(np.argsort(-counts))
        return np.minimum(frequency_ranks, SCREENING_THRESHOLDS.max_levels - 1)[codes], np.nan
    ranks = ((counts.cumsum() - counts / 2) / counts.sum())[codes]
    n_bins = int(np.clip((counts.sum() / 4.5) ** 0.5, 2, 6))  # 4.5 expected rows in each cell of a two-way table
    bins = codes if len(counts) <= n_bins else (ranks * n_bins).astype(np.intp)
    return bins, ranks


def _compute_pearson_statistics(bins: IntArray, weights: FloatArray) -> tuple[FloatArray, FloatArray, BoolArray]:
    """Test each pair of columns for independence.

    Return Pearson's statistic, its degrees of freedom, and whether all expected counts are at least 1, each as
    (n_columns, n_columns).
    """
    n_columns = len(bins)
    n_bins = max(bins.max() + 1, 2)
    one_hot = (bins[:, None] == np.arange(n_bins)[:, None]).reshape(n_columns * n_bins, -1)
    weighted_one_hot = one_hot * np.sqrt(weights, dtype=np.float32)
    counts = (weighted_one_hot @ weighted_one_hot.T).reshape(n_columns, n_bins, n_columns, n_bins)
    counts = counts.transpose(0, 2, 1, 3).astype(np.float64)
    counts[np.diag_indices(n_columns)] = 0.0
    margins = counts.sum(axis=3)
    totals = np.maximum(margins.sum(axis=2), 1e-300)
    expected = margins[..., None] * margins.transpose(1, 0, 2)[:, :, None] / totals[..., None, None]
    denominators = np.maximum(expected, SCREENING_THRESHOLDS.min_expected_count)
    statistics = ((counts - expected) ** 2 / denominators).sum(axis=(2, 3))
    margin_dof = np.maximum(np.count_nonzero(margins, axis=2) - 1.0, 0)
    is_dense = np.where(expected > 0, expected, np.inf).min(axis=(2, 3)) >= 1
    return statistics, margin_dof * margin_dof.T, is_dense


def _compute_trend_statistics(ranks: FloatArray, weights: FloatArray) -> FloatArray:
    """Return Bartlett's statistic (1 degree of freedom) for each pair's rank correlation. Missing ranks are NaN."""
    observed_weights = ~np.isnan(ranks) * weights
    ranks = np.nan_to_num(ranks)
    totals = np.maximum(observed_weights @ np.sign(observed_weights).T, 1e-300)
    sums = ranks @ observed_weights.T
    squares = ranks**2 @ observed_weights.T - sums**2 / totals
    products = ranks * weights @ ranks.T - sums * sums.T / totals
    r_squared = np.minimum(products**2 / np.maximum(squares * squares.T, 1e-12), 1 - 1e-12)
    return -np.maximum(totals - 2.5, 0) * np.log1p(-r_squared)


def _compute_simes_p_value(statistics: FloatArray, dof: FloatArray) -> FloatArray:
    """Combine the chi-squared tests along the last axis by Simes' method, which allows for correlated tests."""
    p_values = np.sort(np.where(dof > 0, chdtrc(np.maximum(dof, 1), statistics), np.inf))
    n_tests = np.maximum(np.count_nonzero(dof, axis=-1, keepdims=True), 1)
    return (p_values * n_tests / np.arange(1, dof.shape[-1] + 1)).min(axis=-1)


def _flag_associated_columns(bins: IntArray, ranks: FloatArray, weights: FloatArray) -> BoolArray:
    """Flag the columns that are associated with another, provided that a global test rejects independence."""
    n_columns = len(bins)
    if n_columns < 2:
        return np.zeros(n_columns, dtype=np.bool_)
    pearson_statistics, pearson_dof, is_dense = _compute_pearson_statistics(bins, weights)
    trend_statistics = np.where(is_dense & (pearson_dof > 0), _compute_trend_statistics(ranks, weights), 0.0)
    tests = [(pearson_statistics, pearson_dof), (trend_statistics, np.sign(trend_statistics))]
    pairs = np.triu_indices(n_columns, 1)
    # Simes' test detects one strong association, and the sum of the statistics detects many weak ones.
    global_p_values = [_compute_simes_p_value(statistics[pairs], dof[pairs]) for statistics, dof in tests]
    global_p_values += [chdtrc(max(dof[pairs].sum(), 1), statistics[pairs].sum()) for statistics, dof in tests]
    if min(global_p_values) > SCREENING_THRESHOLDS.global_alpha:
        return np.zeros(n_columns, dtype=np.bool_)
    column_p_values = np.minimum(*(_compute_simes_p_value(statistics, dof) for statistics, dof in tests))
    is_associated = column_p_values < SCREENING_THRESHOLDS.column_alpha
    # Without a significant pair, the association is weak and distributed over all columns.
    return is_associated if is_associated.sum() >= 2 else np.ones(n_columns, dtype=np.bool_)
