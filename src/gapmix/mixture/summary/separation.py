"""Measure how well each column separates the classes of a mixture, and detect classes that are hard to interpret."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import combinations

import numpy as np
lazy from scipy.special import entr

from gapmix.data.column_types import NUMBERS
from gapmix.mixture.families.marginals import Marginal
from gapmix.mixture.fitted import FittedMixture
from gapmix.mixture.selection.stability import MAX_UNSTABLE_JACCARD
from gapmix.mixture.summary.thresholds import WARNING_THRESHOLDS
from gapmix.utils.text import format_list, pluralize
from gapmix.utils.typing import FloatArray

_CONTINUUM_WARNING = (
    "The classes overlap and differ mainly in their overall level, so one continuum (a latent trait) may describe the "
    "data better."
)


def format_class_clause(classes: Sequence[int], singular_verb: str, plural_verb: str) -> str:
    """Return a subject and verb that agree in number, such as "Class 0 is" or "Classes 0, 2 are"."""
    subject = pluralize(len(classes), "Class", "Classes")
    return f"{subject} {format_list(classes)} {pluralize(len(classes), singular_verb, plural_verb)}"


def _compute_uncertainty_coefficient(joint: FloatArray) -> float:
    """Return the mutual information of the probability table `joint`, as a fraction of its row variable's entropy."""
    row_entropy = entr(joint.sum(axis=1)).sum()
    mutual_information = row_entropy + entr(joint.sum(axis=0)).sum() - entr(joint).sum()
    return float(np.clip(mutual_information / max(row_entropy, 1e-12), 0, 1))


def _compute_normal_bhattacharyya(means: FloatArray, covariances: FloatArray) -> float:
    """Return the Bhattacharyya distance of two normal distributions, given `means` (2, n) and `covariances`."""
    mean_covariance = covariances.mean(axis=0)
    difference = means[0] - means[1]
    log_det_ratio = np.linalg.slogdet(mean_covariance)[1] - np.linalg.slogdet(covariances)[1].mean()
    return float(difference @ np.linalg.solve(mean_covariance, difference) / 8 + log_det_ratio / 2)


