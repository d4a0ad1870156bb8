"""Latent transition and growth models: ``python -m benchmarks.longitudinal [passes] [fits] [large] [coverage]``.

"passes" times an EM iteration against hmmlearn's faster implementation. "fits" gives both libraries 5 starts, and
requires Rscript with depmixS4 and flexmix. "coverage" runs 400 replications of 400 subjects, whose dropout depends on
their last response.
"""

import shutil
import sys
import warnings
from functools import partial

import numpy as np
import pandas as pd
from scipy.special import expit

import gapmix as gm
from benchmarks.harness import measure_best_time, run_selected, time_r_call
from benchmarks.latent_inference import compute_coverage
from gapmix import analysis

PANEL_PARAMS = {"subject": "id", "time": "wave", "random_state": 0}


def sample_states(rng, n_subjects, n_waves, n_states):
    """Return Markov chains that keep their state with probability 0.7, and otherwise resample it uniformly."""
    is_resampled = rng.random((n_subjects, n_waves)) > 0.7
    last_resampled_wave = np.maximum.accumulate(np.where(is_resampled, np.arange(n_waves), 0), axis=1)
    return np.take_along_axis(rng.integers(n_states, size=is_resampled.shape), last_resampled_wave, axis=1)


def build_long_table(**columns):
    """Return a long-format frame of arrays of shape (n_subjects, n_waves)."""
    subjects, waves = np.indices(next(iter(columns.values())).shape)
    return pd.DataFrame({name: values.ravel() for name, values in ({"id": subjects, "wave": waves} | columns).items()})


def sample_items(rng, states, n_items):
    """Return `n_items` binary items, whose probabilities depend on `states`."""
    probabilities = rng.permuted(np.tile(np.linspace(0.1, 0.9, states.max() + 1), (n_items, 1)), axis=1)
    return {
        f"item{index}": (rng.random(states.shape) < item_probabilities[states]).astype(int)
        for index, item_probabilities in enumerate(probabilities)
    }


def measure_iteration_time(fit, min_iter, max_iter):
    """Return the seconds per iteration of `fit(n_iter)`, excluding its fixed cost."""
    long_seconds, _ = measure_best_time(lambda: fit(max_iter))
    short_seconds, _ = measure_best_time(lambda: fit(min_iter))
    return (long_seconds - short_seconds) / (max_iter - min_iter)


def compare_iteration_times(table, sequence_lengths, is_gaussian):
    """Return the seconds per EM iteration of gapmix and of hmmlearn."""
    from hmmlearn import hmm

    observations = table.iloc[:, 2:].to_numpy()

    def fit_gapmix(n_iter):
        column_type = "numeric" if is_gaussian else "categorical"
        params = {"n_init": 1, "tol": 0, "max_iter": n_iter, "covariance_type": "diag", "column_types": column_type}
        model = gm.LatentTransition(4, prior_strength=0, **params, **PANEL_PARAMS).fit(table)
        assert model.n_iter_ >= n_iter

    def fit_hmmlearn(n_iter):
        params = {"n_iter": n_iter, "tol": -np.inf, "implementation": "scaling", "random_state": 0}
        if not is_gaussian:
            return hmm.CategoricalHMM(4, **params).fit(observations, sequence_lengths)
        model = hmm.GaussianHMM(4, init_params="stc", **params)
        model.means_ = observations[:4]
        return model.fit(observations, sequence_lengths)

    return measure_iteration_time(fit_gapmix, 2, 32), measure_iteration_time(fit_hmmlearn, 1, 3)


def report_iteration_times():
    rng = np.random.default_rng(0)
    for n_subjects, n_waves in ((10_000, 5), (10, 100_000)):
        states = sample_states(rng, n_subjects, n_waves, 4)
        tables = {
            "Gaussian": build_long_table(**{f"x{i}": rng.normal(rng.normal(0, 1, 4)[states]) for i in range(3)}),
            "categorical": build_long_table(x=(2 * states + rng.integers(4, size=states.shape)) % 8),
        }
        for name, table in tables.items():
            seconds, peer_seconds = compare_iteration_times(table, [n_waves] * n_subjects, name == "Gaussian")
            print(
                f"{name}, {states.shape}: {1e3 * seconds:.2f} ms per iteration, "
                f"{peer_seconds / seconds:.1f} times hmmlearn",
                flush=True,
            )


def format_depmix_call(table, family):
    """Return the R package and expression that fit a three-state hidden Markov model."""
    formulas = ", ".join(f"{name} ~ 1" for name in table.columns[2:])
    model = (
        f"depmix(list({formulas}), d, 3, family = rep(list({family}), {table.shape[1] - 2}), "
        "ntimes = as.vector(table(d$id)))"
    )
    return "depmixS4", f"max(replicate(5, logLik(fit({model}, verbose = FALSE))))"


