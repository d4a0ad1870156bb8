"""Distinguish a model file from a table file without importing the estimators."""

import os

MANIFEST = "gapmix.json"


def is_model_file(path: str | os.PathLike[str]) -> bool:
    """Return True if `path` has the suffix or the first zip entry of a model file, even if the file is damaged."""
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return os.fspath(path).endswith(".gapmix") or MANIFEST.encode() in file.read(64)
