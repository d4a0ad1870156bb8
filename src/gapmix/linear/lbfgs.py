"""Minimize the softmax objective by preconditioned L-BFGS, which reduces to Newton's method on small problems."""

from collections import deque
from typing import NamedTuple

import numpy as np

from gapmix.linear import preconditioning
from gapmix.linear.objective import SoftmaxObjective
from gapmix.linear.preconditioning import Preconditioner
from gapmix.parallel.threads import limit_blas_threads, raise_if_cancelled
from gapmix.utils.progress import report_progress
from gapmix.utils.typing import FloatArray

_HISTORY_SIZE = 20
_REFRESH_ITERATIONS = (8, 24, 72, 200, 500)  # when an approximate preconditioner may be rebuilt
_MAX_DECREMENT_RATIO = 0.02  # the exact Hessian is reused while each iteration shrinks the decrement by this factor
_RATE_WINDOW = 6  # iterations over which the rate of convergence is measured
_WINDOWS_TO_CONVERGENCE = 3  # no refresh if this many windows at the current rate reach the tolerance
_MIN_WARM_START_ROWS = 2000
_WARM_START_ROWS_PER_COEFFICIENT = 30
_WARM_START_ITERATIONS = 8
_NEWTON_TOLERANCE_FACTOR = 1e-3  # Newton's method converges quadratically, so a tighter tolerance costs little
_ARMIJO_CONSTANT = 1e-4
_RELATIVE_ROUNDING_ERROR = 1e-14

type _History = deque[tuple[FloatArray, FloatArray]]


class LBFGSResult(NamedTuple):
    """The final coefficients and objective value, the number of iterations, and whether `tol` was reached."""

    coefficients: FloatArray
    value: float
    n_iter: int
    converged: bool


def _compute_search_direction(
    gradient: FloatArray, history: _History, precondition: Preconditioner, scale: float
) -> FloatArray:
    """Run the L-BFGS two-loop recursion. Each pair in `history` is normalized to have an inner product of 1."""
    residual = gradient.copy()
    alphas = []
    for step, gradient_change in reversed(history):
        alphas.append(np.vdot(step, residual))
        residual -= alphas[-1] * gradient_change
    direction = scale * precondition(residual)
    for (step, gradient_change), alpha in zip(history, reversed(alphas), strict=True):
        direction += (alpha - np.vdot(gradient_change, direction)) * step
    return -direction


def _is_near_convergence(derivatives: list[float], tolerance: float) -> bool:
    """Return True if the recent rate of convergence reaches `tolerance` too soon to justify a new preconditioner."""
    rate = min(derivatives[-1] / derivatives[-1 - _RATE_WINDOW], 1.0)
    return bool(-derivatives[-1] * rate**_WINDOWS_TO_CONVERGENCE < tolerance)


def _run_line_search(
    objective: SoftmaxObjective,
    point: FloatArray,
    value: float,
    direction: FloatArray,
    derivative: float,
    previous_derivative: float,
) -> tuple[FloatArray, float, FloatArray] | None:
    """Backtrack along `direction`, whose directional derivative is `derivative`, until the Armijo condition holds.

    Return the new point, value and gradient, or None if rounding error prevents further progress.
    """
    step_size = 1.0
    while True:
        new_point = point + step_size * direction
        new_value, new_gradient = objective(new_point)
        if new_value <= value + _ARMIJO_CONSTANT * step_size * derivative:
            return new_point, new_value, new_gradient
        if not -step_size * derivative > _RELATIVE_ROUNDING_ERROR * abs(value):
            # The expected decrease is below rounding error, so accept a full step while the gradient still shrinks.
            is_progressing = step_size == 1 and derivative > previous_derivative
            return (new_point, new_value, new_gradient) if is_progressing else None
        quadratic_minimum = -derivative * step_size / (2 * (new_value - value - derivative * step_size))
        step_size *= min(0.5, max(0.1, quadratic_minimum))


def minimize_softmax_objective(
    objective: SoftmaxObjective, start: FloatArray | None = None, max_iter: int = 1000, tol: float = 1e-4
) -> LBFGSResult:
    """Minimize `objective` over coefficients of shape (n_inputs, n_classes).

    The result is never worse than `start`. Iteration stops when the norm of the mean gradient, in the metric of the
    inverse Hessian, is below `tol`.
    """
    point = np.zeros((objective.design.n_inputs, objective.n_classes)) if start is None else start
    if objective.n_classes < 2:
        return LBFGSResult(point, value=0.0, n_iter=1, converged=True)
    has_exact_hessian = preconditioning.is_exact_hessian_cheap(objective)
    is_newton = has_exact_hessian and not objective.data.is_partitioned
    tolerance = tol**2 * float(objective.weights.sum()) * (_NEWTON_TOLERANCE_FACTOR if has_exact_hessian else 1.0)
    derivatives = [-np.inf]
    history: _History = deque(maxlen=_HISTORY_SIZE)
    with limit_blas_threads():
        n_warm_start_rows = max(_MIN_WARM_START_ROWS, _WARM_START_ROWS_PER_COEFFICIENT * point.size)
        if start is None and is_newton and np.count_nonzero(objective.weights) > 4 * n_warm_start_rows:
            subsample = objective.subsample_rows(n_warm_start_rows)
            point = minimize_softmax_objective(subsample, point, max_iter=_WARM_START_ITERATIONS, tol=1.0).coefficients
        value, gradient = objective(point)
        precondition = preconditioning.build_preconditioner(objective, point, 0)
        scale = 1.0
        for iteration in range(max_iter):
            raise_if_cancelled()
            report_progress(f"iteration {iteration}")
            direction = _compute_search_direction(gradient, history, precondition, scale)
            if is_newton:
                is_stale = float(np.vdot(gradient, direction)) < _MAX_DECREMENT_RATIO * derivatives[-1]
            else:
                is_stale = iteration in _REFRESH_ITERATIONS and not _is_near_convergence(derivatives, tolerance)
            if is_stale:
                precondition = preconditioning.build_preconditioner(objective, point, iteration)
                scale = 1.0
                history.clear()
                direction = -precondition(gradient)
            derivative = float(np.vdot(gradient, direction))
            accepted = _run_line_search(objective, point, value, direction, derivative, derivatives[-1])
            if accepted is None:
                return LBFGSResult(point, value, n_iter=iteration + 1, converged=True)
            new_point, value, new_gradient = accepted
            step, gradient_change = new_point - point, new_gradient - gradient
            point, gradient = new_point, new_gradient
            derivatives.append(derivative)
            if -derivative < tolerance:
                return LBFGSResult(point, value, n_iter=iteration + 1, converged=True)
            curvature = float(np.vdot(step, gradient_change))
            if curvature > 0:
                history.append((step / np.sqrt(curvature), gradient_change / np.sqrt(curvature)))
                if not is_newton:
                    scale = curvature / float(np.vdot(gradient_change, precondition(gradient_change)))
    return LBFGSResult(point, value, n_iter=max_iter, converged=False)
