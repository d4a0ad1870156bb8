"""Iterate the EM step on a batch of starts until each start has converged."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from gapmix.jit.replay import is_replay_supported
from gapmix.jit.simd import WIDTH
from gapmix.mixture.em import driver_kernels as kernels
from gapmix.mixture.em.flat_steps import FlatSteps, RecordedSteps, flatten_arrays, unflatten_arrays
from gapmix.mixture.em.problem import EMProblem
from gapmix.mixture.model import LATENT, ParameterBatch
from gapmix.parallel.threads import make_slices, map_in_threads, raise_if_cancelled
from gapmix.utils.arrays import concatenate_arrays
from gapmix.utils.progress import report_progress
from gapmix.utils.typing import Array, BoolArray, FloatArray, IntArray

# Performance constants. Costs are in the units of `MixtureModel.row_budget_weight` (nominal nanoseconds).
_MAX_ELEMENTS_PER_BATCH = 1 << 17
_MAX_PARAMETERS_PER_BATCH = 1 << 18
_MAX_REPLAYED_PARAMETERS = 8 * _MAX_PARAMETERS_PER_BATCH
_MAX_REPLAYED_ITERATION_COST = 2e6  # above this, the interpreter's overhead is negligible
_MIN_REPLAYED_ITERATIONS = 12  # fewer iterations do not amortize the recording
_REPLAY_CALL_COST = 2e7  # a replay returns to Python this often, so that Ctrl-C is handled
_REPLAYED_ITERATION_OVERHEAD = 1e4
_MIN_THREADED_COST = 1e6
_COST_PER_TASK_PAIR = 2e7
_MIN_BATCHES_PER_TASK_PAIR = 8
_TYPICAL_ITERATIONS = 30
_MAX_TASKS = 16


@dataclass(frozen=True)
class StoppingCriteria:
    """The stopping criteria of EM.

    Attributes
    ----------
    max_iter : int
        The maximum number of iterations that update the parameters. One more E-step scores the result.
    tol : float
        Stop when a cycle improves the objective by less than `tol` per row. 0 disables early stopping. A cycle is one
        iteration, or three with acceleration.
    accelerate : bool
        Whether to extrapolate with SQUAREM.
    """

    max_iter: int
    tol: float
    accelerate: bool = True

    def relax_tolerance(self, tol: float) -> Self:
        """Return these criteria with a tolerance of at least `tol`. A tolerance of 0 stays 0."""
        return replace(self, tol=max(self.tol, tol)) if self.tol else self


class EMBatchResult(NamedTuple):
    """The final state of a batch of starts. The first axis of every array indexes the starts."""

    parameters: ParameterBatch
    objective: FloatArray
    log_likelihood: FloatArray
    sizes: FloatArray  # (n_starts, n_components): the expected number of rows in each component
    degenerate_gain: FloatArray  # (n_starts, n_components): see `EMProblem.compute_degenerate_gain`
    n_iter: IntArray
    converged: BoolArray
    objective_history: Array  # object array: for each start, the objective after each iteration


class _ExecutionPlan(NamedTuple):
    """How a batch of starts is divided into tasks."""

    start_slices: list[slice]  # the starts of each task
    is_parallel: bool  # if False, threads are used within each E-step instead
    replay_batch_size: int  # the starts in one replayed iteration, or 0 to run without replay


class _IterationLimits(NamedTuple):
    """`StoppingCriteria` as the scalar arguments of the driver's kernels."""

    min_improvement: float
    max_iter: int
    last_extrapolation_iter: int


class _TaskResult(NamedTuple):
    """The result of one task. The first axis of every array indexes its starts."""

    e_step_outputs: FloatArray  # the flattened `EStepResult` at the final parameters
    n_iter: IntArray
    converged: BoolArray
    objective_history: Array


def run_em(problem: EMProblem, starts: ParameterBatch, stopping: StoppingCriteria) -> EMBatchResult:
    """Run EM from each of `starts`."""
    return EMDriver(problem, starts).run_starts(starts, stopping)


