"""Mixins that attribute each prediction to the columns: `explain` and `contributions`."""

from collections.abc import Mapping, Sequence

import numpy as np
lazy import pandas as pd
lazy import polars as pl

from gapmix.data.adapters.base import TableAdapter
from gapmix.data.adapters.views import ParsedView
from gapmix.data.encoding.decoding import build_result_frame
from gapmix.data.factor import Level, as_level, find_level_index
from gapmix.estimators.base import TableEstimator
from gapmix.estimators.classifier import TableClassifier
from gapmix.trees.features import get_feature_column_indices
from gapmix.utils.errors import InputError
from gapmix.utils.memory import check_memory
from gapmix.utils.text import format_number
from gapmix.utils.typing import Array, FloatArray, Frame, IntArray, TableLike
from gapmix.utils.validation import check_integer

_BYTES_PER_CELL = 24.0


class ExplainMixin(TableEstimator):
    """Adds `explain` to a classifier or regressor that implements `_compute_prediction_contributions`."""

    def _compute_prediction_contributions(self, adapter: TableAdapter) -> FloatArray:
        """Return each cell's contribution to its row's predicted class or value, of shape (n_rows, n_columns)."""
        raise NotImplementedError

    def explain(self, X: TableLike, *, n_reasons: int = 3) -> Frame:
        """Return the main reasons for each row's prediction.

        A reason is one cell of the row, with its value from `contributions`. A classifier ranks the cells by their
        contribution to the predicted class, and omits negative contributions. A regressor ranks them by absolute
        contribution. Reasons describe the model; they are not causal effects.

        Parameters
        ----------
        X : table of shape (n_rows, n_columns)
        n_reasons : int, default=3
            The number of reasons for each row, at most the number of columns.

        Returns
        -------
        frame of shape (n_rows, 3 * n_reasons)
            A pandas frame with the index of `X` for pandas input, and otherwise a Polars frame. For each rank k from 1:

            - "reason_k": a phrase such as ``towards bad as Records is yes (+1.2)`` or ``lower as age is 23 (-310)``.
            - "column_k": the name of the column.
            - "contribution_k": its contribution, on the scale of `contributions`.

            All three are missing where a row has fewer than k reasons.

        See Also
        --------
        contributions : The contributions of all columns.
        """
        n_reasons = check_integer("n_reasons", n_reasons)
        with self._open_prediction_data(X) as adapter:
            self._check_explainable(adapter)
            contributions = self._compute_prediction_contributions(adapter)
            # Each phrase starts with a fixed word, so that a spreadsheet cannot read user text as a formula.
            if isinstance(self, TableClassifier):
                ranking_scores = contributions
                labels = self.classes_.take(self._predict_class_indices(adapter)).tolist()
                prefixes = [f"towards {label}" for label in labels]
            else:
                ranking_scores = np.abs(contributions)
                prefixes = None
            ranked_columns = np.argsort(-ranking_scores, axis=1, kind="stable")[:, :n_reasons]
            cells = {index: _read_raw_cells(adapter, index) for index in np.unique(ranked_columns).tolist()}

        columns: dict[str, list[str | None] | FloatArray] = {}
        for rank, column_indices in enumerate(ranked_columns.T, start=1):
            reasons: list[str | None] = [None] * adapter.n_rows
            names: list[str | None] = [None] * adapter.n_rows
            values = np.full(adapter.n_rows, np.nan)
            for row in np.flatnonzero(ranking_scores[np.arange(adapter.n_rows), column_indices] > 0).tolist():
                index = int(column_indices[row])
                value = values[row] = contributions[row, index]
                direction, sign = ("higher", "+") if value > 0 else ("lower", "")
                prefix = direction if prefixes is None else prefixes[row]
                condition = f"{self.schema_.format_column_title(index)} is {_format_cell(cells[index][row])}"
                reasons[row] = f"{prefix} as {condition} ({sign}{format_number(value, 2)})"
                names[row] = str(self.schema_.names[index])
            columns |= {f"reason_{rank}": reasons, f"column_{rank}": names, f"contribution_{rank}": values}
        frame = _build_row_aligned_frame(X, adapter, columns)
        if adapter.container == "pandas":
            return frame
        # Polars marks missing values as null, and cannot infer the dtype of a column that has no text.
        return frame.cast({pl.Null: pl.String}).fill_nan(None)

    def _check_explainable(self, adapter: TableAdapter) -> None:
        """Raise `InputError` if the model has several targets, or a value for each cell would not fit in memory."""
        if isinstance(self, TableClassifier) and self.multioutput_names:
            raise InputError(
                f"contributions and explain require a model of one target; y had {len(self.multioutput_names)} columns."
            )
        n_bytes = _BYTES_PER_CELL * adapter.n_rows * len(self.schema_.names)
        check_memory(n_bytes, "A contribution for every cell", "Explain fewer rows at a time.")


