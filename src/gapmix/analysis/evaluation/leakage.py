"""Detect target leakage: columns that predict the target almost perfectly on their own."""

import numpy as np

from gapmix.analysis.evaluation.splits import TrainTestSplit
from gapmix.analysis.evaluation.thresholds import THRESHOLDS
from gapmix.data.adapters.base import TableAdapter
from gapmix.data.adapters.views import ColumnSelection, RowSelection
from gapmix.data.schema.schema import Schema
from gapmix.estimators.tree import DecisionTreeClassifier, DecisionTreeRegressor
from gapmix.utils.errors import InputError
from gapmix.utils.typing import ColumnName, FloatArray

_MAX_SCREENED_COLUMNS = 2000
_MAX_SCREENED_ROWS = 20_000
_MIN_CLASSIFICATION_LEAVES = 4
_N_REGRESSION_LEAVES = 32


def _subsample_split(split: TrainTestSplit, targets: FloatArray) -> TrainTestSplit:
    """Drop the unlabeled training rows, and keep evenly spaced rows of a large split."""
    train = split.train[~np.isnan(targets[split.train])]
    stride = len(train) // _MAX_SCREENED_ROWS + 1
    return TrainTestSplit(train=train[::stride], test=split.test[::stride])


def _make_screening_tree(is_categorical: bool, n_classes: int) -> DecisionTreeClassifier | DecisionTreeRegressor:
    column_type = "categorical" if is_categorical else "numeric"
    tree_class = DecisionTreeClassifier if n_classes else DecisionTreeRegressor
    n_leaves = max(2 * n_classes, _MIN_CLASSIFICATION_LEAVES) if n_classes else _N_REGRESSION_LEAVES
    return tree_class(max_leaf_nodes=n_leaves, column_types=column_type, verbose=False, random_state=0)


def detect_target_leakage(
    schema: Schema, adapter: TableAdapter, targets: FloatArray, n_classes: int, splits: list[TrainTestSplit]
) -> dict[ColumnName, float]:
    """Return the held-out R² of each column whose values or missingness alone nearly determine `targets`.

    `n_classes` is 0 for a numeric target. A categorical target is scored in its one-hot encoding.
    """
    splits = [_subsample_split(split, targets) for split in splits]
    test_targets = [targets[split.test, None] for split in splits]
    if n_classes:
        test_targets = [(labels == np.arange(n_classes)).astype(np.float64) for labels in test_targets]
    total_squared_error = np.vstack(test_targets).var(axis=0).sum() * sum(map(len, test_targets))
    if not total_squared_error or len(schema.used_indices) > _MAX_SCREENED_COLUMNS:
        return {}
    min_r_squared = THRESHOLDS.min_classification_leakage_r2 if n_classes else THRESHOLDS.min_regression_leakage_r2
    adapter = schema.apply_parsers(adapter)

    def compute_r_squared(column_index: int) -> float:
        """Return the column's held-out R², or an upper bound on it if the bound is below `min_r_squared`."""
        column = ColumnSelection(adapter, [adapter.names[column_index]], [column_index])
        tree = _make_screening_tree(schema.columns[column_index].is_categorical, n_classes)
        r_squared = 1.0
        for split, expected in zip(splits, test_targets, strict=True):
            try:
                tree.fit(RowSelection(column, split.train), targets[split.train])
            except InputError:  # the column is entirely missing in these rows
                return 0.0
            output_indices = tree.classes_.astype(np.intp) if isinstance(tree, DecisionTreeClassifier) else [0]
            predicted = np.zeros(expected.shape)
            predicted[:, output_indices] = tree.predict_raw(RowSelection(column, split.test))
            r_squared -= float(((predicted - expected) ** 2).sum() / total_squared_error)
            if r_squared < min_r_squared:
                break
        return r_squared

    scores = {adapter.names[index]: compute_r_squared(index) for index in schema.used_indices}
    return {name: r_squared for name, r_squared in scores.items() if r_squared >= min_r_squared}
