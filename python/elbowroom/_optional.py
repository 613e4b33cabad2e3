"""Helpers for optional packages, which elbowroom can use but does not install."""

import contextlib
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def needing(package: str, purpose: str) -> Iterator[None]:
    """Put it around an import. If `package` is missing, the error says what needs it and how to install it."""
    try:
        yield
    except ModuleNotFoundError as error:
        if str(error.name).partition(".")[0] != package:
            raise
        text = f"{purpose} needs the {package} package ({error}). Run `pip install {package}`."
        raise ModuleNotFoundError(text, name=error.name) from error


def loaded_class(module: str, name: str) -> tuple[type, ...]:
    """The class, in a tuple for `isinstance`. It is empty if the program has not imported the module."""
    found = getattr(sys.modules.get(module), name, None)
    return (found,) if isinstance(found, type) else ()
