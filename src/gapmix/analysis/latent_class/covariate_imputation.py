"""Multiple imputation of the covariates of a latent class model."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
lazy import polars as pl

from gapmix.analysis.latent_class.context import InferenceContext
from gapmix.analysis.latent_class.survey_design import SurveyDesign
from gapmix.data.adapters.base import TableAdapter
from gapmix.data.column import Column
from gapmix.data.encoding.encoder import build_covariate_matrix, read_covariate_cells
from gapmix.data.weights import FREQUENCY_IMPUTATION_ERROR
from gapmix.estimators.mixture import Mixture
from gapmix.estimators.multiple_imputation import multiple_impute
from gapmix.mixture.em.search import fit_from_start
from gapmix.utils.errors import InputError, suppress_warnings
from gapmix.utils.progress import report_progress
from gapmix.utils.seeds import RandomState
from gapmix.utils.typing import FloatArray, VectorLike
from gapmix.utils.validation import check_integer


def check_imputation_count(imputations: int) -> int:
    """Return `imputations`, or raise `InputError` unless it is 0 (no imputation) or at least 2."""
    return 0 if imputations == 0 else check_integer("imputations", imputations, 2)


def impute_covariates(
    cells: FloatArray,
    columns: Sequence[Column],
    *,
    n_covariates: int,
    posterior: FloatArray,
    design: SurveyDesign,
    n_imputations: int,
    random_state: RandomState,
) -> list[FloatArray]:
    """Return `n_imputations` completed copies of the first `n_covariates` columns of `cells`.

    `cells` holds numeric values and level codes, with shape (n_rows, n_columns). Its remaining columns are only
    predictors. The indicators are independent of a covariate given the class, so `posterior` replaces them as a
    predictor.
    """
    if not design.has_sampling_weights and design.weights.max() > 1:
        raise InputError(FREQUENCY_IMPUTATION_ERROR)
    rows = np.flatnonzero(design.weights)
    table = pl.DataFrame(np.hstack([cells[rows], posterior[rows, 1:]]), nan_to_null=True)
    column_types = ["categorical" if column.levels else "numeric" for column in columns]
    column_types += ["numeric"] * (posterior.shape[1] - 1)
    with suppress_warnings():
        imputed_tables = multiple_impute(
            table,
            n_imputations,
            cluster=None if design.clusters is None else design.clusters[rows],
            where=dict.fromkeys(table.columns[:n_covariates], True),
            column_types=dict(zip(table.columns, column_types, strict=True)),
            sample_weight=design.weights[rows] if design.has_sampling_weights else None,
            random_state=random_state,
            verbose=False,
        )
    completed_cells = np.tile(cells[:, :n_covariates], (n_imputations, 1, 1))
    completed_cells[:, rows] = [imputed.to_numpy()[:, :n_covariates] for imputed in imputed_tables]
    return list(completed_cells)


def refit_with_imputed_covariates(
    context: InferenceContext,
    adapter: TableAdapter,
    sample_weight: VectorLike | None,
    n_imputations: int,
    random_state: RandomState,
) -> list[InferenceContext]:
    """Refit the model once per imputation of its covariates, with the classes matched to the original fit.

    Return `[context]` if `n_imputations` is 0 or no covariate is missing. The `groups` column is never imputed.
    """
    if not n_imputations:
        return [context]
    if not isinstance(context.model, Mixture):
        raise InputError(
            f"imputations requires a Mixture; got a {type(context.model).__name__}. "
            "For a longitudinal model, pass the covariates to three_step."
        )
    schema = context.model.schema_
    imputed_indices = [index for index in schema.covariate_indices if index != schema.dependencies.group]
    if not imputed_indices:
        raise InputError(f"imputations={n_imputations} imputes missing covariates, but the model has no covariates.")
    predictor_indices = [index for index in schema.covariate_indices if index not in imputed_indices]
    predictor_indices += [index for index, _ in schema.dependencies.direct_effects]
    column_indices = imputed_indices + predictor_indices
    n_imputed = len(imputed_indices)
    with suppress_warnings():
        table = context.record.encoder.encode_table(adapter, sample_weight, schema.without_covariates())
        cells = read_covariate_cells(schema.apply_parsers(adapter), schema, column_indices)
    if not np.isnan(cells[: table.n_rows, :n_imputed]).any():
        return [context]

    # With all covariate terms at 0, the posterior depends on the indicators alone.
    posterior = context.mixture.compute_posterior(replace(table, covariates=0 * context.problem.table.covariates))
    design = replace(context.design, weights=table.unit_weights)
    for labels in (design.clusters, design.strata):
        if labels is not None and (labels[design.weights > 0] < 0).any():
            raise InputError("cluster and strata must not be missing in the rows whose covariates are imputed.")
    imputed_cells = impute_covariates(
        cells[: table.n_rows],
        schema.get_columns(column_indices),
        n_covariates=n_imputed,
        posterior=posterior,
        design=design,
        n_imputations=n_imputations,
        random_state=random_state,
    )

    covariate_order = [column_indices.index(index) for index in schema.covariate_indices]
    refits = []
    for imputation_index, covariate_cells in enumerate(imputed_cells):
        report_progress(f"imputation {imputation_index + 1} of {n_imputations}", imputation_index / n_imputations)
        cells[: table.n_rows, :n_imputed] = covariate_cells
        terms = build_covariate_matrix(cells[:, covariate_order], schema.get_columns(schema.covariate_indices))
        # The intercept term is 0 in rows that still lack a covariate.
        problem = context.problem.with_table(replace(table, covariates=terms, weights=table.weights * terms[0]))
        parameters = fit_from_start(problem, context.parameters, context.record.stopping).parameters
        refit = context.with_refit(problem, parameters)
        refits.append(replace(refit, design=replace(design, weights=problem.table.unit_weights)))
    return refits
