"""The design matrix that all conditional models share, and its current value in each chain.

A *term* is a function of one column. A *feature* is a row of the design matrix: a term, a term's cluster mean, or a
product of two terms. Column indices refer to `MatrixLayout.columns`.
"""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
lazy from scipy.sparse import csr_array

from gapmix.imputation.multiple.derived import evaluate_numeric_formula
from gapmix.imputation.multiple.thresholds import THRESHOLDS
from gapmix.query.formula import Formula, get_column_indices
from gapmix.utils.typing import BoolArray, FloatArray, IntArray

_MAX_EXPONENT = 300


class MiceTerm(NamedTuple):
    """A standardized numeric column or its logarithm, or the centered indicator of a level.

    Attributes
    ----------
    column_index : int
    level_code : float or None
        The level that the term indicates. None for a numeric term.
    log_offset : float or None
        The constant that is added before taking the logarithm. None for no logarithm.
    center, scale : float
    log_floor : float
        The minimum argument of the logarithm.
    bounds : tuple
        The range to which the term is clipped as a factor of a product.
    """

    column_index: int
    level_code: float | None = None
    log_offset: float | None = None
    center: float = 0.0
    scale: float = 1.0
    log_floor: float = 0.0
    bounds: tuple[float, float] = (-1.0, 1.0)

    @classmethod
    def from_observed(cls, column_index: int, observed: FloatArray, log_offset: float | None = None) -> MiceTerm:
        """Return the numeric term that has mean 0 and variance 1 on the `observed` values."""
        term = cls(column_index, log_offset=log_offset, log_floor=(observed.min() + (log_offset or 0)) / 1e3)
        values = term.transform(observed)
        term = term._replace(center=float(values.mean()), scale=float(values.std()) or 1.0)
        low, high = term.transform(np.array([observed.min(), observed.max()])).tolist()
        margin = THRESHOLDS.extrapolation_margin * (high - low)
        return term._replace(bounds=(low - margin, high + margin))

    def transform(self, cells: FloatArray) -> FloatArray:
        """Return the term's values for `cells` of any shape."""
        if self.level_code is not None:
            return (cells == self.level_code) - self.center
        if self.log_offset is not None:
            cells = np.log(np.maximum(cells + self.log_offset, self.log_floor))
        return (cells - self.center) / self.scale

    def inverse_transform(self, term_values: FloatArray) -> FloatArray:
        """Convert a numeric term's values back to the column's units."""
        values = term_values * self.scale + self.center
        return values if self.log_offset is None else np.exp(np.minimum(values, _MAX_EXPONENT)) - self.log_offset


INTERCEPT_TERM = MiceTerm(column_index=-1)


@dataclass(frozen=True)
class ClusterIndex:
    """The 0-based cluster code of each row."""

    codes: IntArray

    @cached_property
    def sizes(self) -> IntArray:
        """The number of rows in each cluster."""
        return np.bincount(self.codes)

    @cached_property
    def first_rows(self) -> IntArray:
        """The index of each cluster's first row."""
        return np.unique(self.codes, return_index=True)[1]

    @cached_property
    def _membership(self) -> csr_array:
        return csr_array((np.ones(len(self.codes)), (self.codes, np.arange(len(self.codes)))))

    def sum_by_cluster(self, values: FloatArray) -> FloatArray:
        """Reduce `values` (..., n_rows) to sums (..., n_clusters)."""
        return (self._membership @ values.reshape(-1, len(self.codes)).T).T.reshape(*values.shape[:-1], -1)


