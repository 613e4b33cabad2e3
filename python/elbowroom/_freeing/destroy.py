"""`destroy`.

It empties the object itself and lets reference counts decide the rest, so whatever is shared stays alive. Only
parameters that nothing but optimizers and finished graphs refer to are emptied by force.
"""

import gc
import weakref
from typing import Any

import torch
from torch import nn

from elbowroom import _native
from elbowroom._api.holders import Holders
from elbowroom._frameworks.base import PlainModel
from elbowroom._frameworks.detection import training_object
from elbowroom._frameworks.lightning import detach_from_trainer
from elbowroom._frameworks.optimizers import all_optimizers, forget, parameter_lists
from elbowroom._freeing.destroyed import is_destroyed, mark_destroyed
from elbowroom._freeing.freed import Freed, describe_freed, live_bytes
from elbowroom._install import TorchBuild
from elbowroom._torch.tensors import each_storage

# By address. Torch keeps a storage's Python object for as long as the storage.
_Storages = dict[int, weakref.ref[torch.UntypedStorage]]


def destroy(obj: object) -> Freed:
    """Free the memory of a model, an optimizer, a learner or a trainer now. Using it afterwards raises an error.

    What a view, an array, a graph, another model or a variable still uses stays intact, and is listed in `held`. An
    optimizer's parameters are left alone, and so is a trainer's model if anything else refers to it.
    """
    if is_destroyed(obj):
        return Freed(describe_freed(0, None, ["It was destroyed already."]))
    _native.load_inspector(TorchBuild())
    before = live_bytes()
    storages, model, parameters, notes = _take_apart(obj)
    gc.collect()
    if (spared := model()) is not None and not is_destroyed(spared):
        notes = notes or ["Its model is in use elsewhere, and was left intact."]
        detach_from_trainer(spared, obj)
    del spared
    _empty_orphans([found for found in map(weakref.ref.__call__, parameters) if found is not None])
    # Scan the heap only if memory is left, since that is slow.
    left = [address for address, reference in storages.items() if reference() is not None]
    return Freed(describe_freed(before - live_bytes(), Holders(_native.holders_of(left)) if left else None, notes))


def _take_apart(obj: object) -> tuple[_Storages, Any, list[weakref.ref[nn.Parameter]], list[str]]:
    """Returns weak references to its storages, model and parameters, and the reason if it was left intact."""
    target = training_object(obj, "destroy")
    modules = list(nn.Module.modules(target.model)) if target.model is not None else []
    owned = each_storage([modules[:1], [optimizer.state for optimizer in target.optimizers]])
    storages = {storage.data_ptr(): weakref.ref(storage) for storage in owned}
    _native.release_tracebacks([obj, *modules, *target.optimizers])
    if isinstance(target, PlainModel) and (parent := _parent_of(obj)):
        return (
            storages,
            weakref.ref(obj),
            [],
            [f"It is part of a live {parent}, and was left intact. Destroy that instead."],
        )
    parameters = [weakref.ref(found) for module in modules[:1] for found in nn.Module.parameters(module)]
    if isinstance(target, PlainModel):
        _empty_tables(modules[0])
    for part in {id(found): found for found in (obj, *(target.optimizers if target.model is None else ()))}.values():
        mark_destroyed(part)
    return storages, weakref.ref(modules[0]) if modules else lambda: None, parameters, []


def _empty_tables(module: nn.Module) -> None:
    """Clears the dicts, which a `torch.compile` wrapper also refers to, unless a shallow copy of the model does."""
    others = [vars(other) for other in _native.instances(nn.Module) if other is not module]
    for name in ("_parameters", "_buffers", "_modules"):
        if isinstance(table := vars(module).get(name), dict) and all(other.get(name) is not table for other in others):
            table.clear()


def _parent_of(module: object) -> str | None:
    """The class name of a live model that contains `module`. Wrappers such as DDP do not count."""

    def search() -> str | None:
        modules, parts = _native.instances(nn.Module), [module]
        for part in parts:
            for other in modules:
                if any(child is part for child in vars(other).get("_modules", {}).values()):
                    if not _only_wraps(other):
                        return type(other).__name__
                    parts.append(other)
        return None

    if search() is None:
        return None
    gc.collect()
    return search()


def _only_wraps(module: nn.Module) -> bool:
    """Whether it is DDP or a compiled model. The child's name is not enough: `AveragedModel` has a `module` too."""
    children = list(vars(module)["_modules"].keys())
    is_parallel = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
    return children == ["module" if is_parallel else "_orig_mod"]


def _empty_orphans(parameters: list[nn.Parameter]) -> None:
    if not parameters:
        return
    optimizers = all_optimizers()
    containers = [parameters, *(part for found in optimizers for part in (found.state, *parameter_lists(found)))]
    is_unheld = _native.unheld(parameters, containers)
    with torch._C.DisableTorchFunction():
        orphans = [found for found, unheld in zip(parameters, is_unheld, strict=True) if unheld and _is_plain(found)]
        for optimizer in optimizers:
            forget(optimizer, set(map(id, orphans)))
        for orphan in orphans:
            # A graph may still lead here. Its backward pass skips a tensor that needs no gradient.
            orphan.grad, orphan.requires_grad = None, False
            orphan.data = orphan.new_empty(0)


def _is_plain(parameter: Any) -> bool:
    """Whether only its Python object and its AccumulateGrad node refer to it in C++."""
    if parameter.layout != torch.strided or type(parameter).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return False
    if not parameter.requires_grad:
        return bool(parameter._use_count() == 1)
    # This makes the node if there is none, so that there is exactly one.
    with torch.inference_mode(False):
        edge = torch.autograd.graph.get_gradient_edge(parameter)
    return edge is not None and bool(parameter._use_count() == 2)
