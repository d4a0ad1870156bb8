"""The summary sections of `LatentTransition` and `GrowthMixture`."""

from collections.abc import Callable, Sequence

import numpy as np

from gapmix.data.schema.panel_spec import PanelSpec
from gapmix.mixture.fit_record import FitRecord
from gapmix.mixture.latent.markov import MarkovChain
from gapmix.mixture.model import LATENT
from gapmix.mixture.parameter_table import list_parameters
from gapmix.mixture.summary.sections import SectionKey, build_fit_sections, build_mixture_sections, list_class_labels
from gapmix.mixture.summary.warnings import list_model_warnings
from gapmix.utils.summary import SummarySection, TextTable
from gapmix.utils.text import format_number, remove_roundoff
from gapmix.utils.typing import FloatArray

_MAX_DISPLAYED_WAVES = 6
_N_DISPLAYED_TIMES = 5


def build_transition_sections(record: FitRecord) -> list[SummarySection]:
    """Return all sections in the summary of a latent transition model."""
    panel, chain = record.mixture.schema.panel, record.mixture.model.latent
    assert panel is not None
    assert isinstance(chain, MarkovChain)
    parameters = record.mixture.parameters[LATENT]
    labels = list_class_labels(record.n_components)

    def tabulate_probabilities(row_title: str, row_names: Sequence[str], probabilities: FloatArray) -> TextTable:
        rows = [[name, *(f"{value:.1%}" for value in row)] for name, row in zip(row_names, probabilities, strict=True)]
        return TextTable([row_title, *labels], rows)

    wave_table = tabulate_probabilities(
        "wave", panel.wave_names or ["first"], chain.compute_wave_proportions(parameters)
    )
    sections = [SummarySection(SectionKey.WAVE_WEIGHTS, "Class proportions by wave", [wave_table])]
    for step, matrix in zip(chain.step_names, parameters.transitions[0].swapaxes(0, 1), strict=True):
        title = f"Transitions from wave {step}" if step else "Transitions, assumed equal at every step"
        table = tabulate_probabilities("from / to", labels, matrix)
        sections.append(SummarySection(SectionKey.TRANSITIONS, title, [table]))
    effect_rows = [
        [str(row.group or "each"), f"{row.caption} {row.level or ''}", *(f"{value:.3g}" for value in row.values)]
        for row in chain.describe_parameters(parameters)
        if row.name == "transition_coefficient"
    ]
    if effect_rows:
        table = TextTable(["step", "covariate", *labels], effect_rows, n_text_columns=2)
        title = "Log-odds of a transition to each class, relative to class 0"
        sections.append(SummarySection(SectionKey.TRANSITION_EFFECTS, title, [table]))
    unit_name = "rows" if panel.is_long else "subjects"
    return build_mixture_sections(record, "Latent transition model", unit_name, sections)


def build_growth_sections(
    record: FitRecord, predict_curves: Callable[[FloatArray], FloatArray]
) -> list[SummarySection]:
    """Return all sections in the summary of a growth mixture. `predict_curves` is `GrowthMixture.curves`."""
    panel = record.mixture.schema.panel
    assert panel is not None
    times = _choose_display_times(panel)
    time_names = [panel.format_time(time) for time in times.tolist()]
    return [
        *build_fit_sections(record, "Growth mixture", "subjects", list_model_warnings(record)),
        _build_curve_section(record, time_names, predict_curves(times)),
        _build_coefficient_section(record, panel),
    ]


def _choose_display_times(panel: PanelSpec) -> FloatArray:
    """Return a few evenly spaced waves, or rounded times over the observed range if there are no waves."""
    if panel.waves:
        indices = np.linspace(0, len(panel.waves) - 1, min(len(panel.waves), _MAX_DISPLAYED_WAVES))
        return np.take(panel.waves, indices.round().astype(int))
    duration = panel.latest - panel.earliest
    has_integer_days = panel.is_dated and duration > _N_DISPLAYED_TIMES
    decimals = 0 if has_integer_days else 1 - int(np.floor(np.log10(duration or 1.0)))
    return np.linspace(panel.earliest, panel.latest, _N_DISPLAYED_TIMES).round(decimals)


def _build_curve_section(record: FitRecord, time_names: Sequence[str], curves: FloatArray) -> SummarySection:
    """Tabulate `curves`, of shape (n_components, n_outcomes, n_times)."""
    rows = [["proportion", "", *(f"{weight:.1%}" for weight in record.mixture.initial_mixing_weights)]]
    for family, outcome_curves in zip(record.curve_families, curves.transpose(1, 2, 0), strict=True):
        title = record.mixture.schema.format_column_title(family.column_indices[0])
        title += "".join(f": {level}" for level in family.columns[0].ordered_levels[1:])
        scale = float(np.abs(outcome_curves).max())
        for index, (time_name, means) in enumerate(zip(time_names, outcome_curves, strict=True)):
            cells = [format_number(remove_roundoff(mean, scale)) for mean in means]
            rows.append([title if index == 0 else "", f"at {time_name}", *cells])
    table = TextTable(["", "", *list_class_labels(record.n_components)], rows, n_text_columns=2)
    return SummarySection(SectionKey.CURVES, "Curves", [table])


def _build_coefficient_section(record: FitRecord, panel: PanelSpec) -> SummarySection:
    mixture = record.mixture
    rows = []
    for parameter in list_parameters(mixture.model, mixture.parameters)[1:]:  # the first is the mixing weights
        index = parameter.column_index
        title = parameter.caption if index is None else mixture.schema.format_column_title(index)
        words = [parameter.name.replace("_", " ")]
        if parameter.level:
            words.append(str(parameter.level))
        if parameter.group:
            words.append(f"at {parameter.group}")
        rows.append([title, " ".join(words), *map(format_number, parameter.values)])
    table = TextTable(["", "", *list_class_labels(record.n_components)], rows, n_text_columns=2)
    slope_scale_clause = ", and slopes are per day" if panel.is_dated else ""
    legend = (
        f"Intercepts are at time {panel.format_time(panel.origin)}{slope_scale_clause}. "
        "Coefficients are on the log-odds scale for binary outcomes, and on the log scale for counts."
    )
    return SummarySection(SectionKey.PARAMETERS, "Parameters", [table, legend])
