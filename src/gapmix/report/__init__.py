"""Plots, HTML reports and manuscript tables."""
