"""Coverage of 95% intervals in latent class analysis: ``python -m benchmarks.study_coverage N_REPLICATIONS [NAME ...]``.

"survey" samples 6 clusters in each of 8 strata, with weights that depend on the class. "steps" has 500 rows and an
entropy of 0.5. "boundary" has true probabilities of 0 and 0.01.
"""

import sys
import warnings

import numpy as np
from scipy.special import expit

import gapmix as gm
from benchmarks.latent_inference import compute_coverage
from gapmix import analysis


def fit_two_classes(items, weights=None):
    """Return a two-class model, and the index of the class with the higher mean item probability."""
    model = gm.Mixture(2, prior_strength=0, n_init=6, n_jobs=1, random_state=0).fit(items, sample_weight=weights)
    probabilities = model.parameter_table().filter(parameter="probability", level="True")["value"].to_numpy()
    return model, int(probabilities.reshape(2, -1).mean(axis=1).argmax())


def simulate_survey(rng):
    strata = np.arange(8).repeat(6 * 60)
    clusters = np.arange(48).repeat(60)
    n_rows = len(strata)
    # Every effect is symmetric about 0, so half of the population is in each class.
    classes = rng.random(n_rows) < expit((strata - 3.5) / 4 + rng.normal(0, 0.7, 48)[clusters])
    items = rng.random((n_rows, 6)) < np.where(classes, 0.8, 0.2)[:, None]
    outcome = classes + rng.normal(size=n_rows) + rng.normal(0, 0.4, 48)[clusters]
    inclusion_probabilities = np.where(classes, 0.7, 0.35) * rng.uniform(0.4, 1, n_rows)
    is_sampled = rng.random(n_rows) < inclusion_probabilities
    items = items[is_sampled]
    weights = 1 / inclusion_probabilities[is_sampled]
    design = {"cluster": clusters[is_sampled], "strata": strata[is_sampled]}
    model, high_class = fit_two_classes(items, weights)
    errors = analysis.standard_errors(model, items, weights, **design).filter(component=high_class)
    means = analysis.three_step(model, items, weights, outcomes=outcome[is_sampled], **design).outcomes
    return {
        "mixing weight": compute_coverage(errors.filter(parameter="share"), 0.5),
        "probabilities": compute_coverage(errors.filter(level="True"), 0.8),
        "outcome mean": compute_coverage(means.filter(component=high_class), 1.0),
    }


def simulate_three_step(rng):
    covariate = rng.normal(size=500)
    classes = rng.random(500) < expit(covariate - 0.5)
    items = rng.random((500, 6)) < np.where(classes, 0.685, 0.315)[:, None]
    outcome = classes + rng.normal(size=500)
    model, high_class = fit_two_classes(items)
    posterior = model.predict_proba(items).clip(1e-12)
    true_means = np.eye(2)[high_class]
    results = {"(entropy)": 1 + (posterior * np.log2(posterior)).sum() / 500}
    for method in ("ml", "bch", "two_step"):
        steps = analysis.three_step(
            model, items, covariates=covariate, outcomes=outcome, method=method, reference_class=1 - high_class
        )
        results[f"{method}, coefficient"] = compute_coverage(steps.covariates[1:], np.e, "odds_ratio_")
        results[f"{method}, outcome means"] = compute_coverage(steps.outcomes, true_means)
    return results


def simulate_boundary(rng):
    classes = rng.random(500) < 0.6
    items = rng.random((500, 7)) < np.where(classes[:, None], 0.75, [0, 0.01, 0.25, 0.25, 0.25, 0.25, 0.25])
    model, high_class = fit_two_classes(items)
    errors = analysis.standard_errors(model, items).filter(component=1 - high_class, level="True")
    return {
        "0": compute_coverage(errors[:1], 0.0),
        "0.01": compute_coverage(errors[1:2], 0.01),
        "(upper bound at 0)": errors["high"][0],
    }


SIMULATIONS = {"survey": simulate_survey, "steps": simulate_three_step, "boundary": simulate_boundary}

if __name__ == "__main__":
    warnings.simplefilter("ignore", gm.GapmixWarning)
    for name in sys.argv[2:] or SIMULATIONS:
        results = [SIMULATIONS[name](np.random.default_rng(seed)) for seed in range(int(sys.argv[1]))]
        for metric in results[0]:
            print(f"{name}, {metric}: {np.mean([result[metric] for result in results]):.3f}", flush=True)
