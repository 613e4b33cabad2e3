"""Turns a destroyed object into one that raises an error on every use."""

import types
from typing import Any, NoReturn


class DestroyedError(RuntimeError, AttributeError):
    """It is also an AttributeError, so that `hasattr` returns False and does not raise."""


class Destroyed:
    _destroyed: str

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise DestroyedError(
            f"this {self._destroyed} was destroyed by elbowroom.destroy() or export(destroy=True), and its memory is "
            "gone. Make a new one, or load it from a checkpoint."
        )

    __getattr__ = __setattr__ = __call__ = __getitem__ = __iter__ = __len__ = __reduce_ex__ = _refuse

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<destroyed {self._destroyed}>"


def mark_destroyed(obj: Any) -> None:
    kind, attributes = type(obj), vars(obj)
    try:
        object.__setattr__(obj, "__class__", Destroyed)
    except TypeError:  # It has slots or a native base, so only a subclass has the same layout.
        members = {name: member for name, member in vars(Destroyed).items() if callable(member)}
        object.__setattr__(
            obj,
            "__class__",
            types.new_class(kind.__name__, (kind,), {}, lambda body: body.update(members, __slots__=())),
        )
    attributes.clear()
    attributes["_destroyed"] = kind.__name__


def is_destroyed(obj: object) -> bool:
    return "_destroyed" in getattr(obj, "__dict__", ()) and "_refuse" in vars(type(obj))