class ClassSeparation:
    """Compares classes by their marginal distributions.

    The *separation* of a column is its mutual information with the class, as a fraction of the class entropy.
    """

    def __init__(self, mixture: FittedMixture, marginals: Mapping[int, Marginal]) -> None:
        self._mixture = mixture
        self._mixing_weights = mixture.mixing_weights
        # By column index: an array of shape (n_components, n_bins).
        self._bin_probabilities = {
            index: np.nan_to_num(marginal.bin_probabilities) for index, marginal in marginals.items()
        }

    def rank_columns(self, n_rows: float) -> dict[int, float]:
        """Return the separation by column index, largest first, corrected for its bias in a sample of `n_rows`."""
        weights = self._mixing_weights
        bias_per_level = (len(weights) - 1) / (2 * n_rows * max(entr(weights).sum(), 1e-12))
        separations = {}
        for index, probabilities in self._bin_probabilities.items():
            n_free_levels = max(len(self._mixture.schema.columns[index].levels) - 1, 0)
            separation = _compute_uncertainty_coefficient(weights[:, None] * probabilities)
            separations[index] = separation - bias_per_level * n_free_levels
        ranking = sorted(separations, key=lambda index: -separations[index])
        return {index: max(separations[index], 0.0) for index in ranking}

    def list_warnings(self, n_rows: float, stability: FloatArray) -> list[str]:
        """Return warnings about classes that are unstable, tiny, near duplicates, or defined by a single column."""
        n_components = len(self._mixing_weights)
        if not 1 < n_components <= WARNING_THRESHOLDS.max_interpreted_classes:
            return []
        messages = [
            f"Class {component} is unstable: its mean Jaccard index over bootstrap resamples is only "
            f"{stability[component]:.2f}."
            for component in np.flatnonzero(stability < MAX_UNSTABLE_JACCARD)
        ]
        messages += list_small_class_warnings(self._mixing_weights, n_rows, "rows")
        messages += [
            f"Classes {first} and {second} are near duplicates: their distributions differ little."
            for (first, second), distance in self._pairwise_distances.items()
            if distance < WARNING_THRESHOLDS.min_class_distance
        ]
        if self._is_continuum():
            messages.append(_CONTINUUM_WARNING)
        components_by_column = defaultdict[int, list[int]](list)
        for component in range(n_components):
            if (column_index := self._find_defining_column(component)) is not None:
                components_by_column[column_index].append(component)
        messages += [
            f"{format_class_clause(components, 'only restates', 'only restate')} one column, "
            f"{self._mixture.schema.names[index]!r}: the other columns carry almost no information about membership."
            for index, components in components_by_column.items()
        ]
        return messages

    def _find_defining_column(self, component: int) -> int | None:
        """Return the index of a column that nearly determines membership of `component`, if no other is informative."""
        if len(self._bin_probabilities) < 2:
            return None
        is_component = np.arange(len(self._mixing_weights)) == component
        membership_weights = np.where([is_component, ~is_component], self._mixing_weights, 0.0)
        *_, (second_information, _), (information, column_index) = sorted(
            (_compute_uncertainty_coefficient(membership_weights @ probabilities), index)
            for index, probabilities in self._bin_probabilities.items()
        )
        is_defining = (
            information > WARNING_THRESHOLDS.min_defining_information
            and second_information < WARNING_THRESHOLDS.max_incidental_information
        )
        return column_index if is_defining else None

    @cached_property
    def _pairwise_distances(self) -> dict[tuple[int, int], float]:
        """The Bhattacharyya distance of each pair of classes. It is a sum over independent sets of columns."""
        n_components = len(self._mixing_weights)
        numeric = self._mixture.components.get(NUMBERS)
        correlated_indices = [] if numeric is None or numeric.has_independent_columns else list(numeric.local_indices)
        matrix = np.zeros((n_components, n_components))
        for index, probabilities in self._bin_probabilities.items():
            if index not in correlated_indices:
                roots = np.sqrt(probabilities)
                matrix -= np.log(np.maximum(roots @ roots.T, 1e-300))
        distances = {pair: float(matrix[pair]) for pair in combinations(range(n_components), 2)}
        if numeric is not None and correlated_indices:
            covariances = numeric.compute_encoded_covariances(correlated_indices)
            means = np.transpose(
                [numeric.get_marginal(index).compute_encoded_moments()[0] for index in correlated_indices]
            )
            for pair in distances:
                distances[pair] += _compute_normal_bhattacharyya(means[list(pair)], covariances[list(pair)])
        return distances

    def _is_continuum(self) -> bool:
        """Return True if the classes overlap, and their mean ranks in the ordered columns are collinear."""
        thresholds = WARNING_THRESHOLDS
        columns = {index: self._mixture.schema.columns[index] for index in self._bin_probabilities}
        ordered_indices = [
            index for index, column in columns.items() if not column.is_categorical and len(column.levels) != 2
        ]
        if (
            len(ordered_indices) < 2
            or not any(column.levels for column in columns.values())
            or min(self._pairwise_distances.values()) > thresholds.max_continuum_distance
        ):
            return False
        mean_ranks = []
        for index in ordered_indices:
            probabilities = self._bin_probabilities[index]
            overall = self._mixing_weights @ probabilities
            mean_ranks.append(probabilities @ (overall.cumsum() - overall / 2) - 0.5)
        variances = np.linalg.svd(np.array(mean_ranks) * np.sqrt(self._mixing_weights), compute_uv=False) ** 2
        min_first_variance = thresholds.min_continuum_fraction * variances.sum()
        return bool(variances[0] > min_first_variance > thresholds.min_continuum_variance)


def list_small_class_warnings(mixing_weights: FloatArray, n_units: float, unit_name: str) -> list[str]:
    """Return a warning for each tiny class. `unit_name` is "rows" or "subjects"."""
    thresholds = WARNING_THRESHOLDS
    return [
        f"Class {component} is tiny: about {weight * n_units:,.0f} {unit_name}, or {weight:.1%} of the table."
        for component, weight in enumerate(mixing_weights)
        if weight < thresholds.min_class_weight
        or (weight * n_units < thresholds.min_class_rows and weight < thresholds.major_class_weight)
    ]
