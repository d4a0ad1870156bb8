"""Statistical thresholds of EM initialization, multi-start search and semi-supervised fitting."""

from dataclasses import dataclass


@dataclass(frozen=True)
class EMThresholds:
    """Thresholds that affect which optimum a search returns. Changing one changes seeded results."""

    # Initialization.
    # Starts only need the approximate location of each class, so they are computed on a subsample of this size.
    min_init_rows: int = 1000
    init_rows_per_component: int = 100
    # A few k-means iterations suffice, because EM continues from the result.
    n_kmeans_iter: int = 5
    # The number of most overlapping component pairs that are merged to start a model with one component fewer.
    n_merged_pairs: int = 4
    # Pseudo-rows that keep a start from user labels away from probabilities of 0, which EM never leaves.
    user_label_pseudo_rows: float = 0.01

    # Multi-start search.
    # Objectives that differ by at most `same_optimum_atol + same_optimum_atol_per_row * n_rows` are one optimum.
    same_optimum_atol: float = 1e-3
    same_optimum_atol_per_row: float = 1e-8
    # The cap on the number of starts, however small the table is.
    max_starts: int = 300
    # An optimum that at most this fraction of the starts reach suggests better optima that no start reached.
    rare_optimum_fraction: float = 0.1
    # If fewer of the final starts reach the best optimum, there are many local optima, and refinement continues for
    # up to `max_rounds_without_improvement` unsuccessful rounds.
    min_final_start_agreement: float = 0.8
    max_rounds_without_improvement: int = 7
    # A subsample of this size ranks the starts of a large table about as the full table does.
    min_search_rows: int = 8_000
    search_rows_per_parameter: int = 10
    # Tighter convergence on a subsample would only fit its sampling noise.
    subsample_tol: float = 1e-6

    # Degenerate components.
    # The number of best starts that are checked for a real class with a constant column.
    n_degeneracy_check_starts: int = 3
    # The size of the subsample on which that check runs.
    degeneracy_check_rows: int = 2000
    # A smaller component gives too little evidence of being a real class.
    min_real_class_rows: int = 10
    # A real class retains this fraction of its rows when its lowest-variance column is masked.
    min_real_class_overlap: float = 0.9

    # Semi-supervised fitting.
    n_label_folds: int = 5
    # Unlabeled rows must raise the total log-likelihood of the held-out labels by this much, beyond one standard
    # error, because they do harm when the model is misspecified.
    min_unlabeled_gain: float = 2.0


EM_THRESHOLDS = EMThresholds()
