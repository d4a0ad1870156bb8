"""Read delimited text in the dialects and layouts that real exports have."""

import gzip
import re
import subprocess
import sys

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import gapmix as gm
from gapmix.io import limits
from gapmix.io.options import OptionNames, ReadOptions
from gapmix.io.reading import read_file

CLEAN_CSV = "name,größe,weight,sex\n" + "Zoë,1.5,3750,male\nAnn Lee,-2.25,12000,female\nBob,,900,male\nZoë,10.0,,\n" * 3


def convert_to_european(text):
    return text.replace(",", ";").replace(".", ",")


VARIANTS = {
    **{f"separator {separator!r}": CLEAN_CSV.replace(",", separator) for separator in ";\t|"},
    **{encoding: CLEAN_CSV.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "cp1252")},
    **{f"line end {end!r}": CLEAN_CSV.replace("\n", end) for end in ("\r\n", "\r", "\r\r\n")},
    **{
        f"missing marker {marker}": re.sub(r"(?<=,)(?=[,\n])", marker, CLEAN_CSV)
        for marker in ("NA", "N/A", "NaN", "null", "?", ".", "#N/A")
    },
    "decimal commas": convert_to_european(CLEAN_CSV),
    "european thousands": convert_to_european(CLEAN_CSV).replace("3750", "3.750").replace("12000", "12.000"),
    "thousands": CLEAN_CSV.replace("3750", '"3,750"').replace("12000", '"12,000"'),
    "spaced thousands": CLEAN_CSV.replace("12000", "12\u202f000"),
    "gzip": gzip.compress(CLEAN_CSV.encode()),
    "title": "Survey of 2020\nSource: us, mostly\n\n" + CLEAN_CSV,
    "padded title": "Survey of 2020,,,\n,,,\n" + CLEAN_CSV,
    "comments": "# made by a script\n# version 2\n" + CLEAN_CSV,
    "separator hint": "sep=;\n" + CLEAN_CSV.replace(",", ";"),
    "blank rows": CLEAN_CSV.replace("Bob", "\nBob") + "\n,,,\n",
    "trailing columns": CLEAN_CSV.replace("\n", ",,\n"),
    "spaces": CLEAN_CSV.replace(",", " , "),
    "all quoted": re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN_CSV),
    "quoted and spaced": re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN_CSV).replace(",", " , "),
    "no last line end": CLEAN_CSV[:-1],
    "totals": CLEAN_CSV + "Total,27.75,49950,\n",
    "unlabeled totals": CLEAN_CSV + ",27.75,49950,\n",
    "totals as money": CLEAN_CSV + 'Total weight,,"$49,950.00",\n',
    "totals under another name": CLEAN_CSV + 'Everyone,27.75,"49,950",\n',
    "one unlabeled total": CLEAN_CSV + ",,49950,\n",
    "spacer rows": CLEAN_CSV.replace("Bob", ",,,\nBob"),
    "starred footnote": CLEAN_CSV + "* provisional figures,,,\n",
    "note of several cells": "Exported by,Ann,today,\n" + CLEAN_CSV,
    "decomposed accents": CLEAN_CSV.replace("Zoë", "Zoe\u0308", 1),
    "footnote": CLEAN_CSV + "\nSource: our own survey\n",
    "cases": CLEAN_CSV.replace(",male", ",MALE ", 1).replace(",male", ",Male", 1),
    "full-width digits": CLEAN_CSV.replace("900", "９００"),
    "units in cells": re.sub(r"(\d\d\d),", r"\1 g,", CLEAN_CSV),
    "one invalid byte": CLEAN_CSV.encode().replace("ë".encode(), b"\xeb", 1),
    "lookalikes": CLEAN_CSV.replace("Ann Lee", "Ann\xa0Lee", 1)
    .replace("Bob", "Ｂob", 1)
    .replace(",male", ",ma\u200ble", 1),
    "invisible marks": CLEAN_CSV.replace("name", "name\u200b").replace("900", "\u200e900"),
    "database nulls": re.sub(r"(?<=,)(?=[,\n])", r"\\N", CLEAN_CSV),
    "notes after a horizontal line": CLEAN_CSV + '---,,,\nDataset: ours,,,\n"Exported on 3 March, 2026",,,\n',
    "short notes": CLEAN_CSV + '"---"\n"Caveats:"\n"1. Small counts are withheld."\n',
    "closing comments": CLEAN_CSV + "# made by a script, version 2\n# end\n",
    "a count of rows": CLEAN_CSV + "(12 rows)\n",
    "a closing sentence": CLEAN_CSV + "All of these figures are provisional,,,\n",
    "aligned by spaces": "".join(
        "".join(f"{cell or 'NA':>12}" for cell in line.replace("Ann Lee", '"Ann Lee"').split(",")) + " \n"
        for line in CLEAN_CSV.splitlines()
    ),
    "aligned under the headings": "".join(
        "".join(f"{cell:<9}" for cell in line.split(",")) + "\n" for line in CLEAN_CSV.splitlines()
    ),
    "statistics": CLEAN_CSV + "Mean,3.08,5550,\nSD,5.4,4988,\nMax,10,12000,\n",
    "a median above a note": CLEAN_CSV + "Median,1.5,3750,\n,,,\nConfidential,,,\n",
    "notes of two cells": CLEAN_CSV + "Source:,WHO,,\nUpdated:,2026,,\n",
    "a footnote of one word": CLEAN_CSV + "* provisional,,,\n",
    "settings above": "Device,A1,on\nOperator,Ann,\nRun,7,\n\n" + CLEAN_CSV,
    "end of file mark": CLEAN_CSV + "\x1a",
    "other currency": re.sub(r"(\d{3,}),", r"R$ \1,", CLEAN_CSV),
    "minus sign": CLEAN_CSV.replace("-", "−"),
}


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.filterwarnings("ignore:.*(was|were) skipped:gapmix.GapmixWarning")
@pytest.mark.filterwarnings("ignore:.*was removed from the numbers:gapmix.GapmixWarning")
@pytest.mark.filterwarnings("ignore:.*only the case:gapmix.GapmixWarning")
def test_read_table_gives_same_table_for_every_dialect(read_content, variant):
    assert_frame_equal(read_content(VARIANTS[variant]), pl.read_csv(CLEAN_CSV.encode()))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN_CSV.replace("900", "9o0", 1), "'weight'.*line 4.*'9o0'"),
        (CLEAN_CSV.replace("900", "<5", 1), "'weight'.*line 4.*'<5'"),
        (CLEAN_CSV.replace("sex\n", "sex\n,m,g,\n"), "Line 2 .*'m'"),
        (CLEAN_CSV.replace("900,male", "900", 1), "Line 4 has 3 cells"),
        (CLEAN_CSV.replace("900,male", "900,male,x", 1), "Line 4 has 5 cells"),
        (CLEAN_CSV.replace("weight", "name"), "Line 1 names two columns 'name'"),
        (CLEAN_CSV + CLEAN_CSV, "Line 14 repeats the header"),
        (CLEAN_CSV.replace("Bob", '"Bob', 1), "Line 4 has a quotation mark"),
        (CLEAN_CSV + "Total,1,2,\n", "Line 14 looks like a row of totals"),
        (CLEAN_CSV.split("\n", 1)[1], "Line 1 should name the columns"),
        ("a;b\n1.234;x\n2.345;y\n", "line 2.*'1.234'.*decimal"),
        ("a\tb\n1.964\tx\n738\ty\n", "line 2.*'1.964'.*decimal"),
        ("a\tb\n12.000\tx\n95\ty\n", "line 2.*'12.000'.*decimal"),
        ("a,b\n1.964,x\n738,y\n", "line 2.*'1.964'.*decimal"),
        (
            CLEAN_CSV.replace("900,male", '900,"male', 1).replace("female\nBob,,900,m", 'female"\nBob,,900,m'),
            "Line 4.*line 7",
        ),
        (CLEAN_CSV.replace("Bob", "#REF!"), "'name', line 4.*#REF!"),
        ("Q1,Q2\nStaff,Room\n" + "good,bad\nbad,good\n" * 9, "Line 2 looks like a second header row"),
        ("Q1\nHow was your last stay?\n" + "good\nbad\n" * 9, "Line 2 looks like a second header row"),
        ("a,b\n", "no rows"),
        ("", "empty"),
        (b"\x00\x01\x81\xff" * 50, "not text"),
        (gzip.compress(CLEAN_CSV.encode())[:-20], "gzip"),
        ("a,b\n1," + "x" * 200_000 + "\n", "limit"),
        ("," * 200_000 + "\n", "limit"),
    ],
    ids=lambda value: str(value)[-25:],
)
def test_read_table_rejects_ambiguous_or_malformed_file(read_content, text, message):
    with pytest.raises(gm.InputError, match=message):
        read_content(text)


