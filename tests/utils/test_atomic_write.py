import pytest

from gapmix.utils.atomic_write import open_atomically


def test_open_atomically_preserves_previous_file_on_failure(tmp_path):
    path = tmp_path / "out.csv"
    path.write_text("old")

    def write_and_interrupt():
        with open_atomically(path) as file:
            file.write(b"new")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_and_interrupt()
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]
