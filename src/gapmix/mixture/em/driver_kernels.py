"""Kernels for the control flow of EM with squared extrapolation (SQUAREM; Varadhan and Roland, 2008).

Each start is a state machine, with one row in each array of a `MultiStartState`. Without acceleration, it stays in
`CHECK_CONVERGENCE` until it stops. An accelerated cycle has these stages:

1. `CHECK_CONVERGENCE`: an EM step, whose objective is tested for convergence.
2. `SECOND_STEP`: another EM step, which gives the cycle's third iterate.
3. `EXTRAPOLATE`: an extrapolation along the parabola through the three iterates.
4. `CHECK_EXTRAPOLATION`: an EM step from the extrapolated point, which is accepted only if the objective is no lower.
"""

import math
from typing import NamedTuple

from gapmix.jit.decorators import noalloc_kernel, noalloc_subkernel
from gapmix.jit.simd import replay_calls
from gapmix.utils.typing import FloatArray, IntArray

# The next action of a start. `SECOND_STEP` and `EXTRAPOLATE` also index the iterates that precede those stages.
CHECK_CONVERGENCE, SECOND_STEP, EXTRAPOLATE, CHECK_EXTRAPOLATION, STOPPED, CONVERGED = range(6)
CYCLE_LENGTH = 3
FIRST_EXTRAPOLATION_ITER = 2  # the unaccelerated steps before it determine the basin of attraction
INITIAL_MAX_STEP_LENGTH = 4.0
_MIN_MAX_STEP_LENGTH = INITIAL_MAX_STEP_LENGTH / 2
_STEP_LENGTH_FACTOR = 4.0

# A call table and three arrays that its calls read or write. See `replay_iterations`.
type RecordedStep = tuple[IntArray, FloatArray, FloatArray, FloatArray]


class MultiStartState(NamedTuple):
    """The state of a batch of starts. All arrays except `log` and `log_length` have one row per start."""

    stages: IntArray
    n_iter: IntArray
    points: FloatArray  # the flat parameters at which the next E-step runs
    iterates: FloatArray  # the three iterates of the current cycle
    step_lengths: FloatArray  # the maximum extrapolation step length, and the last step length
    objectives: FloatArray  # the objective at the cycle's first and second iterate
    e_step_outputs: FloatArray  # the flattened `EStepResult` of the final E-step; column 0 is the objective
    log: FloatArray  # one row per E-step: the start index, and its best objective so far
    log_length: IntArray  # shape (1,): the number of rows of `log` in use


@noalloc_subkernel
def _copy_vector(source: FloatArray, target: FloatArray) -> None:
    for index in range(len(source)):
        target[index] = source[index]


@noalloc_kernel
def advance_starts(
    state: MultiStartState,
    start_indices: IntArray,
    next_points: FloatArray,
    outputs: FloatArray,
    min_improvement: float,
    max_iter: int,
    last_extrapolation_iter: int,
) -> None:
    """Update `state` after an EM step of the starts in `start_indices`, where -1 marks the end of the batch.

    `next_points` and `outputs` hold the step's new parameters and flattened `EStepResult`, one row per batch entry.
    """
    stages, n_iter, points, iterates, step_lengths, objectives, e_step_outputs, log, log_length = state
    for batch_index in range(len(start_indices)):
        start = start_indices[batch_index]
        if start < 0:
            break
        stage, objective = stages[start], outputs[batch_index, 0]
        if stage == CHECK_CONVERGENCE:
            has_converged = not objective - objectives[start, 0] >= min_improvement  # a NaN objective stops too
            objectives[start, 0] = objective
            if has_converged or n_iter[start] >= max_iter:
                stage = CONVERGED if has_converged else STOPPED
                _copy_vector(outputs[batch_index], e_step_outputs[start])
            elif FIRST_EXTRAPOLATION_ITER <= n_iter[start] <= last_extrapolation_iter:
                stage = SECOND_STEP
                _copy_vector(points[start], iterates[start, 0])
        elif stage == SECOND_STEP:
            stage, objectives[start, 1] = EXTRAPOLATE, objective
        elif objective >= objectives[start, 1]:
            # Accept the extrapolation, and raise the maximum step length if it was reached.
            stage = CHECK_CONVERGENCE
            step_lengths[start, 0] *= _STEP_LENGTH_FACTOR if step_lengths[start, 1] >= step_lengths[start, 0] else 1.0
        else:
            # Reject the extrapolation, and continue from the third iterate with a lower maximum step length.
            stage, objective = CHECK_CONVERGENCE, objectives[start, 1]
            reduced_length = step_lengths[start, 1] / _STEP_LENGTH_FACTOR
            step_lengths[start, 0] = reduced_length if reduced_length > _MIN_MAX_STEP_LENGTH else _MIN_MAX_STEP_LENGTH
            _copy_vector(iterates[start, 2], next_points[batch_index])
        if SECOND_STEP <= stage <= EXTRAPOLATE:
            _copy_vector(next_points[batch_index], iterates[start, stage])
        if stage < STOPPED:
            _copy_vector(next_points[batch_index], points[start])
            n_iter[start] += 1
        stages[start] = stage
        log[log_length[0], 0], log[log_length[0], 1] = start, objective
        log_length[0] += 1


