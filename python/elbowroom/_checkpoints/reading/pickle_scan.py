"""Learns which classes and storages a pickle names, and how it uses them, without importing or calling any."""

import dataclasses
import pickle
from typing import IO, Any, ClassVar, Literal

from torch._utils import IMPORT_MAPPING, NAME_MAPPING

Use = Literal["object", "dict", "list", "tensor"]


@dataclasses.dataclass
class PickleScan:
    uses: dict[str, Use] = dataclasses.field(default_factory=dict)  # By `module.name`.
    storages: dict[str, tuple[str, int]] = dataclasses.field(default_factory=dict)  # Each key's class and length.


class _Probe(dict[Any, Any]):
    """Takes the place of every class and function, and of whatever they would return.

    It keeps a mapping's items, and an object's attributes.
    """

    name: ClassVar[str]
    uses: ClassVar[dict[str, Use]]

    def __init__(self, *arguments: Any, **_: Any) -> None:
        if self.name == "torch._tensor._rebuild_from_type_v2":
            self.uses[arguments[1].name] = "tensor"

    def __call__(self, *_: object) -> "_Probe":
        return self

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            self.update(state)

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __setitem__(self, key: object, value: object) -> None:
        self.uses[self.name] = "dict"
        super().__setitem__(key, value)

    def extend(self, _: object) -> None:
        self.uses[self.name] = "list"


class _Scanner(pickle.Unpickler):
    scan: PickleScan

    def find_class(self, module: str, name: str) -> type:
        # Protocol 2 spells names as Python 2 did.
        module, name = NAME_MAPPING.get((module, name), (IMPORT_MAPPING.get(module, module), name))
        self.scan.uses.setdefault(f"{module}.{name}", "object")
        return type("Probe", (_Probe,), {"name": f"{module}.{name}", "uses": self.scan.uses})

    def persistent_load(self, saved: Any) -> object:
        if saved[0] != "storage":
            return saved[1]  # A module's class, in the format from before torch 1.6.
        _, kind, key, _, length, *_ = saved
        self.scan.storages[key] = (kind.name, length)
        return None


def scan_pickle(file: IO[bytes], scan: PickleScan) -> Any:
    """Adds the next pickle in `file` to `scan`. Only the plain data in what it returns means anything."""
    scanner = _Scanner(file, encoding="utf-8")
    scanner.scan = scan
    return scanner.load()
