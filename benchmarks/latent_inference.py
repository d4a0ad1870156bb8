"""Interval coverage, the level of the bootstrap likelihood-ratio test, and three-step bias in latent class models.

Usage: python -m benchmarks.latent_inference [N_REPLICATIONS].
"""

import sys
import warnings

import numpy as np
from scipy.special import expit

import gapmix as gm
from gapmix import analysis

# P(item = 1), of shape (n_classes, n_items).
ITEM_PROBABILITIES = np.array([[0.2, 0.25, 0.15, 0.3, 0.2, 0.25], [0.8, 0.7, 0.85, 0.75, 0.8, 0.7]])


def generate_latent_class_data(n_rows, seed):
    """Return six binary items, a covariate with coefficient 1, an outcome with class means 0 and 1, and the classes."""
    rng = np.random.default_rng(seed)
    covariate = rng.normal(size=n_rows)
    classes = (rng.random(n_rows) < expit(-0.6 + covariate)).astype(int)
    items = (rng.random((n_rows, 6)) < ITEM_PROBABILITIES[classes]).astype(int)
    return items, covariate, rng.normal(classes), classes


def compute_coverage(frame, true_values, prefix=""):
    """Return the fraction of rows whose interval, in the columns `{prefix}low` and `{prefix}high`, covers the truth."""
    low, high = frame[f"{prefix}low"].to_numpy(), frame[f"{prefix}high"].to_numpy()
    return np.mean((low <= true_values) & (true_values <= high))


def run_replication(seed):
    items, covariate, outcome, _ = generate_latent_class_data(1000, seed)
    params = {"prior_strength": 0, "n_init": 3, "random_state": seed, "n_jobs": 1}
    model = gm.Mixture(2, **params).fit(items)
    methods = ["information", "sandwich"]
    if seed % 4 == 0:  # the bootstrap is slow
        methods.append("bootstrap")
    results = {}
    for method in methods:
        errors = analysis.standard_errors(model, items, method=method, random_state=seed).filter(level="1")
        results[f"{method} intervals cover"] = compute_coverage(errors, ITEM_PROBABILITIES.ravel())
    table = np.column_stack([items, covariate])
    joint_model = gm.Mixture(2, covariates=[6], **params).fit(table)
    steps = analysis.three_step(model, items, covariates=covariate, outcomes=outcome)
    labels = model.predict(items)
    naive_model = gm.SoftmaxRegression(0).fit(covariate[:, None], labels)
    return results | {
        "joint odds ratio covers": compute_coverage(analysis.odds_ratios(joint_model, table)[1], np.e, "odds_ratio_"),
        "three-step odds ratio covers": compute_coverage(steps.covariates[1], np.e, "odds_ratio_"),
        "BCH means cover": compute_coverage(steps.outcomes, np.arange(2)),
        "coefficient (truth 1), three-step": steps.covariates["coefficient"][1],
        "coefficient (truth 1), uncorrected": naive_model.coef_.item(),
        "outcome difference (truth 1), BCH": steps.outcomes["mean"].diff()[1],
        "outcome difference (truth 1), uncorrected": outcome[labels == 1].mean() - outcome[labels == 0].mean(),
    }


def is_true_model_rejected(seed):
    """Return True if the bootstrap test rejects two classes, the true number, at the 5% level."""
    items, *_ = generate_latent_class_data(300, seed)
    return analysis.compare(items, [3], blrt=19, n_init=10, random_state=seed, n_jobs=1)["blrt_p_value"][0] <= 0.05


def compare_with_stepmix():
    """Print the three-step coefficient and outcome means from both libraries."""
    from stepmix import StepMix

    items, covariate, outcome, _ = generate_latent_class_data(2000, 0)
    model = gm.Mixture(2, prior_strength=0, random_state=0).fit(items)
    steps = analysis.three_step(model, items, covariates=covariate, outcomes=outcome)
    params = {"measurement": "binary", "n_steps": 3, "random_state": 0, "progress_bar": 0, "abs_tol": 1e-13}
    newton_params = {"method": "newton-raphson", "lr": 1.0}
    covariate_model = StepMix(2, structural="covariate", correction="ML", structural_params=newton_params, **params)
    outcome_model = StepMix(2, structural="gaussian_unit", correction="BCH", **params)
    coefficient = np.ptp(covariate_model.fit(items, covariate[:, None]).get_parameters()["structural"]["beta"][:, 1])
    print("coefficient", steps.covariates["coefficient"][1], "StepMix", coefficient)
    means = outcome_model.fit(items, outcome[:, None]).get_parameters()["structural"]["means"]
    print("means", steps.outcomes["mean"].to_list(), "StepMix", np.sort(means.ravel()), flush=True)


def main(n_replications=400):
    compare_with_stepmix()
    results = [run_replication(seed) for seed in range(n_replications)]
    for name in results[0]:
        print(f"{name}: {np.mean([result[name] for result in results if name in result]):.3f}", flush=True)
    rejection_rate = np.mean([is_true_model_rejected(seed) for seed in range(n_replications // 2)])
    print(f"rejection rate of the 5% bootstrap test under the null: {rejection_rate:.3f}")


if __name__ == "__main__":
    warnings.simplefilter("ignore", gm.GapmixWarning)
    main(*map(int, sys.argv[1:2]))
