"""The report on a classifier or regressor."""

from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np

from gapmix.analysis.evaluation.cross_validation import Evaluation
from gapmix.analysis.evaluation.feature_effects import Predictor, get_feature_importances
from gapmix.analysis.evaluation.metrics import Score
from gapmix.analysis.evaluation.scoring import PREDICTION_INTERVAL_LEVEL, ClassificationResults, format_class_score_name
from gapmix.analysis.evaluation.sections import format_importance_label, format_metric_value
from gapmix.data.adapters.base import TableAdapter
from gapmix.estimators.classifier import TableClassifier
from gapmix.report import plot
from gapmix.report.page import FigureSpec, ReportChapter, ReportPage
from gapmix.report.pages.imputation import build_missing_value_chapter
from gapmix.report.plots.evaluation import (
    draw_calibration_curve,
    draw_precision_recall_curves,
    draw_prediction_scatter,
    draw_roc_curves,
)
from gapmix.report.plots.prediction import draw_importance_bars, draw_partial_dependence
from gapmix.report.sections import join_words
from gapmix.utils.summary import SummarySection
from gapmix.utils.text import format_count, format_number
from gapmix.utils.typing import ColumnName

_MAX_RANKED_COLUMNS = 15
_MAX_DEPENDENCE_FIGURES = 3
_MAX_DESCRIBED_COLUMNS = 3
_MAX_DESCRIBED_COSTS = 6


def _format_estimate(metric_name: str, score: Score) -> str:
    value, low, high = (
        format_metric_value(metric_name, number, score) for number in (score.value, score.low, score.high)
    )
    return f"{value} (95% interval {low} to {high})"


def _describe_regression_scores(evaluation: Evaluation) -> list[str]:
    scores = evaluation.scores
    findings = [
        f"On held-out rows, the mean absolute error is {_format_estimate('mae', scores['mae'])}, compared with "
        f"{format_metric_value('mae', scores['mae'].baseline, scores['mae'])} for always predicting the mean."
    ]
    if "r_squared" in scores and scores["r_squared"].value > 0:
        findings.append(f"The model explains {scores['r_squared'].value:.1%} of the target's variance (R squared).")
    if "coverage" in scores:
        findings.append(
            f"The {PREDICTION_INTERVAL_LEVEL:.0%} prediction intervals contain the observed value in "
            f"{scores['coverage'].value:.1%} of the rows."
        )
    return findings


def _describe_cost(cost: Score, accuracy: Score, results: ClassificationResults) -> list[str]:
    """Return sentences on the mean misclassification `cost`, and on the costs that it is based on."""
    comparison = ""
    if cost.baseline > 0:
        change = cost.value / cost.baseline - 1
        comparison = f" The model's cost is {abs(change):.0%} {'lower' if change < 0 else 'higher'}."
        if cost.low <= cost.baseline <= cost.high:
            comparison = f"{comparison[:-1]}, but its interval includes the baseline."
    decision_rule = ""
    if results.positive_index is not None:
        threshold = results.costs[1 - results.positive_index] / results.costs.sum()
        label = results.classes[results.positive_index]
        decision_rule = f", so {label} is predicted above a probability of {format_number(threshold, 3)}"
    class_indices = np.argsort(-results.costs, kind="stable")[:_MAX_DESCRIBED_COSTS]
    costs = [f"{format_number(results.costs[index], 3)} for class {results.classes[index]}" for index in class_indices]
    return [
        f"On held-out rows, the mean misclassification cost per row is {_format_estimate('cost', cost)}, compared with "
        f"{format_metric_value('cost', cost.baseline, cost)} for the baseline, which ignores the columns.{comparison}",
        f"Misclassifying a row costs {join_words(costs)}{decision_rule}. The model minimizes cost instead of errors, "
        f"which can lower its accuracy ({accuracy.value:.1%}).",
    ]


def _describe_classification_scores(evaluation: Evaluation, results: ClassificationResults) -> list[str]:
    scores = evaluation.scores
    if "cost" in scores:
        findings = _describe_cost(scores["cost"], scores["accuracy"], results)
    else:
        findings = [
            f"On held-out rows, the accuracy is {_format_estimate('accuracy', scores['accuracy'])}, compared with "
            f"{format_metric_value('accuracy', scores['accuracy'].baseline)} for a baseline that ignores the columns."
        ]
    if not np.isnan(scores["auc"].value):
        findings.append(f"The AUC is {_format_estimate('auc', scores['auc'])}, where 0.5 is random and 1 is perfect.")
    if results.positive_index is None:
        return findings
    label = results.classes[results.positive_index]
    precision = scores.get(format_class_score_name("precision", label))
    if precision is None or np.isnan(precision.value):
        findings.append(
            f"The model never predicts {label}. To predict it for the most probable rows, set threshold or costs "
            "in AutoClassifier (--threshold or --costs)."
        )
    else:
        recall = scores[format_class_score_name("recall", label)]
        findings.append(
            f"The model finds {recall.value:.1%} of the rows of class {label} (recall), and {precision.value:.1%} of "
            f"the rows that it predicts as {label} belong to that class (precision)."
        )
    return findings


