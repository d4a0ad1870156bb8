"""Consistency between the patterns that recognize numbers or dates and the formats that convert them."""

import datetime

import polars as pl
import pytest

from gapmix.data.parsing.date_grammar import DATE_FORMATS, DATE_TEXT
from gapmix.data.parsing.number_grammar import FORMATTED_NUMBER, NUMBER_LIKE, PLAIN_NUMBER
from gapmix.data.parsing.numbers import parse_numbers


def test_date_text_recognizes_every_convertible_format():
    timestamp = pl.Series([datetime.datetime(2024, 11, 23, 14, 5, 9, 250_000)])
    unmatched = [
        date_format for date_format in DATE_FORMATS if not DATE_TEXT.fullmatch(timestamp.dt.strftime(date_format)[0])
    ]
    assert unmatched == ["%Y%m"]  # six digits are detected from their numeric values instead


@pytest.mark.parametrize(
    ("text", "decimal_mark", "expected", "patterns"),
    [
        ("-1.5e3", ".", -1500, {PLAIN_NUMBER, NUMBER_LIKE}),
        ("2,5", ",", 2.5, {PLAIN_NUMBER, NUMBER_LIKE, FORMATTED_NUMBER}),
        ("$1,234.50", ".", 1234.5, {NUMBER_LIKE, FORMATTED_NUMBER}),
        ("1\xa0234,5 €", ",", 1234.5, {NUMBER_LIKE, FORMATTED_NUMBER}),
        ("₹12,34,567", ".", 1234567, {FORMATTED_NUMBER}),
        ("(1,200)", ".", -1200, {FORMATTED_NUMBER}),
    ],
)
def test_parse_numbers_converts_recognized_text(text, decimal_mark, expected, patterns):
    assert {pattern for pattern in (PLAIN_NUMBER, NUMBER_LIKE, FORMATTED_NUMBER) if pattern.fullmatch(text)} == patterns
    parsed = parse_numbers(pl.Series([text]))
    assert parsed.matches[decimal_mark].all()
    assert parsed.to_numbers(decimal_mark).to_list() == [expected]
