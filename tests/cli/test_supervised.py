"""gapmix classify and gapmix regress."""

import numpy as np
import polars as pl
import pytest

import gapmix as gm


@pytest.mark.slow
def test_classify_labels_unlabeled_rows_and_saves_a_model_for_predict(run_command, run_json, penguins_csv, penguins):
    result = run_json("classify", penguins_csv, "--target", "sex", "-o", "out.csv", "--save", "m.gapmix")
    scores = {row["method"]: row for row in result["scores"]}
    assert list(scores) == ["auto", "baseline"]
    assert scores[result["best"]]["accuracy"] > 0.87
    assert scores["baseline"]["accuracy"] < 0.51
    output = gm.read_table("out.csv")
    assert output["probability_male"].is_not_null().equals(penguins["sex"].is_null())
    assert not output["sex"].has_nulls()

    gm.write_table(penguins[:5, ::-1].with_columns(pl.col("species").str.to_uppercase()), "new.csv")
    rows = run_json("predict", "m.gapmix", "new.csv")["rows"]
    expected = gm.load("m.gapmix").predict_proba(penguins[:5].drop("sex"))[:, 1]
    assert [row["probability_male"] for row in rows] == pytest.approx(expected, abs=1e-9)
    gm.write_table(penguins.drop("island"), "short.csv")
    assert "'island', which the file lacks" in run_command("predict", "m.gapmix", "short.csv").err


@pytest.mark.slow
def test_classify_excludes_a_row_counter(run_json, people):
    people.with_columns(id=np.arange(120), label=np.repeat(["a", "b"], 60)).write_csv("in.csv")
    result = run_json("classify", "in.csv", "--target", "label")
    assert result["column_types"]["id"] == "ignore"
    assert max(row["accuracy"] for row in result["scores"]) < 0.7


def test_regress_predicts_the_rows_whose_target_is_a_sentinel(run_json):
    rng = np.random.default_rng(0)
    x, y = (50 + 9 * rng.integers(2, size=400) + rng.normal(size=(2, 400))).round(1)
    y[:10] = -999
    pl.DataFrame({"x": x, "y": y}).write_csv("in.csv")
    result = run_json("regress", "in.csv", "--target", "y", "--method", "linear", "-o", "out.csv")
    assert result["n_labelled"] == 390
    assert pl.read_csv("out.csv")["predicted"].is_not_null().to_list() == [True] * 10 + [False] * 390
