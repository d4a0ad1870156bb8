"""The exceptions and the warning category of gapmix, and the functions that issue and suppress warnings."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import Context, ContextVar, copy_context
from types import FrameType

# A warning is attributed to the innermost frame outside these top-level modules.
_LIBRARY_MODULES = frozenset({"gapmix", "sklearn", "joblib", "contextlib", "functools", "concurrent", "threading"})

_is_suppressed: ContextVar[bool] = ContextVar("is_suppressed", default=False)
_parent_caller_frame: ContextVar[FrameType | None] = ContextVar("parent_caller_frame", default=None)


class InputError(ValueError):
    """The data, a file or an argument is invalid. The message names the cause."""


class NoRowsError(InputError):
    """A file has a header but no rows. Readers of a partitioned table skip such a file."""


class GapmixWarning(UserWarning):
    """gapmix made an assumption about the data, or a fit may be unreliable."""


def _find_caller_frame() -> FrameType | None:
    """Return the frame of the user code that called gapmix. In a worker thread, that is on the parent's stack."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARY_MODULES:
        frame = frame.f_back
    return frame or _parent_caller_frame.get()


def make_worker_context() -> Context:
    """Return a copy of the current context, in which warnings are attributed to the current caller."""
    context = copy_context()
    context.run(_parent_caller_frame.set, _find_caller_frame())
    return context


def warn_user(message: str, category: type[Warning] = GapmixWarning) -> None:
    """Issue a warning that is attributed to the line of user code that called gapmix."""
    if category is GapmixWarning and _is_suppressed.get():
        return
    frame = _find_caller_frame() or sys._getframe(1)
    warnings.warn_explicit(
        message,
        category,
        filename=frame.f_code.co_filename,
        lineno=frame.f_lineno,
        module=frame.f_globals.get("__name__", "<unknown>"),
        registry=frame.f_globals.setdefault("__warningregistry__", {}),
    )


@contextmanager
def suppress_warnings() -> Iterator[None]:
    """Suppress `GapmixWarning` in the current context and in the worker threads that it starts.

    `warnings.catch_warnings` would change the filters of the whole process, which is not thread-safe.
    """
    with _is_suppressed.set(True):
        yield
