"""`save` and `export`: what each framework keeps, and in which format."""

import importlib
import sys
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from elbowroom._checkpoints import paths, shards
from elbowroom._checkpoints.results import listed
from elbowroom._checkpoints.writing import overwrite_checks
from elbowroom._checkpoints.writing.atomic_file import write_file
from elbowroom._checkpoints.writing.safetensors_file import write_safetensors
from elbowroom._frameworks.detection import Framework, loaded_class, parts_of
from elbowroom._frameworks.fastai.learner import NO_FASTAI_BATCH
from elbowroom._frameworks.transformers import layout
from elbowroom._frameworks.transformers.models import is_pretrained
from elbowroom._frameworks.transformers.saving import post_random_state, training_state, write_pretrained

Action = Literal["save", "export"]


def write(obj: Any, given: object, action: Action) -> tuple[str, int]:
    """Where it went, and the bytes that this process wrote."""
    parts = parts_of(obj, action)
    framework, model = parts.framework, parts.model
    path = paths.to_write(obj, framework, given, action)
    if framework == "optimizer" and action == "export":
        raise TypeError("an optimizer has nothing that inference needs. Export the model, or save the optimizer.")
    parts.require_trainers_model()
    if path.suffix == ".safetensors" and action == "save" and framework != "module":
        raise ValueError(f"{path} could hold no optimizer state. Save to a .pt file, or export the weights alone.")
    is_sharded = shards.holds_shards(obj, parts)
    if model is None:
        return str(path), (_write_shards if is_sharded else _write_torch)(path, obj.state_dict())
    _require_data(model)
    is_directory = (framework == "transformers" or is_pretrained(model)) and path.suffix not in paths.FILE_SUFFIXES
    if is_sharded:
        _require_format_for_shards(model, path, is_directory)
    if not is_directory:
        _refuse_training_checkpoint(obj, framework, path, action)
    elif framework == "transformers" and action == "save":
        post_random_state(obj)
    if framework == "lightning" and path.suffix != ".safetensors":
        size = _write_lightning(obj, path, action)
    elif not _is_writer(obj, framework):
        size = 0
    elif is_directory:
        size = write_pretrained(obj, path, is_export=action == "export")
    elif framework == "fastai" and path.suffix != ".safetensors":
        size = _save_learner(obj, path) if action == "save" else _export_learner(obj, path)
    elif framework == "transformers" and action == "save":
        size = _write_torch(path, {"model": model.state_dict(), **training_state(obj)})
    else:
        state = model.state_dict() if action == "save" else _unwrapped_state(model)
        size = _write_shards(path, state) if is_sharded else _write_weights(model, path, state)
    return str(path), size


def _require_format_for_shards(model: nn.Module, path: Path, is_directory: bool) -> None:
    # Transformers gathers the weights only of a model that it divided itself.
    is_gathered = is_directory and getattr(getattr(model, "config", None), "distributed_config", None) is not None
    if (is_directory and not is_gathered) or path.suffix == ".safetensors":
        raise ValueError(
            f"this model is divided among the ranks, and {path} could not hold its shards. Save a .pt file for each "
            "rank, or use torch.distributed.checkpoint."
        )


def _refuse_training_checkpoint(obj: Any, framework: Framework, path: Path, action: Action) -> None:
    """For a write of one file, which may be a whole checkpoint or the weights in a Trainer's directory."""
    if action == "export":
        overwrite_checks.refuse_optimizer_state(path)
    if path.name in layout.MODEL_FILES + layout.ADAPTER_FILES:
        step = obj.state.global_step if framework == "transformers" else None
        layout.refuse_training_state(path.parent, is_export=action == "export", step=step)


def _write_weights(model: nn.Module, path: Path, state: Mapping[str, Any]) -> int:
    if shards.is_gathered_elsewhere(model):
        return 0
    if path.suffix == ".safetensors":
        return write_file(path, lambda file: write_safetensors(state, file))
    return _write_torch(path, state)


def _write_shards(path: Path, state: object) -> int:
    shards.require_own_path(path)
    comment = shards.owner_comment()

    def write_marked(file: Any) -> None:
        torch.save(state, file)
        file.rewind(2)  # A zip file ends with its comment, after two bytes for the length.
        file.write(len(comment).to_bytes(2, "little") + comment)

    return write_file(path, write_marked, check=lambda: overwrite_checks.refuse_other_shards(path, state))


def _require_data(model: nn.Module) -> None:
    """Such a file could not be loaded, and might replace one that could."""
    named = (*model.named_parameters(), *model.named_buffers())
    if empty := [name for name, tensor in named if nn.parameter.is_lazy(tensor) or tensor.is_meta]:
        raise ValueError(
            f"there are no values to write for {listed(empty)}: they are lazy or on the meta device. Run the model "
            "once, or load its weights, first."
        )


def _is_writer(obj: Any, framework: Framework) -> bool:
    """Of a distributed trainer's processes, the one that its framework writes from."""
    if framework == "fastai":
        return not sys.modules["fastai.torch_core"].rank_distrib()
    if framework == "lightning":
        return bool(obj.is_global_zero)
    return framework != "transformers" or bool(obj.args.should_save)


def _write_torch(path: Path, contents: object, **options: Any) -> int:
    # torch.save brings one storage at a time to the host, as it lies.
    return write_file(path, lambda file: torch.save(contents, file, **options))


def _unwrapped_state(model: nn.Module) -> Mapping[str, Any]:
    """Under the names that the model has without `torch.compile` and DistributedDataParallel."""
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


def _save_learner(learner: Any, path: Path) -> int:
    save_model = sys.modules["fastai.learner"].save_model
    return write_file(path, lambda file: save_model(file, learner.model, learner.opt))


def _export_learner(learner: Any, path: Path) -> int:
    """`Learner.export` would replace the optimizer, and after an error leave the learner without it and its data."""
    fields, data = vars(learner), learner.dls
    if all(hasattr(loader.dataset, "new_empty") for loader in data.loaders):
        no_data = data.new_empty()
    else:  # Plain datasets have no transforms for inference to need.
        no_data = importlib.import_module("fastai.data.core").DataLoaders(path=data.path, device=data.device)
    blanks = NO_FASTAI_BATCH | {"opt": None, "dls": no_data}
    kept = {name: fields[name] for name in blanks if name in fields}
    try:
        fields.update({name: blanks[name] for name in kept})
        return _write_torch(path, learner, pickle_module=importlib.import_module("cloudpickle"))
    finally:
        fields.update(kept)


def _write_lightning(trainer: Any, path: Path, action: Action) -> int:
    """`Trainer.save_checkpoint` would build the whole file in host memory first."""
    checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=action == "export")
    size = _write_torch(path, checkpoint) if trainer.is_global_zero else 0
    trainer.strategy.barrier("elbowroom.save")
    return size
