"""Compile the EM kernels in a second process, while the first ``gapmix fit`` compiles those that read its table."""

import atexit
import os
import subprocess
import sys

lazy import numpy as np

lazy from gapmix.data.codecs.continuous import AffineCodec
lazy from gapmix.data.codecs.levels import CategoricalCodec
lazy from gapmix.data.column import Column
lazy from gapmix.data.column_types import LEVELS, NUMBERS
lazy from gapmix.data.encoding.blocks import Block, CodeBlock
lazy from gapmix.data.encoding.encoded_table import EncodedTable
lazy from gapmix.data.partitioning.dataset import Dataset
lazy from gapmix.data.schema.schema import Schema
lazy from gapmix.mixture.em.driver import StoppingCriteria, run_em
lazy from gapmix.mixture.em.problem import EMProblem
lazy from gapmix.mixture.model import MixtureModel
lazy from gapmix.mixture.submodel import MixturePrior

_N_ROWS = 8


def start_precompilation() -> None:
    """Run this module in a subprocess that is terminated at exit. Its only output is Numba's on-disk cache."""
    if (os.process_cpu_count() or 1) > 1:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        # Exit handlers run in reverse order of registration.
        atexit.register(process.wait)
        atexit.register(process.terminate)


def fit_warmup_model() -> float:
    """Run EM on a small table, and return the log-likelihood.

    The table is constructed in encoded form, so that the kernels that the parent process compiles are not needed.
    """
    numeric_column = Column("x", "numeric", AffineCodec(maximum=1.0))
    categorical_column = Column("y", "categorical", CategoricalCodec(levels=(0, 1), frequencies=np.full(2, 0.5)))
    schema = Schema((numeric_column, categorical_column), "numpy", ("x", "y"))
    values = np.arange(_N_ROWS)[None] % 2
    blocks = {
        LEVELS: CodeBlock([1], (values + 1).astype(np.uint8), 0),
        NUMBERS: Block([0], values.astype(np.float64), 0),
    }
    model = MixtureModel.from_schema(schema, 2, "diag", MixturePrior(1.0, 1.0))
    problem = EMProblem(model, Dataset(EncodedTable(blocks, np.ones(_N_ROWS), _N_ROWS)))
    result = run_em(problem, model.make_pooled_parameters(1), StoppingCriteria(30, 1e-6))
    return float(result.log_likelihood[0])


if __name__ == "__main__":
    fit_warmup_model()
