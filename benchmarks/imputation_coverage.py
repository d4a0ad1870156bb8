"""Coverage of 95% intervals after multiple imputation.

Usage: python -m benchmarks.imputation_coverage N_ROWS N_REPLICATIONS [SCENARIO ...].

About 30% of each incomplete column is missing at random, given complete columns. Each replication has ten imputations.
"""

import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.special import expit

import gapmix as gm

SCHOOL_SIZE = 12


def fit_least_squares(y, *columns):
    """Regress `y` on an intercept and `columns`. Return the coefficients and their variances."""
    X = np.column_stack([np.ones(len(y)), *columns])
    inverse = np.linalg.inv(X.T @ X)
    coefficients = inverse @ X.T @ y
    return coefficients, inverse.diagonal() * np.sum((y - X @ coefficients) ** 2) / (len(y) - X.shape[1])


def fit_logistic(y, *columns):
    """Fit a logistic regression by seven Newton steps. Return the coefficients and their variances."""
    X = np.column_stack([np.ones(len(y)), *columns])
    coefficients = np.zeros(X.shape[1])
    for _ in range(7):
        probabilities = expit(X @ coefficients)
        inverse = np.linalg.inv(X.T * (probabilities * (1 - probabilities)) @ X)
        coefficients = coefficients + inverse @ X.T @ (y - probabilities)
    return coefficients, inverse.diagonal()


def get_term(fit, index):
    """Return the estimate and variance of coefficient `index`."""
    coefficients, variances = fit
    return coefficients[index], variances[index]


def estimate_mean(y):
    return get_term(fit_least_squares(y), 0)


def estimate_first_coefficient(y, *columns):
    return get_term(fit_least_squares(y, *columns), 1)


def analyze_mean_and_coefficient(x, y):
    return [estimate_mean(y), estimate_first_coefficient(y, x)]


def mask_at_random(values, predictor, rng):
    """Set about 30% of `values` to NaN, with log-odds that are linear in `predictor`."""
    probabilities = expit(-1.02 + (predictor - predictor.mean()) / predictor.std())
    return np.where(rng.random(len(values)) < probabilities, np.nan, values)


def mask_upper_tail(values, predictor, rng):
    """Set `values` to NaN mostly where `predictor` is above its 70th percentile."""
    probabilities = expit(3 * (predictor - np.quantile(predictor, 0.7)) / predictor.std())
    return np.where(rng.random(len(values)) < probabilities, np.nan, values)


def compute_ranks(values):
    return np.argsort(np.argsort(values))


def generate_linear_data(rng, n):
    z = rng.normal(size=n)
    group = rng.integers(3, size=n)
    x = 0.6 * z + 0.8 * rng.normal(size=n)
    y = x + 0.5 * z + 0.8 * (group == 2) + rng.normal(size=n)
    event = rng.random(n) < expit(x)
    return np.column_stack(
        [mask_at_random(x, y, rng), y, z, mask_at_random(group, y, rng), mask_at_random(event, y + z, rng)]
    )


def analyze_linear_data(x, y, z, group, event):
    regression = fit_least_squares(y, x, z, group == 1, group == 2)
    return [
        estimate_mean(x),
        estimate_mean(event),
        get_term(regression, 1),
        get_term(regression, 4),
        get_term(fit_logistic(event, x), 1),
    ]


def generate_log_normal_data(rng, n):
    x = rng.normal(size=n)
    return np.column_stack([x, mask_at_random(np.exp(0.6 * x + 0.5 * rng.normal(size=n)), x, rng)])


def generate_heavy_tailed_data(rng, n):
    x, noise, z = rng.standard_t(3, (3, n))
    y = x + z + noise
    return np.column_stack([mask_at_random(x, compute_ranks(y), rng), y, z])


