"""Adapters that give NumPy, SciPy, pandas, Polars and Arrow tables one interface."""
