import pytest

from gapmix.utils.summary import tabulate_columns
from gapmix.utils.text import format_count, remove_roundoff


def test_tabulate_columns_never_prints_p_value_of_zero():
    table = tabulate_columns({"p_value": [0.0, 2e-12, 0.0013, 0.5], "coefficient": [2e-12, 0.0, 1.0, 1234.5]})
    assert table.rows == [("<0.001", "2e-12"), ("<0.001", "0"), ("0.001", "1"), ("0.500", "1,234.50")]


@pytest.mark.parametrize(("value", "scale", "expected"), [(2.8e-12, 73.6, 0), (2.8e-12, 1e-11, 2.8e-12), (-1, 0, -1)])
def test_remove_roundoff_is_relative_to_scale(value, scale, expected):
    assert remove_roundoff(value, scale) == expected


def test_format_count_pluralizes_noun():
    assert [format_count(count, "class", "classes") for count in (0, 1, 1200)] == [
        "0 classes",
        "1 class",
        "1,200 classes",
    ]


def test_tabulate_columns_rounds_estimates_to_their_standard_error():
    columns = {"coefficient": [0.01084, -116.32], "std_error": [0.00337, 14.2], "odds_ratio": [1.0109, 3e-51]}
    assert tabulate_columns(columns).rows == [("0.0108", "0.0034", "1.0109"), ("-116", "14", "3e-51")]


def test_tabulate_columns_hides_roundoff_in_proportions():
    columns = {"level": ["yes"], "mean": [-1.2e-10], "std_error": [3e-11], "wald": [2e17]}
    assert tabulate_columns(columns).rows == [("yes", "0", "0", ">1,000,000")]
