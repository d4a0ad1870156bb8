"""Longitudinal tables, in long or wide format: subjects, times and their encoding."""
