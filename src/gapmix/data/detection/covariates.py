"""Infer and validate the schema of a table in which some columns are covariates of class membership."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gapmix.data.adapters.base import TableAdapter
from gapmix.data.column import Column
from gapmix.data.detection.incremental import fit_batch_schema
from gapmix.data.detection.inference import ColumnTypes, infer_schema, resolve_column_types, warn_sentinels
from gapmix.data.detection.thresholds import THRESHOLDS
from gapmix.data.schema.schema import Schema
from gapmix.utils.errors import InputError
from gapmix.utils.typing import ColumnName, FloatArray
from gapmix.utils.validation import make_unknown_name_error


def infer_schema_with_covariates(
    adapter: TableAdapter,
    column_types: ColumnTypes,
    weights: FloatArray,
    names: Sequence[ColumnName],
    groups: Sequence[ColumnName] = (),
) -> Schema:
    """Infer a schema from the rows in which all covariates are observed.

    The covariates `names` are either numeric or categorical, and those in `groups` are always categorical.
    """
    for name in names:
        if name not in adapter.names:
            error = make_unknown_name_error("column in covariates", name, adapter.names)
            raise InputError(f"{error} A covariate must be a column of X, so add it to X if it is absent.")
    indices = sorted({adapter.names.index(name) for name in names})
    if len(indices) == len(adapter.names):
        raise InputError("Every column is a covariate, so none is left to model. Remove one from covariates.")
    resolved_types = zip(adapter.names, resolve_column_types(adapter, column_types), strict=True)
    specified_types = {name: column_type for name, column_type in resolved_types if column_type}

    covariate_types = dict.fromkeys((name for name in adapter.names if name not in names), "ignore")
    if not isinstance(column_types, str):  # a single type for all columns applies only to the modeled ones
        covariate_types |= {name: specified_types[name] for name in names if name in specified_types}
    covariate_types |= dict.fromkeys(groups, "categorical")
    covariate_schema = infer_schema(adapter, covariate_types, weights, raw_numeric=True, quiet=True)

    parsed = covariate_schema.apply_parsers(adapter)
    is_complete = np.all([~parsed.get_missing_mask(index) for index in indices], axis=0)
    weights = np.where(is_complete, weights if len(weights) else 1.0, 0.0)
    if not weights.any():
        raise InputError(f"No row has all the covariates observed; got covariates={list(names)!r}.")
    schema = infer_schema(adapter, specified_types | dict.fromkeys(names, "ignore"), weights)

    complete_case_columns = fit_batch_schema(covariate_schema, adapter, weights, raw_numeric=True).columns
    covariates = [
        replace(covariate_schema.columns[index], coding=complete_case_columns[index].coding, missing_fraction=0.0)
        for index in indices
    ]
    warn_sentinels(covariates)
    check_covariates(covariates)
    return schema.with_columns(
        {index: replace(column, role="covariate") for index, column in zip(indices, covariates, strict=True)}
    )


def check_covariates(columns: Sequence[Column]) -> None:
    """Raise `InputError` if one of `columns` is excluded or constant, or if they have too many terms in total."""
    for column in columns:
        if column.is_passthrough or not (len(column.levels) > 1 if column.levels else column.coding.has_variation):
            raise InputError(f"Column {column.name!r} cannot be a covariate: it is {column.reason_text or 'constant'}.")
    n_terms = sum(len(column.levels) or 1 for column in columns)
    if n_terms > THRESHOLDS.max_covariate_terms:
        raise InputError(
            f"The covariates have {n_terms} terms, and the limit is {THRESHOLDS.max_covariate_terms}. "
            "Merge rare levels."
        )
