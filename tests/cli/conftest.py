"""Fixtures for the tests of the commands. `run_command` runs in a temporary working directory."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest


@pytest.fixture
def run_json(run_command):
    """A function that runs a command with --json, asserts that it succeeds, and returns the parsed output."""

    def run_and_parse_output(*arguments):
        result = run_command(*arguments, "--json")
        assert result.status == 0, result.err
        return json.loads(result.out)

    return run_and_parse_output


@pytest.fixture
def penguins_csv(run_command, penguins_file):
    """The name of a copy of the penguins file in the working directory."""
    Path("penguins.csv").write_bytes(penguins_file.read_bytes())
    return "penguins.csv"


@pytest.fixture
def people():
    rng = np.random.default_rng(0)
    return pl.DataFrame({"age": rng.integers(20, 70, 120), "group": ["north", "south"] * 60})
