"""The rules of the tree: small folders, and no Python files that import each other in a circle."""

import ast
import graphlib
import os

import pytest
from conftest import ROOT

MOST_FILES = 20
PACKAGE = ROOT / "python/elbowroom"


def files_by_folder(top):
    for folder, subfolders, names in os.walk(ROOT / top):
        subfolders[:] = [name for name in subfolders if name != "__pycache__"]
        yield os.path.relpath(folder, ROOT), [name for name in names if not name.endswith(".so")]


@pytest.mark.parametrize("top", ["bench", "crates", "docs", "examples", "python", "scripts", "tests"])
def test_no_folder_is_a_heap_of_files(top):
    counts = {folder: len(names) for folder, names in files_by_folder(top)}
    assert counts and not {folder: count for folder, count in counts.items() if count > MOST_FILES}


def modules():
    names = {path: ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts) for path in PACKAGE.rglob("*.py")}
    return {name.removesuffix(".__init__"): path for path, name in names.items()}


def imports_of(module, path, known):
    """Also those inside functions, and the subpackages whose `__init__` an import runs."""
    for node in ast.walk(ast.parse(path.read_text())):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            children = [f"{node.module}.{alias.name}" for alias in node.names]
            names = [child if child in known or child == "elbowroom._native" else node.module for child in children]
        for name in names:
            yield name
            while "." in (name := name.rpartition(".")[0]) and not f"{module}.".startswith(f"{name}."):
                yield name


def test_no_files_import_each_other_in_a_circle():
    known = modules()
    graph = {module: set(imports_of(module, path, known)) & known.keys() for module, path in known.items()}
    assert "elbowroom._checkpoints.loading.load" in graph["elbowroom._api.checkpoints"]
    graphlib.TopologicalSorter(graph).prepare()
