"""Approximate inverses of the softmax Hessian. They affect the speed of convergence, but not the minimum."""

from collections.abc import Callable

import numpy as np

from gapmix.distributions.formulas import factorize_inverse_hessian
from gapmix.linear.design import PADDING_INPUT
from gapmix.linear.objective import SoftmaxObjective
from gapmix.parallel.threads import map_in_threads
from gapmix.utils.resampling import sample_weighted_rows
from gapmix.utils.typing import FloatArray

type Preconditioner = Callable[[FloatArray], FloatArray]

_EVALUATIONS_PER_REFRESH = 40  # the cost allowed for building a preconditioner, in evaluations of the objective
_OPERATIONS_PER_CELL = 5  # dense operations that take as long as evaluating one cell for one class
_NEGLIGIBLE_OPERATIONS = 3e8
_MAX_BLOCK_INPUTS = 2000
_BLOCK_ROWS_PER_INPUT = 6
_MIN_BLOCK_ROWS = 2000


def _estimate_operation_budget(objective: SoftmaxObjective) -> float:
    """Return the number of floating-point operations that building a preconditioner may take."""
    design = objective.design
    # The sparse kernels process a full SIMD vector of classes.
    n_outputs = max(objective.n_classes, 8) if design.sparse_blocks else objective.n_classes
    n_cells = len(design) * (design.cells_per_row + 10) * n_outputs
    return _EVALUATIONS_PER_REFRESH * _OPERATIONS_PER_CELL * n_cells


def is_exact_hessian_cheap(objective: SoftmaxObjective) -> bool:
    """Return True if the exact Hessian can be recomputed at every iteration."""
    n_coefficients = objective.design.n_inputs * objective.n_free_classes
    cost = n_coefficients**2 * (len(objective.design) + 10 * n_coefficients)
    # Without a penalty the condition number is unbounded, so the exact Hessian gets a larger budget.
    fixed_budget = _NEGLIGIBLE_OPERATIONS / 10 if objective.penalties.any() else _NEGLIGIBLE_OPERATIONS
    return cost < max(fixed_budget, _estimate_operation_budget(objective) / 20)


def build_preconditioner(objective: SoftmaxObjective, coefficients: FloatArray, iteration: int) -> Preconditioner:
    """Return a function that multiplies a gradient by the inverse Hessian at `coefficients`, or by an approximation."""
    if not is_exact_hessian_cheap(objective):
        return _extend_solver_to_all_classes(objective, _build_approximate_solver(objective, coefficients, iteration))
    root = factorize_inverse_hessian(objective.compute_hessian(coefficients))[0]
    return _extend_solver_to_all_classes(
        objective, lambda gradient: (root @ (gradient.ravel() @ root)).reshape(gradient.shape)
    )


def _extend_solver_to_all_classes(objective: SoftmaxObjective, solve: Preconditioner) -> Preconditioner:
    """Adapt `solve`, which acts on (n_free_classes, n_inputs) arrays, to gradients of shape (n_inputs, n_classes).

    Adding the same vector to every class leaves the softmax unchanged, so the result is centered over the classes.
    """

    def apply_preconditioner(gradient: FloatArray) -> FloatArray:
        result = np.zeros(gradient.shape)
        result[:, objective.free_classes] = solve(gradient[:, objective.free_classes].T).T
        result[PADDING_INPUT] = 0.0
        return result - result.mean(axis=1, keepdims=True) if objective.n_classes > 2 else result

    return apply_preconditioner


def _build_approximate_solver(objective: SoftmaxObjective, coefficients: FloatArray, iteration: int) -> Preconditioner:
    """Return the most accurate solver within budget: one Hessian block per class, one shared block, or a diagonal."""
    probabilities = objective.compute_probabilities(coefficients)[objective.free_classes]
    hessian_weights = objective.weights * (probabilities * (1 - probabilities) + 1e-9)
    n_inputs = objective.design.n_inputs
    n_rows = min(len(objective.design), max(_BLOCK_ROWS_PER_INPUT * n_inputs, _MIN_BLOCK_ROWS))
    block_cost = n_inputs**2 * (n_rows + 3 * n_inputs)
    budget = max(_estimate_operation_budget(objective), _NEGLIGIBLE_OPERATIONS)
    # An expensive block is deferred until the iterations so far have cost about as much.
    if n_inputs > _MAX_BLOCK_INPUTS or block_cost > min(max(0.1, iteration / 32), 3) * budget:
        return _build_diagonal_solver(objective, hessian_weights.mean(axis=0))
    if iteration == 0 or len(hessian_weights) * block_cost > budget:
        hessian_weights = hessian_weights.mean(axis=0, keepdims=True)
    inverses = np.array(
        map_in_threads(lambda weights: _invert_hessian_block(objective, weights, n_rows), list(hessian_weights))
    )
    if len(inverses) == 1:
        return lambda gradient: gradient @ inverses[0]
    return lambda gradient: (inverses @ np.ascontiguousarray(gradient)[:, :, None])[:, :, 0]


def _invert_hessian_block(objective: SoftmaxObjective, hessian_weights: FloatArray, n_rows: int) -> FloatArray:
    """Invert one class's Hessian block, estimated from `n_rows` rows sampled in proportion to `hessian_weights`."""
    rows, weights = sample_weighted_rows(hessian_weights, n_rows, np.random.default_rng(0))
    inputs = objective.design.densify_rows(rows)
    inputs *= np.sqrt(weights)[:, None]
    block = inputs.T @ inputs
    # A subsample can miss a rare input entirely, so every input gets a fraction of one row's weight.
    damping = weights.min() * 0.3 / np.sqrt(len(block)) if len(rows) < len(hessian_weights) else 0.0
    block.flat[:: len(block) + 1] += objective.penalties + 1e-10 * block.diagonal() + damping + 1e-12 * block[-1, -1]
    return np.asarray(np.linalg.inv(block), dtype=np.float64)


def _build_diagonal_solver(objective: SoftmaxObjective, hessian_weights: FloatArray) -> Preconditioner:
    """Return a solver that is diagonal in the centered inputs. Centering decouples them from the intercept."""
    sums, squares = objective.design.compute_moments(hessian_weights)
    means = np.append(sums[:-1] / sums[-1], 0.0)
    diagonal = np.maximum(squares - sums * means, 1e-9 * squares) + objective.penalties
    # Without damping, rare inputs with a small penalty take steps far outside the range of the quadratic model.
    diagonal += 1e-3 * np.median(diagonal) + 1e-12 * sums[-1]

    def solve_diagonal(gradient: FloatArray) -> FloatArray:
        step = (gradient - gradient[:, -1:] * means) / diagonal
        step[:, -1] -= step @ means
        return step

    return solve_diagonal
