"""Tests of `manuscript_tables`."""

import docx
import polars as pl
import pytest
from python_calamine import CalamineWorkbook

import gapmix as gm
from gapmix import analysis
from gapmix.report.documents import ManuscriptTable, write_tables
from gapmix.utils.summary import TextTable
from tests.analysis.datasets import fit_two_classes, make_study


def test_manuscript_write_preserves_names_order_and_text(tmp_path):
    X, variables = make_study()
    X = X.rename({"a": "=1+1 & 50%_x"})
    model = fit_two_classes(X)
    steps = analysis.three_step(model, X, covariates=variables["x"], outcomes=variables["y"])
    fit_table = analysis.compare(X, [1, 2], random_state=0)
    manuscript = gm.manuscript_tables(model, X, fit=fit_table, steps=steps, names={1: "Keen", 0: "Bored"})
    for suffix in ("docx", "tex", "xlsx"):
        manuscript.write(tmp_path / f"tables.{suffix}")

    word_table = docx.Document(tmp_path / "tables.docx").tables[1]
    word_rows = [[cell.text for cell in row.cells] for row in word_table.rows]
    workbook = CalamineWorkbook.from_path(tmp_path / "tables.xlsx")
    assert workbook.sheet_names == ["Model fit", "Class profiles", "Covariates", "Outcomes"]
    assert workbook.get_sheet_by_name("Class profiles", load_merged_cells=True).to_python()[:8] == word_rows
    header, proportion_row, first_item_row = word_rows[:3]
    assert (header[2:], first_item_row[0]) == (["Keen", "Bored"], "=1+1 & 50%_x")
    assert proportion_row[2].startswith(f"{model.weights_[1]:.3f} (")
    assert r"=1+1 \& 50\%\_x" in (tmp_path / "tables.tex").read_text()


def test_manuscript_tables_rejects_incomplete_names():
    X, _ = make_study()
    with pytest.raises(gm.InputError, match="each of the classes 0 to 1"):
        gm.manuscript_tables(fit_two_classes(X), X, names=["One"])


def test_manuscript_tables_omit_test_with_too_few_clusters():
    X, variables = make_study()
    model = fit_two_classes(X)
    steps = analysis.three_step(model, X, outcomes=(variables["site"] % 7).cast(str), cluster=variables["region"])
    assert gm.manuscript_tables(model, X, steps=steps).tables[-1].text_table.rows[0][-2:] == ["", ""]


def test_manuscript_tables_count_rows_with_missing_covariates():
    X, variables = make_study()
    table = X.with_columns(variables["x_incomplete"])
    with pytest.warns(gm.GapmixWarning, match="covariate"):
        model = fit_two_classes(table, covariates="x_incomplete")
    covariate_table = gm.manuscript_tables(model, table).tables[-1]
    assert [row[0] for row in covariate_table.text_table.rows] == ["x_incomplete"]
    assert f"excluded (n = {variables['x_incomplete'].null_count()})" in covariate_table.note


def test_manuscript_tables_name_reference_level():
    X, variables = make_study()
    table = X.with_columns(sign=pl.Series(["positive" if value > 0 else "negative" for value in variables["x"]]))
    covariate_table = gm.manuscript_tables(fit_two_classes(table, covariates="sign"), table).tables[-1]
    assert covariate_table.text_table.rows[0][:2] == ["sign", "positive (vs. negative)"]


def test_write_tables_typesets_minus_signs_but_not_ranges(tmp_path):
    table = ManuscriptTable("Title", TextTable(["a-1", "b"], [["-1.5 (-.2)", "1-2"]]), "")
    write_tables([table], tmp_path / "tables.tex")
    text = (tmp_path / "tables.tex").read_text()
    assert "a-1 & b" in text
    assert "$-$1.5 ($-$.2) & 1-2" in text
