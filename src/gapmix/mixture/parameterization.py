"""Derivatives of a fitted mixture with respect to its free parameters."""

from collections.abc import Callable

import numpy as np

from gapmix.mixture.em.passes import PassChunk, map_posterior
from gapmix.mixture.em.problem import EMProblem
from gapmix.mixture.model import ParameterBatch, count_starts
from gapmix.parallel.threads import make_slices, map_in_threads
from gapmix.utils.errors import InputError
from gapmix.utils.typing import FloatArray, IntArray

MAX_PARAMETERS = 5000
_DIFFERENCE_STEP = 1e-4
_PARAMETERS_PER_TASK = 16


class ModelParameterization:
    """The local parameterizations of all submodels, concatenated.

    Derivatives are central differences. The perturbed points are evaluated together, as the starts of one batch.

    Parameters
    ----------
    problem : EMProblem
    parameters : ParameterBatch
        The fit, with a single start.

    Attributes
    ----------
    parameterizations : dict of LocalParameterization
        Keyed by submodel name.
    n_parameters : int
        The number of parameters that are not on a boundary.
    """

    def __init__(self, problem: EMProblem, parameters: ParameterBatch) -> None:
        self.problem = problem
        self._deduplicated_problem = problem.with_table(problem.table.deduplicate_rows())
        statistics = problem.run_e_step(parameters).statistics
        self.parameterizations = {
            name: submodel.build_parameterization(parameters[name], statistics[name])
            for name, submodel in problem.model.submodels.items()
        }
        self.n_parameters = int(sum(local.n_parameters for local in self.parameterizations.values()))
        if self.n_parameters > MAX_PARAMETERS:
            raise InputError(
                f"The model has {self.n_parameters:,} free parameters, but the information matrix supports at most "
                f"{MAX_PARAMETERS:,}. Use the bootstrap."
            )

    def _apply_offsets(self, offsets: FloatArray) -> ParameterBatch:
        """Return a batch with one start for each row of `offsets` (n_points, n_parameters)."""
        ends = np.cumsum([local.n_parameters for local in self.parameterizations.values()])
        pairs = zip(self.parameterizations.items(), np.split(offsets, ends[:-1], axis=1), strict=True)
        return {name: local.apply_offsets(local_offsets) for (name, local), local_offsets in pairs}

    def compute_jacobian(self, function: Callable[[ParameterBatch], FloatArray]) -> FloatArray:
        """Return the derivatives (n_parameters, n_outputs) of a `function` from a batch to (n_starts, n_outputs)."""

        def differentiate_slice(parameter_slice: slice) -> FloatArray:
            n_steps = parameter_slice.stop - parameter_slice.start
            steps = _DIFFERENCE_STEP * np.eye(n_steps, self.n_parameters, parameter_slice.start)
            forward, backward = np.split(function(self._apply_offsets(np.vstack([steps, -steps]))), 2)
            return (forward - backward) / (2 * _DIFFERENCE_STEP)

        return np.vstack(map_in_threads(differentiate_slice, make_slices(self.n_parameters, _PARAMETERS_PER_TASK)))

    def compute_information(self) -> FloatArray:
        """Return the observed information: the negative Hessian of the log-likelihood plus the log prior."""

        def compute_gradient(batch: ParameterBatch) -> FloatArray:
            statistics = self._deduplicated_problem.run_e_step(batch).statistics
            pairs = self.parameterizations.items()
            return np.hstack([local.compute_gradient(statistics[name], batch[name]) for name, local in pairs])

        hessian = self.compute_jacobian(compute_gradient) if self.n_parameters else np.empty((0, 0))
        return -(hessian + hessian.T) / 2

    def compute_unit_scores(self, unit_indices: IntArray | None = None) -> FloatArray:
        """Return the gradient (n_units, n_parameters) of the log-likelihood of each of `unit_indices`, or of all."""
        table = self.problem.table if unit_indices is None else self.problem.table.take_units(unit_indices)
        table = table.select_unit_results()
        if not self.n_parameters:
            return np.empty((table.n_rows, 0))

        def compute_log_likelihoods(batch: ParameterBatch) -> FloatArray:
            shape = (count_starts(batch),)
            return map_posterior(self.problem.model, batch, table, PassChunk.compute_log_likelihood, shape).T

        return self.compute_jacobian(compute_log_likelihoods).T
