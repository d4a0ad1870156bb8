"""Online training of softmax regression with mini-batch Adam."""

import math
from collections.abc import Sequence

import numpy as np

from gapmix.linear.adam_kernels import N_STATE_ROWS, PARAMETERS, apply_adam_update
from gapmix.linear.design import PADDING_INPUT
from gapmix.linear.objective import SoftmaxObjective
from gapmix.linear.thresholds import SOFTMAX_THRESHOLDS
from gapmix.utils.typing import FloatArray, IntArray


def run_adam_epoch(
    objective: SoftmaxObjective,
    state: FloatArray,
    batches: Sequence[IntArray],
    *,
    n_previous_steps: int,
    previous_weight: float,
    total_weight: float,
) -> FloatArray:
    """Take one Adam step for each of `batches`, and return the updated `state`, of shape (4, n_inputs, n_classes).

    `previous_weight` is the weight of the rows of all earlier calls, which sets the learning rate. `total_weight` also
    includes the rows of `objective`; the penalty is divided among that many rows.
    """
    batch_size = SOFTMAX_THRESHOLDS.partial_fit_batch_size
    first_free_class = objective.free_classes.start
    state = np.ascontiguousarray(state)
    mean_weight = objective.weights.mean() or 1.0
    penalties = (objective.penalties * batch_size * mean_weight / max(total_weight, 1e-300)).repeat(state.shape[2])
    n_previous_batches = previous_weight / mean_weight / batch_size
    for index, rows in enumerate(batches):
        gradient = objective.data.sample.compute_batch_loss(rows, state[PARAMETERS], first_free_class)[1]
        learning_rate = SOFTMAX_THRESHOLDS.partial_fit_learning_rate / math.sqrt(1 + index + n_previous_batches)
        step = n_previous_steps + index + 1
        apply_adam_update(state.reshape(N_STATE_ROWS, -1), gradient.ravel(), penalties, learning_rate, step, 0.0)
    state[PARAMETERS, PADDING_INPUT] = 0.0
    state[PARAMETERS, :, :first_free_class] = 0.0
    return state
