"""Resolve the parameter `where`, which restricts imputation to some of the missing values."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gapmix.data.adapters.base import TableAdapter
from gapmix.data.adapters.factory import detect_container, open_table
from gapmix.data.adapters.numpy_adapter import as_array
from gapmix.data.matrix_layout import MatrixLayout
from gapmix.data.schema.schema import Schema
from gapmix.utils.errors import InputError, warn_user
from gapmix.utils.typing import BoolArray, ColumnName, FloatArray, TableLike, VectorLike
lazy from gapmix.query.counting import match_rows

type Where = str | Mapping[ColumnName, str | bool | VectorLike] | TableLike | None

# A smaller batch, such as a single row passed to `Imputer.transform`, often has no row that matches a valid condition.
_MIN_ROWS_FOR_NO_MATCH_WARNING = 100


def label_where_masks(where: Where) -> dict[str, object]:
    """Return the masks in `where`, keyed by the name that an error message uses for each."""
    if isinstance(where, Mapping):
        return {f"where[{name!r}]": mask for name, mask in where.items()}
    return {"where": where}


def evaluate_condition(X: TableLike, condition: str) -> BoolArray:
    """Return the mask (n_rows,) of the rows of `X` that satisfy `condition`. A comparison with NaN is False."""
    return match_rows(open_table(X), condition)


def evaluate_where_conditions(where: Where, X: TableLike, adapter: TableAdapter, schema: Schema) -> Where:
    """Replace each condition string in `where` by its row mask. A single string applies to every column.

    `adapter` holds the columns of `X` that `schema` describes.
    """

    def evaluate_mask(condition: str) -> BoolArray:
        # `schema` includes levels that are absent from a small batch, but excludes columns that the model ignores.
        try:
            row_mask = match_rows(adapter, condition, schema)
        except InputError:
            row_mask = evaluate_condition(X, condition)
        if len(row_mask) >= _MIN_ROWS_FOR_NO_MATCH_WARNING and not row_mask.any():
            warn_user(
                f"The where condition {condition!r} matches none of the {len(row_mask):,} rows, "
                "so it selects no value to impute."
            )
        return row_mask

    if isinstance(where, str):
        return dict.fromkeys((schema.names[index] for index in schema.used_indices), evaluate_mask(where))
    if isinstance(where, Mapping):
        return {name: evaluate_mask(mask) if isinstance(mask, str) else mask for name, mask in where.items()}
    return where


def compute_imputation_mask(layout: MatrixLayout, cells: FloatArray, where: Where) -> BoolArray:
    """Return the mask of the missing `cells` that `where` allows. `where` must not contain condition strings."""
    imputation_mask = np.isnan(cells)
    n_rows = len(cells)
    for name, values in _split_where_by_column(layout, where, n_rows).items():
        mask = np.asarray(values)
        if mask.dtype != np.bool_ or mask.shape not in ((), (n_rows,)):
            raise InputError(
                f"where[{name!r}] must be a condition string, or True or False for each of the {n_rows} rows; "
                f"got dtype {mask.dtype} and shape {mask.shape}."
            )
        imputation_mask[:, layout.get_matrix_index(name, "where")] &= mask
    return imputation_mask


def _split_where_by_column(layout: MatrixLayout, where: Where, n_rows: int) -> Mapping[ColumnName, object]:
    """Convert a `where` that is a frame or an array to a dict by column name."""
    schema = layout.schema
    if where is None:
        return {}
    if isinstance(where, Mapping):
        return where
    if len(getattr(where, "shape", ())) == 1:  # A Series or a one-dimensional array.
        raise InputError("where is a single row mask, but must name its column: pass where={column: mask}.")
    if detect_container(where) != "numpy":
        return _split_frame_by_column(where, schema)
    array = as_array(where)
    if array.shape != (n_rows, len(schema.names)):
        raise InputError(
            "where must be a condition string, a dict such as {column: mask}, or have the table's shape; "
            f"got shape {array.shape}."
        )
    return {schema.names[index]: array[:, index] for index in layout.schema_indices}


def _split_frame_by_column(frame: Any, schema: Schema) -> dict[ColumnName, object]:
    """Return the columns of a pandas, Polars or Arrow frame by name, except the schema's passthrough columns."""
    names = frame.column_names if detect_container(frame) == "arrow" else frame.columns
    return {name: frame[name] for name in names if name not in schema.passthrough_names}
