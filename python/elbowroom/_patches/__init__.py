"""Every patch of torch or of a framework. `registry.py` lists them, and `elbowroom doctor` shows that list.

Use a supported hook if there is one. If there is none, write the patch in this folder, a probe in `probes.py`, and an
entry in `registry.py`. Torch is imported only when a patch is applied.
"""

from __future__ import annotations

import functools

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import ParamSpec, TypeVar

    _Parameters = ParamSpec("_Parameters")
    _Result = TypeVar("_Result")


def permanent(apply: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result | None]:
    """Marks a function that applies a patch for the life of the process. Only its first call has an effect.

    If this torch lacks what it patches, it returns None, and the fallback in its registry entry takes effect.
    """
    results: list[_Result | None] = []

    @functools.wraps(apply)
    def apply_once(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result | None:
        if not results:
            try:
                results.append(apply(*args, **kwargs))
            except AttributeError:
                results.append(None)
        return results[0]

    return apply_once
