"""Format cross-validation scores as the sections of an `Evaluation`."""

import math
from collections.abc import Mapping

import numpy as np

from gapmix.analysis.evaluation.metrics import Score, make_mean_metric
from gapmix.analysis.evaluation.scoring import PREDICTION_INTERVAL_LEVEL, ClassificationResults, format_class_score_name
from gapmix.utils.arrays import sum_by_group
from gapmix.utils.summary import SummarySection, TextTable
from gapmix.utils.text import format_number, format_to_precision
from gapmix.utils.typing import ColumnName

_METRIC_TITLES = {
    "auc": "AUC",
    "average_precision": "average precision",
    "log_loss": "log-loss",
    "calibration_slope": "calibration slope",
    "accuracy": "accuracy",
    "cost": "mean cost per row",
    "rmse": "RMSE",
    "mae": "mean absolute error",
    "r_squared": "R squared",
    "coverage": f"coverage of the {PREDICTION_INTERVAL_LEVEL:.0%} interval",
    "width": "mean interval width",
}
_PERCENTAGE_METRICS = frozenset({"accuracy", "coverage", "precision", "recall"})
_DIMENSIONLESS_METRICS = frozenset({"auc", "average_precision", "log_loss", "calibration_slope", "r_squared"})
_DISPLAYED_THRESHOLDS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 0.9)
_MAX_POSITIVE_PROPORTION = 0.9  # a threshold that predicts more rows as positive is not displayed
_MAX_CONFUSION_CLASSES = 12
_MAX_IMPORTANCE_ROWS = 12


def format_metric_value(metric_name: str, value: float, score: Score | None = None) -> str:
    """Format `value` as a percentage or a number, depending on the metric. NaN gives an empty string.

    A metric in the units of the target or of the costs gets the decimals that the interval of `score` justifies.
    """
    if math.isnan(value):
        return ""
    if metric_name in _PERCENTAGE_METRICS:
        return f"{value:.1%}"
    if metric_name in _DIMENSIONLESS_METRICS:
        return f"{value:z.3f}"
    return format_number(value, 3) if score is None else format_to_precision(value, (score.high - score.low) / 2)


def format_score(metric_name: str, score: Score) -> str:
    """Format `score` with its interval. An undefined score gives an empty string."""
    if math.isnan(score.value):
        return ""
    value, low, high = (
        format_metric_value(metric_name, number, score) for number in (score.value, score.low, score.high)
    )
    return f"{value} ({low} to {high})"


def format_importance_label(is_classification: bool) -> str:
    """Return the label for the values of `Evaluation.importances`."""
    return f"increase in {'log-loss' if is_classification else 'RMSE'} when permuted"


def build_score_section(
    title: str, scores: Mapping[str, Score], classification: ClassificationResults | None
) -> SummarySection:
    """Return the table of overall scores. `classification` is None for a regressor."""
    rows = [
        [_METRIC_TITLES[name], format_score(name, score), format_metric_value(name, score.baseline, score)]
        for name, score in scores.items()
        if name in _METRIC_TITLES and not math.isnan(score.value)
    ]
    if classification is None:
        legend = "The baseline predicts the mean of the training rows."
    else:
        scope = "means over the classes"
        if classification.positive_index is not None:
            scope = f"for the positive class {classification.classes[classification.positive_index]!r}"
        legend = f"The baseline predicts the class proportions. AUC and average precision are {scope}."
        if not math.isnan(scores["calibration_slope"].value):
            legend += " A calibration slope of 1 is ideal."
    return SummarySection("scores", title, [TextTable(["", "model (95% interval)", "baseline"], rows), legend])


def _build_class_score_section(results: ClassificationResults, scores: Mapping[str, Score]) -> SummarySection:
    rows = []
    for index in results.scored_classes:
        label = results.classes[index]
        row = [str(label), f"{results.class_totals[index] / results.class_totals.sum():.1%}"]
        for metric_name in ("precision", "recall"):
            score = scores[format_class_score_name(metric_name, label)]
            row.append(format_score(metric_name, score) or "never predicted")
        rows.append(row)
    table = TextTable(["class", "proportion", "precision", "recall"], rows)
    legend = "The precision of a random prediction equals the class proportion."
    return SummarySection("class_scores", "Scores by class", [table, legend])


