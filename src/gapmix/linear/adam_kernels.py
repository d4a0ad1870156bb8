"""The Adam update, used by `SoftmaxRegression.partial_fit` and by the neural network."""

import math

from gapmix.jit.decorators import noalloc_kernel
from gapmix.utils.typing import FloatArray

# The rows of the optimizer state.
PARAMETERS, FIRST_MOMENT, SECOND_MOMENT, AVERAGED_PARAMETERS = range(4)
N_STATE_ROWS = 4

# The complements are literals because ``1 - 0.9`` is not the float 0.1.
_BETA_1, _ONE_MINUS_BETA_1 = 0.9, 0.1
_BETA_2, _ONE_MINUS_BETA_2 = 0.999, 0.001
_EPSILON = 1e-8
_SUBNORMAL_OFFSET = 1e-100  # keeps the moments of an unused weight from decaying into slow subnormal floats


@noalloc_kernel
def apply_adam_update(
    state: FloatArray,
    gradient: FloatArray,
    l2_penalties: FloatArray,
    learning_rate: float,
    step: int,
    averaging_rate: float,
) -> None:
    """Apply Adam step number `step` (from 1) to `state`, of shape (4, n_parameters), and reset `gradient` to 0.

    The averaged parameters move the fraction `averaging_rate` of the way to the new parameters.
    """
    parameters, averaged = state[PARAMETERS], state[AVERAGED_PARAMETERS]
    first_moment, second_moment = state[FIRST_MOMENT], state[SECOND_MOMENT]
    step_size = learning_rate * math.sqrt(1 - _BETA_2**step) / (1 - _BETA_1**step)
    for i in range(len(gradient)):
        penalized_gradient = gradient[i] + l2_penalties[i] * parameters[i] + _SUBNORMAL_OFFSET
        first_moment[i] += _ONE_MINUS_BETA_1 * (penalized_gradient - first_moment[i])
        second_moment[i] += _ONE_MINUS_BETA_2 * (penalized_gradient * penalized_gradient - second_moment[i])
        parameters[i] -= step_size * first_moment[i] / (math.sqrt(second_moment[i]) + _EPSILON)
        averaged[i] += averaging_rate * (parameters[i] - averaged[i])
        gradient[i] = 0.0
