"""Timings against peer libraries, and simulations that are too slow for the test suite."""
