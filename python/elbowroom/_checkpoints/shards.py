"""Keeps a model that is divided among ranks from being saved as if it were whole."""

import warnings

import torch

from elbowroom._optimizers import parameters_of
from elbowroom._parts import Parts, loaded_class

_REMEDY = "Use torch.distributed.checkpoint, or the framework's own saving."


def check_shards(obj: object, parts: Parts) -> None:
    distributed = torch.distributed
    if not (distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1):
        return
    modules = [] if parts.model is None else list(parts.model.modules())
    weights = [weight for module in modules[:1] for weight in module.parameters()]
    weights += [weight for optimizer in parts.optimizers for weight in parameters_of(optimizer)]
    if any(hasattr(weight, "ds_id") for weight in weights):
        raise ValueError(f"DeepSpeed has divided this model among the ranks, and its weights are empty here. {_REMEDY}")
    has_shards = any(placement.is_shard() for weight in weights for placement in getattr(weight, "placements", ()))
    is_flat = any(isinstance(weight, loaded_class("torch.distributed.fsdp", "FlatParameter")) for weight in weights)
    wrapper = loaded_class("torch.distributed.fsdp", "FullyShardedDataParallel")
    is_wrapped = is_flat or any(isinstance(module, wrapper) for module in modules)
    # One rank writes for a trainer. It would lack the others' shards, or wait for them for ever.
    if parts.framework not in ("module", "optimizer") and (has_shards or is_wrapped):
        raise ValueError(f"this {type(obj).__name__}'s model is divided among the ranks. {_REMEDY}")
    # The older FSDP gathers a module's state by itself.
    if has_shards or (is_flat and parts.model is None):
        text = "elbowroom: this file gets only this rank's shards, so each rank needs a path of its own. For one"
        warnings.warn(f"{text} whole checkpoint, use torch.distributed.checkpoint.", RuntimeWarning, stacklevel=4)
