"""Writes messages to stderr, and never raises an error."""

import contextlib
import sys


def say(text: str) -> None:
    with contextlib.suppress(OSError, ValueError, AttributeError):  # stderr may be closed, or None.
        sys.stderr.write(text)
        sys.stderr.flush()


def say_if_watched(text: str) -> None:
    """Writes only on a terminal or in a notebook."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        if sys.stderr.isatty() or hasattr(sys.stderr, "parent_header"):  # Jupyter's streams have it.
            say(text)
