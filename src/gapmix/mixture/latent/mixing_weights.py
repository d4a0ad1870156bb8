"""Mixing weights that are constant, or restricted by each row's class label."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gapmix.data.encoding.encoded_table import EncodedTable
from gapmix.distributions.formulas import compute_posterior_mode, divide_with_fallback
from gapmix.jit import replay
from gapmix.mixture.latent.base import LatentStructure
from gapmix.mixture.simplex import build_simplex_parameterization, compute_simplex_mode
from gapmix.mixture.submodel import MIN_PROBABILITY, LocalParameterization, flatten_components
from gapmix.utils.records import stored
from gapmix.utils.typing import FloatArray, IntArray

_LOG_ZERO = -1e200  # Finite, so that differences of log-probabilities are never NaN.
_MIN_LABEL_PROBABILITY = 1e-12


@stored("shares", shares="mixing_weights")
class MixingParameters(NamedTuple):
    """Mixing weights of shape (n_starts, n_components)."""

    mixing_weights: FloatArray


class MixingStatistics(NamedTuple):
    """The total weight of each component's rows, of shape (n_starts, n_components)."""

    component_sizes: FloatArray


class ConstantMixing(LatentStructure[MixingParameters, MixingStatistics, FloatArray, None], replayable=True):
    """One mixing weight for each component, with a symmetric Dirichlet prior."""

    is_constant = True

    @cached_property
    def _pseudo_counts(self) -> FloatArray:
        return np.full(self.n_components, float(self.prior.pseudo_rows))

    @property
    def n_parameters(self) -> int:
        return self.n_components - 1

    @property
    def budget_weight(self) -> float:
        return 5.0  # Accounts for normalizing the posterior, which every model does once.

    def make_pooled_parameters(self, n_starts: int) -> MixingParameters:
        return MixingParameters(np.full((n_starts, self.n_components), 1 / self.n_components))

    def prepare_pass(self, parameters: MixingParameters) -> FloatArray:
        """Return the log mixing weights."""
        return replay.log(parameters.mixing_weights)

    def open_chunk(self, prepared: FloatArray, table: EncodedTable, rows: slice) -> None:
        return None

    def write_log_weights(self, prepared: FloatArray, chunk: None, buffer: FloatArray) -> None:
        replay.fill_rows(prepared.reshape(-1), buffer[: prepared.size])

    def compute_statistics(self, prepared: FloatArray, chunk: None, posterior: FloatArray) -> MixingStatistics:
        return MixingStatistics(replay.sum_rows(posterior[: prepared.size]).reshape(prepared.shape))

    def run_m_step(self, statistics: MixingStatistics, previous: MixingParameters) -> MixingParameters:
        return MixingParameters(_normalize_sizes(statistics.component_sizes, self.prior.pseudo_rows))

    def compute_log_prior(self, prepared: FloatArray) -> FloatArray:
        return replay.sum_rows(prepared, self._pseudo_counts)

    def from_unconstrained(self, coordinates: tuple[FloatArray, ...]) -> MixingParameters:
        (roots,) = coordinates
        return MixingParameters(_normalize_sizes(replay.multiply(roots, roots)))

    def build_parameterization(
        self, parameters: MixingParameters, statistics: MixingStatistics
    ) -> LocalParameterization[MixingParameters, MixingStatistics]:
        return build_simplex_parameterization(
            MixingParameters,
            parameters.mixing_weights,
            statistics.component_sizes,
            segment_lengths=np.array([self.n_components]),
            pseudo_counts=self.prior.pseudo_rows,
        )


@stored("labelled_shares", shares="mixing_weights", labelled="label_probabilities")
class LabeledMixingParameters(NamedTuple):
    """Mixing weights, and the probability that a row of each component is labeled: both (n_starts, n_components)."""

    mixing_weights: FloatArray
    label_probabilities: FloatArray


@stored("labelled_share_statistics", sizes="component_sizes", labelled="labeled_sizes")
class LabeledMixingStatistics(NamedTuple):
    """The total weight of each component's rows, and of its labeled rows: both (n_starts, n_components)."""

    component_sizes: FloatArray
    labeled_sizes: FloatArray