def generate_wide_data(rng, n):
    X = rng.normal(size=(n // 3, n // 10)) + 0.5 * rng.normal(size=(n // 3, 1))
    y = X[:, :5].sum(axis=1) * 0.4 + rng.normal(size=len(X))
    return np.column_stack([mask_at_random(X[:, 0], y, rng), mask_at_random(X[:, 1], X[:, 2], rng), X[:, 2:], y])


def generate_school_data(rng, n):
    """Return 2 * n pupils in schools of equal size, with a school-level predictor and a random intercept."""
    school = np.arange(2 * n) // SCHOOL_SIZE
    school_predictor, intercept = rng.normal(size=(2, school.max() + 1))[:, school]
    x = rng.normal(size=2 * n)
    y = 0.5 * school_predictor + 0.5 * x + 0.64 * intercept + rng.normal(size=2 * n)
    passed = rng.random(2 * n) < expit(intercept + x)
    school_predictor[np.isin(school, np.flatnonzero(rng.random(school.max() + 1) < 0.15))] = np.nan
    columns = {
        "school": school + 1,
        "size": school_predictor,
        "x": x,
        "y": mask_at_random(y, x, rng),
        "passed": mask_at_random(passed, x, rng),
    }
    return pl.DataFrame(columns, nan_to_null=True)


def analyze_school_data(school, school_predictor, x, y, passed):
    """Analyze the school means, which is equivalent to the mixed model in a balanced design."""
    school_predictor = school_predictor.reshape(-1, SCHOOL_SIZE)[:, 0]
    residuals = (y - 0.5 * x).reshape(-1, SCHOOL_SIZE)
    n_schools = len(residuals)
    between_variance = SCHOOL_SIZE * (residuals.mean(axis=1) - 0.5 * school_predictor).var(ddof=1)
    log_ratio = np.log(between_variance / residuals.var(axis=1, ddof=1).mean())
    log_ratio_variance = 2 / (n_schools - 1) + 2 / ((SCHOOL_SIZE - 1) * n_schools)
    return [
        estimate_first_coefficient(residuals.mean(axis=1), school_predictor),
        (log_ratio, log_ratio_variance),
        estimate_mean(passed.reshape(-1, SCHOOL_SIZE).mean(axis=1)),
    ]


def generate_censored_data(transform, rng, n):
    """Return x and y, where y is missing below the detection limit `transform(3.5)`."""
    x = rng.normal(size=n)
    y = transform(4 + 0.6 * x + 0.8 * rng.normal(size=n))
    return np.column_stack([x, np.where(y < transform(3.5), np.nan, y)])


def generate_stage_data(rng, n):
    age = rng.uniform(0, 20, n)
    stage = np.digitize(age + rng.logistic(size=n), [10, 12, 14, 16])
    return np.column_stack([age, np.where((age < 7) | (rng.random(n) < 0.1), np.nan, stage)])


def generate_outlier_data(rng, n):
    """Return x and y with one extra row, the last, whose y is mistyped."""
    x = rng.normal(size=n)
    y = mask_at_random(50 + 5 * x + 3 * rng.normal(size=n), x, rng)
    return np.column_stack([np.append(x, 0), np.append(y, 5000)])


class Scenario(NamedTuple):
    """A simulation design.

    Attributes
    ----------
    generate : callable
        Maps (rng, n_rows) to an incomplete table.
    analyze : callable
        Maps the columns of a completed table to one (estimate, variance) pair per item of `true_values`.
    true_values : dict
    options : dict
        Arguments for `multiple_impute`.
    rows_per_df : int
        The number of rows per complete-data degree of freedom.
    """

    generate: Callable
    analyze: Callable
    true_values: dict
    options: dict = frozendict()
    rows_per_df: int = 1


def make_nonlinear_scenario(term):
    """Return a scenario whose outcome includes `0.5 * term(x, z)`, with x incomplete."""

    def generate_data(rng, n):
        z = rng.normal(size=n)
        x = 0.4 * z + 0.9 * rng.normal(size=n)
        y = x + 0.5 * z + 0.5 * term(x, z) + rng.normal(size=n)
        return np.column_stack([mask_at_random(x, compute_ranks(y), rng), y, z])

    return Scenario(generate_data, lambda x, y, z: [get_term(fit_least_squares(y, x, z, term(x, z)), 3)], {"term": 0.5})


def make_noise_scenario(sample_noise, mask=mask_at_random):
    """Return a scenario with `y = x + sample_noise(rng, n)`, with y incomplete."""

    def generate_data(rng, n):
        x = rng.normal(size=n)
        return np.column_stack([x, mask(x + sample_noise(rng, n), x, rng)])

    return Scenario(generate_data, analyze_mean_and_coefficient, {"mean": 0, "coefficient": 1})


SCENARIOS = {
    "linear": Scenario(
        generate_linear_data,
        analyze_linear_data,
        {"mean": 0, "proportion": 0.5, "coefficient": 1, "group effect": 0.8, "logistic": 1},
        options={"column_types": {3: "categorical"}},
    ),
    "quadratic": make_nonlinear_scenario(lambda x, z: x * x),
    "interaction": make_nonlinear_scenario(lambda x, z: x * z),
    "high": make_noise_scenario(lambda rng, n: 0.5 * rng.normal(size=n), mask_upper_tail),
    "skewed": make_noise_scenario(lambda rng, n: rng.exponential(size=n) - 1),
    "heavy": make_noise_scenario(lambda rng, n: rng.standard_t(3, n)),
    "heavy-predictor": Scenario(
        generate_heavy_tailed_data, lambda x, y, z: [estimate_first_coefficient(y, x, z)], {"coefficient": 1}
    ),
    "log-normal": Scenario(
        generate_log_normal_data,
        lambda x, y: [estimate_mean(y), estimate_first_coefficient(np.log(y), x)],
        {"mean": np.exp(0.305), "log coefficient": 0.6},
    ),
    "wide": Scenario(
        generate_wide_data,
        lambda *X: [estimate_mean(X[0]), estimate_first_coefficient(X[-1], *X[:5])],
        {"mean": 0, "coefficient": 0.4},
    ),
    "schools": Scenario(
        generate_school_data,
        analyze_school_data,
        {"school-level coefficient": 0.5, "log variance ratio": np.log(1 + SCHOOL_SIZE * 0.64**2), "proportion": 0.5},
        rows_per_df=SCHOOL_SIZE,
    ),
    "censored": Scenario(
        partial(generate_censored_data, np.positive),
        analyze_mean_and_coefficient,
        {"mean": 4, "coefficient": 0.6},
        options={"bounds": {1: (None, 3.5)}},
    ),
    "censored-log": Scenario(
        partial(generate_censored_data, np.exp),
        lambda x, y: analyze_mean_and_coefficient(x, np.log(y)),
        {"mean": 4, "coefficient": 0.6},
        options={"bounds": {1: (0, np.exp(3.5))}},
    ),
    "stages": Scenario(generate_stage_data, lambda age, stage: [estimate_mean(stage)], {"mean": 1.4009}),
    "mistyped": Scenario(
        generate_outlier_data, lambda x, y: analyze_mean_and_coefficient(x[:-1], y[:-1]), {"mean": 50, "coefficient": 5}
    ),
}


def score_imputations(scenario, tables):
    """Return each pooled estimate's error, whether its interval covers the true value, and the interval's width."""
    true_values = np.array(list(scenario.true_values.values()))
    results = np.array([scenario.analyze(*np.asarray(table, dtype=float).T) for table in tables])
    pooled = gm.pool(*results.transpose(2, 0, 1), df_complete=len(tables[0]) / scenario.rows_per_df - 3)
    low, high = pooled.interval
    return pooled.estimate - true_values, (low <= true_values) & (true_values <= high), high - low


def run_replication(scenario, n_rows, seed):
    table = scenario.generate(np.random.default_rng(seed), n_rows)
    return score_imputations(scenario, gm.multiple_impute(table, 10, random_state=seed, n_jobs=1, **scenario.options))


def print_coverage(name, replications):
    results_by_term = np.transpose(replications, (2, 1, 0))
    for term, (errors, is_covered, widths) in zip(SCENARIOS[name].true_values, results_by_term, strict=True):
        bias = errors.mean() / errors.std()
        print(
            f"{name}, {term}: covers {is_covered.mean():.1%}, bias {bias:+.2f} SE, median width {np.median(widths):.3f}",
            flush=True,
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore", gm.GapmixWarning)
    n_rows, n_replications = map(int, sys.argv[1:3])
    for name in sys.argv[3:] or SCENARIOS:
        print_coverage(name, [run_replication(SCENARIOS[name], n_rows, seed) for seed in range(n_replications)])
