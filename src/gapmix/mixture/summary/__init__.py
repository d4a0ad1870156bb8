"""Describe a fitted mixture: class profiles, separation, warnings and the sections of `summary()`."""
