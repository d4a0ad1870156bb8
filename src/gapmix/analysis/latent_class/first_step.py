"""The first-step information that the stepwise estimators (three-step ML, BCH and two-step ML) condition on."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property

import numpy as np

from gapmix.analysis.latent_class.classification import assign_classes
from gapmix.analysis.latent_class.context import InferenceContext
from gapmix.analysis.latent_class.thresholds import THRESHOLDS
from gapmix.distributions.formulas import compute_posterior_mode
from gapmix.mixture.em.passes import PassChunk, map_posterior
from gapmix.mixture.model import LATENT, ParameterBatch, count_starts
from gapmix.utils.arrays import softmax
from gapmix.utils.errors import InputError
from gapmix.utils.memory import check_memory
from gapmix.utils.typing import FloatArray

FINITE_DIFFERENCE_STEP = 1e-6
_BYTES_PER_SCORE = 24.0  # three float64 arrays of shape (n_units, n_parameters) exist at once


class FirstStep(ABC):
    """The class information that a fitted measurement model passes to the structural model.

    Attributes
    ----------
    state : ndarray
        The first-step quantity that the structural model holds fixed. Each subclass defines it.
    is_likelihood : bool
        Whether the structural model is estimated by maximum likelihood, rather than by weighted least squares.
    """

    state: FloatArray
    is_likelihood = True

    def __init__(self, context: InferenceContext) -> None:
        self.context = context

    @abstractmethod
    def compute_responsibilities(self, state: FloatArray, log_joint: FloatArray) -> FloatArray:
        """Return each unit's class weights given the structural model's `log_joint`, both (n_units, n_classes)."""

    @abstractmethod
    def compute_influence(self, function: Callable[[FloatArray], FloatArray]) -> FloatArray:
        """Return each unit's influence on `function(state)`, with shape (n_units, n_outputs)."""

    @cached_property
    def _parameter_influence(self) -> FloatArray:
        """Each unit's influence on the first-step parameters, with shape (n_units, n_parameters)."""
        parameterization = self.context.parameterization
        n_bytes = _BYTES_PER_SCORE * parameterization.n_parameters * len(self.context.weights)
        check_memory(n_bytes, "A score for each row and parameter", "Use fewer rows.")
        return parameterization.compute_unit_scores() @ self.context.inverse_information.matrix

    def _compute_posteriors(self, batch: ParameterBatch) -> FloatArray:
        """Return the posterior under each start in `batch`, with shape (n_starts, n_units, n_classes)."""
        problem = self.context.problem
        row_shape = (batch[LATENT].mixing_weights.size,)
        posteriors = map_posterior(problem.model, batch, problem.table, PassChunk.compute_posterior, row_shape)
        return posteriors.reshape(len(posteriors), count_starts(batch), -1).swapaxes(0, 1)


class MLFirstStep(FirstStep):
    """Three-step ML (Vermunt, 2010). `state` is the error matrix, P(assigned class | true class)."""

    def __init__(self, context: InferenceContext, assignment: str) -> None:
        super().__init__(context)
        self.assignments, counts = assign_classes(context, assignment)
        self.state = compute_posterior_mode(counts, 0.0)
        if np.linalg.cond(self.state) > THRESHOLDS.max_error_matrix_condition:
            raise InputError(
                "The classification error matrix is singular, usually because no row is assigned to some class. "
                "Fit fewer classes."
            )

    def compute_responsibilities(self, state: FloatArray, log_joint: FloatArray) -> FloatArray:
        probabilities = softmax(log_joint, axis=1)
        return probabilities * (self.assignments / np.maximum(probabilities @ state, 1e-300) @ state.T)

    @cached_property
    def _error_matrix_influence(self) -> FloatArray:
        """Each unit's influence on the error matrix: directly through its counts, and through the parameters."""
        context = self.context

        def compute_error_matrices(batch: ParameterBatch) -> FloatArray:
            counts = self._compute_posteriors(batch).mT * context.weights @ self.assignments
            return compute_posterior_mode(counts, 0.0).reshape(len(counts), -1)

        posterior = context.compute_posterior()
        relative_posterior = posterior / (context.weights @ posterior)
        direct_influence = relative_posterior[:, :, None] * (self.assignments[:, None] - self.state)
        indirect_influence = self._parameter_influence @ context.parameterization.compute_jacobian(
            compute_error_matrices
        )
        return direct_influence.reshape(len(direct_influence), -1) + indirect_influence

    def compute_influence(self, function: Callable[[FloatArray], FloatArray]) -> FloatArray:
        base_value = function(self.state)
        steps = FINITE_DIFFERENCE_STEP * np.eye(self.state.size).reshape(-1, *self.state.shape)
        jacobian = np.array([(function(self.state + step) - base_value) / FINITE_DIFFERENCE_STEP for step in steps])
        return self._error_matrix_influence @ jacobian


class BCHFirstStep(MLFirstStep):
    """Assignments weighted by the inverse of the error matrix (Bolck, Croon and Hagenaars, 2004)."""

    is_likelihood = False

    def compute_responsibilities(self, state: FloatArray, log_joint: FloatArray) -> FloatArray:
        return self.assignments @ np.linalg.inv(state)


class LikelihoodFirstStep(FirstStep):
    """Two-step ML (Bakk and Kuha, 2018). `state` is each unit's log-likelihood per class, up to a constant."""

    def __init__(self, context: InferenceContext) -> None:
        super().__init__(context)
        self.state = self._compute_log_likelihoods(context.parameters)[0]

    def _compute_log_likelihoods(self, batch: ParameterBatch) -> FloatArray:
        mixing_weights = self.context.problem.model.latent.compute_mixing_weights(batch[LATENT])
        return np.log(np.maximum(self._compute_posteriors(batch), 1e-300) / mixing_weights[:, None])

    def compute_responsibilities(self, state: FloatArray, log_joint: FloatArray) -> FloatArray:
        return softmax(state + log_joint, axis=1)

    def compute_influence(self, function: Callable[[FloatArray], FloatArray]) -> FloatArray:
        jacobian = self.context.parameterization.compute_jacobian(
            lambda batch: np.array([function(state) for state in self._compute_log_likelihoods(batch)])
        )
        return self._parameter_influence @ jacobian
