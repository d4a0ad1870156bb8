"""Timed case for imputation with a mixture. `benchmarks.imputation_error` times the default imputer."""

import numpy as np
from sklearn.impute import IterativeImputer

import gapmix as gm
from benchmarks.harness import Comparison, TimedCall, register_case
from benchmarks.synthetic import generate_blobs, mask_values


@register_case("impute_mixture")
def compare_mixture_imputer():
    complete, _ = generate_blobs(50_000, 16, 10)
    X = mask_values(complete, 0.2)

    def compute_negative_rmse(imputed):
        return -np.sqrt(np.mean((imputed - complete)[np.isnan(X)] ** 2))

    return Comparison(
        TimedCall("gapmix", lambda: gm.Imputer("mixture", random_state=0).fit_transform(X), compute_negative_rmse),
        [
            TimedCall(
                "IterativeImputer", lambda: IterativeImputer().fit_transform(X), compute_negative_rmse, target_speedup=3
            )
        ],
    )
