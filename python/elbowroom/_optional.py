"""Says what needs a package that elbowroom does not install, and how to get it."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needing(package: str, purpose: str) -> Iterator[None]:
    """Goes around the imports. A package that is there but lacks something else fails in its own words."""
    try:
        yield
    except ModuleNotFoundError as error:
        if str(error.name).partition(".")[0] != package:
            raise
        text = f"{purpose} needs the {package} package ({error}). Run `pip install {package}`."
        raise ModuleNotFoundError(text, name=error.name) from error
