"""Timings of operations that have no peer. Usage: python -m benchmarks.budgets."""

import tempfile
import timeit
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

import gapmix as gm
from benchmarks.harness import get_data_path
from benchmarks.synthetic import generate_blobs, generate_mixed_table, mask_values


def print_time(name, function, n_repeats):
    print(f"{name}: {min(timeit.repeat(function, number=1, repeat=n_repeats)):.3f} s", flush=True)


def main():
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "table.csv")
        generate_mixed_table(0).write_csv(path, float_precision=4)
        print_time("read_table, 1M x 30", lambda: gm.read_table(path), 3)
        print_time("polars.read_csv, the same", lambda: pl.read_csv(path), 3)

    adult = gm.read_table(get_data_path("adult.csv.gz"))
    print_time("JointModel, 2,000 rows of adult", lambda: gm.JointModel(random_state=0).fit(adult[:2000]), 3)
    print_time("JointModel, adult", lambda: gm.JointModel(random_state=0).fit(adult), 1)
    model = gm.JointModel(random_state=0).fit(adult)
    print_time("a query", lambda: model.probability("income = '>50K'", "capital_gain > 7500"), 3)
    print_time("a rare condition", lambda: model.probability("income = '>50K'", "age > 80 and race = 'Other'"), 3)
    print_time("sample 1M rows", lambda: model.sample(10**6), 1)

    X, groups = generate_blobs(100_000, 10, 5)
    for name, table in (("known", np.column_stack([X[:, :9], groups])), ("unknown", X)):
        incomplete = mask_values(table, 0.1)
        print_time(f"20 imputations of 100k x 10 in {name} groups", partial(gm.multiple_impute, incomplete), 1)

    election = gm.read_table(get_data_path("election.csv"))[:, :12]
    print_time(
        "election, 1 to 6 classes with 99 replicates at 10 starts",
        lambda: gm.analysis.compare(election, blrt=99, n_init=10, random_state=0),
        1,
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore", gm.GapmixWarning)
    main()
