"""The chapter on the covariates and distal outcomes of latent classes."""

from dataclasses import replace
from functools import partial

from gapmix.report.frames import FrameRow, list_frame_rows
from gapmix.report.page import FigureSpec, ReportChapter, ReportPage
from gapmix.report.plots.outcomes import draw_outcome_by_class, select_outcome_levels
from gapmix.report.sections import SIGNIFICANCE_LEVEL, describe_odds_ratios
from gapmix.utils.text import format_number, format_p_value
from gapmix.utils.typing import Frame
lazy from gapmix.analysis.latent_class.stepwise import ThreeStep

_MAX_OUTCOMES = 12
_MAX_OUTCOME_FINDINGS = 2


def _group_outcome_rows(outcomes: Frame) -> dict[str, list[FrameRow]]:
    """Return the rows of `ThreeStep.outcomes` that have an estimate, by the name of the outcome."""
    rows_by_name: dict[str, list[FrameRow]] = {}
    for row in list_frame_rows(outcomes):
        if row["mean"] is not None:
            rows_by_name.setdefault(row["column"], []).append(row)
    return rows_by_name


def _describe_outcome(name: str, rows: list[FrameRow]) -> str:
    """Return a sentence on the range of an outcome over the classes, at the level whose range is the widest."""
    extremes = []
    for level in select_outcome_levels(rows):
        level_rows = sorted((row for row in rows if row["level"] == level), key=lambda row: row["mean"])
        extremes.append((level_rows[0], level_rows[-1]))
    lowest, highest = max(extremes, key=lambda pair: pair[1]["mean"] - pair[0]["mean"])
    if lowest["level"] is None:
        quantity = f"The mean of {name}"
        low, high = (format_number(row["mean"]) for row in (lowest, highest))
    else:
        quantity = f"The proportion with {name} = {lowest['level']}"
        low, high = (f"{min(max(row['mean'], 0), 1):.0%}" for row in (lowest, highest))
    return f"{quantity} ranges from {low} in class {lowest['component']} to {high} in class {highest['component']}."


def _describe_test(p_value: float | None) -> str:
    if p_value is None:
        return "The differences between the classes could not be tested."
    verb = "differ" if p_value < SIGNIFICANCE_LEVEL else "do not differ"
    return f"The classes {verb} significantly (Wald test, p-value {format_p_value(p_value)})."


def _build_outcome_figure(name: str, rows: list[FrameRow]) -> FigureSpec:
    quantity = "mean" if rows[0]["level"] is None else "proportion"
    caption = f"Each point is the estimated {quantity} in a class, and its bar is the confidence interval."
    n_classes = len({row["component"] for row in rows})
    height = 1.2 + n_classes * (0.14 + 0.1 * len(select_outcome_levels(rows)))
    return FigureSpec(f"{name} by class", caption, partial(draw_outcome_by_class, rows), height=height)


def add_external_variables(page: ReportPage, *, odds_ratios: Frame | None, steps: ThreeStep | None) -> ReportPage:
    """Return `page` with a second chapter on covariates and outcomes, and with main findings on both."""
    if odds_ratios is None and steps is not None:
        odds_ratios = steps.covariates
    effects = [] if odds_ratios is None else describe_odds_ratios(odds_ratios)
    step_sections = () if steps is None else steps.sections
    outcome_rows, ranges = [], []
    if steps is not None and steps.outcomes is not None:
        p_values = {row["column"]: row["p_value"] for row in list_frame_rows(steps.tests) if row["role"] == "outcome"}
        outcome_rows = list(_group_outcome_rows(steps.outcomes).items())[:_MAX_OUTCOMES]
        ranges = [
            f"{_describe_outcome(name, rows)} {_describe_test(p_values.get(name))}" for name, rows in outcome_rows
        ]
    chapter = ReportChapter(
        title="Covariates and distal outcomes",
        introduction="Covariates predict class membership, and distal outcomes are compared between the classes. Both "
        "describe associations, which need not be causal.",
        statements=effects + ranges,
        figures=[_build_outcome_figure(name, rows) for name, rows in outcome_rows],
        section_keys=("odds_ratios", "covariates", "outcomes", "tests", "pairs", "slopes"),
    )
    return replace(
        page,
        findings=[*page.findings, *effects[:1], *ranges[:_MAX_OUTCOME_FINDINGS]],
        sections=[*page.sections, *(section for section in step_sections if section not in page.sections)],
        chapters=[*page.chapters[:1], chapter, *page.chapters[1:]],
    )
