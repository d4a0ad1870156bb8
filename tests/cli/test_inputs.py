"""How the commands read files, directories and frequency tables."""

import datetime
import gzip
import io
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pyreadstat
import pytest

import gapmix as gm


@pytest.mark.slow
def test_fit_gives_the_same_result_for_every_file_format(run_json, penguins_csv, penguins, monkeypatch):
    text = Path(penguins_csv).read_text()
    Path("a.csv").write_bytes(("Penguins\r\n\r\n" + text.replace(",", ";").replace(".", ",")).encode("utf-16"))
    Path("b.tsv.gz").write_bytes(gzip.compress(text.replace(",", "\t").encode()))
    gm.write_table(penguins, "c.xlsx")
    gm.write_table(penguins, "d.parquet")
    pyreadstat.write_sav(penguins.to_pandas().astype({"sex": object}).fillna({"sex": ""}), "e.sav")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    paths = (penguins_csv, "a.csv", "b.tsv.gz", "c.xlsx", "d.parquet", "e.sav", "-")
    log_likelihoods = {run_json("fit", path, "-k", 2, "--starts", 2)["log_likelihood"] for path in paths}
    assert len(log_likelihoods) == 1


def test_commands_accept_datetime_levels_and_pass_binary_columns_through(run_command):
    waves = [datetime.datetime(2020, 1, 1), datetime.datetime(2021, 6, 1, 12)] * 20
    table = pl.DataFrame({"wave": [None, *waves[1:]], "blob": [b"\xff", None] * 20, "x": [0.1, 5.2, 0.3, 5.6] * 10})
    table.write_parquet("in.parquet")
    assert run_command("impute", "in.parquet", "--types", "wave=categorical", "-o", "out.parquet").status == 0
    assert pl.read_parquet("out.parquet").equals(table.with_columns(wave=pl.Series(waves)))
    result = run_command("fit", "in.parquet", "-k", 2, "--types", "wave=categorical", "--assign", "out.csv")
    assert result.status == 0
    assert "'blob' (bytes)" in result.err
    assert "'wave'" not in result.err


def test_commands_use_parquet_index_order_and_float32_metadata(run_json, people):
    levels = ["low", "medium", "high"]
    frame = people.to_pandas().assign(
        dose=pd.Categorical(["high", "low", "medium", "high"] * 30, levels, ordered=True),
        x=np.float32([0.1, 0.2, 0.1, -99.9] * 30),
    )
    frame.sample(frac=1, random_state=0).to_parquet("in.parquet")
    assert run_json("inspect", "in.parquet")["column_types"]["__index_level_0__"] == "ignore"
    assert run_json("inspect", "in.parquet", "--na", "x=-99.9")["holes"]["x"] == 30
    for event, expected_proportion in (("dose >= 'medium'", 0.75), ("x = 0.1", 2 / 3)):
        result = run_json("ask", "in.parquet", event, "--na", "-99.9")
        assert result["counted_value"] == pytest.approx(expected_proportion)
        assert result["value"] == pytest.approx(0.75, abs=0.02)  # x is missing only at the high dose, where it is 0.1
    arrow_table = pq.read_table("in.parquet", columns=["dose"])
    assert gm.Mixture(1, prior_strength=0).fit(arrow_table).probability("dose >= 'medium'").value == pytest.approx(0.75)


def test_ask_reads_a_directory_like_a_single_file(run_command, run_json, people):
    for directory in ("in", "in/.ipynb_checkpoints", "in/_temporary"):
        Path(directory).mkdir()
        people[:80].write_csv(Path(directory, "a.csv"))
    gm.write_table(people[80:].with_columns(pl.col("group").str.to_uppercase()), "in/b.xlsx")
    result = run_json("ask", "in", "\"group\" = 'north'")
    assert (result["matching_rows"], result["counted_value"]) == (120, 0.5)
    assert result["value"] == pytest.approx(0.5, abs=0.02)
    gm.write_table(people, "in/c.sav")
    assert "c.sav" in run_command("inspect", "in").err


def test_fit_prints_the_warnings_of_every_file_in_a_directory(run_command):
    Path("parts").mkdir()
    text = "g,n\n" + "a,1\nb,2\n" * 10
    Path("parts/0.csv").write_text(text)
    Path("parts/1.csv").write_text(text + "Total,30\n")
    assert "1.csv: Line 22" in run_command("fit", "parts", "-k", 1).err


def test_commands_model_and_write_hive_partition_columns(run_command, run_json, people):
    table = people.with_columns(year=pl.Series([2020, 2020, 2021] * 40), group=pl.col("group") + " / east")
    table.write_parquet("hive", partition_by=["group", "year"])
    assert run_json("inspect", "hive")["column_types"] == {"age": "numeric", "group": "categorical", "year": "discrete"}
    for path in Path("hive").rglob("*.parquet"):
        pl.read_parquet(path, hive_partitioning=False).select("age").write_parquet(path)
    assert run_command("impute", "hive", "-o", "out").status == 0
    assert sorted(pl.read_parquet("out").rows()) == sorted(table.rows())


def test_ask_uses_the_counts_of_a_frequency_table_as_weights(run_json):
    table = pd.DataFrame({"a": list("ppppqqqq"), "b": list("uuvv") * 2, "c": list("xy") * 4})
    table = table.assign(Freq=[300, 200, 250, 150, 10, 20, 30, 40])
    table.to_csv("counts.csv", index=False)
    assert run_json("ask", "counts.csv", "a = 'p'")["value"] == pytest.approx(0.9, abs=0.01)
    assert run_json("ask", "counts.csv", "a = 'p'", "--types", "Freq=numeric")["counted_value"] == 0.5
    with pytest.warns(gm.GapmixWarning, match="'Freq'"):
        gm.Mixture(1).fit(table)
