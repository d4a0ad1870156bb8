import json
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from scipy import sparse

import gapmix as gm
from gapmix.cli import main

PROJECT_ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="session")
def data_directory():
    directory = os.environ.get("GAPMIX_DATA")
    if not directory or not Path(directory).is_dir():
        pytest.skip("GAPMIX_DATA is not set to the directory of real tables and reference values")
    return Path(directory)


@pytest.fixture(scope="session")
def reference(data_directory):
    return json.loads((data_directory / "reference.json").read_text())


@pytest.fixture(scope="session")
def penguins_file():
    return PROJECT_ROOT / "examples" / "penguins.csv"


@pytest.fixture(scope="session")
def penguins(penguins_file):
    return gm.read_table(penguins_file)


@pytest.fixture(scope="session")
def mnist(data_directory):
    with np.load(data_directory / "mnist.npz") as arrays:
        return arrays["x"].reshape(70_000, -1), arrays["y"]


@pytest.fixture(scope="session")
def newsgroups(data_directory):
    documents, words, counts = gm.read_table(data_directory / "newsgroups_counts.csv.gz").to_numpy().T
    labels = gm.read_table(data_directory / "newsgroups_docs.csv")
    X = sparse.csr_array((counts, (documents, words)), shape=(len(labels), 10_000))
    return X, labels["newsgroup"].to_numpy(), (labels["split"] == "train").to_numpy()


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def run_command(capsys, tmp_path, monkeypatch):
    """Return a function that runs a gapmix command in a temporary directory."""
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: CommandResult(main([str(argument) for argument in arguments]), *capsys.readouterr())
