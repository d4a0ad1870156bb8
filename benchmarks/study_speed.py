"""Speed of the models for latent class analysis: ``python -m benchmarks.study_speed [passes] [peers]``.

"passes" times an EM iteration on 100,000 rows with 4 classes, against each family's basic counterpart. "peers" gives
both libraries 20 starts (mclust has one), and requires StepMix, and Rscript with poLCA and mclust.
"""

import shutil
import sys
import time
import warnings
from functools import partial

import numpy as np
import pandas as pd

import gapmix as gm
from benchmarks.harness import get_data_path, measure_best_time, run_selected, time_r_call


def measure_iteration_time(table, initial_labels, params):
    model = gm.Mixture(init=initial_labels, tol=0, accelerate=False, covariance_type="diag").set_params(**params)
    short_seconds, _ = measure_best_time(lambda: model.set_params(max_iter=2).fit(table))
    long_seconds, _ = measure_best_time(lambda: model.set_params(max_iter=42).fit(table))
    return (long_seconds - short_seconds) / 40


def report_iteration_times():
    rng = np.random.default_rng(0)
    numeric = pd.DataFrame(rng.normal(size=(4, 16))[rng.integers(4, size=100_000)] + rng.normal(size=(100_000, 16)))
    items = numeric.round().clip(-2, 1).astype(int)
    with_covariate = items.assign(x=rng.normal(size=len(items)))
    with_group = items.assign(g=items.index % 2)
    # Each case is a table, the parameters of the baseline model, and those of the measured model.
    cases = {
        "tied_diag": (numeric, {"covariance_type": "diag"}, {"covariance_type": "tied_diag"}),
        "censored": (numeric.clip(-1, 2), {"column_types": "numeric"}, {"column_types": "censored"}),
        "ordinal": (items, {}, {"column_types": "ordinal"}),
        "associations": (items, {}, {"associations": [(0, 1), (2, 3)]}),
        "common associations": (items, {}, {"associations": [(0, 1), (2, 3)], "association_type": "common"}),
        "a direct effect": (with_covariate, {"covariates": ["x"]}, {"direct_effects": {0: ["x"]}}),
        "free groups": (with_group, {"groups": "g"}, {"groups": "g", "invariant": False}),
    }
    initial_labels = rng.integers(4, size=len(items))
    for name, (table, baseline_params, params) in cases.items():
        baseline_seconds = measure_iteration_time(table, initial_labels, baseline_params)
        seconds = measure_iteration_time(table, initial_labels, params)
        ratio = seconds / baseline_seconds
        print(f"{name}: {1e3 * seconds:.2f} ms per iteration, {ratio:.1f} times the baseline", flush=True)


def time_stepmix(table, n_components, measurement):
    """Return (library name, seconds, log-likelihood), as `time_polca` and `time_mclust` do."""
    from stepmix.stepmix import StepMix

    start = time.perf_counter()
    model = StepMix(n_components, measurement=measurement, n_init=20, abs_tol=1e-8, progress_bar=0, random_state=0)
    model.fit(table)
    return "StepMix", time.perf_counter() - start, model.score(table) * len(table)


def time_polca(table, covariates="1"):
    items = ", ".join(name for name in table if name != "g")
    call = (
        f"poLCA(cbind({items}) ~ {covariates}, d, 3, nrep = 20, na.rm = FALSE, verbose = FALSE, calc.se = FALSE)$llik"
    )
    return "poLCA", *time_r_call("poLCA", table, call)


def time_mclust(table, n_components):
    return "mclust", *time_r_call("mclust", table, f'Mclust(d, {n_components}, "EEI", verbose = FALSE)$loglik')


def report_peers():
    if not shutil.which("Rscript"):
        print("peers skipped: Rscript is not on the PATH")
        return
    election = pd.read_csv(get_data_path("election.csv"))
    items = election.filter(regex="[GB]$").iloc[:, :12].apply(lambda column: column.str[0].astype(float))
    grouped = items.assign(g=election["GENDER"])
    complete = items.dropna()
    # poLCA has no associations, so it gets the associated pair as one item.
    merged_pair = complete.iloc[:, 2:].assign(pair=4 * complete.iloc[:, 0] + complete.iloc[:, 1] - 4)
    scores = pd.read_csv(get_data_path("classes/pisa_science.csv")).filter(regex="interest|enjoy|mot|effic").dropna()
    letters = pd.read_csv(get_data_path("letter_recognition.csv")).select_dtypes("number")[:5000]

    categorical = {"n_components": 3, "n_init": 20, "column_types": "categorical"}
    numeric = {"n_components": 4, "column_types": "numeric", "covariance_type": "tied_diag", "n_init": 3}
    associations = {"associations": [tuple(complete.columns[:2])]}
    cases = {
        "latent classes": (items, categorical, [time_polca(items), time_stepmix(items - 1, 3, "categorical_nan")]),
        "known groups": (grouped, categorical | {"groups": "g"}, [time_polca(grouped, "g")]),
        "an association": (complete, categorical | associations, [time_polca(merged_pair)]),
        "equal variances, 488 rows": (scores, numeric, [time_mclust(scores, 4)]),
        "equal variances, 5,000 rows": (letters, numeric, [time_mclust(letters, 4)]),
    }
    for name, (table, params, peer_results) in cases.items():
        seconds, model = measure_best_time(partial(gm.Mixture(prior_strength=0, random_state=0, **params).fit, table))
        for peer, peer_seconds, peer_log_likelihood in peer_results:
            print(
                f"{name}: {seconds:.3f} s, {peer_seconds / seconds:.0f} times as fast as {peer}, "
                f"log-likelihood {model.log_likelihood_ - peer_log_likelihood:+.2f}"
            )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run_selected({"passes": report_iteration_times, "peers": report_peers}, sys.argv[1:])
