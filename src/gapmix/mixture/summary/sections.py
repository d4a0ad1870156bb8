"""The summary sections that the latent class estimators share, and those of a `Mixture`."""

from collections.abc import Sequence
from enum import StrEnum

from gapmix.mixture.em.results import StartCounts
from gapmix.mixture.fit_record import FitRecord
from gapmix.mixture.fitted import FittedMixture
from gapmix.mixture.parameter_table import list_parameters
from gapmix.mixture.selection.comparison import CandidateTable
from gapmix.mixture.selection.stability import MAX_UNSTABLE_JACCARD, MIN_STABLE_JACCARD
from gapmix.mixture.summary.profile import ClassProfile, build_group_profiles, build_missingness_section
from gapmix.mixture.summary.warnings import list_model_warnings
from gapmix.utils.summary import SummarySection, TextTable
from gapmix.utils.text import format_count
from gapmix.utils.typing import FloatArray

_MAX_RANKED_COLUMNS = 20


class SectionKey(StrEnum):
    """The keys of the sections in the summary of a latent class estimator. Several sections may have the same key."""

    FIT = "fit"
    WARNINGS = "warnings"
    COLUMNS = "columns"
    CANDIDATES = "candidates"
    TRAITS = "class_descriptions"
    STABILITY = "stability"
    SEPARATION = "separation"
    GROUP_WEIGHTS = "group_weights"
    PROFILES = "profiles"
    WAVE_WEIGHTS = "wave_weights"
    TRANSITIONS = "transitions"
    TRANSITION_EFFECTS = "transition_effects"
    CURVES = "curves"
    PARAMETERS = "parameters"


def list_class_labels(n_components: int) -> list[str]:
    """Return the table headers "class 0", "class 1" and so on."""
    return [f"class {index}" for index in range(n_components)]


def build_fit_sections(
    record: FitRecord, model_name: str, unit_name: str, warnings: Sequence[str]
) -> list[SummarySection]:
    """Return the sections on the fit, the warnings, the columns and the candidates. `unit_name` is a plural noun."""
    schema = record.mixture.schema
    title = f"{model_name} of {format_count(record.n_components, 'class', 'classes')}"
    if schema.has_variances:
        title += f", {record.mixture.covariance_type} covariance"
    sections = [SummarySection(SectionKey.FIT, title, _describe_fit(record, unit_name))]
    if warnings:
        sections.append(SummarySection(SectionKey.WARNINGS, "Warnings", warnings))
    sections.append(SummarySection(SectionKey.COLUMNS, "Columns", [schema.to_text_table()]))
    if len(record.candidates.bic) > 1:
        sections.append(_build_candidate_section(record.candidates, schema.has_variances))
    return sections


def build_mixture_sections(
    record: FitRecord,
    model_name: str = "Mixture",
    unit_name: str = "rows",
    extra_sections: Sequence[SummarySection] = (),
) -> list[SummarySection]:
    """Return the sections on the fit and on the classes. `extra_sections` precede the class profiles."""
    mixture = record.mixture
    profiles = build_group_profiles(mixture)
    group_name = "wave" if mixture.schema.panel else "group"
    sections = build_fit_sections(record, model_name, unit_name, list_model_warnings(record, profiles[0]))
    if record.n_components > 1:
        sections += [_build_class_description_section(profile, group_name) for profile in profiles]
        if len(record.selection.stability):
            sections.append(_build_stability_section(record.selection.stability))
        if len(profiles) == 1 and len(profiles[0].marginals) > 1:
            sections.append(_build_separation_section(profiles[0], record.n_samples))
    if (ignorable_weights := record.ignorable_mixing_weights) is not None:
        classes = range(record.n_components)
        sections.append(build_missingness_section(classes, mixture.mixing_weights, ignorable_weights))
    if not mixture.schema.panel:
        sections += _build_group_weight_sections(mixture)
    sections += extra_sections
    sections += [_build_profile_section(profile, group_name) for profile in profiles]
    return sections


def _describe_fit(record: FitRecord, unit_name: str) -> list[str]:
    paragraphs = [
        f"{record.n_samples:,.10g} {unit_name}, {record.n_parameters:,} parameters, "
        f"log-likelihood {record.log_likelihood:,.3f}, BIC {record.bic:,.1f}."
    ]
    if record.has_sampling_weights:
        paragraphs.append(
            f"The weights were treated as survey weights, and scaled to sum to the number of {unit_name}."
        )
    if len(record.starts.status) > 1:
        paragraphs.append(_describe_starts(record.start_counts))
    if record.selection.reason:
        paragraphs.append(record.selection.reason)
    return paragraphs