def test_read_table_options_override_detection(read_content):
    assert read_content("a;b\n1.234;x\n", decimal=",")["a"].to_list() == [1234]
    assert read_content("a;b\n1.234;x\n", decimal=".")["a"].to_list() == [1.234]
    assert read_content("a:b\nж:1\n".encode("koi8-r"), sep=":", encoding="koi8-r").row(0) == ("ж", 1)
    assert read_content("a,b\n-99,NA\n-99.0,x\n1.5,y\n", na=["-99"]).rows() == [(None, None), (None, "x"), (1.5, "y")]
    assert read_content("a,b\n-99,NA\n1,x\n", na=["-99"], default_na=False).rows() == [(None, "NA"), (1, "x")]
    assert read_content("a,b\n1,x\n2,x\n3+,x\n", as_text=["a"])["a"].to_list() == ["1", "2", "3+"]


def test_read_table_keeps_levels_that_resemble_missing_markers_or_variants(read_content):
    with pytest.warns(gm.GapmixWarning, match="'NA' was read as a level"):
        table = read_content("pain,sign,region,gene\nNone,-,NA,Aa\nMild,+,EU,AA\nSevere,-,AS,aa\n")
    assert table.rows() == [("None", "-", "NA", "Aa"), ("Mild", "+", "EU", "AA"), ("Severe", "-", "AS", "aa")]


