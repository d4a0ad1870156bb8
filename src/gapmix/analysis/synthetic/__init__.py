"""Fidelity and privacy scores of a synthetic table against a reference table."""
