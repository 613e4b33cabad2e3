"""Names the program's modules, for recordings."""

from torch import nn

from elbowroom import _native


def module_names() -> dict[int, tuple[str, str]]:
    """The class of each module and its dotted name within its model, by the module's address."""
    tables = {id(found): (found, vars(found).get("_modules", {})) for found in _native.instances(nn.Module)}
    children = {address: list(table.items()) for address, (_, table) in tables.items()}
    inner = {id(child) for entries in children.values() for _, child in entries}
    stack = [(type(module).__name__, module) for address, (module, _) in tables.items() if address not in inner]
    names: dict[int, tuple[str, str]] = {}
    while stack:
        name, module = stack.pop()
        if id(module) not in names and id(module) in children:
            names[id(module)] = (type(module).__name__, name)
            stack.extend((f"{name}.{key}", child) for key, child in reversed(children[id(module)]))
    return names
