"""Behavior that all commands share: help, errors and exit status."""

import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest

import gapmix as gm


@pytest.mark.parametrize(
    "arguments",
    [
        ["fit"],
        ["impute", "-o", "o.csv"],
        ["classify", "--target", "b"],
        ["ask", "a > 1"],
        ["sample", "-n", 1],
        ["inspect"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_main_reports_a_malformed_cell_and_prints_help(run_command, arguments):
    command, *options = arguments
    Path("bad.csv").write_text("a,b\n1,x\n2,y\n3o,x\n4,y\n")
    status, out, err = run_command(command, "bad.csv", *options)
    assert (status, out) == (2, "")
    assert "line 4 has '3o'" in err
    assert f"Example: gapmix {command}" in run_command(command, "--help").out


def test_main_reports_a_missing_file(run_command):
    assert run_command("fit", "absent.csv") == (2, "", "error: absent.csv: No such file or directory.\n")


def test_main_explains_a_file_argument_consumed_by_a_list_option(run_command):
    assert "Put the file before" in run_command("fit", "--ignore", "year", "in.csv").err
    assert "Put the file before" not in run_command("classify", "in.csv").err


@pytest.mark.slow
@pytest.mark.parametrize("name", ["out.parquet", "out.xlsx", "out.csv", "out.sav"])
def test_run_reports_a_failed_write_once_and_leaves_no_partial_file(tmp_path, penguins, name):
    gm.save(gm.Mixture(1).fit(penguins), tmp_path / "model.gapmix")

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1024, 1024))

    arguments = [sys.executable, "-m", "gapmix", "sample", "model.gapmix", "-n", "5000", "-o", name]
    process = subprocess.run(arguments, capture_output=True, text=True, cwd=tmp_path, preexec_fn=limit_file_size)
    assert process.returncode == 2
    assert [line[:6] for line in process.stderr.splitlines() if not line.startswith("note")] == ["error:"]
    assert os.listdir(tmp_path) == ["model.gapmix"]
