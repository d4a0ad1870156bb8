"""The EM step and the extrapolation on flat parameters (one row per start), called directly or recorded for replay."""

import math
from collections.abc import Iterable

import numpy as np

from gapmix.jit import replay
from gapmix.mixture.em import driver_kernels as kernels
from gapmix.mixture.em.problem import EMProblem, EStepResult
from gapmix.mixture.model import ParameterBatch
from gapmix.utils.arrays import map_arrays
from gapmix.utils.typing import FloatArray


def _list_leaves(nested: Iterable[object]) -> list[FloatArray]:
    """Return the arrays in nested tuples and dicts, depth first."""
    leaves = []
    for item in nested.values() if isinstance(nested, dict) else nested:
        if isinstance(item, np.ndarray):
            leaves.append(item)
        else:
            assert isinstance(item, (tuple, dict))
            leaves += _list_leaves(item)
    return leaves


def flatten_arrays(nested: ParameterBatch | EStepResult) -> FloatArray:
    """Concatenate nested arrays, whose first axis indexes starts, into one matrix with a row per start."""
    matrices = [leaf.reshape(len(leaf), -1) for leaf in _list_leaves(nested)]
    flat = np.empty((len(matrices[0]), sum(matrix.shape[1] for matrix in matrices)))
    if not replay.is_recording():
        return np.concatenate(matrices, axis=1, out=flat)
    offset = 0
    for matrix in matrices:
        replay.copy_into(matrix, flat[:, offset : offset + matrix.shape[1]])
        offset += matrix.shape[1]
    return flat


def unflatten_arrays[Nested: (ParameterBatch, EStepResult)](flat: FloatArray, template: Nested) -> Nested:
    """Invert `flatten_arrays`. `template` may have any number of starts. Each returned array is contiguous."""
    offset = 0

    def take_next_array(template_array: FloatArray) -> FloatArray:
        nonlocal offset
        shape = template_array.shape[1:]
        columns = flat[:, offset : offset + math.prod(shape)]
        offset += columns.shape[1]
        if len(flat) > 1:
            columns = replay.copy_into(columns, np.empty(columns.shape))
        return columns.reshape(len(flat), *shape)

    return map_arrays(take_next_array, template)


class FlatSteps:
    """The EM step and the extrapolation of a problem, as functions of flat parameters.

    Attributes
    ----------
    parameter_template : ParameterBatch
        Gives the shapes of the parameter arrays.
    point_size : int
        The length of one start's flat parameters.
    output_template : EStepResult
        Gives the shapes of the E-step's output. It is set by the first call of `run_em_step`.
    """

    output_template: EStepResult

    def __init__(self, problem: EMProblem, template: ParameterBatch) -> None:
        self.problem = problem
        self.parameter_template = {name: template[name] for name in problem.model.submodels}
        self.point_size = sum(math.prod(leaf.shape[1:]) for leaf in _list_leaves(self.parameter_template))

    def run_em_step(self, points: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the flat parameters after one EM step from `points`, and the flattened `EStepResult` at `points`."""
        next_parameters, e_step = self.problem.run_em_step(unflatten_arrays(points, self.parameter_template))
        self.output_template = e_step  # other threads overwrite it, so only its shapes are meaningful
        return flatten_arrays(next_parameters), flatten_arrays(e_step)

    def extrapolate_points(self, iterates: FloatArray, step_lengths: FloatArray) -> FloatArray:
        """Extrapolate `iterates` (n_starts, 3, point_size) in unconstrained coordinates, and update `step_lengths`."""
        model = self.problem.model
        parameters = unflatten_arrays(iterates.reshape(-1, self.point_size), self.parameter_template)
        unconstrained = model.to_unconstrained(parameters)
        flat_iterates = flatten_arrays(unconstrained)
        extrapolated = np.empty((len(iterates), flat_iterates.shape[1]))
        replay.call_kernel(kernels.extrapolate_iterates, flat_iterates, step_lengths, extrapolated)
        return flatten_arrays(model.from_unconstrained(unflatten_arrays(extrapolated, unconstrained)))


class RecordedSteps:
    """The kernel calls of `FlatSteps`, recorded for batches of `batch_size` starts. Not thread-safe.

    Attributes
    ----------
    start_indices : ndarray of shape (batch_size,)
        Workspace for the index of the start in each batch entry.
    output_size : int
        The length of one start's flattened `EStepResult`.
    """

    def __init__(self, steps: FlatSteps, point: FloatArray, batch_size: int) -> None:
        self.start_indices = np.empty(batch_size, dtype=np.int64)

        # The call graphs own the arrays that the call tables point to, so they must outlive the tables.
        points = np.tile(point, (batch_size, 1))  # an unused batch entry must also hold valid parameters
        with replay.record_calls() as self._step_graph:
            next_points, outputs = steps.run_em_step(points)
        self._em_step = (self._step_graph.to_call_table(), points, next_points, outputs)
        self.output_size = outputs.shape[1]

        iterates = np.empty((1, kernels.CYCLE_LENGTH, steps.point_size))
        step_lengths = np.empty((1, 2))
        with replay.record_calls() as self._extrapolation_graph:
            extrapolated = steps.extrapolate_points(iterates, step_lengths)
        self._extrapolation = (self._extrapolation_graph.to_call_table(), iterates, step_lengths, extrapolated)

    def try_replay(
        self, state: kernels.MultiStartState, min_improvement: float, max_iter: int, last_extrapolation_iter: int
    ) -> bool:
        """Advance `state` by replaying. Return False if a kernel aborted, so the next iteration must run in Python."""
        return not kernels.replay_iterations(
            state,
            self.start_indices,
            self._em_step,
            self._extrapolation,
            min_improvement,
            max_iter,
            last_extrapolation_iter,
        )
