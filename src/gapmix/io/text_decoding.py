"""Decode the bytes of a text file, detecting the encoding if it is not specified."""

import codecs

import webencodings

from gapmix.utils.errors import InputError

_CP1252_FALLBACK = "gapmix-windows-1252"


def _decode_as_cp1252(error: UnicodeError) -> tuple[str, int]:
    """Handle a decoding error by reading the invalid bytes as Windows-1252."""
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252"), error.end


codecs.register_error(_CP1252_FALLBACK, _decode_as_cp1252)


def decode_text(data: bytes, encoding: str | None) -> str:
    """Decode `data` and remove a byte order mark.

    If `encoding` is None, the text is UTF-8, or UTF-16 with a byte order mark. Invalid bytes are read as Windows-1252.
    """
    if encoding:
        try:
            return data.decode(encoding).removeprefix("\ufeff")
        except (LookupError, UnicodeError) as error:
            raise InputError(f"The file cannot be decoded as {encoding}: {error}.") from None
    text: str | None
    try:
        text = webencodings.decode(data, "utf-8", _CP1252_FALLBACK)[0]
    except LookupError, UnicodeError:
        text = None
    if text is None or "\0" in text:
        raise InputError("The file is not text in UTF-8, UTF-16 or Windows-1252. If it is text, specify its encoding.")
    return text.removeprefix("\ufeff")