def format_flexmix_call(family):
    """Return the R package and expression that fit three classes of growth curves."""
    model = f'FLXMRglm(family = "{family}")'
    return "flexmix", f"stepFlexmix(y ~ wave | id, d, k = 3, nrep = 5, model = {model}, verbose = FALSE)@logLik"


def report_fit_times():
    if not shutil.which("Rscript"):
        print("fits skipped: Rscript is not on the PATH")
        return
    rng = np.random.default_rng(0)
    items = build_long_table(**sample_items(rng, sample_states(rng, 1000, 4, 3), 5))
    series = build_long_table(x=rng.normal(2 * sample_states(rng, 5, 2000, 3)))
    classes = rng.integers(3, size=(2000, 1))
    normal_curves = build_long_table(y=rng.normal(classes + (classes - 1) * np.arange(6) / 2))
    count_curves = build_long_table(y=rng.poisson(np.exp(classes / 2 + (classes - 1) * np.arange(6) / 5)))
    transition_model = partial(gm.LatentTransition, covariance_type="diag")
    cases = {
        "1,000 x 4 x 5 items": (
            items,
            transition_model,
            "categorical",
            format_depmix_call(items, 'multinomial("identity")'),
        ),
        "5 x 2,000 numbers": (series, transition_model, "numeric", format_depmix_call(series, "gaussian()")),
        "2,000 x 6, normal curves": (normal_curves, gm.GrowthMixture, "numeric", format_flexmix_call("gaussian")),
        "2,000 x 6, Poisson curves": (count_curves, gm.GrowthMixture, "count", format_flexmix_call("poisson")),
    }
    for name, (table, make_model, column_type, (package, call)) in cases.items():
        model = make_model(3, n_init=5, prior_strength=0, column_types=column_type, **PANEL_PARAMS)
        seconds, _ = measure_best_time(partial(model.fit, table))
        peer_seconds, peer_log_likelihood = time_r_call(package, table, call)
        print(
            f"{name}: {seconds:.3f} s, {peer_seconds / seconds:.0f} times {package}, "
            f"log-likelihood {model.log_likelihood_ - peer_log_likelihood:+.2f}",
            flush=True,
        )


def report_large_fits():
    rng = np.random.default_rng(0)
    table = build_long_table(**sample_items(rng, sample_states(rng, 100_000, 4, 4), 10))
    for n_components in (4, "auto"):
        seconds, model = measure_best_time(partial(gm.LatentTransition(n_components, **PANEL_PARAMS).fit, table))
        print(f"100,000 x 4 x 10 items, {n_components=}: {seconds:.1f} s, {model.n_components_} classes", flush=True)


def apply_dropout(rng, table, log_odds):
    """Drop all later rows of a subject, after each row with probability `expit(log_odds)`."""
    drops_out = pd.Series(rng.random(len(table)) < expit(log_odds))
    return table[drops_out.groupby(table["id"]).cumsum() - drops_out == 0]


def run_replication(rng):
    states = sample_states(rng, 400, 4, 2)
    table = build_long_table(**{name: (rng.random(states.shape) < 0.2 + 0.6 * states).astype(int) for name in "abcd"})
    table = apply_dropout(rng, table, 1.5 * table["a"] - 2.5)
    model = gm.LatentTransition(2, n_init=4, n_jobs=1, **PANEL_PARAMS).fit(table)
    transitions = analysis.standard_errors(model, table).query("parameter == 'transition'")
    self_transitions = transitions[transitions["level"].astype(int) == transitions["component"]]
    coverage = {"transitions": compute_coverage(self_transitions, 0.85)}

    classes = rng.random((400, 1)) < 0.4
    waves = np.arange(5)
    for random, effect_scale in ((None, 0.0), ("slope", 0.5)):
        random_effects = effect_scale * (rng.normal(size=(400, 1)) + rng.normal(0, 0.4, (400, 1)) * waves)
        table = build_long_table(y=rng.normal(classes * (1.5 + 0.6 * waves) + random_effects))
        table = apply_dropout(rng, table, 0.5 * table["y"] - 2.5)
        model = gm.GrowthMixture(2, random=random, n_init=4, n_jobs=1, **PANEL_PARAMS).fit(table)
        slopes = analysis.standard_errors(model, table).query("parameter == 'slope'").sort_values("value")
        coverage[f"slopes, random={random}"] = compute_coverage(slopes, np.array([0, 0.6]))
    return coverage


def report_coverage():
    results = pd.DataFrame(run_replication(np.random.default_rng(seed)) for seed in range(400))
    print(results.mean().to_string(float_format="{:.1%}".format))


BENCHMARKS = {
    "passes": report_iteration_times,
    "fits": report_fit_times,
    "large": report_large_fits,
    "coverage": report_coverage,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore", gm.GapmixWarning)
    run_selected(BENCHMARKS, sys.argv[1:])
