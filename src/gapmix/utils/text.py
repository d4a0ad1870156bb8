"""Format numbers, counts and lists for messages and summaries."""

import math
import re
from collections.abc import Iterable

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_RELATIVE_ROUNDOFF = 1e-7
_MAX_DECIMALS = 8


def escape_control_characters(text: str) -> str:
    """Replace control characters by escape sequences, so that a cell's text cannot control the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match.group())[1:-1], text)


def format_list(items: Iterable[object], max_items: int = 8) -> str:
    """Return the comma-separated reprs of the first `max_items` items, followed by the count of the others."""
    all_items = list(items)
    text = ", ".join(repr(item) for item in all_items[:max_items])
    return text if len(all_items) <= max_items else f"{text} and {len(all_items) - max_items} more"


def pluralize(count: float, singular: str, plural: str | None = None) -> str:
    """Return `singular` if `count` is 1, and otherwise `plural`, which defaults to `singular` plus "s"."""
    if count == 1:
        return singular
    return f"{singular}s" if plural is None else plural


def format_count(count: int, singular: str, plural: str | None = None) -> str:
    """Return a count with its noun, such as "1 row" or "1,234 rows"."""
    return f"{count:,} {pluralize(count, singular, plural)}"


def format_number(value: float, digits: int = 4) -> str:
    """Format `value` with `digits` significant digits. Large values below 1e15 are written without an exponent."""
    return f"{value:,.0f}" if 10**digits <= abs(value) < 1e15 else f"{value:.{digits}g}"


def format_to_precision(value: float, std_error: float) -> str:
    """Format `value` with the decimals that show two significant digits of `std_error`, as in a published table."""
    if not (0 < std_error < math.inf and abs(value) < 1e15):
        return format_number(value, 5)
    decimals = max(0, 1 - math.floor(math.log10(std_error)))
    return f"{value:z,.{decimals}f}" if decimals <= _MAX_DECIMALS else format_number(value, 5)


def format_p_value(p_value: float) -> str:
    """Format a p-value with three decimals, or as "<0.001"."""
    return "<0.001" if p_value < 0.001 else f"{p_value:.3f}"


def remove_roundoff(value: float, scale: float) -> float:
    """Return 0 if `value` is only floating-point noise relative to `scale`, and otherwise `value`."""
    return 0.0 if abs(value) < _RELATIVE_ROUNDOFF * abs(scale) else value
