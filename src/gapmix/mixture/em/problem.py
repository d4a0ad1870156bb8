"""The EM step as a pure function of the parameters. Only parameters and statistics move between partitions."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from gapmix.data.encoding.encoded_table import EncodedTable
from gapmix.data.partitioning.dataset import Dataset
from gapmix.data.schema.schema import Schema
from gapmix.jit import replay
from gapmix.mixture.em.passes import TablePass
from gapmix.mixture.model import MixtureModel, ParameterBatch, count_starts
from gapmix.mixture.submodel import MixturePrior
from gapmix.parallel.threads import make_slices, sum_in_threads
from gapmix.utils.typing import FloatArray

_LOG_CONSTANT_CHUNK_ROWS = 1 << 15

# Writes the responsibilities of a slice of rows into a buffer of shape (n_flat_components, n_rows).
type ResponsibilityWriter = Callable[[slice, FloatArray], None]


class EStepResult(NamedTuple):
    """The output of an E-step for each start. `objective` and `log_likelihood` exclude `EMProblem.log_constant`.

    Under hard EM, `log_likelihood` is the joint log-likelihood of the rows and their assigned components.
    """

    objective: FloatArray
    log_likelihood: FloatArray
    statistics: ParameterBatch


def get_total_weight(table: EncodedTable) -> FloatArray:
    """Return `table.total_weight` as a 0-d array, for `Dataset.sum`."""
    return np.array(table.total_weight)


def _sum_log_constants(table: EncodedTable, model: MixtureModel) -> FloatArray:
    def sum_chunk(rows: slice) -> FloatArray:
        return np.asarray((table.weights[rows] * model.compute_log_constants(table, rows)).sum())

    return sum_in_threads(sum_chunk, make_slices(len(table.weights), _LOG_CONSTANT_CHUNK_ROWS))


def _run_partition_e_step(
    table: EncodedTable, model: MixtureModel, parameters: ParameterBatch, hard: bool
) -> tuple[FloatArray, ParameterBatch, FloatArray, FloatArray]:
    """Return one partition's log-likelihood and statistics, the log-prior, and a partition count of 1.

    Every partition adds the same log-prior, so the caller divides its sum by the summed count.
    """
    table_pass = TablePass(model, parameters, table)

    def process_chunk(rows: slice) -> tuple[FloatArray, ParameterBatch]:
        if not hard and (batched_output := table_pass.run_batched_e_step(rows)) is not None:
            return batched_output
        chunk = table_pass.open_chunk(rows)
        _, log_likelihood = chunk.compute_responsibilities(table.weights[rows], hard)
        return log_likelihood, chunk.compute_statistics()

    log_likelihood, statistics = sum_in_threads(process_chunk, table_pass.split_rows())
    return log_likelihood, statistics, table_pass.compute_log_prior(), np.ones(1)


@dataclass(frozen=True)
class EMProblem:
    """A model and the data to fit it to, by soft or hard EM."""

    model: MixtureModel
    data: Dataset[EncodedTable]
    hard: bool = False

    @property
    def table(self) -> EncodedTable:
        """The rows in memory: all rows, or a random sample of partitioned data."""
        return self.data.sample

    @property
    def n_components(self) -> int:
        """The number of components."""
        return self.model.n_components

    @cached_property
    def total_weight(self) -> float:
        """The total weight of the units in all partitions."""
        return float(self.data.sum(get_total_weight))

    @cached_property
    def log_constant(self) -> float:
        """The term of the log-likelihood that does not depend on the parameters."""
        return float(self.data.sum(_sum_log_constants, self.model))

    def with_table(self, table: EncodedTable) -> Self:
        """Return this problem with `table` as its data."""
        return replace(self, data=Dataset(table))

    def run_e_step(self, parameters: ParameterBatch) -> EStepResult:
        """Return the objective, log-likelihood and sufficient statistics of each start."""
        log_likelihood, statistics, log_prior_sum, n_partitions = self.data.sum(
            _run_partition_e_step, self.model, parameters, self.hard
        )
        objective = replay.add(log_likelihood, replay.multiply(log_prior_sum, 1 / n_partitions))
        return EStepResult(objective, log_likelihood, statistics)

    def run_em_step(self, parameters: ParameterBatch) -> tuple[ParameterBatch, EStepResult]:
        """Return the parameters after one EM step, and the E-step result at `parameters`."""
        e_step = self.run_e_step(parameters)
        return self.model.run_m_step(e_step.statistics, parameters), e_step

    def gather_statistics(
        self, parameters: ParameterBatch, write_responsibilities: ResponsibilityWriter
    ) -> ParameterBatch:
        """Return the sufficient statistics of `table` under the responsibilities that the caller supplies."""
        table_pass = TablePass(self.model, parameters, self.table)

        def process_chunk(rows: slice) -> ParameterBatch:
            chunk = table_pass.open_chunk(rows)
            write_responsibilities(rows, chunk.buffer[: table_pass.n_flat_components])
            return chunk.compute_statistics()

        return sum_in_threads(process_chunk, table_pass.split_rows())

    def compute_degenerate_gain(self, statistics: ParameterBatch, parameters: ParameterBatch) -> FloatArray:
        """Return the log-likelihood that each component gains from degenerate variances: (n_starts, n_components)."""
        gain = np.zeros((count_starts(parameters), self.n_components))
        for name, family in self.model.families.items():
            gain += family.compute_degenerate_gain(statistics[name], parameters[name])
        return gain


@dataclass(frozen=True)
class EMProblemFactory:
    """Builds problems that share an estimator's `prior_strength` and `hard` settings."""

    prior_strength: float
    hard: bool

    def make_problem(
        self, schema: Schema, data: Dataset[EncodedTable], n_components: int, covariance_type: str
    ) -> EMProblem:
        """Return the problem of fitting a mixture of the columns in `schema` to `data`."""
        prior = MixturePrior.from_strength(self.prior_strength, n_components)
        return EMProblem(MixtureModel.from_schema(schema, n_components, covariance_type, prior), data, self.hard)
