"""Write tables, and write modified tables back in their original format."""

import zipfile

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import gapmix as gm
from gapmix.io.options import ReadOptions
from gapmix.io.reading import read_file
from gapmix.io.round_trip import write_in_original_format

FORMULA_LIKE_CELLS = ["=SUM(A1)", "+A1*2", "-2+3+cmd|' /C calc'!A0", "@SUM(1)", "'=x", "<script>", "-ve", "+", "it's"]


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".csv.gz", ".parquet", ".xlsx"])
@pytest.mark.parametrize("library", ["polars", "pandas"])
def test_write_table_round_trips_through_read_table(tmp_path, penguins, suffix, library):
    table = penguins.with_columns(
        pl.Series("=head", np.resize(FORMULA_LIKE_CELLS, 344)), heavy=pl.col("body_mass_g") > 4000
    )
    gm.write_table(table.to_pandas().convert_dtypes() if library == "pandas" else table, tmp_path / f"out{suffix}")
    assert_frame_equal(gm.read_table(tmp_path / f"out{suffix}"), table)


def test_write_table_escapes_formulas(tmp_path):
    table = pl.DataFrame({"=a": FORMULA_LIKE_CELLS, "b": -1.5})
    gm.write_table(table, tmp_path / "out.csv")
    gm.write_table(table, tmp_path / "out.xlsx")
    raw = pl.read_csv(tmp_path / "out.csv")
    assert raw["'=a"].to_list() == ["'" + cell for cell in FORMULA_LIKE_CELLS[:5]] + FORMULA_LIKE_CELLS[5:]
    assert b"<f>" not in zipfile.ZipFile(tmp_path / "out.xlsx").read("xl/worksheets/sheet1.xml")


def test_write_table_does_not_escape_name_after_hyphen(tmp_path):
    gm.write_table(pl.DataFrame({"name": ["-Pete O'Brien", "-cmd|'x'!A1"]}), tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text() == "name\n-Pete O'Brien\n'-cmd|'x'!A1\n"


def test_write_in_original_format_changes_only_imputed_cells(tmp_path):
    text = "zip;id;day;x;flag\n00123;1234567890123456789;1 Feb 20;1,50;TRUE\n"
    text += "04567;9234567890123456789;2/3/20;NA;\n00123;1;;2;FALSE\n"
    (tmp_path / "in.csv").write_text(text)
    file = read_file(tmp_path / "in.csv", ReadOptions())
    write_in_original_format(
        file.frame.with_columns(pl.col("x").fill_null(1.75), pl.col("flag").fill_null(True)),
        file,
        tmp_path / "out.csv",
    )
    assert file.frame["zip"][0] == "00123"
    assert (tmp_path / "out.csv").read_text() == text.replace("NA;", "1,75;TRUE")


def test_write_in_original_format_adds_currency_symbol(tmp_path):
    (tmp_path / "in.csv").write_text("pay,x\n$380,1\n,2\n$95,3\n")
    file = read_file(tmp_path / "in.csv", ReadOptions())
    write_in_original_format(file.frame.fill_null(200), file, tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text() == "pay,x\n$380,1\n$200,2\n$95,3\n"


@pytest.mark.parametrize("suffix", ["parquet", "sav", "dta"])
def test_write_in_original_format_writes_null_for_marker_in_typed_format(tmp_path, suffix):
    (tmp_path / "in.csv").write_text("g,x\nred,1\nNA,2\nblue,3\n")
    file = read_file(tmp_path / "in.csv", ReadOptions())
    write_in_original_format(file.frame, file, tmp_path / f"out.{suffix}")
    assert gm.read_table(tmp_path / f"out.{suffix}")["g"].to_list() == ["red", None, "blue"]
