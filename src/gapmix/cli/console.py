"""Console output: results go to standard output, and notices and errors go to standard error."""

import io
import json
import math
import shlex
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import TextIO, TypedDict

lazy import numpy as np
lazy import polars as pl
lazy from numba.core import event

from gapmix.utils.errors import GapmixWarning
from gapmix.utils.text import escape_control_characters
lazy from gapmix.utils.summary import Summary, SummarySection

# The path that denotes standard input or standard output.
STANDARD_STREAM = "-"

# Functions to call when Numba first compiles a kernel in this process.
compilation_callbacks: list[Callable[[], None]] = []

_printed_notices: list[str] = []
_command_line: list[str] = []


class ReportMetadata(TypedDict):
    """The arguments of `gapmix.write_report` that describe the running command."""

    name: str
    notes: Sequence[str]
    command: str
    random_state: int


@contextmanager
def configure_console(arguments: Sequence[str]) -> Iterator[None]:
    """Prepare the console for one command: print warnings as notices, and escape unencodable characters."""
    _printed_notices.clear()
    _command_line[:] = ["gapmix", *arguments]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.simplefilter("always", GapmixWarning)
        warnings.showwarning = lambda message, *_, **__: print_notice(str(message))
        yield


def print_notice(message: str) -> None:
    """Print `message` to standard error, unless the current command has already printed it."""
    if message not in _printed_notices:
        _printed_notices.append(message)
        print(f"note: {escape_control_characters(message)}", file=sys.stderr)


def print_error(message: str) -> None:
    """Print `message` to standard error as a single line."""
    print(f"error: {escape_control_characters(' '.join(message.split()))}", file=sys.stderr)


def print_sections(sections: Sequence[SummarySection], table_path: str | None = None) -> None:
    """Print `sections` as text. They go to standard error if the table at `table_path` uses standard output."""
    if sections:
        print(Summary(sections, pl.DataFrame), file=_select_stream(table_path))


def print_json(fields: Mapping[str, object], table_path: str | None = None) -> None:
    """Print `fields` and the command's notices as one JSON object, to the same stream as `print_sections`."""
    document = _convert_to_json({**fields, "notes": _printed_notices})
    print(json.dumps(document, indent=2, default=str), file=_select_stream(table_path))


def get_report_metadata(table_name: str, seed: int) -> ReportMetadata:
    """Return the table name, notices, command line and seed that an HTML report shows."""
    return {"name": table_name, "notes": _printed_notices, "command": shlex.join(_command_line), "random_state": seed}


@cache
def register_compilation_listener() -> None:
    """Print a notice and call `compilation_callbacks` when Numba first compiles a kernel."""

    @cache
    def report_compilation() -> None:
        print("note: Compiling for this machine. Later runs use the cached code.", file=sys.stderr)
        for callback in compilation_callbacks:
            callback()

    class CompilationListener(event.Listener):  # type: ignore[misc]
        def on_start(self, _: object) -> None:
            report_compilation()

        def on_end(self, _: object) -> None:
            pass

    event.register("numba:compile", CompilationListener())


def _select_stream(table_path: str | None) -> TextIO:
    return sys.stderr if table_path == STANDARD_STREAM else sys.stdout


def _convert_to_json(value: object) -> object:
    """Convert frames and arrays to nested lists and dicts. NaN and infinity, which JSON lacks, become None."""
    if isinstance(value, pl.DataFrame):
        value = value.to_dicts()
    elif isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _convert_to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_convert_to_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
