"""Estimating equations of the structural model: classes on covariates, and outcomes on classes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol, Self

import numpy as np

from gapmix.analysis.latent_class.first_step import FINITE_DIFFERENCE_STEP, FirstStep
from gapmix.analysis.missing_data.pooling import compute_total_variance
from gapmix.distributions.formulas import compute_softmax_hessian, factorize_inverse_hessian
from gapmix.linear.newton import compute_newton_step
from gapmix.utils.arrays import log_softmax
from gapmix.utils.typing import FloatArray

_MAX_ITERATIONS = 3000
_PARAMETER_TOLERANCE = 1e-9
_MAX_NEWTON_STEP = 2.0
_RIDGE_PER_ROW = 1e-10
_MIN_VARIANCE = 1e-8
_VARIANCE_FLOOR_MARGIN = 1.001  # a variance within this factor of the floor is treated as fixed


class EstimatingEquations(Protocol):
    """Estimating equations for a parameter vector, given responsibilities of shape (n_units, n_classes)."""

    @property
    def n_parameters(self) -> int:
        """The length of the parameter vector."""

    def compute_log_likelihood(self, parameters: FloatArray) -> FloatArray | float:
        """Return this submodel's term of the log-joint, broadcastable to (n_units, n_classes)."""

    def compute_scores(self, parameters: FloatArray, responsibilities: FloatArray) -> FloatArray:
        """Return each unit's contribution to the equations, with shape (n_units, n_parameters)."""

    def update_parameters(self, parameters: FloatArray, weighted_responsibilities: FloatArray) -> FloatArray:
        """Return the M-step solution, or one step toward it, for responsibilities multiplied by the unit weights."""


@dataclass(frozen=True)
class MembershipEquations:
    """A multinomial logistic regression of the class on `terms` (n_units, n_terms), with class 0 as the reference."""

    terms: FloatArray
    n_classes: int

    @property
    def n_parameters(self) -> int:
        return (self.n_classes - 1) * self.terms.shape[1]

    def compute_log_likelihood(self, parameters: FloatArray) -> FloatArray:
        logits = np.zeros((self.n_classes, len(self.terms)))
        logits[1:] = parameters.reshape(self.n_classes - 1, -1) @ self.terms.T
        return log_softmax(logits, axis=0).T

    def compute_scores(self, parameters: FloatArray, responsibilities: FloatArray) -> FloatArray:
        residuals = (responsibilities - np.exp(self.compute_log_likelihood(parameters)))[:, 1:]
        return (residuals[:, :, None] * self.terms[:, None]).reshape(len(residuals), -1)

    def update_parameters(self, parameters: FloatArray, weighted_responsibilities: FloatArray) -> FloatArray:
        weights = weighted_responsibilities.sum(axis=1, keepdims=True)
        probabilities = np.exp(self.compute_log_likelihood(parameters))[:, 1:]
        gradient = (weighted_responsibilities[:, 1:] - weights * probabilities).T @ self.terms
        return parameters + compute_newton_step(
            gradient.ravel(),
            compute_softmax_hessian(probabilities.T, self.terms.T, weights[:, 0]),
            ridge=_RIDGE_PER_ROW * weights.sum(),
            measure_step=lambda step: np.abs(step).max(),
            max_length=_MAX_NEWTON_STEP,
        )