def test_read_table_infers_float_from_decimal_in_last_row(read_content):
    assert read_content("a,b\n" + "1,x\n" * 10_000 + "2.5,x\n")["a"][-1] == 2.5


def test_read_table_parses_single_column(read_content):
    assert read_content("x\n1,5\n2,25\n")["x"].to_list() == [1.5, 2.25]
    assert read_content('x\n1\n""\n3\n\n')["x"].to_list() == [1, None, 3]


def test_read_table_keeps_fully_missing_row(read_content):
    assert read_content("a,b\n1,2\n,\n3,4\n").rows() == [(1, 2), (None, None), (3, 4)]


@pytest.mark.slow
def test_read_table_stops_decompressing_at_size_limit(read_content, monkeypatch):
    decompressed_sizes = []
    read_gzip = gzip.GzipFile.read

    def record_size(file, size=-1):
        data = read_gzip(file, size)
        decompressed_sizes.append(len(data))
        return data

    monkeypatch.setattr(gzip.GzipFile, "read", record_size)
    content = gzip.compress(b"0" * (1 << 24)) * 40
    with pytest.raises(gm.InputError, match="limit"):
        read_content(content)
    assert sum(decompressed_sizes) == limits.compute_decompressed_limit(len(content)) + 1 < 40 << 24


@pytest.mark.parametrize("ending", ["Total,6\nSource: a survey,\n", "Total,6\nMean,2\n", "All,6\n"])
@pytest.mark.filterwarnings("ignore:.*(was|were) skipped:gapmix.GapmixWarning")
def test_read_table_drops_multiple_summary_rows(read_content, ending):
    assert read_content("region,n\nA,1\nB,2\nC,3\n" + ending).height == 3


@pytest.mark.filterwarnings("ignore:.*has no name:gapmix.GapmixWarning")
def test_read_table_keeps_data_that_resembles_totals_or_numbers(read_content):
    assert read_content("kids\n0\n1\n0\n1\n0\n0\n2\n").height == 7
    assert read_content("film,stars\nUp,4\nHeat,3\nTotal Recall,5\n").height == 3
    assert read_content(",,score\nx,a,1\ny,b,2\nz,c,3\n").shape == (3, 3)
    assert read_content("code,n\n1.1,1\n1.10,2\n", as_text=["code"])["code"].to_list() == ["1.1", "1.10"]
    assert read_content("a,v\n10²,1\n10³,2\n")["a"].to_list() == ["10²", "10³"]


