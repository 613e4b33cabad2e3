"""Messages that must never be the cause of an error."""

import contextlib
import sys


def say(text: str) -> None:
    with contextlib.suppress(OSError, ValueError, AttributeError):  # stderr may be closed, or None.
        sys.stderr.write(text)
        sys.stderr.flush()
