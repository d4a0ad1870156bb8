"""Checkbox columns and one-hot sets."""

import numpy as np
import pandas as pd
import pytest

from gapmix.data.adapters.factory import open_table
from gapmix.data.detection.inference import infer_schema
from tests.data.tables import IS_MISSING, N_ROWS, infer_column, iter_imputed_tables, iter_sampled_tables, make_people


def test_detect_checkbox_accepts_column_titles_and_synonyms_as_marks():
    assert infer_column("Symptoms: Cough", ["Cough"] * 100 + [None] * 20).type_name == "tick_box"
    assert infer_column("cough", ["x", "yes", None] * 40).type_name == "tick_box"
    assert infer_column("axis", ["x", "y", None] * 40).type_name == "categorical"


@pytest.mark.slow
@pytest.mark.parametrize("mark", ["x", "✓", "Yes", "cough", 1.0, True])
def test_checkbox_parser_reads_a_blank_as_no(mark):
    table = make_people().assign(cough=[mark, None, None] * (N_ROWS // 3))
    for imputed in iter_imputed_tables(table):
        pd.testing.assert_frame_equal(imputed, table)
    for sampled in iter_sampled_tables(table):
        assert sampled["cough"].notna().mean() == pytest.approx(1 / 3, abs=0.06)


@pytest.mark.parametrize("separator", ["_", ""])
def test_detect_one_hot_sets_allows_a_dropped_first_level(separator):
    table = pd.DataFrame({"home_type": list("ABCD") * 30, "home_owner": np.repeat(list("ABC"), 40)})
    table.columns = table.columns if separator else ["type", "owner"]
    schema = infer_schema(open_table(pd.get_dummies(table, prefix_sep=separator, drop_first=True)))
    assert [len(column.levels) for column in schema.get_columns(schema.used_indices)] == [4, 3]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float64", "Int8", "boolean"])
def test_one_hot_parser_writes_exactly_one_1_per_row(dtype):
    rng = np.random.default_rng(0)
    dummies = pd.get_dummies(rng.choice(list("abcd"), N_ROWS), prefix="c").astype(dtype)
    dummies.loc[IS_MISSING] = None
    dummies.loc[np.arange(N_ROWS) % 10 == 5, ["c_a", "c_b"]] = None
    table = make_people().join(dummies)
    for result in (*iter_imputed_tables(table), *iter_sampled_tables(table)):
        assert (result[dummies.columns].astype(float).sum(axis=1, skipna=False) == 1).all()
