"""`save` and `export`: chooses the format, checks that nothing would be lost, and writes."""

from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from elbowroom._checkpoints import shards
from elbowroom._checkpoints.paths import FILE_SUFFIXES, as_path
from elbowroom._checkpoints.results import listed
from elbowroom._checkpoints.writing import overwrite_checks
from elbowroom._checkpoints.writing.atomic_file import write_file, write_torch_file
from elbowroom._checkpoints.writing.safetensors_file import write_safetensors
from elbowroom._frameworks.base import Action, PlainModel, PlainOptimizer, TrainingObject
from elbowroom._frameworks.detection import training_object
from elbowroom._frameworks.peft import is_peft_model
from elbowroom._frameworks.transformers import layout
from elbowroom._frameworks.transformers.models import gathers_own_shards, is_pretrained
from elbowroom._frameworks.transformers.saving import write_pretrained
from elbowroom._optional import loaded_class


def write(obj: Any, given: object, action: Action) -> tuple[str, int]:
    """Returns the path, and the bytes that this process wrote."""
    target = training_object(obj, action)
    model, path = target.model, target.path_to_write(as_path(given, action), action)
    if isinstance(target, PlainOptimizer) and action == "export":
        raise TypeError("an optimizer has nothing that inference needs. Export the model, or save the optimizer.")
    target.require_model()
    is_safetensors = path.suffix == ".safetensors"
    if is_safetensors and action == "save" and not isinstance(target, PlainModel):
        raise ValueError(f"{path} cannot hold optimizer state. Save to a .pt file, or export the weights alone.")
    is_sharded = shards.holds_shards(target)
    if model is None:
        return str(path), (_write_shards if is_sharded else write_torch_file)(path, obj.state_dict())
    _require_data(model)
    has_directory_format = target.saves_to_directory or is_pretrained(model) or is_peft_model(model)
    is_directory = has_directory_format and path.suffix not in FILE_SUFFIXES
    if is_sharded:
        _require_format_for_shards(model, path, is_directory)
    if not is_directory:
        _refuse_training_checkpoint(target, path, action)
    elif action == "save":
        target.prepare_directory_save()

    if target.writes_on_every_rank and not is_safetensors:
        size = target.write_file(path, action)
    elif not target.is_writer():
        size = 0
    elif is_directory:
        size = write_pretrained(obj, path, is_export=action == "export")
    else:
        size = None if is_safetensors else target.write_file(path, action)
    if size is None:
        state = model.state_dict() if action == "save" else _unwrapped_state(model)
        size = _write_shards(path, state) if is_sharded else _write_weights(model, path, state)
    return str(path), size


def _require_format_for_shards(model: nn.Module, path: Path, is_directory: bool) -> None:
    if (is_directory and not gathers_own_shards(model)) or path.suffix == ".safetensors":
        raise ValueError(
            f"this model is divided among the ranks, and {path} cannot hold its shards. Save a .pt file for each "
            "rank, or use torch.distributed.checkpoint."
        )


def _refuse_training_checkpoint(target: TrainingObject, path: Path, action: Action) -> None:
    """Checks a write of one file. The file may be a whole checkpoint, or the weights in a Trainer's directory."""
    if action == "export":
        overwrite_checks.refuse_optimizer_state(path)
    if path.name in layout.WEIGHT_FILES:
        layout.refuse_training_state(path.parent, is_export=action == "export", step=target.global_step())


def _write_weights(model: nn.Module, path: Path, state: Mapping[str, Any]) -> int:
    if shards.is_gathered_elsewhere(model):
        return 0
    if path.suffix == ".safetensors":
        return write_file(path, lambda file: write_safetensors(state, file))
    return write_torch_file(path, state)


def _write_shards(path: Path, state: object) -> int:
    shards.require_own_path(path)
    comment = shards.owner_comment()

    def write_marked(file: Any) -> None:
        torch.save(state, file)
        file.rewind(2)  # A zip file ends with its comment, after two bytes for the length.
        file.write(len(comment).to_bytes(2, "little") + comment)

    return write_file(path, write_marked, check=lambda: overwrite_checks.refuse_other_shards(path, state))


def _require_data(model: nn.Module) -> None:
    """Refuses a model without values. Its file could not be loaded, and might replace a good one."""
    named = (*model.named_parameters(), *model.named_buffers())
    if empty := [name for name, tensor in named if nn.parameter.is_lazy(tensor) or tensor.is_meta]:
        raise ValueError(
            f"there are no values to write for {listed(empty)}: they are lazy or on the meta device. Run the model "
            "once, or load its weights, first."
        )


def _unwrapped_state(model: nn.Module) -> Mapping[str, Any]:
    """The state under the names that the model has without `torch.compile` and DistributedDataParallel."""
    kinds = (nn.DataParallel, nn.parallel.DistributedDataParallel)
    compiled = loaded_class("torch._dynamo.eval_frame", "OptimizedModule")
    inner = {
        f"{path}.{'module' if isinstance(module, kinds) else '_orig_mod'}".removeprefix(".")
        for path, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, kinds + compiled)
    }

    def plain(name: str) -> str:
        parts = name.split(".")
        return ".".join(part for end, part in enumerate(parts, 1) if ".".join(parts[:end]) not in inner)

    state = model.state_dict()
    result = OrderedDict((plain(name), value) for name, value in state.items())
    vars(result)["_metadata"] = {plain(path): entry for path, entry in getattr(state, "_metadata", {}).items()}
    return result
