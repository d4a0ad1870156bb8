"""Warnings about a fit: those that `fit` issues, and those that only summaries and reports show."""

import numpy as np

from gapmix.data.schema.panel_spec import PanelSpec
from gapmix.mixture.em.results import EMResult
from gapmix.mixture.fit_record import FitRecord
from gapmix.mixture.simulation import is_identified
from gapmix.mixture.summary.profile import ClassProfile, build_group_profiles
from gapmix.mixture.summary.separation import format_class_clause, list_small_class_warnings
from gapmix.mixture.summary.thresholds import WARNING_THRESHOLDS
from gapmix.utils.text import format_list
from gapmix.utils.typing import BoolArray, IntArray

_NO_RANDOM_EFFECTS_WARNING = (
    "Subjects may instead vary continuously around one curve. Compare BIC with random='intercept' or 'slope'."
)
_OVERPARAMETERIZED_WARNING = "The model has more parameters than the table has rows, so many are barely identified."


def list_fit_warnings(result: EMResult, order: IntArray, expects_convergence: bool) -> list[str]:
    """Return warnings about `result`, in which class ``k`` is component ``order[k]``."""
    problem = result.problem
    messages = []
    if expects_convergence and not result.converged:
        messages.append(f"EM had not converged after {result.n_iter:,} iterations. Increase max_iter.")
    if len(order) > problem.table.n_rows:
        messages.append(f"There are only {problem.table.n_rows} distinct rows. Use fewer components.")
    mean_weight = min(1.0, problem.total_weight / problem.table.n_rows)
    is_empty = result.sizes[order] < WARNING_THRESHOLDS.max_empty_rows * mean_weight
    if empty_classes := np.flatnonzero(is_empty).tolist():
        messages.append(f"{format_class_clause(empty_classes, 'has', 'have')} no rows. Use fewer components.")
    if not is_identified(problem):
        messages.append("The model is not identified: other parameters fit exactly as well. Use fewer classes.")
    if duplicates := _find_duplicate_classes(result, order, is_empty):
        messages.append(f"Classes {format_list(duplicates)} are duplicates of each other. Use fewer components.")
    if degenerate := np.flatnonzero((result.degenerate_gain[order] > 0) & ~is_empty).tolist():
        messages.append(
            f"{format_class_clause(degenerate, 'is', 'are')} degenerate: in some direction, the variance is no larger "
            "than that of rounding. Use fewer components, or specify that column as discrete in column_types."
        )
    return messages


def _find_duplicate_classes(result: EMResult, order: IntArray, is_empty: BoolArray) -> list[tuple[int, int]]:
    """Pair each non-empty class with the first earlier class that has the same parameters, if there is one."""
    n_components = len(order)
    if n_components == 1:
        return []
    class_parameters = [
        array[0].reshape(n_components, -1)[order]
        for name, family in result.problem.model.families.items()
        for array in family.to_unconstrained(result.parameters[name])
        if array.shape[1] == n_components
    ]
    points = np.concatenate(class_parameters, axis=1)
    pairs = []
    for index in np.flatnonzero(~is_empty).tolist():
        is_same = np.abs(points[:index] - points[index]).max(axis=1) < WARNING_THRESHOLDS.duplicate_atol
        if is_same.any():
            pairs.append((int(is_same.argmax()), index))
    return pairs


def list_model_warnings(record: FitRecord, profile: ClassProfile | None = None) -> list[str]:
    """Return the warnings of the fit, followed by those about the interpretation of its classes.

    `profile` is the first of `build_group_profiles`, if the caller has already built it.
    """
    panel = record.mixture.schema.panel
    if panel is not None and panel.has_curves:
        return [*record.warnings, *_list_growth_warnings(record, panel)]
    profile = profile or build_group_profiles(record.mixture)[0]
    n_rows = record.n_samples * (panel.rows_per_unit if panel else 1)
    messages = [*record.warnings, *profile.separation.list_warnings(n_rows, record.selection.stability)]
    if record.n_components > 1 and record.n_parameters > n_rows:
        messages.append(_OVERPARAMETERIZED_WARNING)
    return messages


def _list_growth_warnings(record: FitRecord, panel: PanelSpec) -> list[str]:
    messages = list_small_class_warnings(record.mixture.initial_mixing_weights, record.n_samples, "subjects")
    columns = record.mixture.schema.columns
    has_normal_outcome = any(column.type == "numeric" and column.role == "modelled" for column in columns)
    if has_normal_outcome and not panel.n_random and record.n_components > 1:
        messages.append(_NO_RANDOM_EFFECTS_WARNING)
    return messages