@dataclass(frozen=True)
class MeanEquations:
    """Weighted least squares for an outcome's mean in each class.

    The parameter vector starts with the flattened coefficients of shape (n_predictors, n_values).

    Attributes
    ----------
    values : ndarray of shape (n_units, n_values)
        A standardized numeric outcome, or a one-hot categorical outcome; 0 where missing.
    observed_mask : ndarray of shape (n_units, 1)
        1.0 where the outcome is observed, and otherwise 0.0.
    predictors : ndarray of shape (n_units, n_classes, n_predictors)
        Each unit's predictors under each class. The first `n_classes` predictors are class indicators.
    """

    values: FloatArray
    observed_mask: FloatArray
    predictors: FloatArray

    @property
    def n_parameters(self) -> int:
        return self.predictors.shape[2] * self.values.shape[1]

    def _predict_means(self, parameters: FloatArray) -> FloatArray:
        n_predictors = self.predictors.shape[2]
        return self.predictors @ parameters[: n_predictors * self.values.shape[1]].reshape(n_predictors, -1)

    def compute_log_likelihood(self, parameters: FloatArray) -> FloatArray | float:
        return 0.0

    def compute_scores(self, parameters: FloatArray, responsibilities: FloatArray) -> FloatArray:
        weights = (responsibilities * self.observed_mask)[:, :, None]
        residuals = (self.values[:, None] - self._predict_means(parameters)) * weights
        return (self.predictors.mT @ residuals).reshape(len(residuals), -1)

    def update_parameters(self, parameters: FloatArray, weighted_responsibilities: FloatArray) -> FloatArray:
        weighted_predictors = self.predictors * (weighted_responsibilities * self.observed_mask)[:, :, None]
        gram = np.tensordot(weighted_predictors, self.predictors, ((0, 1), (0, 1)))
        return np.linalg.lstsq(gram, weighted_predictors.sum(axis=1).T @ self.values)[0].ravel()


class CategoricalOutcomeEquations(MeanEquations):
    """The likelihood equations of a categorical outcome."""

    def compute_log_likelihood(self, parameters: FloatArray) -> FloatArray:
        probabilities = np.einsum("rkl,rl->rk", self._predict_means(parameters), self.values)
        return self.observed_mask * np.log(np.maximum(probabilities, 1e-300))


class NormalOutcomeEquations(MeanEquations):
    """The likelihood equations of a normal outcome. One log-variance per class follows the coefficients."""

    @cached_property
    def _variance_floor(self) -> float:
        """The variance of rounding to the outcome's resolution, which prevents a degenerate class."""
        resolution = float(np.diff(np.unique(self.values[self.observed_mask > 0])).min(initial=1.0))
        return max(resolution**2 / 12, _MIN_VARIANCE)

    @property
    def n_parameters(self) -> int:
        return sum(self.predictors.shape[1:])

    def _compute_squared_residuals(self, parameters: FloatArray) -> FloatArray:
        return (self.values - self._predict_means(parameters)[:, :, 0]) ** 2

    def _extract_variances(self, parameters: FloatArray) -> FloatArray:
        return np.exp(parameters[self.predictors.shape[2] :])

    def compute_log_likelihood(self, parameters: FloatArray) -> FloatArray:
        variances = self._extract_variances(parameters)
        return -0.5 * self.observed_mask * (self._compute_squared_residuals(parameters) / variances + np.log(variances))

    def compute_scores(self, parameters: FloatArray, responsibilities: FloatArray) -> FloatArray:
        variances = self._extract_variances(parameters)
        variance_scores = (
            responsibilities * self.observed_mask * (self._compute_squared_residuals(parameters) / variances - 1)
        )
        is_free = variances > _VARIANCE_FLOOR_MARGIN * self._variance_floor
        coefficient_scores = super().compute_scores(parameters, responsibilities / variances)
        return np.hstack([coefficient_scores, np.where(is_free, variance_scores, 0.0)])

    def update_parameters(self, parameters: FloatArray, weighted_responsibilities: FloatArray) -> FloatArray:
        precision_weights = weighted_responsibilities / self._extract_variances(parameters)
        coefficients = super().update_parameters(parameters, precision_weights)
        weights = weighted_responsibilities * self.observed_mask
        sums_of_squares = (weights * self._compute_squared_residuals(coefficients)).sum(axis=0)
        variances = sums_of_squares / np.maximum(weights.sum(axis=0), 1e-300)
        return np.append(coefficients, np.log(np.maximum(variances, self._variance_floor)))


class StructuralEstimate(NamedTuple):
    """A vector of point estimates and its covariance matrix."""

    values: FloatArray
    covariance: FloatArray

    @classmethod
    def from_imputations(cls, estimates: Sequence[Self]) -> Self:
        """Pool the estimates from imputed tables by Rubin's rules. A single estimate is returned unchanged."""
        if len(estimates) == 1:
            return estimates[0]
        values = np.array([estimate.values for estimate in estimates])
        within = np.array([estimate.covariance for estimate in estimates]).mean(axis=0)
        return cls(values.mean(axis=0), compute_total_variance(within, np.cov(values.T), len(estimates)))

    def apply_contrasts(self, contrasts: FloatArray) -> StructuralEstimate:
        """Return the linear combinations `contrasts` (n_contrasts, n_leading) of the first `n_leading` estimates."""
        n_leading = contrasts.shape[1]
        return StructuralEstimate(
            contrasts @ self.values[:n_leading], contrasts @ self.covariance[:n_leading, :n_leading] @ contrasts.T
        )

    @property
    def std_errors(self) -> FloatArray:
        """The standard errors."""
        return np.sqrt(np.maximum(self.covariance.diagonal(), 0.0))