class ShapleyMixin(ExplainMixin):
    """Adds `contributions` and `explain` to a model that implements `_compute_shapley_values`."""

    def _compute_shapley_values(self, adapter: TableAdapter, outputs: IntArray) -> FloatArray:
        """Return the Shapley values of output ``outputs[row]``, with the baseline last: (n_rows, n_features + 1)."""
        raise NotImplementedError

    def contributions(self, X: TableLike, label: Level | None = None) -> Frame:
        """Decompose each row's prediction into a baseline and the Shapley value of each column.

        Trees and forests decompose `predict_proba`, other classifiers `decision_function`, and regressors `predict`.

        Parameters
        ----------
        X : table of shape (n_rows, n_columns)
        label : class, default=None
            The class to explain. By default the second of two classes, and otherwise each row's predicted class.

        Returns
        -------
        frame of shape (n_rows, n_columns + 1)
            The fitted columns under their own names, and then "baseline". Each row sums to its prediction.
        """
        with self._open_prediction_data(X) as adapter:
            self._check_explainable(adapter)
            shapley_values = self._compute_shapley_values(adapter, self._select_outputs(adapter, label))
        names = [str(name) for name in self.schema_.names]
        columns = dict(zip(names, self._scatter_shapley_values(shapley_values).T, strict=True))
        baseline_name = "baseline"
        while baseline_name in columns:
            baseline_name += "_"
        return _build_row_aligned_frame(X, adapter, columns | {baseline_name: shapley_values[:, -1]})

    def _compute_prediction_contributions(self, adapter: TableAdapter) -> FloatArray:
        if isinstance(self, TableClassifier):
            outputs = self._predict_class_indices(adapter)
        else:
            outputs = np.zeros(adapter.n_rows, dtype=np.intp)
        return self._scatter_shapley_values(self._compute_shapley_values(adapter, outputs))

    def _scatter_shapley_values(self, shapley_values: FloatArray) -> FloatArray:
        """Drop the baseline, and reorder from features to columns. Columns that are not features get 0."""
        by_column = np.zeros((len(shapley_values), len(self.schema_.names)), order="F")
        by_column[:, get_feature_column_indices(self.schema_)] = shapley_values[:, :-1]
        return by_column

    def _select_outputs(self, adapter: TableAdapter, label: Level | None) -> IntArray:
        """Return the index of the output that `contributions` explains for each row."""
        if not isinstance(self, TableClassifier):
            if label is not None:
                raise InputError(f"label applies only to classifiers; got label={label!r} for a regressor.")
            return np.zeros(adapter.n_rows, dtype=np.intp)
        levels = [as_level(value) for value in self.classes_]
        if label is not None:
            return np.full(adapter.n_rows, find_level_index(levels, label))
        if len(levels) > 2:
            return self._predict_class_indices(adapter)
        return np.full(adapter.n_rows, len(levels) - 1)


def _read_raw_cells(adapter: TableAdapter, column_index: int) -> list[object]:
    """Return the cells of a column as the caller passed them, before parsing, with None for a missing value."""
    raw_table = adapter.base if isinstance(adapter, ParsedView) else adapter
    return raw_table.get_factor(column_index).to_objects().tolist()


def _format_cell(cell: object) -> str:
    if cell is None:
        return "missing"
    return format_number(cell) if isinstance(cell, float) else str(cell)


def _build_row_aligned_frame(
    X: TableLike, adapter: TableAdapter, columns: Mapping[str, Sequence[object] | Array]
) -> Frame:
    """Return `columns` as a result frame for the container of `X`, with the index of `X` if it has one."""
    frame = build_result_frame(adapter.container, columns)
    if adapter.container == "pandas" and isinstance(X, pd.DataFrame | pd.Series):
        return frame.set_axis(X.index)
    return frame
