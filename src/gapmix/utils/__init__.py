"""Errors, validation, text formatting, seeds and array operations that every layer uses."""
