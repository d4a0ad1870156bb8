"""Measure the speedup of kernel replay alone, by timing the same fits with and without it.

Usage: python -m benchmarks.replay
"""

import warnings
from unittest import mock

import numpy as np

import gapmix as gm
from benchmarks.harness import get_data_path, measure_best_time
from gapmix.mixture.em import driver


def main():
    warnings.simplefilter("ignore", gm.GapmixWarning)
    rng = np.random.default_rng(0)
    numeric_table = 1.5 * rng.normal(size=(3, 5))[rng.integers(3, size=200)] + rng.normal(size=(200, 5))
    penguins = gm.read_table(get_data_path("penguins.csv"))
    election = gm.read_table(get_data_path("election.csv"))[:, :12].drop_nulls()
    calls = {
        "Mixture() on 200 x 5": lambda: gm.Mixture(random_state=0).fit(numeric_table),
        "Mixture() on the penguins": lambda: gm.Mixture(random_state=0).fit(penguins),
        "bootstrap test on the election survey": lambda: gm.analysis.compare(
            election, [3], blrt=49, n_init=10, random_state=0
        ),
    }
    for name, call in calls.items():
        replay_seconds, _ = measure_best_time(call)
        with mock.patch.object(driver, "is_replay_supported", return_value=False):
            python_seconds, _ = measure_best_time(call)
        print(f"{name:<40} {replay_seconds:.3f} s, speedup {python_seconds / replay_seconds:.1f}x")


if __name__ == "__main__":
    main()
