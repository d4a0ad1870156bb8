"""The damped Newton step of every logistic, softmax and Poisson regression.

A full Newton step can overshoot where the fitted probabilities are close to 0 or 1. Each caller therefore measures the
length of a step, usually as the largest change in a linear predictor, and the step is shortened accordingly.
"""

from collections.abc import Callable

import numpy as np

from gapmix.utils.typing import FloatArray

_MIN_LENGTH = 1e-300  # Avoids dividing by the length of a zero step.


def compute_newton_step(
    gradient: FloatArray,
    information: FloatArray,
    *,
    measure_step: Callable[[FloatArray], FloatArray | float],
    ridge: FloatArray | float = 0.0,
    max_length: float | None = None,
) -> FloatArray:
    """Return a damped Newton step toward the maximum of a concave objective, for one problem or a batch.

    Parameters
    ----------
    gradient : ndarray of shape (..., n_parameters)
        The gradient of the objective, including that of any penalty.
    information : ndarray of shape (..., n_parameters, n_parameters)
        The negative Hessian of the objective, without `ridge`.
    measure_step : callable
        Maps the undamped step to its `length`, as defined in `damp_newton_step`.
    ridge : float or ndarray of shape (..., 1, 1), default=0.0
        Added to the diagonal of `information`.
    max_length : float, optional
        Selects the damping, as in `damp_newton_step`.

    Returns
    -------
    ndarray of shape (..., n_parameters)
        The increment to add to the parameters.
    """
    regularized = information + ridge * np.eye(gradient.shape[-1])
    step = np.linalg.solve(regularized, gradient[..., None])[..., 0]
    return damp_newton_step(step, measure_step(step), max_length)


def damp_newton_step(step: FloatArray, length: FloatArray | float, max_length: float | None = None) -> FloatArray:
    """Return a Newton step shortened according to its length.

    Parameters
    ----------
    step : ndarray
        The undamped step.
    length : float or ndarray
        The length of `step`, which must broadcast against it.
    max_length : float, optional
        If given, a longer step is scaled to this length, as in a trust region. By default the step is multiplied by
        ``log1p(length) / length``. That cannot decrease the log-likelihood if `length` bounds the change in every
        log-odds or log-rate, because the Hessian then grows by a factor of at most ``exp(length)`` along the step.

    Returns
    -------
    ndarray
        The damped step, with the shape of `step`.
    """
    length = length + _MIN_LENGTH
    if max_length is None:
        return step * (np.log1p(length) / length)
    return step * np.minimum(1.0, max_length / length)
