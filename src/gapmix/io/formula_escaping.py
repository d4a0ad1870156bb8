"""Escape text that a spreadsheet would evaluate as a formula (CSV injection)."""

import polars as pl

_FORMULA_PREFIX = r"(?s)^'*\s*[=@+\-]."
# Signed numbers, runs of signs and words such as -ve have a formula prefix but cannot call a function.
_SAFE_TEXT = r"^'*\s*[+\-]([\d.,' \x{a0}\x{202f}$€£]+([eE][+\-]?\d+)?\s*%?|[+\-/]+|[\p{L} ]+|(\p{L}+[ '])+\p{L}+)\s*$"


def _is_formula(text: pl.Expr) -> pl.Expr:
    return text.str.contains(_FORMULA_PREFIX) & ~text.str.contains(_SAFE_TEXT)


def escape_formulas(text: pl.Series) -> pl.Series:
    """Prefix an apostrophe to each cell that a spreadsheet would evaluate."""
    cell = pl.first()
    escaped = pl.when(_is_formula(cell)).then("'" + cell).otherwise(cell)
    return text.to_frame().select(escaped.alias(text.name)).to_series()


def unescape_formulas(text: pl.Series) -> pl.Series:
    """Remove the apostrophes that `escape_formulas` adds."""
    if not text.str.starts_with("'").any():
        return text
    cell = pl.first()
    is_escaped = cell.str.starts_with("'") & _is_formula(cell)
    return text.to_frame().select(pl.when(is_escaped).then(cell.str.slice(1)).otherwise(cell)).to_series()
