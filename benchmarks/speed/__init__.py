"""Timed cases. Each imports its optional peers locally, so that a missing peer skips only that case."""
