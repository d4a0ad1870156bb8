"""Read a directory or glob of files as one table."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import gapmix as gm
from gapmix.io import directories
from gapmix.io.options import ReadOptions
from gapmix.io.table_input import open_table_input


def collect_scan(path, **options):
    return gm.scan_table(path, **options).collect()


@pytest.fixture(params=[gm.read_table, collect_scan])
def read_directory(request):
    return request.param


def write_files(directory, contents_by_name):
    for name, content in contents_by_name.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(content)
    return directory


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("pattern", ["", "*.*"])
def test_read_table_concatenates_slices_of_all_files(read_directory, penguins, tmp_path, monkeypatch, suffix, pattern):
    monkeypatch.setattr(directories, "_BYTES_PER_SLICE", 4000)
    monkeypatch.setattr(directories, "_CELLS_PER_SLICE", 700)
    for index, rows in enumerate([slice(0, 100), slice(0, 0), slice(100, None)]):
        gm.write_table(penguins[rows], tmp_path / f"{index}.{suffix}")
    assert len(directories.list_file_slices(str(tmp_path))) > 3
    assert_frame_equal(read_directory(tmp_path / pattern), penguins)


def test_read_table_unifies_dtypes_and_column_order(read_directory, tmp_path):
    write_files(tmp_path, {"a.csv": "x,y,z\n1,,\n2,,\n", "b.csv": "z,y,x\n,7,2.5\n,8,3\n", ".hidden.csv": "q\n1\n"})
    table = read_directory(tmp_path)
    assert table.rows() == [(1, None, None), (2, None, None), (2.5, 7, None), (3, 8, None)]
    assert table.dtypes[:2] == [pl.Float64, pl.Int64]


def test_read_table_adds_hive_partition_columns(read_directory, tmp_path):
    write_files(tmp_path, {"year=2020/a.csv": "x,y\n1,a\n", "year=2021/a.csv": "x,y\n2,b\n"})
    assert read_directory(tmp_path).rows() == [(1, "a", 2020), (2, "b", 2021)]


def test_read_table_merges_spellings_across_files(read_directory, tmp_path):
    write_files(tmp_path, {"a.csv": "sex,x\nmale,1\nmale,2\nfemale,3\n", "b.csv": "sex,x\nMALE,4\nfemale,5\n"})
    with pytest.warns(gm.GapmixWarning, match="'MALE'"):
        table = read_directory(tmp_path)
    assert table["sex"].to_list() == ["male", "male", "female", "male", "female"]


def test_read_table_names_file_in_warning_and_error(read_directory, tmp_path):
    write_files(tmp_path, {"a.csv": "x,y,z\n1,2,3\n", "b.csv": "A title\n\nx,y,z\n4,5,6\n"})
    with pytest.warns(gm.GapmixWarning, match="b.csv: Line 3"):
        assert read_directory(tmp_path).height == 2
    write_files(tmp_path, {"b.csv": "x,y,z\n4,5,6\n7,8\n1,1,1\n"})
    with pytest.raises(gm.InputError, match=r"b\.csv: Line 3"):
        read_directory(tmp_path)


@pytest.mark.parametrize(
    ("contents_by_name", "message"),
    [
        ({"a.csv": "x,y\n1,2\n", "b.csv": "x,z\n1,2\n"}, "different columns: 'y', 'z'"),
        ({"a.csv": "x,y\n1,2\n", "b.csv": "x,y\n1,red\n"}, r"'y' is numeric in .*a\.csv.*as_text="),
        ({"a.csv": "x,y\n"}, "no rows"),
        ({"notes.md": "text"}, "no CSV"),
    ],
)
def test_read_table_rejects_incompatible_or_empty_files(read_directory, tmp_path, contents_by_name, message):
    with pytest.raises(gm.InputError, match=message):
        read_directory(write_files(tmp_path, contents_by_name))


def test_read_table_applies_options_to_every_file(read_directory, tmp_path):
    write_files(tmp_path, {"a.csv": "x,code\n-99,2\n", "b.csv": "x,code\n1,2b\n"})
    assert read_directory(tmp_path, na=[-99], as_text=["code"]).rows() == [(None, "2"), (1, "2b")]


def test_scan_table_supports_filter_projection_and_limit(penguins, penguins_file, monkeypatch):
    monkeypatch.setattr(directories, "_BYTES_PER_SLICE", 4000)
    table = gm.scan_table(penguins_file)
    is_heavy = pl.col("body_mass_g") > 4000
    assert_frame_equal(table.filter(is_heavy).select("sex").collect(), penguins.filter(is_heavy).select("sex"))
    assert_frame_equal(table.head(200).filter(is_heavy).collect(), penguins.head(200).filter(is_heavy))
    assert_frame_equal(table.filter(is_heavy).head(90).collect(), penguins.filter(is_heavy).head(90))


def test_scan_table_fits_and_imputes_like_table_in_memory(penguins, tmp_path):
    for index, frame in enumerate(penguins.iter_slices(120)):
        gm.write_table(frame, tmp_path / f"{index}.csv")
    table = gm.scan_table(tmp_path)
    X = penguins.drop("species")
    expected = gm.NaiveBayes().fit(X, penguins["species"]).predict_proba(X)
    np.testing.assert_allclose(gm.NaiveBayes().fit(table, "species").predict_proba(X), expected, atol=1e-9)
    imputer = gm.Imputer("simple").fit(table)
    assert_frame_equal(imputer.transform(table).collect(), imputer.transform(penguins))


def test_table_input_writes_one_transformed_file_for_each_slice(tmp_path):
    write_files(tmp_path / "in", {"a.csv": "x,y\n1.50,a\n,b\n", "b.csv": "x,y\nNA,c\n2.5,d\n"})
    table_input = open_table_input(str(tmp_path / "in"), ReadOptions(), seed=0)
    assert table_input.is_partitioned
    assert (table_input.file.frame.height, table_input.n_unsampled) == (4, 0)
    assert table_input.write_transformed(str(tmp_path / "out"), lambda file: file.frame.fill_null(9)) == 4
    contents = [path.read_text() for path in sorted((tmp_path / "out").iterdir())]
    assert contents == ["x,y\n1.50,a\n9,b\n", "x,y\n9,c\n2.5,d\n"]
