"""Constraints between the columns of a table: their detection, and their enforcement on sampled or imputed rows."""
