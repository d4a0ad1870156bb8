"""The statistical thresholds of latent class inference."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LatentClassAnalysisThresholds:
    """Thresholds that decide which statistics are reported, and which estimator is used."""

    # Scaled eigenvalues of the information matrix below this are numerical noise, so their directions are unidentified.
    min_information_eigenvalue: float = 1e-7
    # A quantity is unidentified if more than this fraction of its gradient lies in such a direction.
    max_unidentified_gradient_fraction: float = 1e-3
    # Sandwich and bootstrap variances are unreliable with fewer independent sequences.
    min_sequences: int = 50
    # The usual condition for the chi-squared approximation of G² and χ².
    min_rows_per_cell: int = 5
    # With fewer starts, local optima distort the null distribution of the bootstrap likelihood-ratio test.
    min_blrt_starts: int = 10
    # The 95% quantile of chi-squared with 1 df, the conventional cutoff for bivariate residuals.
    large_bivariate_residual: float = 3.84
    # Wald intervals undercover a probability whose rarer outcome has a smaller expected count.
    min_wald_expected_count: float = 3.0
    # A probability or rate is on the boundary if its expected count, less the prior's, is below this.
    max_boundary_count: float = 0.01
    # A boundary estimate has no Wald interval if its standard error, in rows, is below this.
    min_boundary_error_count: float = 1e-3
    # A scale parameter whose relative standard error is below this is fixed at the variance floor.
    min_relative_scale_error: float = 1e-9
    # A classification error matrix with a larger condition number cannot be inverted reliably.
    max_error_matrix_condition: float = 1e8
    # A Wald test across more outcome levels has too many degrees of freedom to be useful.
    max_outcome_levels: int = 50
    # An integer covariate with at most this many distinct values may hold the codes of a nominal variable.
    max_nominal_codes: int = 10
    # Three-step estimates are biased if the proportion of missing items changes by more than this
    # per standard deviation of a covariate or outcome...
    min_missingness_effect: float = 0.02
    # ...and the change exceeds this many standard errors, which allows for testing many columns.
    min_missingness_z_score: float = 4.0


THRESHOLDS = LatentClassAnalysisThresholds()
