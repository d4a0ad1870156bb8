"""A progress bar on standard error, which by default appears only during long interactive calls."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from gapmix.utils.errors import InputError

_DELAY_SECONDS = 1.5
_REDRAW_SECONDS = 0.2
_BAR_WIDTH = 20
_LINE_WIDTH = 79


class _ProgressBar:
    def __init__(self, title: str, delay_seconds: float) -> None:
        self.title = title
        self.detail = ""
        self.fraction: float | None = None
        self.start_time = time.monotonic()
        self.next_draw_time = self.start_time + delay_seconds
        self.is_visible = False
        self.lock = threading.Lock()

    def draw_line(self) -> None:
        with self.lock:
            now = time.monotonic()
            if now < self.next_draw_time:
                return
            self.next_draw_time = now + _REDRAW_SECONDS
            bar = ""
            if self.fraction is not None:
                bar = f" [{'#' * round(_BAR_WIDTH * self.fraction):-<{_BAR_WIDTH}}]"
            line = f"{self.title}{bar} {now - self.start_time:.0f} s  {self.detail}"[:_LINE_WIDTH]
            # A carriage return redraws the line in both terminals and notebooks, without widgets.
            print(f"\r{line:<{_LINE_WIDTH}}", end="", file=sys.stderr, flush=True)
            self.is_visible = True

    def clear_line(self) -> None:
        if self.is_visible:
            print(f"\r{'':<{_LINE_WIDTH}}\r", end="", file=sys.stderr, flush=True)


_active_bar: ContextVar[_ProgressBar | None] = ContextVar("active_bar", default=None)


def _is_interactive() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


@contextmanager
def show_progress(title: str, verbose: bool | int | str) -> Iterator[None]:
    """Enable `report_progress` in the block. With ``verbose="auto"``, do so after a delay in a terminal or notebook."""
    if verbose != "auto" and not isinstance(verbose, int):
        raise InputError(f"verbose must be 'auto', True or False; got {verbose!r}.")
    if _active_bar.get() is not None or not verbose or (verbose == "auto" and not _is_interactive()):
        yield
        return
    bar = _ProgressBar(title, _DELAY_SECONDS if verbose == "auto" else 0.0)
    try:
        with _active_bar.set(bar):
            yield
    finally:
        bar.clear_line()


def report_progress(detail: str | None = None, fraction: float | None = None) -> None:
    """Update the active progress bar, if any. Without arguments, update only the elapsed time."""
    bar = _active_bar.get()
    if bar is None:
        return
    if detail is not None:
        bar.detail = detail
    if fraction is not None:
        bar.fraction = fraction
    bar.draw_line()
