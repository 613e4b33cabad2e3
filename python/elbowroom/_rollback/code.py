"""Finds the variables that the program's own functions and classes use. Libraries' variables are left out."""

from __future__ import annotations

import dis
import functools
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any

from elbowroom._rollback.containers import ClassAttribute, Container, Global

_BY_ANY_NAME = frozenset({"globals", "eval", "exec"})


def globals_of(code: types.CodeType, namespace: dict[str, Any]) -> Iterator[Container]:
    """The globals that the code names, and the attributes that it may take from the program's modules."""
    if not _is_the_programs(namespace):
        return
    names, variables, imports = _names(code)
    if not _BY_ANY_NAME.isdisjoint(variables):
        variables = variables.union(name for name in list(namespace) if not name.startswith("_"))
    yield from (Global(namespace, name) for name in variables)
    waiting, seen = [*map(namespace.get, variables), *map(sys.modules.get, imports)], set()
    while waiting:
        if type(module := waiting.pop()) is types.ModuleType and module not in seen and _is_the_programs(vars(module)):
            seen.add(module)
            for name in names & vars(module).keys():
                yield Global(vars(module), name)
                waiting.append(vars(module)[name])


def attributes_of(kind: type) -> list[Container]:
    """A class's methods and variables, if it is the program's own."""
    module = sys.modules.get(kind.__module__)
    if module is None or not _is_the_programs(vars(module)):
        return []
    return [ClassAttribute(kind, name) for name in vars(kind)]


def is_standard(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in sys.stdlib_module_names


def _is_the_programs(namespace: dict[str, Any]) -> bool:
    name, file = str(namespace.get("__name__")), namespace.get("__file__")
    if name == "__main__":
        return True
    if not isinstance(file, str):
        return not is_standard(name) and not name.startswith("torch.")
    is_installed = "/site-packages/" in file or "/dist-packages/" in file or file.startswith(_standard_directory())
    return not is_installed and name.partition(".")[0] not in ("torch", "elbowroom")


@functools.cache
def _standard_directory() -> str:
    return sysconfig.get_path("stdlib") + "/"


@functools.lru_cache(maxsize=4096)
def _names(code: types.CodeType) -> tuple[frozenset[str], frozenset[str], frozenset[str]]:
    """Returns all names in the code and its inner functions, then the globals among them, then the imports."""
    names, variables, imports = set(code.co_names), set(), set()
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME":
            imports.add(instruction.argval)
        elif instruction.opname.endswith(("_GLOBAL", "_NAME")):
            variables.add(instruction.argval)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            for own, more in zip((names, variables, imports), _names(inner), strict=True):
                own |= more
    return frozenset(names), frozenset(variables), frozenset(imports)
