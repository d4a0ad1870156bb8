"""Merge spellings of one level that differ only in case, whitespace or Unicode representation."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

lazy import polars as pl

from gapmix.utils.text import format_list

INVISIBLE_CHARACTERS = "\u200b\u200c\u200d\u200e\u200f\u2060\ufeff\xad"
_PUNCTUATION_VARIANTS = {"’": "'", "‘": "'", "–": "-", "‐": "-", "−": "-"}
_TRANSLATION = str.maketrans(_PUNCTUATION_VARIANTS | dict.fromkeys(INVISIBLE_CHARACTERS, ""))
_WHITESPACE = re.compile(r"[^\S\x1c-\x1f]+")  # Unicode white space, as Polars defines it
# Text with up to two letters is usually a case-sensitive code. These are the exceptions.
_SHORT_WORDS = ("no", "ja", "si", "ok")
_INITIALS = ({"y", "n"}, {"m", "f"})
_MAX_CODE_LENGTH = 6


def strip_text(cells: pl.Series) -> pl.Series:
    """Return `cells` in Unicode NFC, without leading or trailing whitespace and invisible characters."""
    return cells.str.strip_chars().str.strip_chars(INVISIBLE_CHARACTERS + " ").str.normalize("NFC")


def normalize_compatibility(cells: pl.Series) -> pl.Series:
    """Apply Unicode NFKC, except to cells with a superscript or fraction, since it would turn 10² into 102."""
    return cells.zip_with(cells.str.contains(r"\p{No}"), cells.str.normalize("NFKC"))


def _normalize_text(text: str) -> str:
    """Return a form of `text` that is equal for strings that are displayed alike. Case is preserved."""
    if not text.isascii():
        if not any(unicodedata.category(character) == "No" for character in text):
            text = unicodedata.normalize("NFKC", text)
        text = text.translate(_TRANSLATION)
    return _WHITESPACE.sub(" ", text)


def has_spelling_variants(cells: pl.Series) -> bool:
    """Return True if `merge_spellings` may merge any of `cells`. This is a vectorized test with `_normalize_text`."""
    normalized = normalize_compatibility(cells)
    normalized = normalized.str.replace_many(list(_PUNCTUATION_VARIANTS), list(_PUNCTUATION_VARIANTS.values()))
    normalized = normalized.str.replace_all(f"[{INVISIBLE_CHARACTERS}]", "").str.replace_all(r"\s+", " ")
    return normalized.str.to_lowercase().n_unique() < cells.n_unique()


def _find_case_insensitive_keys(texts: Iterable[str]) -> set[str]:
    """Return the lowercase forms of the case-insensitive `texts`, or an empty set if `texts` look like codes."""
    texts = list(filter(None, texts))
    are_initials = {text.lower() for text in texts} in _INITIALS
    variants_by_key = defaultdict(set)
    for text in texts:
        if are_initials or sum(map(str.isalpha, text)) > 2 or text.lower() in _SHORT_WORDS:
            variants_by_key[text.lower()].add(text)
    for key, variants in variants_by_key.items():
        may_be_code = len(variants) > 1 and len(key) <= _MAX_CODE_LENGTH and " " not in key
        if may_be_code and not variants <= {key, key.upper(), key.capitalize(), key.title()}:
            return set()
    return set(variants_by_key)


def merge_spellings(cells: Sequence[str | None], counts: Sequence[int]) -> dict[str, str]:
    """Map each variant spelling in `cells` to its canonical one. Codes such as Aa and AA stay distinct.

    The canonical spelling is in normalized form if possible, and among those has the largest of `counts`.
    """
    normalized = {cell: _normalize_text(cell) for cell in cells if cell is not None}
    case_insensitive_keys = _find_case_insensitive_keys(normalized.values())
    groups: dict[str, dict[str, int]] = defaultdict(lambda: defaultdict(int))
    for cell, count in zip(cells, counts, strict=True):
        if cell is not None:
            text = normalized[cell]
            groups[text.lower() if text.lower() in case_insensitive_keys else text][cell] += count
    replacements: dict[str, str] = {}
    for group in groups.values():
        canonical, _ = max(group.items(), key=lambda item: (item[0] == normalized[item[0]], item[1]))
        replacements |= dict.fromkeys(group.keys() - {canonical}, canonical)
    return dict(sorted(replacements.items()))


def format_merge_warning(name: str, replacements: dict[str, str]) -> str:
    """Return the warning that lists the `replacements` made in column `name`."""
    variants, canonical = format_list(replacements, 3), format_list(dict.fromkeys(replacements.values()), 3)
    return f"In {name!r}, {variants} was read as {canonical}: only the case, spacing or Unicode form differs."


def map_to_known_spellings(texts: Iterable[str], levels: Sequence[str]) -> dict[str, str]:
    """Map those of `texts` that are one of `levels`, or a variant spelling of one, to that level."""
    stripped = {text: unicodedata.normalize("NFC", text.strip().strip(INVISIBLE_CHARACTERS + " ")) for text in texts}
    known_levels = set(levels)
    new_texts = sorted(set(stripped.values()) - known_levels)
    canonical = merge_spellings([*levels, *new_texts], [1] * len(levels) + [0] * len(new_texts)) if new_texts else {}
    # A new text is the canonical spelling if the level is not in normalized form, so index the levels by it.
    level_by_spelling = {canonical[level]: level for level in levels if level in canonical}
    level_by_spelling |= {level: level for level in levels}
    matches = {}
    for text, stripped_text in stripped.items():
        for spelling in (text, stripped_text, canonical.get(stripped_text)):
            if spelling in level_by_spelling:
                matches[text] = level_by_spelling[spelling]
                break
    return matches


def match_spellings(cells: pl.Series, levels: Sequence[str]) -> pl.Series:
    """Replace each of the text `cells` that is a variant spelling of one of `levels` by that level."""
    replacements = map_to_known_spellings(set(cells.drop_nulls().unique()).difference(levels), levels)
    return cells.replace(replacements) if replacements else cells