def _describe_starts(counts: StartCounts) -> str:
    dropped = f"; {counts.n_dropped} were stopped early because of a low log-likelihood" if counts.n_dropped else ""
    sentences = [f"{counts.n_at_best} of {counts.n_starts} starts reached this optimum{dropped}."]
    if counts.n_at_best == 0:
        sentences.append("It was found by moving a component of another solution.")
    if counts.n_at_best <= 1:
        sentences.append("A better one may exist: try another random_state or a larger n_init.")
    return " ".join(sentences)


def _build_candidate_section(candidates: CandidateTable, has_covariance: bool) -> SummarySection:
    bic_entries = {}
    for index, bic in enumerate(candidates.bic):
        marker = "!" if candidates.is_degenerate[index] else " "
        if candidates.chosen[index]:
            marker = "*"
        bic_entries[int(candidates.n_components[index]), str(candidates.covariance_type[index])] = (
            f"{bic:,.1f} {marker}"
        )
    covariance_types = list(dict.fromkeys(candidates.covariance_type.tolist()))
    rows = [
        [
            str(n_components),
            *(bic_entries.get((n_components, covariance_type), "") for covariance_type in covariance_types),
        ]
        for n_components in sorted(set(candidates.n_components.tolist()))
    ]
    header = ["classes", *(f"{name if has_covariance else 'BIC'}  " for name in covariance_types)]
    legend = "* chosen"
    if candidates.is_degenerate.any():
        legend += "; ! has a degenerate class, whose gain in likelihood is discounted"
    title = "BIC by number of classes (lower is better)"
    return SummarySection(SectionKey.CANDIDATES, title, [TextTable(header, rows), legend])


def _build_class_description_section(profile: ClassProfile, group_name: str) -> SummarySection:
    baseline = "all rows" if profile.group is None else f"all rows of {group_name} {profile.group}"
    names = [f"Class {index}" for index in range(len(profile.mixing_weights))]
    title = f"Distinctive features of each class, relative to {baseline}"
    return SummarySection(SectionKey.TRAITS, title, profile.describe_classes(names))


def _build_stability_section(stability: FloatArray) -> SummarySection:
    header = ["class", *map(str, range(len(stability)))]
    table = TextTable(header, [["stability", *(f"{value:.2f}" for value in stability)]])
    legend = (
        f"1 means the same rows in every resample. Above {MIN_STABLE_JACCARD} is stable, and below "
        f"{MAX_UNSTABLE_JACCARD} is unreliable."
    )
    title = "Class stability (mean Jaccard index over bootstrap resamples)"
    return SummarySection(SectionKey.STABILITY, title, [table, legend])


def _build_separation_section(profile: ClassProfile, n_rows: float) -> SummarySection:
    ranking = list(profile.separation.rank_columns(n_rows).items())
    rows = [
        [profile.schema.format_column_title(index), f"{separation:.0%}"]
        for index, separation in ranking[:_MAX_RANKED_COLUMNS]
    ]
    if len(ranking) > _MAX_RANKED_COLUMNS:
        rows.append([f"({len(ranking) - _MAX_RANKED_COLUMNS:,} more)", ""])
    legend = "Mutual information with the class, as a fraction of the class entropy."
    table = TextTable(["column", "separation"], rows)
    return SummarySection(SectionKey.SEPARATION, "Columns by class separation", [table, legend])


def _build_group_weight_sections(mixture: FittedMixture) -> list[SummarySection]:
    """Return a section with the class proportions in each known group, if the group is the only covariate."""
    parameters = list_parameters(mixture.model, mixture.parameters)
    _, *group_weights = (parameter for parameter in parameters if parameter.name == "share")
    if not group_weights:
        return []
    rows = [[str(parameter.group), *(f"{value:.1%}" for value in parameter.values)] for parameter in group_weights]
    table = TextTable(["group", *list_class_labels(len(mixture.mixing_weights))], rows)
    return [SummarySection(SectionKey.GROUP_WEIGHTS, "Class proportions by group", [table])]


def _build_profile_section(profile: ClassProfile, group_name: str) -> SummarySection:
    title = "Profiles"
    if profile.group is not None:
        title += f" in {group_name} {profile.group}"
    elif profile.schema.panel:
        title += ", with class proportions over all rows"
    table = profile.build_table(list_class_labels(len(profile.mixing_weights)))
    return SummarySection(SectionKey.PROFILES, title, [table])
