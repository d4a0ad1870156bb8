"""Time and memory at 10,000 and 100,000 rows: ``python -m benchmarks.scaling [estimators] [commands]``.

Estimators use their default parameters. Memory is the peak allocated by NumPy and Python. For a command it is the peak
of its process, which Linux reports as at least that of the parent process.
"""

import sys
import tempfile
import time
import tracemalloc
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from sklearn.base import is_classifier, is_regressor

import gapmix as gm
from benchmarks.harness import run_selected
from benchmarks.out_of_core import measure_command
from benchmarks.synthetic import generate_mixed_table

ROW_COUNTS = (10_000, 100_000)
COMMANDS = [
    "inspect in.parquet", "fit in.parquet -o m.gapmix", "predict m.gapmix in.parquet -o out.parquet",
    "impute in.parquet -o out.parquet", "impute in.parquet -m 5 -o out.parquet", "classify in.parquet --target c0",
    "regress in.parquet --target x20", "ask in.parquet x20>1", "sample in.parquet -n 1000 -o out.parquet", "check in.parquet",
]  # fmt: skip


def generate_table():
    return generate_mixed_table(0).select("c0", "c1", "c2", "c3", "x20", "x21", "x22", "x23")


def fit_estimator(name, X):
    if name == "multiple_impute":
        return gm.multiple_impute(X, 5, random_state=0)
    model = getattr(gm, name)()
    params = model.get_params()
    if "random_state" in params:
        model.set_params(random_state=0)
    if "subject" in params:
        row_indices = np.arange(len(X))
        panel = X[:, 4:].with_columns(id=row_indices // 4, wave=row_indices % 4)
        return model.set_params(n_components=3, subject="id", time="wave").fit(panel)
    if is_classifier(model):
        return model.fit(X.drop("c0"), X["c0"])
    if is_regressor(model):
        return model.fit(X.drop("x20"), X["x20"])
    return model.fit(X)


def measure_call(call):
    """Return the seconds and the peak allocated bytes of `call`, from separate runs."""
    start = time.perf_counter()
    call()
    seconds = time.perf_counter() - start
    tracemalloc.start()
    call()
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return seconds, peak_bytes


def print_scaling(name, costs):
    """Print the (seconds, bytes) of the larger table in `costs`, and their ratios to those of the smaller table."""
    seconds, peak_bytes = costs[1]
    time_ratio, memory_ratio = np.divide(costs[1], costs[0])
    print(f"{name}: {seconds:.2f} s, {time_ratio:.1f}x; {peak_bytes / 2**20:.0f} MiB, {memory_ratio:.1f}x", flush=True)


def report_estimators():
    X = generate_table()
    for name in [*gm.estimators.__all__, "multiple_impute"]:
        fit_estimator(name, X[:1500])  # warm-up
        print_scaling(name, [measure_call(partial(fit_estimator, name, X[:n_rows])) for n_rows in ROW_COUNTS])


def report_commands():
    with tempfile.TemporaryDirectory() as root:
        directories = [Path(root, str(n_rows)) for n_rows in ROW_COUNTS]
        for n_rows, directory in zip(ROW_COUNTS, directories, strict=True):
            directory.mkdir()
            generate_table()[:n_rows].write_parquet(directory / "in.parquet")
        for command in COMMANDS:
            print_scaling(command, [measure_command(command, directory) for directory in directories])


if __name__ == "__main__":
    warnings.simplefilter("ignore", gm.GapmixWarning)
    run_selected({"estimators": report_estimators, "commands": report_commands}, sys.argv[1:])
