"""Seeded test tables, and slow reference implementations of the kernels."""

import numpy as np
import polars as pl
from scipy import stats

from gapmix.data.adapters.factory import open_table
from gapmix.data.detection.inference import infer_schema
from gapmix.data.encoding.encoder import encode_table
from gapmix.data.partitioning.dataset import Dataset
from gapmix.mixture.em.initialization import StartGenerator
from gapmix.mixture.em.problem import EMProblem
from gapmix.mixture.model import MixtureModel
from gapmix.mixture.submodel import MixturePrior
from gapmix.utils.arrays import UNWEIGHTED

COVARIANCE_TYPES = ["full", "tied", "diag", "spherical"]


def make_mixed_table(n_rows=300, missing_rate=0.15, seed=0, n_numeric=5, separation=2.0):
    """Return a three-class table with numeric, categorical and count columns, its column types, and the labels."""
    rng = np.random.default_rng(seed)
    classes = rng.choice(3, n_rows, p=[0.5, 0.3, 0.2])
    common_factor = rng.normal(size=n_rows)
    columns = {
        f"x{j}": (separation * rng.normal(size=3))[classes] + 0.7 * common_factor + rng.normal(size=n_rows)
        for j in range(n_numeric)
    }
    for j, n_levels in enumerate([2, 3, 5, 4]):
        cdf = rng.dirichlet(np.ones(n_levels), 3).cumsum(axis=1)
        columns[f"c{j}"] = np.array(list("abcde"))[(rng.random((n_rows, 1)) > cdf[classes, :-1]).sum(axis=1)]
    columns["n0"], columns["n1"] = rng.poisson(1 + 3.0 * classes), rng.poisson(20 - 5.0 * classes)
    frame = pl.DataFrame(columns)
    frame = frame.with_columns(frame[name].set(pl.Series(rng.random(n_rows) < missing_rate), None) for name in columns)
    types = {name: {"x": "numeric", "c": "categorical", "n": "count"}[name[0]] for name in columns}
    return frame, types, classes


def make_problem(
    frame, types, covariance_type="full", prior_strength=1.0, n_components=3, weights=UNWEIGHTED, hard=False
):
    adapter = open_table(frame)
    schema = infer_schema(adapter, types, weights)
    model = MixtureModel.from_schema(
        schema, n_components, covariance_type, MixturePrior.from_strength(prior_strength, n_components)
    )
    return EMProblem(model, Dataset(encode_table(adapter, schema, weights)), hard)


def make_starts(problem, n_starts=3, seed=0):
    return StartGenerator(problem, seed).generate_starts(n_starts)[0]


def extract_gaussian_parameters(parameters, start):
    means = parameters.means[start]
    if hasattr(parameters, "variances"):
        return means, np.array([np.diag(row) for row in parameters.variances[start]])
    factors = parameters.factors[start]
    return means, np.broadcast_to(factors @ factors.mT, (*means.shape, means.shape[1]))


def compute_reference_log_joint(problem, batch, start=0):
    """Return log(mixing weight * density) of shape (n_rows, n_components), computed one row at a time."""
    table = problem.table
    result = np.tile(np.log(batch["latent"].mixing_weights[start]), (table.n_rows, 1))
    for name, family in problem.model.families.items():
        parameters, cells = batch[name], table.blocks[name].values
        for k in range(problem.n_components):
            if hasattr(parameters, "probabilities"):
                for codes, probabilities in zip(
                    cells, family.split_by_column(parameters.probabilities[start, k]), strict=True
                ):
                    result[:, k] += np.log(np.append(1.0, probabilities))[codes[: table.n_rows]]
            elif hasattr(parameters, "rates"):
                counts = cells[:, : table.n_rows].T
                result[:, k] += np.nansum(stats.poisson.logpmf(counts, parameters.rates[start, k]), axis=1)
            else:
                means, covariances = extract_gaussian_parameters(parameters, start)
                for row, values in enumerate(cells[:, : table.n_rows].T):
                    is_observed = ~np.isnan(values)
                    residual, covariance = (
                        (values - means[k])[is_observed],
                        covariances[k][np.ix_(is_observed, is_observed)],
                    )
                    result[row, k] -= 0.5 * residual @ np.linalg.solve(covariance, residual)
                    result[row, k] -= 0.5 * np.linalg.slogdet(2 * np.pi * covariance)[1]
                    result[row, k] -= np.log(family.scaling.scale[is_observed]).sum()
    return result


def condition_gaussian(values, mean, covariance):
    """Return `values` with NaN replaced by conditional means, and the conditional covariance of those entries."""
    is_observed, is_missing = ~np.isnan(values), np.isnan(values)
    coefficients = covariance[np.ix_(is_missing, is_observed)] @ np.linalg.inv(
        covariance[np.ix_(is_observed, is_observed)]
    )
    imputed, conditional_covariance = values.copy(), np.zeros_like(covariance)
    imputed[is_missing] = mean[is_missing] + coefficients @ (values - mean)[is_observed]
    conditional_covariance[np.ix_(is_missing, is_missing)] = (
        covariance[np.ix_(is_missing, is_missing)] - coefficients @ covariance[np.ix_(is_observed, is_missing)]
    )
    return imputed, conditional_covariance


def flatten_arrays(nested):
    nested = tuple(nested.values()) if isinstance(nested, dict) else nested
    return [array for item in nested for array in flatten_arrays(item)] if isinstance(nested, tuple) else [nested]


def assert_all_close(first, second, tolerance=1e-9):
    for a, b in zip(flatten_arrays(first), flatten_arrays(second), strict=True):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)
