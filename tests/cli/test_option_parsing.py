"""Parsing of option values."""

import pytest

import gapmix as gm
from gapmix.cli.fit_options import parse_class_counts
from gapmix.cli.option_parsing import parse_column_names, parse_column_types, parse_missing_markers


def test_parse_column_names_keeps_a_name_that_contains_a_comma():
    assert parse_column_names(["a,b", "c, d"], ["a,b", "c", "d"]) == ["a,b", "c", "d"]
    with pytest.raises(gm.InputError, match="'e'"):
        parse_column_names(["c,e"], ["c", "d"])


def test_parse_column_types_separates_the_default_type():
    column_types, default_type = parse_column_types(["categorical,age, years=numeric,n=count"])
    assert (column_types, default_type) == ({"age, years": "numeric", "n": "count"}, "categorical")


def test_parse_missing_markers_applies_a_column_name_to_the_following_markers():
    assert parse_missing_markers(["-99,age=-1,-2", "<=0.1"]) == {None: ["-99", "<=0.1"], "age": ["-1", "-2"]}


@pytest.mark.parametrize(("text", "expected"), [("auto", "auto"), ("3", [3]), ("4-2", [2, 3, 4]), ("1,3-4", [1, 3, 4])])
def test_parse_class_counts_expands_ranges(text, expected):
    assert parse_class_counts(text) == expected
