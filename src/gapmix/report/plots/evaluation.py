"""Plots of held-out predictions: ROC, precision-recall, calibration and predicted against true values."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
lazy from matplotlib.axes import Axes

from gapmix.analysis.evaluation.metrics import make_threshold_counter
from gapmix.analysis.evaluation.scoring import ClassificationResults, OutOfFoldPredictions
from gapmix.report.plots.axes import COLORS, add_legend, format_label, get_series_style, prepare_axes
from gapmix.utils.typing import FloatArray

_MAX_POINTS = 600
_REFERENCE_COLOR = "#999999"


class _ThresholdCurve(NamedTuple):
    """The cumulative weights of false and true positives for one class, as the threshold decreases."""

    label: str
    class_proportion: float
    false_positives: FloatArray
    true_positives: FloatArray


def _iter_threshold_curves(results: ClassificationResults) -> Iterator[_ThresholdCurve]:
    """Yield the curve of the positive class, or else of each of the most frequent classes."""
    holdout, one_hot, totals = results.holdout, results.one_hot_targets, results.class_totals
    class_indices = (
        results.scored_classes[: len(COLORS)] if results.positive_index is None else [results.positive_index]
    )
    for index in class_indices:
        if 0 < totals[index] < totals.sum():
            counts = make_threshold_counter(holdout.predicted[:, index], one_hot[:, index])(holdout.weights)
            point_indices = np.unique(np.linspace(0, counts.shape[1] - 1, _MAX_POINTS).astype(np.intp))
            false_positives, true_positives = counts.cumsum(axis=1)[:, point_indices]
            label = format_label(results.classes[index])
            yield _ThresholdCurve(label, totals[index] / totals.sum(), false_positives, true_positives)


def _draw_baseline(start: float, end: float, ax: Axes) -> None:
    ax.plot([0, 1], [start, end], label="baseline", color=_REFERENCE_COLOR, linestyle="--", linewidth=1)


def _draw_identity_line(coordinate: float, ax: Axes) -> None:
    """Draw the line y = x. `coordinate` anchors it, and must be in the data range because it affects the limits."""
    ax.axline((coordinate, coordinate), slope=1, color=_REFERENCE_COLOR, linestyle="--", linewidth=1)


def draw_roc_curves(results: ClassificationResults, ax: Axes) -> None:
    """Draw the true positive rate against the false positive rate."""
    prepare_axes(ax)
    for curve, color in zip(_iter_threshold_curves(results), COLORS, strict=False):
        false_positive_rates = curve.false_positives / curve.false_positives[-1]
        ax.plot(false_positive_rates, curve.true_positives / curve.true_positives[-1], color=color, label=curve.label)
    if results.positive_index is not None:
        _draw_baseline(0, 1, ax)
    ax.set(xlabel="false positive rate", ylabel="true positive rate (recall)", ylim=(0, 1.02))
    add_legend(ax)


def draw_precision_recall_curves(results: ClassificationResults, ax: Axes) -> None:
    """Draw precision against recall."""
    prepare_axes(ax)
    for curve, color in zip(_iter_threshold_curves(results), COLORS, strict=False):
        precisions = curve.true_positives / (curve.true_positives + curve.false_positives)
        ax.plot(curve.true_positives / curve.true_positives[-1], precisions, color=color, label=curve.label)
        if results.positive_index is not None:
            _draw_baseline(curve.class_proportion, curve.class_proportion, ax)
    ax.set(xlabel="recall", ylabel="precision", ylim=(0, 1.02))
    add_legend(ax)


def draw_calibration_curve(results: ClassificationResults, ax: Axes) -> None:
    """Draw the observed proportions against the predicted probabilities, with 95% intervals."""
    _, predicted, observed, low, high = np.transpose(results.compute_calibration_curve())
    prepare_axes(ax).errorbar(predicted, observed, np.abs([observed - low, high - observed]), **get_series_style(0))
    _draw_identity_line(predicted[0], ax)
    ax.set(xlabel="predicted probability", ylabel="observed proportion")


def draw_prediction_scatter(holdout: OutOfFoldPredictions, ax: Axes) -> None:
    """Draw the true targets of evenly spaced rows against their predictions."""
    stride = len(holdout.targets) // _MAX_POINTS + 1
    prepare_axes(ax).scatter(holdout.predicted[::stride, 0], holdout.targets[::stride], s=8, alpha=0.5, color=COLORS[0])
    _draw_identity_line(float(holdout.targets.mean()), ax)
    ax.set(xlabel="predicted value", ylabel="observed value")
