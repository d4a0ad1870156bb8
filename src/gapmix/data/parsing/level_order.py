"""Infer the order of categorical levels from their names."""

import re
from collections.abc import Sequence

from gapmix.data.factor import Level

type _SortKeys = list[tuple[float, ...]]

_ORDINAL_SCALES = [
    scale.split("|")
    for scale in (
        "none|very low|low|medium|moderate|high|very high",
        "never|rarely|seldom|occasionally|sometimes|often|frequently|usually|very often|always",
        "strongly disagree|disagree|somewhat disagree|neutral|neither agree nor disagree"
        "|somewhat agree|agree|strongly agree",
        "very poor|very bad|poor|bad|fair|average|good|very good|excellent",
        "very dissatisfied|dissatisfied|neutral|satisfied|very satisfied",
        "none|mild|moderate|severe|very severe",
        "small|medium|large",
        "baseline|before|pre|pretest|during|mid|after|post|posttest|follow-up|follow up|followup",
        "i|ii|iii|iv|v|vi|vii",
    )
]
# A number inside a label, where a hyphen after another number or a word is not a minus sign.
_EMBEDDED_NUMBER = re.compile(r"((?:(?<![\w.,%+])(?<!\d )[-−])?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?)(k\b)?")
_NUMBERED_ITEM = re.compile(r"\(?(\d+)(?:[.):=]+ ?(?=\D)|[.):=]+ | ?[-–] ?(?=[^\W\d])| - | (?=[^\W\d]))(.*)")
_BELOW_PREFIXES = ("<", "≤", "under", "less", "fewer", "below", "up to", "younger")
_ABOVE_PREFIXES = (">", "≥", "over", "more", "above", "greater", "older")
# Words that qualify a number without changing its unit.
_QUALIFIER = re.compile(
    r"under|less|fewer|below|up|younger|over|more|above|greater|older|than|to|or|and|at|least|most|plus|st|nd|rd|th"
)
_DAYS_PER_UNIT = {
    "second": 1 / 86400, "minute": 1 / 1440, "hour": 1 / 24, "day": 1, "week": 7, "month": 30.4, "year": 365,
}  # fmt: skip
_TIME_WORD = re.compile(
    "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|sec|min|hour|day|week|month|year|time|hr|wk|yr"
)
_BASELINE = "baseline"


def _extract_numbers(name: str) -> list[float]:
    """Return the numbers in a level `name`, in which the suffix "k" means thousands."""
    return [
        float(digits.replace(",", "").replace("−", "-")) * (1000 if suffix else 1)
        for digits, suffix in _EMBEDDED_NUMBER.findall(name)
    ]


def _extract_unit(name: str) -> tuple[str, ...]:
    """Return the words of a level `name` in the singular, without numbers and qualifiers."""
    words = re.findall(r"[^\W\d]+", _EMBEDDED_NUMBER.sub(" ", name))
    return tuple(word.removesuffix("s") for word in words if not _QUALIFIER.fullmatch(word))


def _rank_levels_by_item_number(names: list[str]) -> _SortKeys | None:
    """Return the leading numbers of enumerated `names`, such as "1 - never" and "2 - twice a year", or None."""
    matches = [_NUMBERED_ITEM.match(name) for name in names]
    if not all(match and not _TIME_WORD.match(match[2]) for match in matches):
        return None
    numbers = [int(match[1]) for match in matches if match]
    return [(number,) for number in numbers] if max(numbers) <= max(2 * len(numbers), 10) else None


def _get_bound_direction(name: str) -> int:
    """Return -1 for a name such as "under 18", 1 for one such as "over 65", and otherwise 0."""
    if name.startswith(_BELOW_PREFIXES):
        return -1
    return 1 if name.startswith(_ABOVE_PREFIXES) else 0


def _rank_levels_by_quantity(names: list[str]) -> _SortKeys | None:
    """Return keys that sort `names` by their quantities or ranges; None if units differ or ranges are nested."""
    quantities = [[0.0] if name == _BASELINE else _extract_numbers(name) for name in names]
    units = [() if name == _BASELINE else _extract_unit(name) for name in names]
    if not all(quantities) or max(map(len, quantities)) > 2:
        return None
    if len(set(units) - {()}) > 1:
        are_durations = all(
            name == _BASELINE or (len(unit) == 1 and unit[0] in _DAYS_PER_UNIT)
            for name, unit in zip(names, units, strict=True)
        )
        if not are_durations:
            return None
        quantities = [
            [number * _DAYS_PER_UNIT[unit[0]] for number in numbers] if unit else numbers
            for numbers, unit in zip(quantities, units, strict=True)
        ]
    if all(len(numbers) == 2 and min(numbers) < 100 and 1900 < max(numbers) < 2100 for numbers in quantities):
        return [(max(numbers), min(numbers)) for numbers in quantities]  # a year and a quarter, month or week
    keys: _SortKeys = [
        (numbers[0], _get_bound_direction(name), numbers[-1]) for numbers, name in zip(quantities, names, strict=True)
    ]
    upper_bounds = [key[-1] for key in sorted(keys)]
    return keys if upper_bounds == sorted(upper_bounds) else None


def _rank_levels_by_ordinal_scale(names: list[str]) -> _SortKeys | None:
    """Return the ranks of `names` in the first ordinal scale that contains them all, or None."""
    for scale in _ORDINAL_SCALES:
        if set(names) <= set(scale):
            return [(scale.index(name),) for name in names]
    return None


def infer_level_order(levels: Sequence[Level]) -> list[int] | None:
    """Return the indices that sort `levels` by their numbers or by a common ordinal scale; None if neither applies."""
    names = [str(level).strip().lower().replace("_", " ") for level in levels]
    keys = _rank_levels_by_item_number(names) or _rank_levels_by_quantity(names) or _rank_levels_by_ordinal_scale(names)
    if not keys or len(set(keys)) != len(keys):
        return None
    return sorted(range(len(keys)), key=keys.__getitem__)
