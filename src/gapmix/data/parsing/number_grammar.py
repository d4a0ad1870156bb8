"""The grammar of numbers written as text. Every pattern that recognizes a number is defined here.

`build_number_pattern` is the grammar by which cells are converted. The compiled patterns are cheap tests that decide
whether conversion is worth trying, or whether a row of a file holds data, and they do not import Polars.
"""

import re
from collections.abc import Sequence

CURRENCY_SYMBOL_PATTERN = "[$£¥฿₠-₿]"  # the range includes €, ₹ and most other symbols
_CURRENCY_CODE = r"USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|SEK|NOK|DKK|PLN|kr\.?|Rs\.?|Rp"
CURRENCY_PATTERN = rf"(?:[A-Z]{{0,2}}{CURRENCY_SYMBOL_PATTERN}\s?|(?:{_CURRENCY_CODE})\s)"

_SIGN = "[+-]?"
_EXPONENT = r"([eE][+-]?\d+)?"
_SPACES = " \xa0\u202f"  # space, no-break space and narrow no-break space
_COMMON_SYMBOLS = "$€£¥"

# Digit group separators other than the point and the comma.
GROUP_SEPARATOR_PATTERN = f"[{_SPACES}\u2009'’]"
# A currency prefix or a unit suffix, in the regex syntax of Polars.
UNIT_PATTERN = rf"(^{CURRENCY_PATTERN}|\s?(%|{CURRENCY_SYMBOL_PATTERN}|°[CF]?|[mck]m|[mk]g|ml)$|\s[\p{{L}}/]{{1,7}}$)"

# A number with either decimal mark, and no group separator or unit.
PLAIN_NUMBER = re.compile(rf"{_SIGN}(\d+[.,]?\d*|[.,]\d+){_EXPONENT}")
# Digits with separators in any position, and optionally a common currency symbol or a percent sign.
NUMBER_LIKE = re.compile(
    rf"{_SIGN}[{_COMMON_SYMBOLS}]?\s?{_SIGN}\d[\d.,'{_SPACES}]*{_EXPONENT}\s?[{_COMMON_SYMBOLS}%]?"
)
# A number that `float` rejects because it has a currency, a unit, a comma or an apostrophe.
FORMATTED_NUMBER = re.compile(
    rf"\s*[-−(]?{CURRENCY_PATTERN}-?\d.*"
    rf"|\s*[-+−(]?\d[\d.,'’{_SPACES}]*?"
    rf"([,'’]\d+| ?([%°]|{CURRENCY_SYMBOL_PATTERN})\w?| ?[mck][mgl]|\s([^\W\d]|/){{1,7}})\)?\s*"
)


def get_thousands_mark_pattern(decimal_mark: str) -> str:
    """Return the escaped point or comma, whichever is not `decimal_mark`."""
    return re.escape("," if decimal_mark == "." else ".")


def build_number_pattern(decimal_mark: str) -> str:
    """Return the anchored pattern of a unitless number with `decimal_mark`, in Western or Indian digit grouping."""
    decimal = re.escape(decimal_mark)
    thousands = get_thousands_mark_pattern(decimal_mark)
    integer = rf"(\d+|[1-9]\d{{0,2}}(({thousands}\d{{2}})*({thousands}\d{{3}})+|({GROUP_SEPARATOR_PATTERN}\d{{3}})+))"
    number = rf"^{_SIGN}({integer}({decimal}\d*)?|{decimal}\d+){_EXPONENT}$|^{_SIGN}(?i:inf|infinity)$"
    return number.replace(r"\d", "[0-9]")  # Polars cannot convert digits of other scripts


def infer_affixes(examples: Sequence[str], decimal_mark: str) -> tuple[str, str, str]:
    """Return the first currency prefix, unit suffix and group separator in `examples`; each is empty if none occurs."""

    def search_examples(pattern: str) -> str:
        matches = (re.search(pattern, example.strip()) for example in examples)
        return next((match[1] for match in matches if match), "")

    prefix = search_examples(rf"^[-−(]?({CURRENCY_PATTERN})")
    suffix = search_examples(rf"\d(\s?(?:[%°/]|{CURRENCY_SYMBOL_PATTERN}|(?![eE]\W?\d)[^\W\d])+)\)?$")
    separator = search_examples(rf"\d({get_thousands_mark_pattern(decimal_mark)}|['’\s])\d{{3}}")
    return prefix, suffix, separator
