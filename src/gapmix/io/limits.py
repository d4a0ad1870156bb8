"""Size limits on input files. They are well above real use, and reject a corrupt or malicious file early."""

from gapmix.utils.errors import InputError

MAX_COLUMNS = 100_000
MAX_CELL_CHARACTERS = 131_072
MAX_DECOMPRESSED_BYTES = 2 << 30
# Real tables compress about tenfold. A large file with a higher ratio than this is a decompression bomb.
MAX_COMPRESSION_RATIO = 300
_ALWAYS_ALLOWED_BYTES = 64 << 20


def compute_decompressed_limit(compressed_bytes: int) -> int:
    """Return the maximum number of bytes to which a file of `compressed_bytes` may decompress."""
    return min(MAX_DECOMPRESSED_BYTES, max(_ALWAYS_ALLOWED_BYTES, MAX_COMPRESSION_RATIO * compressed_bytes))


def check_file_size(decompressed_bytes: int, compressed_bytes: int) -> None:
    """Raise `InputError` if `decompressed_bytes` exceeds the limit for a file of `compressed_bytes`."""
    limit = compute_decompressed_limit(compressed_bytes)
    if decompressed_bytes > limit:
        raise InputError(
            f"The file's contents exceed {limit >> 20:,} MiB, which is the limit for a file of its size. "
            "Split it into a directory of smaller files, or save it as Parquet."
        )


def check_column_count(n_columns: int) -> None:
    """Raise `InputError` if `n_columns` exceeds `MAX_COLUMNS`."""
    if n_columns > MAX_COLUMNS:
        raise InputError(f"The file has {n_columns:,} columns, and the limit is {MAX_COLUMNS:,}.")
