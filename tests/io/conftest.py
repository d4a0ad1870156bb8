import pytest

import gapmix as gm
from gapmix.io import delimited


@pytest.fixture(params=["small", "large"])
def read_content(request, tmp_path, monkeypatch):
    """Return a function that reads text or bytes as a file, with the parser for either small or large files."""
    if request.param == "large":
        monkeypatch.setattr(delimited, "_MIN_POLARS_CHARACTERS", 0)

    def write_and_read(content, **options):
        (tmp_path / "in.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return gm.read_table(tmp_path / "in.csv", **options)

    return write_and_read