def _build_dependence_figures(
    model: Predictor, adapter: TableAdapter | None, ranked_names: Iterable[ColumnName], positive_index: int = 1
) -> list[FigureSpec]:
    """Return partial dependence figures for the first of `ranked_names` that `model` uses and `adapter` has."""
    if adapter is None or adapter.is_sparse or (isinstance(model, TableClassifier) and model.multioutput_names):
        return []
    used_names = {model.schema_.names[index] for index in model.schema_.used_indices}
    names = [
        name
        for name in ranked_names
        if name in used_names
        and name in adapter.names
        and not adapter.get_missing_mask(adapter.names.index(name)).all()
    ]
    return [
        FigureSpec(
            f"Partial dependence on {name}",
            f"Each point is the mean prediction by {name}, with the other columns unchanged.",
            partial(draw_partial_dependence, model, adapter, name, positive_index=positive_index),
            height=2.8,
        )
        for name in names[:_MAX_DEPENDENCE_FIGURES]
    ]


def _format_title(model: Predictor) -> str:
    return f"Predicting {'the target' if model.target_name is None else model.target_name}"


def _build_performance_figures(evaluation: Evaluation) -> list[FigureSpec]:
    results = evaluation.classification
    if results is None:
        caption = "Each point is a held-out row, and perfect predictions lie on the dashed line."
        return [
            FigureSpec("Observed and predicted values", caption, partial(draw_prediction_scatter, evaluation.holdout))
        ]
    return [
        FigureSpec(
            "ROC curve",
            "The closer a curve is to the top left corner, the better the model separates that class from the others.",
            partial(draw_roc_curves, results),
        ),
        FigureSpec(
            "Precision-recall curve",
            "Moving right finds more rows of a class, and the height is the proportion of those predictions that is "
            "correct.",
            partial(draw_precision_recall_curves, results),
        ),
        FigureSpec(
            "Calibration",
            "The probabilities are reliable where the points, with their 95% intervals, lie on the dashed line.",
            partial(draw_calibration_curve, results),
        ),
    ]


def _build_effect_chapter(figures: Sequence[FigureSpec]) -> ReportChapter:
    return ReportChapter(
        title="Feature importance and effects",
        introduction="These figures describe what the model relies on, and not what causes the target. Correlated "
        "columns can mask each other's importance.",
        figures=figures,
        section_keys=("importances",),
    )


def _describe_top_columns(ranked_names: Sequence[ColumnName]) -> list[str]:
    if not ranked_names:
        return []
    return [f"The predictions depend most on {join_words(ranked_names[:_MAX_DESCRIBED_COLUMNS])}."]


def build_evaluation_page(evaluation: Evaluation, model: Predictor, adapter: TableAdapter | None) -> ReportPage:
    """Return the report on the held-out scores in `evaluation`, with the partial dependence of the fitted `model`."""
    results = evaluation.classification
    if results is None:
        findings = _describe_regression_scores(evaluation)
    else:
        findings = _describe_classification_scores(evaluation, results)
    positive_importances = [(name, value) for name, value in evaluation.importances.items() if value > 0]
    importances = dict(positive_importances[:_MAX_RANKED_COLUMNS])
    effect_figures = []
    if importances:
        effect_figures.append(
            FigureSpec(
                "Permutation importance",
                "The longer the bar, the more the predictions worsen when that column is shuffled.",
                partial(draw_importance_bars, importances, format_importance_label(results is not None)),
                height=1.0 + 0.2 * len(importances),
            )
        )
    positive_index = 1 if results is None or results.positive_index is None else results.positive_index
    effect_figures += _build_dependence_figures(model, adapter, importances, positive_index)
    performance_chapter = ReportChapter(
        title="Predictive performance",
        introduction="Every score is measured on held-out rows, which the model that predicted them was not fitted to.",
        figures=_build_performance_figures(evaluation),
        section_keys=("scores", "class_scores", "confusion", "thresholds", "calibration"),
    )
    return ReportPage(
        title=_format_title(model),
        findings=findings + _describe_top_columns(list(importances)),
        warnings=evaluation.cautions,
        chapters=[
            performance_chapter,
            _build_effect_chapter(effect_figures),
            build_missing_value_chapter(adapter),
        ],
        sections=[
            section._replace(title=f"Scores: {section.title}") if section.key == "scores" else section
            for section in evaluation.sections
            if section.key != "warnings"
        ],
        schema=model.schema_,
    )


def build_predictor_page(
    model: Predictor, adapter: TableAdapter | None, *, sections: Sequence[SummarySection]
) -> ReportPage:
    """Return the report on a fitted `model` whose targets are unavailable, and which therefore has no scores."""
    schema = model.schema_
    column_indices = list(schema.used_indices)
    findings = [f"This {type(model).__name__} uses {format_count(len(column_indices), 'column')}."]
    figures = []
    importances = get_feature_importances(model)
    if importances is not None:
        column_indices.sort(key=lambda index: -importances[index])
        findings += _describe_top_columns([schema.names[index] for index in column_indices if importances[index] > 0])
        n_columns = min(len(schema.names), _MAX_RANKED_COLUMNS)
        caption = "The longer the bar, the more the model relies on that column."
        draw = partial(plot.importances, model, max_columns=n_columns)
        figures.append(FigureSpec("Feature importance", caption, draw, height=1.0 + 0.2 * n_columns))
    figures += _build_dependence_figures(model, adapter, (schema.names[index] for index in column_indices))
    findings.append(
        "This report has no held-out scores, because the target was not given. To add them, pass write_report both X "
        "and y, or an X that includes the target column."
    )
    return ReportPage(
        title=_format_title(model),
        findings=findings,
        chapters=[_build_effect_chapter(figures), build_missing_value_chapter(adapter)],
        sections=sections,
        schema=schema,
    )
