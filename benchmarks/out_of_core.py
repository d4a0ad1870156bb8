"""Time and memory of commands on a directory, and the time of an E-step on a local Dask cluster.

Usage: python -m benchmarks.out_of_core commands|cluster MILLIONS_OF_ROWS ...
"""

import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import polars as pl

import gapmix as gm
from benchmarks.synthetic import MIXED_TABLE_CLASSES, generate_mixed_table
from gapmix.mixture.em.problem import EMProblem


def measure_command(command, directory):
    """Run `gapmix <command>` in `directory`. Return its seconds and its peak resident memory in bytes."""
    start = time.perf_counter()
    arguments = [sys.executable, "-m", "gapmix", *command.split()]
    process = subprocess.Popen(arguments, cwd=directory, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return time.perf_counter() - start, usage.ru_maxrss * 1024


def report_commands(n_million_rows):
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "in").mkdir()
        for index in range(n_million_rows):
            generate_mixed_table(index).write_parquet(Path(directory, "in", f"{index:03}.parquet"), compression="lz4")
        for command in ("fit in -k 5 --covariance diag -o m.gapmix", "impute in --model m.gapmix -o out.parquet"):
            seconds, peak_bytes = measure_command(command, directory)
            print(f"{n_million_rows}M {command}: {seconds:.1f} s, {peak_bytes / 2**30:.2f} GiB", flush=True)


def report_e_steps(label, X, initial_model):
    """Print the median time of an E-step, and the pickled sizes of its arguments and result."""
    run_e_step = EMProblem.run_e_step
    durations, payload_sizes = [], []

    def time_e_step(problem, batch):
        start = time.perf_counter()
        result = run_e_step(problem, batch)
        durations.append(time.perf_counter() - start)
        payload_sizes[:] = len(pickle.dumps((problem.model, batch))), len(pickle.dumps(result))
        return result

    with mock.patch.object(EMProblem, "run_e_step", time_e_step):
        gm.Mixture(init=initial_model, max_iter=8, tol=0, accelerate=False).fit(X)
    print(f"{label}: {np.median(durations[-6:]):.3f} s per E-step; bytes sent and received {payload_sizes}", flush=True)


def generate_enum_table(seed):
    return generate_mixed_table(seed).cast({pl.String: pl.Enum([*"abcd"])})


def report_cluster(n_million_rows):
    import dask.dataframe as dd
    from distributed import Client

    seeds = range(n_million_rows)
    initial_model = gm.Mixture(MIXED_TABLE_CLASSES, covariance_type="diag", n_init=1)
    initial_model.fit(generate_mixed_table(0)[:5000])
    report_e_steps(f"{n_million_rows}M in memory", pl.concat(map(generate_enum_table, seeds)), initial_model)
    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None, memory_limit=0):
        X = dd.from_map(lambda seed: generate_enum_table(seed).to_pandas(), seeds).persist()
        report_e_steps(f"{n_million_rows}M on workers", X, initial_model)


if __name__ == "__main__":
    benchmark = {"commands": report_commands, "cluster": report_cluster}[sys.argv[1]]
    for argument in sys.argv[2:]:
        benchmark(int(argument))
