"""Derivatives and Newton steps for one softmax regression in each component, with optionally common effects."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gapmix.linear.newton import compute_newton_step
from gapmix.mixture.submodel import flatten_components
from gapmix.utils.typing import FloatArray

_MIN_RIDGE = 1e-9


@dataclass(frozen=True)
class ComponentLogits:
    """The layout of coefficients of shape (n_starts, *shape), which are log-odds against the first level.

    Attributes
    ----------
    shape : tuple of int
        (n_components, n_levels - 1, 1 + n_terms), with the intercept as the first term.
    has_common_effects : bool
        Whether all coefficients except the intercepts are the same in every component.
    max_abs_terms : ndarray of shape (1 + n_terms,)
        The maximum absolute value of each term.
    """

    shape: tuple[int, int, int]
    has_common_effects: bool
    max_abs_terms: FloatArray

    @cached_property
    def _expansion(self) -> FloatArray:
        """The 0/1 matrix (n_coefficients, n_parameters) that maps the free parameters to all coefficients."""
        indices = np.arange(np.prod(self.shape)).reshape(self.shape)
        if self.has_common_effects:
            indices[:, :, 1:] = indices[:1, :, 1:]
        parameter_indices = np.unique(indices.ravel(), return_inverse=True)[1]
        return np.eye(parameter_indices.max(initial=-1) + 1)[parameter_indices]

    @property
    def n_parameters(self) -> int:
        """The number of free parameters."""
        return self._expansion.shape[1]

    def reduce_gradient(self, gradient: FloatArray) -> FloatArray:
        """Convert a `gradient` with respect to the coefficients into one with respect to the free parameters."""
        return gradient.reshape(len(gradient), -1) @ self._expansion

    def expand_parameters(self, parameters: FloatArray) -> FloatArray:
        """Return the coefficients for the free `parameters` (n_starts, n_parameters)."""
        return (parameters @ self._expansion.T).reshape(len(parameters), *self.shape)

    def compute_expected_sums(
        self, weights: FloatArray, probabilities: FloatArray, terms: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return the expected sufficient statistics and the information of each component's regression.

        Parameters
        ----------
        weights : ndarray of shape (n_flat_components, n_rows)
        probabilities : ndarray of shape (n_flat_components, n_levels - 1, n_rows)
        terms : ndarray of shape (1 + n_terms, n_rows)

        Returns
        -------
        expected_sums : ndarray of shape (n_starts, *shape)
            The gradient is the observed sums minus these.
        information : ndarray of shape (n_starts, n_components, n, n)
            The negative Hessian with respect to the component's n coefficients.
        """
        n_components, n_logits, n_terms = self.shape
        n_starts = len(weights) // n_components
        expected_counts = weights[:, None] * probabilities
        covariances = np.eye(n_logits)[:, :, None] - probabilities[:, None]
        covariances *= expected_counts[:, :, None]
        term_products = flatten_components(terms[:, None] * terms)
        information = flatten_components(flatten_components(covariances)) @ term_products.T
        information = information.reshape(n_starts, n_components, n_logits, n_logits, n_terms, n_terms).swapaxes(3, 4)
        expected_sums = flatten_components(expected_counts) @ terms.T
        return (
            expected_sums.reshape(n_starts, *self.shape),
            information.reshape(n_starts, n_components, n_logits * n_terms, n_logits * n_terms),
        )

    def _bound_log_odds_change(self, step: FloatArray) -> FloatArray:
        """Bound the change in any log-odds from a `step` in the free parameters. The result broadcasts against it."""
        _, n_logits, n_terms = self.shape
        # The log-odds between two non-reference levels can change by twice the bound of each.
        bounds = np.abs(self.expand_parameters(step)) @ self.max_abs_terms * min(n_logits, 2)
        if self.has_common_effects:
            return bounds.max(axis=(1, 2), initial=0.0)[:, None]
        return bounds.max(axis=2, initial=0.0).repeat(n_logits * n_terms, axis=1)

    def compute_step(self, gradient: FloatArray, information: FloatArray, precision: float) -> FloatArray:
        """Return a damped Newton increment for the coefficients, which never decreases the objective.

        `gradient` must already include the ridge penalty with the given `precision`, and `information` must not.
        """
        n_components, n_logits, n_terms = self.shape
        expansions = self._expansion.reshape(n_components, n_logits * n_terms, self.n_parameters)
        penalty = (precision + _MIN_RIDGE) * self._expansion.T @ self._expansion
        step = compute_newton_step(
            self.reduce_gradient(gradient),
            (expansions.mT @ information @ expansions).sum(axis=1) + penalty,
            measure_step=self._bound_log_odds_change,
        )
        return self.expand_parameters(step)