def _clip_covariance(covariance: FloatArray, lower_bound: FloatArray) -> FloatArray:
    """Return the elementwise maximum of two covariance matrices in the basis that diagonalizes both."""
    inverse_root = factorize_inverse_hessian(lower_bound + covariance, 1e-12)[0]
    eigenvalues, eigenvectors = np.linalg.eigh(inverse_root.T @ (covariance - lower_bound) @ inverse_root)
    basis = (lower_bound + covariance) @ inverse_root @ eigenvectors
    return lower_bound + basis * np.maximum(eigenvalues, 0.0) @ basis.T


def fit_structural_model(
    first_step: FirstStep, submodels: Sequence[EstimatingEquations], unit_mask: FloatArray
) -> StructuralEstimate:
    """Solve the equations of all `submodels` by EM, using the units where `unit_mask` is 1.0.

    The sandwich covariance of the result includes the sampling variance of the first step.
    """
    context = first_step.context
    weights = context.weights * unit_mask
    parameter_bounds = np.cumsum([submodel.n_parameters for submodel in submodels])

    def split_parameters(parameters: FloatArray) -> Iterator[tuple[EstimatingEquations, FloatArray]]:
        return zip(submodels, np.split(parameters, parameter_bounds[:-1]), strict=True)

    def run_e_step(parameters: FloatArray, state: FloatArray) -> FloatArray:
        log_joint = np.zeros((len(weights), context.n_classes))
        for submodel, block in split_parameters(parameters):
            log_joint += submodel.compute_log_likelihood(block)
        return first_step.compute_responsibilities(state, log_joint)

    def run_m_step(parameters: FloatArray, responsibilities: FloatArray) -> FloatArray:
        weighted = responsibilities * weights[:, None]
        blocks = [submodel.update_parameters(block, weighted) for submodel, block in split_parameters(parameters)]
        return np.concatenate(blocks)

    def compute_scores(parameters: FloatArray, state: FloatArray = first_step.state) -> FloatArray:
        responsibilities = run_e_step(parameters, state)
        blocks = [submodel.compute_scores(block, responsibilities) for submodel, block in split_parameters(parameters)]
        return np.hstack(blocks) * unit_mask[:, None]

    estimates = run_m_step(np.zeros(parameter_bounds[-1]), context.compute_posterior())
    for _ in range(_MAX_ITERATIONS):
        previous_estimates = estimates
        estimates = run_m_step(estimates, run_e_step(estimates, first_step.state))
        if np.abs(estimates - previous_estimates).max() < _PARAMETER_TOLERANCE:
            break

    scores = compute_scores(estimates)
    steps = FINITE_DIFFERENCE_STEP * np.eye(len(estimates))
    jacobian = np.array(
        [weights @ (compute_scores(estimates + step) - scores) / FINITE_DIFFERENCE_STEP for step in steps]
    )
    inverse_jacobian = np.linalg.pinv(jacobian, 1e-13)
    first_step_influence = (
        first_step.compute_influence(lambda state: weights @ compute_scores(estimates, state)) @ inverse_jacobian
    )
    direct_influence = scores @ inverse_jacobian
    naive_covariance = context.design.compute_variance(direct_influence)
    if not context.is_training_data:  # the first step used an independent sample, so the two variances add
        first_step_covariance = context.design.compute_variance(first_step_influence)
        return StructuralEstimate(
            estimates, naive_covariance + first_step_covariance * context.weights.sum() / context.model.n_samples_
        )
    covariance = context.design.compute_variance(direct_influence + first_step_influence)
    return StructuralEstimate(estimates, _clip_covariance(covariance, naive_covariance))
