"""`purge`."""

import gc

import torch
from torch import nn

from elbowroom import _native
from elbowroom._frameworks.base import PlainModel
from elbowroom._frameworks.detection import training_object
from elbowroom._frameworks.optimizers import all_optimizers, clear_state, drop_partial_state, parameters_of
from elbowroom._freeing.freed import Freed, describe_freed, has_cuda_graphs, live_bytes
from elbowroom._freeing.gradients import drop_gradients
from elbowroom._freeing.graphs import GraphRelease

_MODULE_TABLES = frozenset(vars(nn.Module()))


def purge(obj: object, keep_optimizer: bool = True) -> Freed:
    """Drop the gradients, last batch, graphs and cached outputs of a model, an optimizer, a learner or a trainer.

    Between optimizer steps, training goes on as it would have. After a failed forward or backward pass, the retry
    starts clean. A tensor that a module keeps as an attribute may be its state, so only its graph's memory is freed.

    Args:
        keep_optimizer: With False the optimizer's state for the object's parameters goes too, and they start afresh.
    """
    target = training_object(obj, "purge")
    modules = list(nn.Module.modules(target.model)) if target.model is not None else []
    parameters: list[torch.Tensor] = [
        found for module in modules for found in nn.Module.parameters(module, recurse=False)
    ]
    optimizers = target.optimizers
    if isinstance(target, PlainModel):
        own = set(map(id, parameters))
        optimizers = [found for found in all_optimizers() if not own.isdisjoint(map(id, parameters_of(found)))]
    else:
        parameters += [found for optimizer in optimizers for found in parameters_of(optimizer)]
    is_captured = any(parameter.is_cuda for parameter in parameters) and has_cuda_graphs()
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    if is_captured and not keep_optimizer and any(group.get("capturable") for group in groups):
        raise RuntimeError(
            "a CUDA graph may use this optimizer's state, and would write to freed memory. Delete the graph first, or "
            "leave out keep_optimizer=False."
        )

    before = live_bytes()
    has_failed = _native.release_tracebacks([obj, *modules, *optimizers])
    target.drop_batch()
    drop_gradients(parameters, [found for optimizer in optimizers for found in parameters_of(optimizer)], is_captured)
    for optimizer in optimizers:
        (drop_partial_state if keep_optimizer else clear_state)(optimizer, parameters)
    if has_failed:
        gc.collect()
    graphs = GraphRelease([*parameters, *(found for module in modules[:1] for found in nn.Module.buffers(module))])
    for owner in (*modules, *target.callbacks()):
        attributes = vars(owner)
        attributes.update({name: graphs.apply(attributes[name]) for name in attributes.keys() - _MODULE_TABLES})
        graphs.apply(attributes.get("_buffers"))
    notes = ["Gradients were zeroed and kept, since a CUDA graph may use them."] if is_captured else []
    if graphs.failure is not None:
        notes.append(f"Part of a graph stays in memory: {graphs.failure.strerror}.")
    return Freed(describe_freed(before - live_bytes(), None, notes))
