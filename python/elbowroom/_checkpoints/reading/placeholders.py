"""Harmless replacements for the classes that `torch.load(weights_only=True)` would refuse."""

import struct
from collections import OrderedDict
from typing import Any, ClassVar

import torch
from torch import _weights_only_unpickler

from elbowroom._checkpoints.reading.pickle_scan import Use
from elbowroom._checkpoints.results import CheckpointError, listed
from elbowroom._frameworks.fastai import optimizer as fastai_optimizer

# A file that names one of these is refused with a warning. Safety does not depend on it: no name is ever imported.
_HOSTILE_MODULES = {"importlib", "nt", "os", "posix", "pty", "runpy", "shutil", "socket", "subprocess", "sys"}
_HOSTILE_NAMES = {"io.open", "_io.open", *(f"builtins.{name}" for name in ("__import__", "eval", "exec", "open"))}

_STRUCT_CODES = {"b1": "?", "f2": "e", "f4": "f", "f8": "d", "i1": "b", "i2": "h", "i4": "i", "i8": "q"}
_STRUCT_CODES |= {"u1": "B", "u2": "H", "u4": "I", "u8": "Q"}


class Unread:
    """An object of a class that was not imported."""

    name: ClassVar[str] = "a Python object"

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


class _NumpyType(Unread):
    name = "numpy.dtype"

    def __init__(self, code: str, *_: object) -> None:
        self.str = code

    def __setstate__(self, state: Any) -> None:
        self.str = state[1] + self.str


def _numpy_scalar(kind: Any, data: Any) -> object:
    """`kind` is NumPy's own if the program has allowed that."""
    order, code = kind.str[0].replace("|", "="), kind.str[1:]
    if code.startswith("U"):
        return data.decode("utf-32-be" if order == ">" else "utf-32-le").rstrip("\0")
    return struct.unpack(order + _STRUCT_CODES[code], data)[0] if code in _STRUCT_CODES else Unread()


_READ_AS_DATA: dict[str, Any] = {
    "builtins.getattr": lambda *_: Unread,  # How methods and nested classes are pickled. The file may call it.
    fastai_optimizer.LIST_CLASS: fastai_optimizer.SavedList,
    "numpy.dtype": _NumpyType,
    "numpy.core.multiarray.scalar": _numpy_scalar,
    "numpy._core.multiarray.scalar": _numpy_scalar,
}


def placeholders(uses: dict[str, Use], path: str) -> tuple[list[Any], list[str]]:
    """What to give `safe_globals`, and the names whose objects will be `Unread`."""
    hostile = [name for name in uses if name in _HOSTILE_NAMES or name.partition(".")[0] in _HOSTILE_MODULES]
    if hostile:
        raise CheckpointError(
            f"{path} asks to run {listed(hostile)}, which no checkpoint needs. Nothing was executed. Do not open it "
            "with torch.load(weights_only=False) or pickle; get the weights from a source that you trust."
        )
    unpickler: Any = _weights_only_unpickler
    allowed = unpickler._get_allowed_globals().keys() | unpickler._get_user_allowed_globals().keys()
    found = {name: _READ_AS_DATA.get(name) or _inert(name, use) for name, use in uses.items() if name not in allowed}
    unread = [name for name in found if name not in _READ_AS_DATA and uses[name] == "object"]
    return [Unread, *((placeholder, name) for name, placeholder in found.items())], sorted(unread)


def _inert(name: str, use: Use) -> type:
    if use == "tensor":
        return torch.Tensor
    if use == "object":
        return type("Unread", (Unread,), {"name": name})
    # torch adds items only to the plain containers themselves.
    container = OrderedDict if use == "dict" else list
    return type("Container", (), {"__new__": lambda *_: container()})
