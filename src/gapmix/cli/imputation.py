"""Impute the rows of a file with a fitted model, except for structurally missing values."""

import shlex
from collections.abc import Collection, Mapping, Sequence

import polars as pl

import gapmix as gm
from gapmix.cli.console import print_notice
from gapmix.cli.saved_models import select_model_columns
from gapmix.constraints.skip_patterns import SkipPattern, format_skip_warning
from gapmix.imputation.skip_patterns import find_unplanned_skips, restore_missing
from gapmix.io.table_file import TableFile
from gapmix.io.writing import to_polars
from gapmix.utils.typing import BoolArray
lazy from gapmix.estimators.density import DensityEstimator

type ImputationModel = gm.Imputer | DensityEstimator


def report_skip_patterns(
    model: ImputationModel, table: pl.DataFrame, planned: Collection[str] = ()
) -> list[SkipPattern]:
    """Return the skip patterns whose values stay missing, and print them. Columns in `planned` are imputed anyway."""
    fitted_skips = model.skips_ if isinstance(model, gm.Imputer) else None
    skips = find_unplanned_skips(model.schema_, table, planned, known=fitted_skips)
    if skips:
        names = ",".join(dict.fromkeys(str(skip.column) for skip in skips))
        print_notice(
            f"{format_skip_warning(skips)} If they are missing by design, "
            f"use gapmix impute --fill {shlex.quote(names)}."
        )
    return skips


def impute_table(
    model: ImputationModel,
    table: pl.DataFrame,
    skips: Sequence[SkipPattern],
    masks: Mapping[str, BoolArray] = frozendict(),
) -> pl.DataFrame:
    """Return `table` imputed, except in the rows that `skips` match and in those where a column's mask is False."""
    imputed = model.transform(table) if isinstance(model, gm.Imputer) else model.impute(table)
    return restore_missing(model.schema_, table, to_polars(imputed), skips, masks)


def merge_imputed_columns(frame: pl.DataFrame, table: pl.DataFrame, imputed: pl.DataFrame) -> pl.DataFrame:
    """Return `frame`, with each column that is incomplete in `table` replaced by its version in `imputed`."""
    return frame.with_columns(
        column for column in imputed if column.name in frame.columns and table[column.name].has_nulls()
    )


def impute_file(model: ImputationModel, skips: Sequence[SkipPattern], file: TableFile) -> pl.DataFrame:
    """Return all columns of `file`, with those of `model` imputed."""
    table = select_model_columns(file, model.schema_)
    return merge_imputed_columns(file.frame, table, impute_table(model, table, skips))
