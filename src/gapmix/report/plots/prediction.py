"""Plots of fitted predictors: partial dependence, feature importance and decision trees."""

import textwrap
from collections.abc import Mapping

import numpy as np
from sklearn.utils.validation import check_is_fitted
lazy from matplotlib.axes import Axes

from gapmix.analysis.evaluation.feature_effects import Predictor, compute_partial_dependence, get_feature_importances
from gapmix.data.adapters.base import TableAdapter
from gapmix.data.adapters.factory import open_table
from gapmix.estimators.base import TableEstimator
from gapmix.estimators.classifier import TableClassifier
from gapmix.estimators.forest import BaseForest
from gapmix.estimators.tree_base import TreeEstimator
from gapmix.report.plots.axes import (
    COLORS,
    add_legend,
    format_label,
    format_labels,
    get_series_style,
    prepare_axes,
)
from gapmix.trees.export import format_branch_prediction, iter_branches
from gapmix.utils.errors import InputError
from gapmix.utils.typing import ColumnName, TableLike

_MAX_SLANTED_LABELS = 8


def partial_dependence(
    model: Predictor, X: TableLike | TableAdapter, column: ColumnName, ax: Axes | None = None
) -> Axes:
    """Plot the mean prediction of a classifier or regressor as a function of `column`."""
    return draw_partial_dependence(model, X, column, ax, positive_index=1)


def draw_partial_dependence(
    model: Predictor, X: TableLike | TableAdapter, column: ColumnName, ax: Axes | None, *, positive_index: int
) -> Axes:
    """Draw `partial_dependence`. Of two classes, only the probability of class `positive_index` is drawn."""
    values, mean_predictions = compute_partial_dependence(model, open_table(X), column)
    output_names = list(model.classes_) if isinstance(model, TableClassifier) else ["predicted"]
    if len(output_names) == 2:
        output_indices = [positive_index]
    else:
        output_indices = np.argsort(-mean_predictions.mean(axis=0), kind="stable")[: len(COLORS)].tolist()
    is_categorical = model.schema_[column].is_categorical

    ax = prepare_axes(ax)
    for series_index, output_index in enumerate(output_indices):
        label, style = format_label(output_names[output_index]), get_series_style(series_index)
        if is_categorical:
            ax.plot(range(len(values)), mean_predictions[:, output_index], label=label, linestyle="none", **style)
        else:
            ax.plot(np.array(values), mean_predictions[:, output_index], label=label, markersize=3, **style)
    if is_categorical:
        labels = [format_label(value, 20) for value in values]
        if len(labels) > _MAX_SLANTED_LABELS:
            ax.set_xticks(range(len(labels)), labels, rotation=90, size=8)
        else:
            ax.set_xticks(range(len(labels)), labels, rotation=30, ha="right", size=8)
        ax.set_xlim(-0.5, len(labels) - 0.5)
    if len(output_indices) > 1:
        y_label = "probability"
        add_legend(ax)
    elif isinstance(model, TableClassifier):
        y_label = format_label(f"probability of {output_names[output_indices[0]]}")
    else:
        y_label = "mean prediction"
    ax.set(xlabel=format_label(column), ylabel=y_label)
    return ax


def draw_importance_bars(values: Mapping[ColumnName, float], x_label: str, ax: Axes) -> None:
    """Draw a horizontal bar for each item of `values`, from top to bottom."""
    prepare_axes(ax).barh(range(len(values)), list(values.values()), color=COLORS[0])
    ax.set_yticks(range(len(values)), format_labels(values), size=8)
    ax.set(xlabel=textwrap.fill(x_label, 28), ylim=(len(values) - 0.5, -0.5))


def importances(model: TableEstimator, ax: Axes | None = None, *, max_columns: int = 20) -> Axes:
    """Plot a model's largest `feature_importances_`, or its out-of-bag permutation importances if it has them."""
    if isinstance(model, TableEstimator):
        check_is_fitted(model)
    values = get_feature_importances(model)
    if values is None:
        raise InputError(f"model must have feature_importances_; got a {type(model).__name__}.")
    x_label = "importance"
    if isinstance(model, BaseForest) and "oob_importances_" in vars(model):
        values, x_label = model.oob_importances_, "increase in error when permuted"
    column_indices = np.argsort(-values, kind="stable")[:max_columns]
    ax = prepare_axes(ax, 6.4, 1 + 0.25 * len(column_indices))
    draw_importance_bars({model.schema_.names[index]: values[index] for index in column_indices}, x_label, ax)
    return ax


def tree(model: TreeEstimator, ax: Axes | None = None, *, max_depth: int = 3) -> Axes:
    """Draw a decision tree from left to right, down to `max_depth`."""
    if not isinstance(model, TreeEstimator):
        raise InputError(f"model must be a decision tree; got a {type(model).__name__}.")
    check_is_fitted(model)
    branches = list(iter_branches(model.tree_ensemble, model.schema_, max_depth))
    is_terminal = [branch.is_leaf or branch.depth == max_depth for branch in branches]
    n_terminals = is_terminal.count(True)
    depth = max(branch.depth for branch in branches)

    ax = prepare_axes(ax, 3.0 + 2.2 * depth, 0.6 + 0.55 * n_terminals)
    terminal_coordinates = iter(range(n_terminals))
    stack: list[float] = []
    # Reversed preorder visits the children of a node before the node itself.
    for branch, has_prediction in zip(branches[::-1], is_terminal[::-1], strict=True):
        child_coordinates = [] if has_prediction else [stack.pop(), stack.pop()]
        y = next(terminal_coordinates) if has_prediction else sum(child_coordinates) / 2
        stack.append(y)
        ax.plot([branch.depth, branch.depth + 1], [y, y], color=COLORS[0])
        ax.plot([branch.depth + 1] * len(child_coordinates), child_coordinates, color=COLORS[0])
        ax.text(branch.depth + 0.03, y + 0.06, format_label(branch.condition), size=8, va="bottom")
        if has_prediction:
            prediction = format_branch_prediction(model.tree_ensemble, branch, model.format_leaf_value)
            ax.text(branch.depth + 1.03, y, format_label(prediction, 50), size=8, va="center", weight="bold")
    ax.set(xlim=(0, depth + 2.1), ylim=(-0.5, n_terminals - 0.3))
    ax.set_axis_off()
    return ax