class EMDriver:
    """Runs EM on one problem, for any number of starts with the array shapes of `template`.

    On a small table, the Python code between kernels takes longer than the kernels and holds the GIL. If the model
    allows it, the driver therefore records the kernel calls of one iteration and replays them in a compiled loop.
    Otherwise it advances several starts at once, as one wider array.
    """

    def __init__(self, problem: EMProblem, template: ParameterBatch) -> None:
        self.problem = problem
        self._steps = FlatSteps(problem, template)
        self._n_elements = problem.n_components * len(problem.table.weights)
        self._iteration_cost = problem.model.row_budget_weight * len(problem.table.weights)
        self._idle_recordings = defaultdict[int, list[RecordedSteps]](list)  # keyed by replay batch size

    def run_starts(self, starts: ParameterBatch, stopping: StoppingCriteria) -> EMBatchResult:
        """Run EM from each of `starts`."""
        points = flatten_arrays(self.problem.model.select_parameters(starts))
        plan = self._plan_execution(len(points), stopping.max_iter)
        limits = self._compute_limits(stopping)
        task_results = map_in_threads(
            lambda start_slice: self._run_task(points[start_slice], limits, plan.replay_batch_size),
            plan.start_slices,
            plan.is_parallel,
        )
        return self._build_result(points, concatenate_arrays(task_results))

    def _plan_execution(self, n_starts: int, max_iter: int) -> _ExecutionPlan:
        """Decide whether to replay, and how to divide `n_starts` starts among threads."""
        expected_iterations = n_starts * min(max_iter, _TYPICAL_ITERATIONS)
        replay_batch_size = 0
        if self._should_replay(n_starts, expected_iterations):
            replay_batch_size = self._choose_replay_batch_size(n_starts)
            total_cost = expected_iterations * self._iteration_cost
            n_task_pairs = min(
                total_cost / _COST_PER_TASK_PAIR,
                n_starts / replay_batch_size / _MIN_BATCHES_PER_TASK_PAIR,
                _MAX_TASKS / 2,
            )
            is_parallel = n_starts > replay_batch_size and total_cost > _MIN_THREADED_COST
            n_tasks = 2 * math.ceil(n_task_pairs) if is_parallel else 1
        else:
            n_tasks = math.ceil(n_starts / self._choose_array_batch_size())
            # With few starts on a large table, threads are more effective on the chunks of each E-step.
            is_parallel = self._n_elements < _MAX_ELEMENTS_PER_BATCH or n_tasks >= _MAX_TASKS
        start_slices = make_slices(n_starts, math.ceil(n_starts / n_tasks))
        return _ExecutionPlan(start_slices=start_slices, is_parallel=is_parallel, replay_batch_size=replay_batch_size)

    def _should_replay(self, n_starts: int, expected_iterations: int) -> bool:
        """Return True if the EM step can be recorded, and replaying it is faster than calling it."""
        model = self.problem.model
        return (
            is_replay_supported()
            and all(submodel.is_replayable for submodel in model.submodels.values())
            and not self.problem.data.is_partitioned
            and self._n_elements <= _MAX_ELEMENTS_PER_BATCH
            and self._iteration_cost <= _MAX_REPLAYED_ITERATION_COST
            and self._steps.point_size * n_starts <= _MAX_REPLAYED_PARAMETERS
            and expected_iterations >= _MIN_REPLAYED_ITERATIONS
            and model.n_components > 1
        )

    def _choose_replay_batch_size(self, n_starts: int) -> int:
        """Return the number of starts that one replayed iteration advances."""
        model = self.problem.model
        if model.supports_batched_e_step and n_starts > 1 and not self.problem.hard:
            return WIDTH
        # Such a family processes a full SIMD vector of components, so the padding can hold further starts.
        if any(family.should_zero_padding(self.problem.table) for family in model.families.values()):
            return max(1, min(WIDTH // model.n_components, n_starts // 2))
        return 1

    def _choose_array_batch_size(self) -> int:
        """Return the number of starts that advance as one array when the step is not replayed."""
        min_size = WIDTH if self.problem.model.supports_batched_e_step else 1
        batch_size = max(_MAX_ELEMENTS_PER_BATCH // self._n_elements, min_size)
        return max(1, min(batch_size, _MAX_PARAMETERS_PER_BATCH // self._steps.point_size))

    def _compute_limits(self, stopping: StoppingCriteria) -> _IterationLimits:
        can_extrapolate = stopping.accelerate and not self.problem.hard
        return _IterationLimits(
            min_improvement=float(stopping.tol * self.problem.total_weight) if stopping.tol else -math.inf,
            max_iter=int(stopping.max_iter),
            # The remaining iterations of an accelerated cycle must fit within `max_iter`.
            last_extrapolation_iter=int(stopping.max_iter) - kernels.CYCLE_LENGTH if can_extrapolate else 0,
        )

    def _run_task(self, points: FloatArray, limits: _IterationLimits, replay_batch_size: int) -> _TaskResult:
        """Iterate the flat parameters `points`, in place, until every start has stopped."""
        recording = self._acquire_recording(points[0], replay_batch_size) if replay_batch_size else None
        state = self._allocate_state(points, limits, recording)
        logs = []
        while (state.stages < kernels.STOPPED).any():
            raise_if_cancelled()
            report_progress()
            if recording is None or not recording.try_replay(state, *limits):
                logs.append(_flush_log(state))
                state = self._run_iteration(state, limits)
            logs.append(_flush_log(state))
        if recording is not None:
            self._idle_recordings[replay_batch_size].append(recording)
        return _TaskResult(
            e_step_outputs=state.e_step_outputs,
            n_iter=state.n_iter,
            converged=state.stages == kernels.CONVERGED,
            objective_history=_split_log_by_start(np.concatenate(logs), state.n_iter),
        )

    def _acquire_recording(self, point: FloatArray, batch_size: int) -> RecordedSteps:
        """Return a recording that no other thread is using, and record a new one if there is none."""
        try:
            return self._idle_recordings[batch_size].pop()
        except IndexError:
            return RecordedSteps(self._steps, point, batch_size)

    def _allocate_state(
        self, points: FloatArray, limits: _IterationLimits, recording: RecordedSteps | None
    ) -> kernels.MultiStartState:
        n_starts, point_size = points.shape
        log_capacity = n_starts
        output_size = 0  # without a recording, it is known only after the first E-step
        if recording is not None:
            # A replay returns when the log is full, so its capacity bounds the duration of one call.
            iterations_per_call = 1 + int(_REPLAY_CALL_COST / (self._iteration_cost + _REPLAYED_ITERATION_OVERHEAD))
            log_capacity += len(recording.start_indices) * iterations_per_call
            output_size = recording.output_size
        can_extrapolate = limits.last_extrapolation_iter >= kernels.FIRST_EXTRAPOLATION_ITER
        return kernels.MultiStartState(
            stages=np.full(n_starts, kernels.CHECK_CONVERGENCE, dtype=np.int64),
            n_iter=np.zeros(n_starts, dtype=np.int64),
            points=points,
            iterates=np.empty((n_starts, kernels.CYCLE_LENGTH if can_extrapolate else 0, point_size)),
            step_lengths=np.full((n_starts, 2), kernels.INITIAL_MAX_STEP_LENGTH),
            objectives=np.full((n_starts, 2), -np.inf),
            e_step_outputs=np.empty((n_starts, output_size)),
            log=np.empty((log_capacity, 2)),
            log_length=np.zeros(1, dtype=np.int64),
        )

    def _run_iteration(self, state: kernels.MultiStartState, limits: _IterationLimits) -> kernels.MultiStartState:
        """Run one iteration, without replay, for all starts that have not stopped."""
        extrapolating = np.flatnonzero(state.stages == kernels.EXTRAPOLATE)
        if len(extrapolating):
            step_lengths = state.step_lengths[extrapolating]
            state.points[extrapolating] = self._steps.extrapolate_points(state.iterates[extrapolating], step_lengths)
            state.step_lengths[extrapolating] = step_lengths
            state.stages[extrapolating] = kernels.CHECK_EXTRAPOLATION
        active = np.flatnonzero(state.stages < kernels.STOPPED)
        next_points, outputs = self._steps.run_em_step(state.points[active])
        if not state.e_step_outputs.size:
            state = state._replace(e_step_outputs=np.empty((len(state.points), outputs.shape[1])))
        kernels.advance_starts(state, active, next_points, outputs, *limits)
        return state

    def _build_result(self, points: FloatArray, task_result: _TaskResult) -> EMBatchResult:
        parameters = unflatten_arrays(points, self._steps.parameter_template)
        e_step = unflatten_arrays(task_result.e_step_outputs, self._steps.output_template)
        return EMBatchResult(
            parameters=parameters,
            objective=e_step.objective,
            log_likelihood=e_step.log_likelihood,
            sizes=e_step.statistics[LATENT].component_sizes,
            degenerate_gain=self.problem.compute_degenerate_gain(e_step.statistics, parameters),
            n_iter=task_result.n_iter,
            converged=task_result.converged,
            objective_history=task_result.objective_history,
        )


def _flush_log(state: kernels.MultiStartState) -> FloatArray:
    """Return a copy of the entries in `state.log`, and clear the log."""
    entries = state.log[: state.log_length[0]].copy()
    state.log_length[0] = 0
    return entries


def _split_log_by_start(log: FloatArray, n_iter: IntArray) -> Array:
    """Return an object array of each start's objectives, without the objective at its initial parameters."""
    start_indices, objectives = log.T
    objectives = objectives[np.argsort(start_indices, kind="stable")]
    stops = (n_iter + 1).cumsum().tolist()
    histories = (objectives[stop - length : stop] for stop, length in zip(stops, n_iter.tolist(), strict=True))
    return np.fromiter(histories, object, len(n_iter))