@pytest.mark.parametrize(
    "text",
    [
        "r,n\nTotal,6\nA,1\nB,2\nC,3\n",
        "r,n\nA,1\nA,2\nA Total,3\nB,3\n",
        "x,v\n1.5,1\n2.5,1\n12o,1\n<5,2\n4.4,2\n5.1,3\n",
        "x;v\n1,5;1\n2.5;1\n3,1;1\n4.2;1\n",
    ],
)
def test_read_table_reports_line_of_subtotals_and_typos(read_content, text):
    with pytest.raises(gm.InputError, match=r"[Ll]ine \d"):
        read_content(text)


def test_read_table_parses_accounting_negatives_and_keeps_blank_rows_in_sparse_table(read_content):
    assert read_content("a,b\n566,(1)\n(308),(2)\n").rows() == [(566, "(1)"), (-308, "(2)")]
    assert read_content("a,b,c\n1,2,3\n,,\n3,,\n4,5,6\n").height == 4


def test_read_table_masks_missing_markers_in_parquet(tmp_path):
    pl.DataFrame({"a": [1.5, float("nan"), -99], "b": ["", "x", "?!"], "c": [-99, 1, 2]}).write_parquet(
        tmp_path / "t.parquet"
    )
    assert gm.read_table(tmp_path / "t.parquet", na=["-99", "?!"]).rows() == [
        (1.5, None, None),
        (None, "x", 1),
        (None, None, 2),
    ]


@pytest.mark.filterwarnings("ignore:.*lists of responses:gapmix.GapmixWarning")
def test_read_table_distinguishes_multiple_responses_from_decimal_commas(read_content):
    lists = ["1,2", "1,3", "2", "3"]
    assert read_content("picks,n\n" + "".join(f'"{cell}",7\n' for cell in lists))["picks"].to_list() == lists
    for cells in (["1,5", "1,6", "1,7", "2"], ["1", "1,5", "4,5", "5"]):
        assert read_content("x,n\n" + "".join(f'"{cell}",7\n' for cell in cells))["x"].dtype == pl.Float64
    text = 'picks,x\n"1,12",1.5\n"3,1",2.5\n2,3.1\n'
    with pytest.raises(gm.InputError, match=r"'picks' has '1,12' on line 2, but 'x' has decimal points"):
        read_content(text)
    assert read_content(text, as_text=["picks"])["picks"].to_list() == ["1,12", "3,1", "2"]


@pytest.mark.filterwarnings("ignore:.*lists of responses:gapmix.GapmixWarning")
def test_read_table_detects_multiple_responses_with_two_digits(read_content):
    lists = ["1", "2", "2,10", "10", "1,2"]
    assert read_content("picks,n\n" + "".join(f'"{cell}",7\n' for cell in lists))["picks"].to_list() == lists


@pytest.mark.filterwarnings("ignore:.*(was|were) skipped:gapmix.GapmixWarning")
def test_read_table_drops_qualtrics_metadata_rows(read_content):
    head = 'Q1,Q2\nHow old are you?,Which colour?\n"{""ImportId"":""QID1""}","{""ImportId"":""QID2""}"\n'
    assert read_content(head + "31,red\n45,blue\n").rows() == [(31, "red"), (45, "blue")]


def test_read_table_applies_na_to_named_column(read_content):
    assert read_content("age,change\n-1,-1\n30,2\n", na={"age": -1}).rows() == [(None, -1), (30, 2)]
    with pytest.raises(gm.InputError, match="Did you mean 'age'"):
        read_content("age,change\n-1,-1\n30,2\n", na={"Age": -1})


def test_read_table_splits_large_file_at_carriage_returns(read_content):
    assert read_content(b"a,b\r" + b"1,2\r3,4\r" * 60_000).shape == (120_000, 2)


@pytest.mark.filterwarnings("ignore:.*was removed from the numbers:gapmix.GapmixWarning")
def test_read_table_accepts_valid_tables_that_resemble_errors(read_content):
    assert read_content('n,g,note\n1,a,"one\ntwo, three"\n2,b,x\n')["note"][0] == "one\ntwo, three"
    assert read_content("body weight\n12 kg\n14 kg\n").shape == (2, 1)
    assert read_content("name,n\nAnn Lee,1\nBob,2\nCy Young,\n").height == 3
    assert read_content("g,h\nrare,a\n" + "x,a\ny,b\n" * 9).height == 19
    assert read_content("x,y\n1.964,1\n73.8,2\n738,3\n")["x"].to_list() == [1.964, 73.8, 738]


