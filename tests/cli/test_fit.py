"""gapmix fit."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import adjusted_rand_score

import gapmix as gm
from gapmix.cli.precompilation import fit_warmup_model

MEASUREMENTS = ["bill_length_mm", "bill_depth_mm", "flipper_length_mm", "body_mass_g"]


def test_fit_recovers_the_species_and_appends_the_posterior(run_command, penguins_file, penguins):
    options = ["--columns", ",".join(MEASUREMENTS), "--assign", "out.csv", "-o", "m.gapmix"]
    status, out, _ = run_command("fit", penguins_file, "-k", 3, *options)
    assigned = gm.read_table("out.csv")
    assert status == 0
    assert "Class 2" in out
    assert adjusted_rand_score(assigned["species"], assigned["class"]) >= 0.9
    np.testing.assert_allclose(assigned[:, -3:], gm.load("m.gapmix").predict_proba(penguins[MEASUREMENTS]), atol=1e-9)
    output_lines, input_lines = Path("out.csv").read_text().splitlines(), penguins_file.read_text().splitlines()
    assert all(line.startswith(original + ",") for line, original in zip(output_lines, input_lines, strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["penguins.csv", "titanic.csv", "election.csv", "adult.csv.gz"])
def test_fit_finds_classes_in_real_files_with_default_options(run_json, data_directory, name):
    result = run_json("fit", data_directory / name)
    assert result["converged"]
    assert result["n_components"] > 1
    assert result["bic"] < result["candidates"][0]["bic"]


@pytest.mark.slow
def test_fit_classes_do_not_reproduce_the_zero_pattern_of_adult(run_command, data_directory):
    run_command("fit", data_directory / "adult.csv.gz", "-k", 3, "--assign", "out.parquet")
    table = pl.read_parquet("out.parquet")
    zero_pattern = 2 * (table["capital_gain"] > 0).cast(int) + (table["capital_loss"] > 0).cast(int)
    assert adjusted_rand_score(zero_pattern, table["class"]) < 0.2


def test_fit_applies_weights_types_and_the_default_seed(run_json, penguins):
    gm.write_table(penguins.group_by("island", "sex", "year", "species", maintain_order=True).len("n"), "counts.csv")
    arguments = ["fit", "counts.csv", "-k", 2, "--weights", "n", "--types", "year=categorical", "--ignore", "sex"]
    result = run_json(*arguments)
    expected = gm.Mixture(2, column_types="categorical", random_state=1).fit(penguins["island", "year", "species"])
    assert result["log_likelihood"] == pytest.approx(expected.log_likelihood_, abs=1e-3)
    assert result["column_types"] == dict.fromkeys(["island", "year", "species"], "categorical")
    assert run_json(*arguments, "--seed", 0) == result


def test_fit_prefixes_output_columns_whose_names_are_in_use(run_command):
    Path("in.csv").write_text("class,x\n" + "a,u\nb,v\n" * 10)
    run_command("fit", "in.csv", "-k", 2, "--assign", "out.csv")
    assert gm.read_table("out.csv").columns[:3] == ["class", "x", "gapmix_class"]


@pytest.mark.slow
def test_fit_runs_the_requested_inference(run_command, run_json, penguins_csv):
    base = [
        "fit",
        penguins_csv,
        "--columns",
        "bill_length_mm,flipper_length_mm",
        "--covariance",
        "tied",
        "--starts",
        10,
    ]
    result = run_json(*base, "-k", "1-2", "--blrt", "--bootstrap", 9, "--standard-errors", "--covariates", "sex")
    assert result["fit_statistics"][1]["blrt_p_value"] == 0.1
    assert {"odds_ratios", "standard_errors", "bivariate_residuals", "classification_errors"} <= set(result)
    stepwise_options = ["--covariates", "year", "--outcomes", "body_mass_g,sex", "--cluster", "island"]
    output = run_command(*base, "-k", 2, "--ml", *stepwise_options).out
    for title in ("Fit statistics", "three-step ML", "three-step BCH", "Wald tests"):
        assert title in output


def test_fit_does_not_apply_the_default_type_to_outcomes(run_json):
    rng = np.random.default_rng(0)
    classes = rng.integers(2, size=400)
    items = {name: np.where(rng.random(400) < 0.1 + 0.8 * classes, "a", "b") for name in "uvw"}
    pl.DataFrame({**items, "y": (50 + 9 * classes + rng.normal(size=400)).round(1)}).write_csv("in.csv")
    result = run_json("fit", "in.csv", "-k", 2, "--starts", 2, "--types", "categorical", "--outcomes", "y")
    assert len(result["outcomes"]) == 2  # one mean per class


def test_fit_does_not_save_a_model_over_a_table(run_command, penguins_csv):
    Path("keep.csv").write_text("a\n1\n")
    assert run_command("fit", penguins_csv, "-k", 2, "-o", "keep.csv").status == 2
    assert Path("keep.csv").read_text() == "a\n1\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--columns", "islnd"], "Did you mean 'island'"),
        (["--types", "year=wrong"], "Unknown column type"),
        (["--types", "sex=numeric"], "must hold numbers"),
        (["--weights", "sex"], "'sex' must contain numbers"),
        (["-k", "0"], "-k must be"),
        (["-k", "999"], "n_components=999"),
        (["--seed", "x"], "seed"),
        (["--assign", "penguins.csv"], "also an input"),
        (["--assign", "out.pdf"], "Cannot write"),
        (["-o", "absent/m.gapmix"], "no such directory"),
        (["--frobnicate"], "frobnicate"),
        (["--subject", "island"], "either --time or --wide"),
        (["--wide", "--degree", "2"], "require --growth"),
        (["--imputations", "5"], "requires --covariates"),
    ],
)
def test_fit_reports_invalid_options_in_one_line(run_command, penguins_csv, penguins_file, options, message):
    status, out, err = run_command("fit", penguins_csv, *options)
    assert (status, out) == (2, "")
    assert err.splitlines()[-1].startswith("error: ")
    assert message in err.splitlines()[-1]
    assert Path(penguins_csv).read_bytes() == penguins_file.read_bytes()


def test_fit_warmup_model_returns_the_pooled_log_likelihood():
    assert fit_warmup_model() == pytest.approx(8 * np.log(0.5) - 4 * (1 + np.log(0.25)), rel=0.01, abs=0.5)
