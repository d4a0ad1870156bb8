"""Read workbooks with errors, formulas, merged cells and several sheets."""

import re
import zipfile

import pytest
from xlsxwriter import Workbook

import gapmix as gm


@pytest.fixture
def write_workbook(tmp_path):
    """Return a function that writes a small workbook, applies ``modify(workbook, sheet)``, and returns its path."""

    def write_modified(modify):
        with Workbook(tmp_path / "in.xlsx") as workbook:
            sheet = workbook.add_worksheet("data")
            for row, cells in enumerate([["g", "x", "y"], *(["ab"[i % 2], i + 0.125, i] for i in range(6))]):
                sheet.write_row(row, 0, cells)
            modify(workbook, sheet)
        return tmp_path / "in.xlsx"

    return write_modified


@pytest.mark.parametrize("cell", ["A3", "B3"])
def test_read_table_rejects_cell_error_but_reads_not_available_as_missing(write_workbook, cell):
    with pytest.raises(gm.InputError, match=r"line 3.*#DIV/0!"):
        gm.read_table(write_workbook(lambda _, sheet: sheet.write_formula(cell, "=1/0", value="#DIV/0!")))
    table = gm.read_table(write_workbook(lambda _, sheet: sheet.write_formula(cell, "=NA()", value="#N/A")))
    assert table.row(1).count(None) == 1


def test_read_table_rejects_formula_without_cached_value(write_workbook, tmp_path):
    assert gm.read_table(write_workbook(lambda _, sheet: sheet.write_formula("B3", "=1+1", value=2)))["x"][1] == 2
    path = write_workbook(lambda _, sheet: sheet.write_formula("B3", "=1+1"))
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(tmp_path / "uncached.xlsx", "w") as destination:
        for name in source.namelist():
            destination.writestr(name, re.sub(b"</f><v>0</v>", b"</f><v />", source.read(name)))
    for file in (path, tmp_path / "uncached.xlsx"):
        with pytest.raises(gm.InputError, match="Cell B3"):
            gm.read_table(file)


@pytest.mark.filterwarnings("ignore:.*(was|were) skipped:gapmix.GapmixWarning")
def test_read_table_fills_merged_cells(write_workbook):
    def merge_cells(_, sheet):
        sheet.merge_range("A2:A4", "north")
        sheet.merge_range("B7:C7", 9)
        sheet.merge_range("A9:C9", "Source: our own survey")

    table = gm.read_table(write_workbook(merge_cells))
    assert table["g"].to_list() == ["north"] * 3 + ["b", "a", "b"]
    assert table.row(-1) == ("b", 9, 9)


@pytest.mark.filterwarnings("ignore:.*was read, of:gapmix.GapmixWarning")
def test_read_table_skips_hidden_sheet(write_workbook):
    def hide_sheet(workbook, sheet):
        visible_sheet = workbook.add_worksheet("shown")
        visible_sheet.write_column(0, 0, ["n", 1, 2])
        visible_sheet.activate()
        sheet.hide()

    assert gm.read_table(write_workbook(hide_sheet)).columns == ["n"]


def test_read_table_applies_decimal_mark_only_to_text_cells(write_workbook):
    table = gm.read_table(write_workbook(lambda _, sheet: sheet.write_string("B3", "1.234,5")), decimal=",")
    assert table["x"].to_list()[:3] == [0.125, 1234.5, 2.125]


@pytest.mark.filterwarnings("ignore:.*was read, of:gapmix.GapmixWarning")
def test_read_table_skips_cover_sheet(write_workbook):
    def add_cover_sheet(workbook, _):
        workbook.add_worksheet("about").write_column(0, 0, ["Our survey", "Exported today"])
        workbook.worksheets_objs.reverse()

    assert gm.read_table(write_workbook(add_cover_sheet)).shape == (6, 3)


@pytest.mark.filterwarnings("ignore:.*was read, of:gapmix.GapmixWarning")
def test_read_table_skips_readme_sheet(tmp_path):
    with Workbook(tmp_path / "in.xlsx") as workbook:
        for name, rows in {"README": [["Title", "Survey"], ["By", "Ann"]], "2026": [["x", "y"], [1, 2]]}.items():
            sheet = workbook.add_worksheet(name)
            for row, cells in enumerate(rows):
                sheet.write_row(row, 0, cells)
    assert gm.read_table(tmp_path / "in.xlsx").rows() == [(1, 2)]


@pytest.mark.filterwarnings("ignore:.*was read, of:gapmix.GapmixWarning")
@pytest.mark.filterwarnings("ignore:.*(was|were) skipped:gapmix.GapmixWarning")
def test_read_table_selects_sheet_by_name_or_number(tmp_path):
    with Workbook(tmp_path / "in.xlsx") as workbook:
        workbook.add_worksheet("blank")
        sheet = workbook.add_worksheet("data")
        for row, cells in enumerate([["A title"], [], ["a", "b", "c"], [1, "x", 0.5], [2, "y", None]]):
            sheet.write_row(row + 1, 1, cells)
    for name in (None, "data", "2"):
        assert gm.read_table(tmp_path / "in.xlsx", sheet=name).rows() == [(1, "x", 0.5), (2, "y", None)]
    with pytest.raises(gm.InputError, match="Did you mean 'data'"):
        gm.read_table(tmp_path / "in.xlsx", sheet="Dat")