@dataclass(frozen=True, eq=False)
class LabeledMixing(LatentStructure[LabeledMixingParameters, LabeledMixingStatistics, FloatArray, IntArray]):
    """Mixing weights of components that each belong to a class. A labeled row is restricted to its class's components.

    Attributes
    ----------
    component_classes : ndarray of shape (n_components,)
        The class index of each component, in nondecreasing order.
    class_prior : ndarray of shape (n_classes,) or None
        If given, the fixed class proportions.
    has_informative_labels : bool
        Whether the probability of being labeled depends on the class.
    """

    component_classes: IntArray
    class_prior: FloatArray | None
    has_informative_labels: bool

    @cached_property
    def _components_per_class(self) -> IntArray:
        return np.bincount(self.component_classes)

    def _sum_components_by_class(self, values: FloatArray) -> FloatArray:
        """Replace each entry of `values` (n_starts, n_components) by the sum over the components of its class."""
        counts = self._components_per_class
        return np.add.reduceat(values, counts.cumsum() - counts, axis=1).repeat(counts, axis=1)

    @property
    def n_parameters(self) -> int:
        n_classes = len(self._components_per_class)
        n_constraints = 1 if self.class_prior is None else n_classes
        n_label_probabilities = n_classes if self.has_informative_labels else 0
        return self.n_components - n_constraints + n_label_probabilities

    @property
    def budget_weight(self) -> float:
        return 6.0

    def make_pooled_parameters(self, n_starts: int) -> LabeledMixingParameters:
        ones = np.ones((n_starts, self.n_components))
        return self._make_parameters(ones, ones / 2)

    def prepare_pass(self, parameters: LabeledMixingParameters) -> FloatArray:
        """Return the log weights (n_starts, n_components, n_classes + 1) for each label, and last for no label."""
        log_weights = np.log(parameters.mixing_weights)[:, :, None]
        if self.has_informative_labels:
            label_probabilities = parameters.label_probabilities[:, :, None]
            if_labeled = log_weights + np.log(label_probabilities)
            if_unlabeled = log_weights + np.log1p(-label_probabilities)
        else:
            if_labeled = if_unlabeled = log_weights
        is_in_class = self.component_classes[:, None] == np.arange(len(self._components_per_class))
        return np.concatenate([np.where(is_in_class, if_labeled, _LOG_ZERO), if_unlabeled], axis=2)

    def open_chunk(self, prepared: FloatArray, table: EncodedTable, rows: slice) -> IntArray:
        """Return the labels of `rows`, which are -1 for unlabeled rows."""
        return table.labels[rows]

    def write_log_weights(self, prepared: FloatArray, chunk: IntArray, buffer: FloatArray) -> None:
        log_weights = flatten_components(prepared)
        log_weights.take(
            chunk, axis=1, out=buffer[: len(log_weights)], mode="wrap"
        )  # Label -1 wraps to the last entry.

    def compute_statistics(
        self, prepared: FloatArray, chunk: IntArray, posterior: FloatArray
    ) -> LabeledMixingStatistics:
        n_starts, n_components, _ = prepared.shape
        responsibilities = posterior[: n_starts * n_components]
        component_sizes = np.add.reduce(responsibilities, axis=1).reshape(n_starts, n_components)
        if self.has_informative_labels:
            labeled_sizes = np.einsum("kr,r->k", responsibilities, chunk >= 0).reshape(n_starts, n_components)
        else:
            labeled_sizes = component_sizes / 2
        return LabeledMixingStatistics(component_sizes, labeled_sizes)

    def run_m_step(
        self, statistics: LabeledMixingStatistics, previous: LabeledMixingParameters
    ) -> LabeledMixingParameters:
        component_sizes, labeled_sizes = statistics
        label_probabilities = divide_with_fallback(
            self._sum_components_by_class(labeled_sizes), self._sum_components_by_class(component_sizes), 0.5
        )
        return self._make_parameters(component_sizes, label_probabilities)

    def _make_parameters(self, component_sizes: FloatArray, label_probabilities: FloatArray) -> LabeledMixingParameters:
        """Normalize `component_sizes`, subject to `class_prior`, and clip `label_probabilities` to the open (0, 1)."""
        if self.class_prior is not None:
            within_class_weights = compute_posterior_mode(component_sizes, MIN_PROBABILITY, self._components_per_class)
            component_sizes = within_class_weights * self.class_prior[self.component_classes]
        return LabeledMixingParameters(
            mixing_weights=_normalize_sizes(component_sizes),
            label_probabilities=label_probabilities.clip(_MIN_LABEL_PROBABILITY, 1 - _MIN_LABEL_PROBABILITY),
        )

    def compute_log_prior(self, prepared: FloatArray) -> FloatArray:
        return np.zeros(len(prepared))

    def from_unconstrained(self, coordinates: tuple[FloatArray, ...]) -> LabeledMixingParameters:
        weight_roots, label_roots = coordinates
        return self._make_parameters(weight_roots**2, label_roots**2)


def _normalize_sizes(component_sizes: FloatArray, pseudo_count: float = 0.0) -> FloatArray:
    """Return the mixing weights for `component_sizes` (n_starts, n_components), each increased by `pseudo_count`."""
    n_components = component_sizes.shape[1]
    return compute_simplex_mode(
        component_sizes,
        pseudo_counts=np.full(n_components, float(pseudo_count)),
        segment_lengths=np.array([n_components]),
        fallback=np.zeros(n_components),
    )
