"""Statistical thresholds of model selection and feature screening."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SelectionThresholds:
    """Thresholds that affect which model is selected. Changing one changes seeded results."""

    # Candidate search.
    # The largest number of components that `n_components="auto"` tries.
    max_auto_components: int = 10
    # An open-ended search prunes a covariance type after this many larger models without a lower BIC, or if its
    # BIC deficit exceeds `max_deficit_ratio` times the improvement over those models.
    max_steps_without_improvement: int = 2
    max_deficit_ratio: float = 5.0
    # The light search only ranks candidates, which needs few starts and a loose tolerance.
    light_cost_per_iter: float = 3e5
    light_tol: float = 1e-5
    # A light search can be wrong by about this much BIC, so up to `max_top_candidates` get the full search.
    max_bic_difference: float = 10.0
    max_top_candidates: int = 3
    # A candidate is refitted only if its BIC gain over one class exceeds this fraction of the best gain.
    min_refit_gain_fraction: float = -0.5
    # BICs within this tolerance belong to the same optimum.
    same_bic_atol: float = 0.01

    # Robust selection.
    # Under the null model, the likelihood gain of extra classes is at most this fraction of their BIC penalty.
    max_null_gain: float = 0.58
    # With a single covariance type, the lowest BIC is selected if its evidence exceeds this. Otherwise the smallest
    # model with `sufficient_gain_fraction` of the best BIC gain is selected.
    min_bic_evidence: float = 0.16
    sufficient_gain_fraction: float = 0.9
    # A candidate with less of the best BIC gain omits real structure.
    min_gain_fraction: float = 0.3
    # The weight of the gain fraction in a candidate's score, in which the adjusted Rand index has weight 1.
    gain_fraction_weight: float = 0.4
    # A class needs this many rows per numeric column for a full covariance of its own. With fewer, the agreement
    # between the tied and the full model cannot be measured, and `default_agreement` replaces it.
    min_rows_per_numeric_column: int = 5
    default_agreement: float = 0.7

    # Subsampling. The limits are part of the statistical design: on more rows, BIC adds classes for ever smaller
    # departures from the model.
    comparison_cost_per_component: float = 3.2e5
    min_comparison_rows: int = 2_000
    max_comparison_rows: int = 50_000
    # Above this cost per component and iteration, BIC differences between candidates far exceed the error of a
    # fit with `coarse_tol`. Rows that cost more than `wide_row_cost` allow an even looser tolerance.
    coarse_search_cost: float = 1.5e5
    wide_row_cost: float = 100.0
    coarse_tol: float = 3e-4
    wide_coarse_tol: float = 5e-3

    # The tolerance of the final refit grows with the square of the number of parameters, up to `max_refit_tol`. The
    # last digits converge slowly, and are far below the sampling error of a large model.
    refit_tol_per_squared_parameter: float = 1e-14
    max_refit_tol: float = 1e-6

    # The copula comparison uses complete rows only, which must be representative and enough for a correlation matrix.
    min_complete_fraction: float = 0.5
    min_complete_rows_per_column: int = 5

    # Class stability. Hennig (2007) calls a class stable above a mean Jaccard index of 0.75, and unstable below 0.6.
    min_stable_jaccard: float = 0.75
    max_unstable_jaccard: float = 0.6
    # A few resamples, each with two new starts, reveal an unstable class at a small fraction of the fit's cost.
    n_stability_resamples: int = 8
    n_stability_starts: int = 2

    # A per-class mixture of a classifier needs this many rows for each component.
    rows_per_class_component: int = 10


@dataclass(frozen=True)
class ScreeningThresholds:
    """Thresholds of the tests that decide whether a column can define classes."""

    # The tests use a subsample of between these sizes. On more rows, negligible associations become significant.
    min_rows: int = 2_000
    max_rows: int = 20_000
    # Less frequent levels are pooled, which keeps the expected cell counts large.
    max_levels: int = 12
    # A column with fewer rows per level adds more BIC penalty than a class can gain in likelihood.
    min_rows_per_level: int = 10
    # The significance level of each of the four global tests of independence.
    global_alpha: float = 0.002
    # The significance level of each of the two tests that retain one column, once a global test has rejected.
    column_alpha: float = 0.02
    # The significance level of the multimodality tests for a single column, which has no other evidence of classes.
    # It is divided by `n_columns ** multimodality_exponent` in a wider table.
    multimodality_alpha: float = 0.01
    multimodality_exponent: float = 1.7
    # The Bonferroni factor for the bin widths that the dip test tries.
    n_effective_scales: int = 6
    # Smaller expected counts would give Pearson's statistic a far heavier tail than the chi-squared distribution.
    min_expected_count: float = 3.0


SELECTION_THRESHOLDS = SelectionThresholds()
SCREENING_THRESHOLDS = ScreeningThresholds()