@noalloc_kernel
def extrapolate_iterates(iterates: FloatArray, step_lengths: FloatArray, out: FloatArray) -> None:
    """Write the SQUAREM extrapolation of each three consecutive rows of `iterates` to a row of `out`.

    The step length is at most ``step_lengths[:, 0]``, and is written to ``step_lengths[:, 1]``. A length of 1 gives
    the third iterate.
    """
    for start in range(len(out)):
        first, velocity_square, acceleration_square = CYCLE_LENGTH * start, 0.0, 1e-300
        for index in range(out.shape[1]):
            velocity = iterates[first + 1, index] - iterates[first, index]
            acceleration = iterates[first + 2, index] - iterates[first + 1, index] - velocity
            velocity_square += velocity * velocity
            acceleration_square += acceleration * acceleration
        length = math.sqrt(velocity_square / acceleration_square) if velocity_square > acceleration_square else 1.0
        length = step_lengths[start, 1] = length if length < step_lengths[start, 0] else step_lengths[start, 0]
        for index in range(out.shape[1]):
            velocity = iterates[first + 1, index] - iterates[first, index]
            acceleration = iterates[first + 2, index] - iterates[first + 1, index] - velocity
            out[start, index] = iterates[first, index] + length * (2.0 * velocity + length * acceleration)


@noalloc_kernel
def replay_iterations(
    state: MultiStartState,
    start_indices: IntArray,
    em_step: RecordedStep,
    extrapolation: RecordedStep,
    min_improvement: float,
    max_iter: int,
    last_extrapolation_iter: int,
) -> bool:
    """Replay iterations until all starts have stopped or the log is full. Return True if a recorded kernel aborted.

    `em_step` holds a call table, its input points for ``len(start_indices)`` starts, and the next points and outputs
    that it writes. `extrapolation` holds a call table, the iterates and step lengths of one start, and the point that
    it writes.
    """
    stages, _, points, iterates, step_lengths, _, _, log, log_length = state
    step_calls, input_points, next_points, outputs = em_step
    extrapolation_calls, input_iterates, input_step_lengths, extrapolated_point = extrapolation
    first_active = 0
    while log_length[0] + len(start_indices) <= len(log):
        start = first_active
        for batch_index in range(len(start_indices)):
            while start < len(stages) and stages[start] >= STOPPED:
                start += 1
            start_indices[batch_index] = start if start < len(stages) else -1
            if start < len(stages):
                if stages[start] == EXTRAPOLATE:
                    for iterate in range(CYCLE_LENGTH):
                        _copy_vector(iterates[start, iterate], input_iterates[0, iterate])
                    input_step_lengths[0, 0] = step_lengths[start, 0]
                    if replay_calls(extrapolation_calls):
                        return True
                    _copy_vector(extrapolated_point[0], points[start])
                    stages[start], step_lengths[start, 1] = CHECK_EXTRAPOLATION, input_step_lengths[0, 1]
                _copy_vector(points[start], input_points[batch_index])
                start += 1
        first_active = start_indices[0]
        if first_active < 0:
            break
        if replay_calls(step_calls):
            return True
        advance_starts(state, start_indices, next_points, outputs, min_improvement, max_iter, last_extrapolation_iter)
    return False