def _build_confusion_section(results: ClassificationResults) -> SummarySection:
    holdout, n_classes = results.holdout, len(results.classes)
    cell_indices = holdout.targets.astype(np.intp) * n_classes + results.predict_classes(holdout.predicted)
    matrix = sum_by_group(cell_indices, holdout.weights, n_classes**2).reshape(n_classes, n_classes)
    names = [str(label) for label in results.classes]
    class_indices = results.scored_classes
    if len(class_indices) <= _MAX_CONFUSION_CLASSES:
        header = ["true / predicted", *(names[index] for index in class_indices)]
        rows = [[names[index], *(f"{count:,.0f}" for count in matrix[index, class_indices])] for index in class_indices]
        return SummarySection("confusion", "Confusion matrix", [TextTable(header, rows)])
    errors = matrix * (1 - np.eye(n_classes))
    cells = [divmod(index, n_classes) for index in np.argsort(-errors.ravel())[:_MAX_CONFUSION_CLASSES].tolist()]
    rows = [
        [names[true_index], names[predicted_index], f"{errors[true_index, predicted_index]:,.0f}"]
        for true_index, predicted_index in cells
        if errors[true_index, predicted_index]
    ]
    table = TextTable(["true", "predicted", "rows"], rows, n_text_columns=2)
    return SummarySection("confusion", "Most frequent misclassifications", [table])


def _build_threshold_section(results: ClassificationResults, positive_index: int) -> SummarySection:
    holdout = results.holdout
    active_threshold = round(float(results.costs[1 - positive_index] / results.costs.sum()), 9)
    is_positive = holdout.targets == positive_index
    rows = []
    for threshold in sorted({*_DISPLAYED_THRESHOLDS, active_threshold}):
        is_predicted = holdout.predicted[:, positive_index] > threshold
        is_active = threshold == active_threshold
        if is_active or 0 < is_predicted.mean() < _MAX_POSITIVE_PROPORTION:
            precision = make_mean_metric(is_positive, is_predicted)(holdout.weights)
            recall = make_mean_metric(is_predicted, is_positive)(holdout.weights)
            rows.append(
                [
                    f"{threshold:.3g} *" if is_active else f"{threshold:.3g}",
                    f"{make_mean_metric(is_predicted)(holdout.weights):.1%}",
                    format_metric_value("precision", precision),
                    format_metric_value("recall", recall),
                ]
            )
    table = TextTable(["threshold", "predicted positive", "precision", "recall"], rows)
    title = f"Decision thresholds for {results.classes[positive_index]!r}"
    return SummarySection("thresholds", title, [table, "* the threshold that predict uses"])


def _build_calibration_section(results: ClassificationResults) -> SummarySection:
    rows = [
        [f"{predicted:.1%}", f"{n_rows:,.0f}", f"{observed:.1%} ({low:.1%} to {high:.1%})"]
        for n_rows, predicted, observed, low, high in results.compute_calibration_curve()
    ]
    label = (
        "the most probable class" if results.positive_index is None else repr(results.classes[results.positive_index])
    )
    table = TextTable(["predicted", "rows", "observed"], rows, n_text_columns=0)
    return SummarySection("calibration", f"Calibration of the probability of {label}", [table])


def build_classification_sections(results: ClassificationResults, scores: Mapping[str, Score]) -> list[SummarySection]:
    """Return the per-class scores, the confusion matrix, the thresholds of a binary target, and the calibration."""
    sections = [_build_class_score_section(results, scores), _build_confusion_section(results)]
    if results.positive_index is not None:
        sections.append(_build_threshold_section(results, results.positive_index))
    sections.append(_build_calibration_section(results))
    return sections


def build_importance_sections(importances: Mapping[ColumnName, float], is_classification: bool) -> list[SummarySection]:
    """Return a section with the positive permutation importances, or no section if there are none."""
    rows = [[str(name), format_number(importance, 2)] for name, importance in importances.items() if importance > 0]
    if not rows:
        return []
    table = TextTable(["column", format_importance_label(is_classification)], rows[:_MAX_IMPORTANCE_ROWS])
    return [SummarySection("importances", "Permutation importance", [table])]
