"""End-to-end tests of a latent class study and of a prediction workflow on the command line."""

import json

import pandas as pd
import pytest
from python_calamine import CalamineWorkbook

from tests.analysis.datasets import make_churn_data, make_study

PREDICTION_OPTIONS = ["--save", "model.gapmix", "--report", "report.html", "--json", "-o", "out.csv", "--time", "day"]


def write_churn_file(path):
    X, y, _ = make_churn_data(300)
    X.rename(columns={"calls": "=calls"}).assign(churn=y.mask(y.index < 5), day=range(300)).to_csv(path, index=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "expected_keys"),
    [
        (
            "--ml -k 1-3 --covariates x_incomplete --outcomes y --method two_step --adjust common --imputations 3 "
            "--strata region",
            ["slopes", "pairs"],
        ),
        (
            "-k 2 --starts 3 --groups region --invariant a,b,c,d --invariance-test --associations a:b "
            "--direct-effects c:x --standard-errors",
            ["invariance_test"],
        ),
    ],
    ids=["stepwise", "multiple_group"],
)
def test_fit_runs_complete_study(options, expected_keys, run_command, tmp_path):
    items, variables = make_study()
    items.hstack(variables).write_csv(tmp_path / "study.csv")
    design = "--columns a,b,c,d,e,f --weights weight --cluster site"
    outputs = "--names Bored,Keen --order 1,0 --tables tables.xlsx --report report.html --json"
    status, output, _ = run_command("fit", "study.csv", *f"{options} {design} {outputs}".split())
    assert status == 0
    result = json.loads(output)
    assert all(result[key] for key in expected_keys)
    assert {row["component"] for row in result["odds_ratios"]} == {0}
    profile_sheet = CalamineWorkbook.from_path(tmp_path / "tables.xlsx").get_sheet_by_index(1)
    assert profile_sheet.to_python()[0][2:] == ["Keen", "Bored"]
    assert "against class 1 are" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_classify_and_predict_apply_costs_and_explain(run_command, tmp_path):
    write_churn_file(tmp_path / "in.csv")
    options = ["--target", "churn", "--costs", "left=4", "--method", "boosting", *PREDICTION_OPTIONS]
    status, output, _ = run_command("classify", "in.csv", *options)
    assert status == 0
    model_scores, baseline_scores = json.loads(output)["scores"]
    assert model_scores["cost"] < baseline_scores["cost"]
    assert "Calibration" in (tmp_path / "report.html").read_text()

    assert run_command("predict", "model.gapmix", "in.csv", "--explain", "-o", "explained.csv").status == 0
    rows = pd.read_csv(tmp_path / "explained.csv")
    assert ((rows["predicted"] == "left") == (rows["probability_left"] > 0.2)).all()
    assert rows["reason_1"][rows["probability_left"] > 0.5].str.startswith("towards left as =calls is ").all()


@pytest.mark.slow
def test_regress_writes_intervals_for_missing_targets(run_command, tmp_path):
    write_churn_file(tmp_path / "in.csv")
    status, output, _ = run_command("regress", "in.csv", "--target", "noise", *PREDICTION_OPTIONS)
    assert status == 0
    assert json.loads(output)["scores"][0]["r_squared"] < 0.05
    rows = pd.read_csv(tmp_path / "out.csv")
    assert rows["noise"].equals(pd.read_csv(tmp_path / "in.csv")["noise"])
    assert (rows["low_90"] < rows["high_90"]).equals(rows["noise"].isna())


def test_regress_rejects_categorical_target(run_command, tmp_path):
    write_churn_file(tmp_path / "in.csv")
    status, _, error_output = run_command("regress", "in.csv", "--target", "plan")
    assert status == 2
    assert "must hold numbers" in error_output
