"""Matching of category spellings at prediction."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import gapmix as gm
from gapmix.data.adapters.factory import open_table
from gapmix.data.detection.inference import infer_schema
from gapmix.data.schema.matching import match_columns
from tests.data.tables import IGNORE_MAX_ITER, N_ROWS, make_people
from tests.estimator_cases import ESTIMATORS, compute_outputs, fit_clone, format_estimator_id


def match_values(training_values, new_values, **options):
    schema = infer_schema(open_table(pd.DataFrame({"x": training_values * 5})))
    adapter = match_columns(schema, open_table(pd.DataFrame({"x": new_values})), "the model", **options)
    return adapter.get_factor(0).to_objects().tolist()


@pytest.mark.parametrize(
    ("training_values", "new_values", "expected"),
    [
        (["yes", "no"], ["YES", " No ", "yes", None, "maybe"], ["yes", "no", "yes", None, "maybe"]),
        (["café", "tea"], ["cafe\u0301", "t\u200bea"], ["café", "tea"]),
        (["don’t know", "yes"], ["don't know", "Don't  Know"], ["don’t know"] * 2),
        (["Yes", "yes", "no"], ["yes", "Yes", "NO"], ["yes", "Yes", "no"]),
        (["AA", "aa"], ["Aa", "AA"], ["Aa", "AA"]),  # genotypes are case-sensitive
        (["1", "2", "refused"], [1.0, 2.0, np.nan, 3.0], ["1", "2", None, 3]),
        (["1.0", "1.5", "refused"], [1.0, 1.5], ["1.0", "1.5"]),
        (["TRUE", "FALSE", "unsure"], [True, False], ["TRUE", "FALSE"]),
        ([1, 2, "refused"], [1, "Refused"], [1, "refused"]),
    ],
)
def test_match_columns_maps_variants_to_known_levels(training_values, new_values, expected):
    assert match_values(training_values, new_values) == expected


def test_match_columns_keeps_variants_without_match_levels():
    assert match_values(["yes", "no"], ["YES", "no"], match_levels=False) == ["YES", "no"]


def test_match_columns_applies_the_checkbox_parser_after_matching():
    assert match_values(["yes", None, None], ["Yes", None]) == ["yes", "(blank)"]


@pytest.mark.filterwarnings(IGNORE_MAX_ITER)
@pytest.mark.parametrize(
    "estimator", [case for case in ESTIMATORS if not isinstance(case, gm.Imputer)], ids=format_estimator_id
)
def test_estimator_gives_equal_outputs_for_variant_spellings(estimator):
    rng = np.random.default_rng(0)
    table = make_people().assign(color=rng.choice(["red", "green", "blue"], N_ROWS))
    model = fit_clone(estimator, table, (table["color"] == "red").astype(int))
    variants = table.assign(color=table["color"].where(rng.random(N_ROWS) < 0.5, table["color"].str.upper()))
    np.testing.assert_array_equal(compute_outputs(model, variants), compute_outputs(model, table))


@pytest.mark.parametrize("frame_class", [pd.DataFrame, pl.DataFrame])
def test_impute_preserves_observed_variant_spellings(frame_class):
    model = gm.Mixture(1).fit(frame_class({"color": ["red", "red", "blue"] * 10, "size": ["s", "m", "l"] * 10}))
    imputed = model.impute(frame_class({"color": ["BLUE", None], "size": ["s", "m"]}))
    assert list(imputed["color"]) == ["BLUE", "red"]
