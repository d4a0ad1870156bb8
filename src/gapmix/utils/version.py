"""The version of gapmix."""

__version__ = "0.3.0"