@dataclass
class MiceDesign:
    """The features of the design matrix, in order: terms, cluster means of terms, and products of terms.

    Attributes
    ----------
    terms : list of MiceTerm
        The first is the intercept.
    derived : mapping
        The formula of each derived column, in dependency order.
    clusters : ClusterIndex or None
    averaged_terms : list of int
        The terms whose cluster means are features.
    products : list of tuple
        The pairs of terms whose products are features.
    clipped_terms : set of int
        The terms on a different scale from the one on which their column is sampled. They are clipped to their bounds,
        because otherwise repeated conversion between the log scale and the original scale could diverge.
    """

    terms: list[MiceTerm]
    derived: Mapping[int, Formula]
    clusters: ClusterIndex | None = None
    averaged_terms: list[int] = field(default_factory=list)
    products: list[tuple[int, int]] = field(default_factory=list)
    clipped_terms: set[int] = field(default_factory=set)

    @property
    def n_main_effects(self) -> int:
        """The number of features before the products."""
        return len(self.terms) + len(self.averaged_terms)

    @property
    def n_features(self) -> int:
        """The number of features."""
        return self.n_main_effects + len(self.products)

    @cached_property
    def terms_by_column(self) -> dict[int, list[int]]:
        """The indices of each column's terms."""
        term_indices: dict[int, list[int]] = {}
        for index, term in enumerate(self.terms):
            term_indices.setdefault(term.column_index, []).append(index)
        return term_indices

    def add_product(self, factors: Sequence[int]) -> int:
        """Add the product of two terms unless it exists, and return its feature index."""
        pair = min(factors), max(factors)
        if pair not in self.products:
            self.products.append(pair)
        return self.n_main_effects + self.products.index(pair)

    def get_source_columns(self, feature: int) -> list[int]:
        """Return the column of each term from which `feature` is computed."""
        if feature < len(self.terms):
            return [self.terms[feature].column_index]
        if feature < self.n_main_effects:
            return [self.terms[self.averaged_terms[feature - len(self.terms)]].column_index]
        return [self.terms[term].column_index for term in self.products[feature - self.n_main_effects]]

    def list_dependent_columns(self, column_index: int) -> list[int]:
        """Return `column_index`, followed by the derived columns that depend on it directly or indirectly."""
        dependents = [column_index]
        for target, formula in self.derived.items():
            if get_column_indices(formula).intersection(dependents):
                dependents.append(target)
        return dependents

    def list_dependent_features(self, column_index: int) -> list[int]:
        """Return the features that change when the column changes."""
        dependents = set(self.list_dependent_columns(column_index))
        return [
            feature for feature in range(self.n_features) if dependents.intersection(self.get_source_columns(feature))
        ]

    def iter_features(
        self, cells: Mapping[int, FloatArray], get_unchanged_term: Callable[[int], FloatArray]
    ) -> Iterator[tuple[int, FloatArray]]:
        """Yield ``(feature, values)`` for each term and product that depends on the columns in `cells`.

        `get_unchanged_term` returns the values of a term of any other column.
        """
        term_values = {
            term: self.terms[term].transform(values)
            for column_index, values in cells.items()
            for term in self.terms_by_column.get(column_index, ())
        }
        for term, values in term_values.items():
            yield term, values.clip(*self.terms[term].bounds) if term in self.clipped_terms else values
        for feature, pair in enumerate(self.products, self.n_main_effects):
            if pair[0] in term_values or pair[1] in term_values:
                first, second = (
                    (term_values[term] if term in term_values else get_unchanged_term(term)).clip(
                        *self.terms[term].bounds
                    )
                    for term in pair
                )
                yield feature, first * second


class ChainState:
    """The current completed table and design matrix of each chain in a batch.

    Attributes
    ----------
    cells : ndarray of shape (n_chains, n_columns, n_rows)
    features : ndarray of shape (n_chains, n_features, n_rows)
    missing_mask : ndarray of shape (n_columns, n_rows)
    """

    def __init__(self, design: MiceDesign, cells: FloatArray, missing_mask: BoolArray, n_chains: int) -> None:
        self.design = design
        self.missing_mask = missing_mask
        self.cells = np.tile(cells, (n_chains, 1, 1))
        self.features = np.ones((n_chains, design.n_features, cells.shape[1]))
        for feature, values in design.iter_features(dict(enumerate(cells)), lambda term: self.features[0, term]):
            self.features[:, feature] = values
        self._update_cluster_means(range(len(design.terms)))

    @property
    def n_chains(self) -> int:
        """The number of chains."""
        return len(self.cells)

    def _update_cluster_means(self, changed_terms: Container[int]) -> None:
        clusters = self.design.clusters
        if clusters is None:
            return
        for feature, term in enumerate(self.design.averaged_terms, len(self.design.terms)):
            if term in changed_terms:
                means = clusters.sum_by_cluster(self.features[:, term]) / clusters.sizes
                self.features[:, feature] = means.take(clusters.codes, axis=1)

    def propagate_values(self, column_index: int, rows: IntArray, values: FloatArray) -> dict[int, FloatArray]:
        """Return, by column, `values` (n_chains, len(rows), n_proposals) and the derived values that they imply."""
        cells = {column_index: values}
        for target in self.design.list_dependent_columns(column_index)[1:]:
            formula = self.design.derived[target]
            current = {
                index: self.cells[:, index].take(rows, axis=1)[..., None]
                for index in {target, *get_column_indices(formula)}
            }
            computed = evaluate_numeric_formula(formula, current | cells)
            is_updated = self.missing_mask[target, rows, None] & np.isfinite(computed)
            cells[target] = np.where(is_updated, computed, current[target])
        return cells

    def iter_changed_features(
        self, cells: Mapping[int, FloatArray], rows: IntArray
    ) -> Iterator[tuple[int, FloatArray]]:
        """Yield the ``(feature, values)`` that the result of `propagate_values` would give in `rows`."""
        return self.design.iter_features(cells, lambda term: self.features[:, term].take(rows, axis=1)[..., None])

    def write_cells(self, column_index: int, rows: IntArray, values: FloatArray) -> None:
        """Set a column to `values` (n_chains, len(rows)) in `rows`, and update derived columns and features."""
        cells = self.propagate_values(column_index, rows, values[..., None])
        changed_features = []
        for feature, feature_values in self.iter_changed_features(cells, rows):
            self.features[:, feature, rows] = feature_values[..., 0]
            changed_features.append(feature)
        for index, column_values in cells.items():
            self.cells[:, index, rows] = column_values[..., 0]
        self._update_cluster_means(changed_features)
