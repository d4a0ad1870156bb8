"""`ColumnReason`, and its conversion from the strings in model files."""

from dataclasses import replace

import pytest

from gapmix.data.reason import ColumnReason
from tests.data.tables import infer_column


def test_column_reason_has_a_description_for_every_member():
    assert [reason for reason in ColumnReason if not reason.description] == [ColumnReason.NONE]


@pytest.mark.parametrize(
    ("stored_reason", "expected"),
    [
        ("", ColumnReason.NONE),
        ("left out on request", ColumnReason.IGNORED),
        ("an identifier that repeats", ColumnReason.REPEATED_IDENTIFIER),
        ("codes, by its name", ColumnReason.CATEGORY_CODES),
        ("a tick box: a blank means no", ColumnReason.CHECKBOX),
        ("set by the time", ColumnReason.DETERMINED_BY_TIME),
    ],
)
def test_column_converts_a_stored_reason(stored_reason, expected):
    assert replace(infer_column("x", ["a", "b"] * 60), reason=stored_reason).reason is expected


@pytest.mark.parametrize(
    ("values", "stored_reason", "expected", "parameter"),
    [
        ([*range(59), -999] * 2, "-999 taken as a code for a hole", ColumnReason.SENTINELS, "-999"),
        (
            [f"${row},000" for row in range(1, 121)],
            "numbers typed like $1,500",
            ColumnReason.FORMATTED_NUMBERS,
            "$1,500",
        ),
    ],
)
def test_column_identifies_a_parameterized_reason_by_its_parser(values, stored_reason, expected, parameter):
    column = replace(infer_column("x", values), reason=stored_reason)
    assert column.reason is expected
    assert parameter in column.reason_text


@pytest.mark.parametrize("stored_reason", ["no such reason", None, 3])
def test_column_rejects_an_unknown_reason(stored_reason):
    with pytest.raises(ValueError, match="unknown reason"):
        replace(infer_column("x", ["a", "b"] * 60), reason=stored_reason)
