"""`no_spill`."""

import contextlib
import functools

from elbowroom import _native


class _NoSpill(contextlib.ContextDecorator):
    """Entering and leaving run no Python code, so Ctrl-C cannot come between them and the `with` statement."""

    __enter__ = staticmethod(functools.partial(_native.suspend_spilling, True))
    __exit__ = staticmethod(functools.partial(_native.suspend_spilling, False))


def no_spill() -> _NoSpill:
    """Turn spilling off within this block, on every thread. What does not fit raises `torch.OutOfMemoryError`."""
    return _NoSpill()