@pytest.mark.filterwarnings("ignore:.*has no name:gapmix.GapmixWarning")
def test_read_table_parses_r_and_numpy_headers(read_content):
    assert read_content('"x" "g"\n"1" 2.5 "a b"\n"2" NA "c"\n').rows() == [(1, 2.5, "a b"), (2, None, "c")]
    assert read_content("# x y\n1 2\n3 4\n").to_dict(as_series=False) == {"x": [1, 3], "y": [2, 4]}


def test_read_table_keeps_rows_that_resemble_statistics_or_headers(read_content):
    assert read_content("name,x\nAnn,1\nBob,5\nCy,2\nDi,3\nMax,5\n").height == 5
    assert read_content("name,x\nAnn,1\nBob,5\nCy,2\nDi,3\nMin,2\n").height == 5
    assert read_content("kind,x,y\nCats,1,2\nDogs,5,1\nOther:,2,9\n").height == 3
    assert read_content("test score\n  12\n   7\n 100\n").columns == ["test score"]
    assert read_content("name,remark\nAnn,The room was very cold.\n" + "Bob,\nCy,\nDi,\n" * 9).height == 28


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("children", ["0", "1", "2", "3", "4+"]),
        ("picks", [*"1234", "1;2", "2;4"]),
        ("id", [*map(str, range(20)), "9A"]),
    ],
)
@pytest.mark.filterwarnings("ignore:.*was read as categorical:gapmix.GapmixWarning")
def test_read_table_keeps_ranges_lists_and_identifiers_as_text(read_content, name, cells):
    assert read_content(f"{name},x\n" + "".join(f"{cell},1\n" for cell in cells * 2))[name].to_list() == cells * 2


@pytest.mark.filterwarnings("ignore:.*only the case:gapmix.GapmixWarning")
def test_read_table_merges_case_of_yes_no_initials(read_content):
    assert read_content("a,x\nY,1\nY,1\ny,2\nN,3\nN,1\nn,1\n")["a"].to_list() == list("YYYNNN")


def test_read_table_raises_in_forked_process(penguins_file):
    script = f"""
import multiprocessing, gapmix as gm
gm.read_table({str(penguins_file)!r})
child = multiprocessing.get_context("fork").Process(target=gm.read_table, args=({str(penguins_file)!r},))
child.start()
child.join()
"""
    assert (
        "by fork" in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60).stderr
    )


def test_read_table_rejects_section_headings_but_not_identifier_only_rows(read_content):
    with pytest.raises(gm.InputError, match="Line 2 looks like the heading of a section"):
        read_content("id,x,y\nWave 1,,\nP1,1,2\nP2,3,4\nWave 2,,\nP1,5,6\nP2,7,8\n")
    assert read_content("id,x,y\nP1,,\nP2,1,2\nP3,,\nP4,5,6\n")["x"].to_list() == [None, 1, None, 5]


def test_read_table_splits_fully_quoted_lines(read_content):
    table = read_content('"name,x"\n"""Lee, A"",1"\n"Kim,2"\n')
    assert table.rows() == [("Lee, A", 1), ("Kim", 2)]
    assert read_content('"last, first"\n"Lee, A"\n"Kim, B"\n').width == 1


def test_read_table_keeps_outline_numbers_as_text(read_content):
    items = [f"1.{number}" for number in range(1, 12)]
    assert read_content("item,x\n" + "".join(f"{item},3\n" for item in items))["item"].to_list() == items


def test_read_file_names_options_as_configured_and_quotes_cells_verbatim(tmp_path):
    (tmp_path / "in.csv").write_text("x,y\n" + "".join(f"{index},1\n" for index in range(20)) + "(--na),1\n")
    with pytest.raises(gm.InputError, match=r"'\(--na\)'.*\(na=\).*\(as_text=\)"):
        gm.read_table(tmp_path / "in.csv")
    with pytest.raises(gm.InputError, match=r"\(-N\).*\(-T\)"):
        read_file(tmp_path / "in.csv", ReadOptions(option_names=OptionNames(as_text="-T", na="-N")))


def test_read_file_records_line_of_each_warning(tmp_path):
    (tmp_path / "in.csv").write_text("A title\n\nx,y,z\n1 kg,2,a\n3 kg,4,b\n")
    assert [warning.line for warning in read_file(tmp_path / "in.csv", ReadOptions()).warnings] == [3, None]
