"""gapmix impute."""

import datetime
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from python_calamine import CalamineWorkbook

import gapmix as gm


@pytest.mark.slow
def test_impute_changes_only_the_missing_cells(run_command, penguins_csv):
    rows = []
    for index, line in enumerate(Path(penguins_csv).read_text().splitlines()):
        cells = [cell.replace(".", ",") or "NA" for cell in line.split(",")]
        rows.append([f"{index:05}" if index else "id", *cells])
    rows[1][3], rows[2][7] = "39,100", " FEMALE"
    Path("in.csv").write_text("\n".join(map(";".join, rows)))
    assert run_command("impute", "in.csv", "-o", "out.csv", "--save", "m.gapmix").status == 0
    output = Path("out.csv").read_text()
    for row, output_line in zip(rows, output.splitlines(), strict=True):
        for original, written in zip(row, output_line.split(";"), strict=True):
            if original == "NA":
                assert written != "NA"
                assert "." not in written
            else:
                assert written == original
    assert run_command("impute", "in.csv", "-o", "-", "--model", "m.gapmix").out == output
    assert run_command("predict", "m.gapmix", "in.csv").out == output


def test_impute_keeps_dates_and_writes_a_byte_order_mark(run_command):
    days = [datetime.date(2020, 1, day) for day in (1, 2, 3)]
    table = pl.DataFrame({"day": days, "town": ["Zürich"] * 3, "x": [1.0, float("nan"), 3.0]})
    gm.write_table(table, "a.xlsx")
    gm.write_table(table, "a.parquet")
    Path("a.csv").write_bytes(table.write_csv().encode("cp1252"))
    for suffix in ("xlsx", "csv", "parquet"):
        assert run_command("impute", f"a.{suffix}", "-o", f"b.{suffix}", "--method", "simple").status == 0
        assert not gm.read_table(f"b.{suffix}")["x"].has_nulls()
    sheet = CalamineWorkbook.from_path("b.xlsx").get_sheet_by_index(0, load_merged_cells=False)
    assert [row[0] for row in sheet.to_python()[1:]] == days
    assert Path("b.csv").read_bytes().startswith("day,town,x\n2020-01-01,Zürich".encode("utf-8-sig"))


def test_impute_writes_multiple_imputations_in_long_format(run_command, penguins_csv, penguins):
    run_command("impute", penguins_csv, "-m", 2, "-o", "long.csv")
    tables = pl.read_csv("long.csv", null_values="NA").partition_by(".imp", include_key=False)
    assert tables[0].drop(".id").equals(penguins)
    assert [table[".id"].to_list() for table in tables] == [list(range(1, 345))] * 3
    assert tables[2].null_count().sum_horizontal().item() == 0


def test_impute_marks_missing_values_as_na_in_long_format(run_command, people):
    Path("in.csv").write_text("age,group\n,north\n30,\n31,?\n" + people.write_csv(include_header=False))
    run_command("impute", "in.csv", "-m", "2", "-o", "out.csv")
    assert Path("out.csv").read_text().splitlines()[1:4] == ["0,1,NA,north", "0,2,30,NA", "0,3,31,NA"]


@pytest.mark.parametrize("options", [(), ("-m", "1")])
def test_impute_leaves_structurally_missing_values_unless_listed_in_fill(run_command, people, options):
    rng = np.random.default_rng(1)
    pay = np.where(people["group"] == "north", rng.normal(50, 5, 120).round(1), np.nan)
    pay[0] = np.nan
    gm.write_table(people.with_columns(pay=pl.Series(pay, nan_to_null=True)), "in.csv")
    assert "--fill" in run_command("impute", "in.csv", "-o", "out.csv", *options).err
    assert gm.read_table("out.csv")["pay"][-120:].is_null().to_list() == [False, True] * 60
    run_command("impute", "in.csv", "-o", "out.csv", "--fill", "pay", *options)
    assert not gm.read_table("out.csv")["pay"][-120:].has_nulls()


def test_impute_rejects_options_that_a_saved_model_would_ignore(run_command, penguins_csv):
    fit_options = ["--method", "simple", "--ignore", "year", "--save", "m.gapmix"]
    assert run_command("impute", penguins_csv, "-o", "a.csv", *fit_options).status == 0
    statuses = [
        run_command("impute", penguins_csv, "-o", "b.csv", "--model", "m.gapmix", *options).status
        for options in (["--ignore", "year"], ["--ignore", "sex"], ["--method", "hard"])
    ]
    assert statuses == [0, 2, 2]
