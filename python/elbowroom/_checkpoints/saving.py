"""`save` and `export`: what each framework keeps, and in which format."""

import functools
import importlib
import sys
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from elbowroom._batches import NO_FASTAI_BATCH
from elbowroom._checkpoints import paths
from elbowroom._checkpoints.atomic import write_directory, write_file, write_through
from elbowroom._checkpoints.outcomes import listed
from elbowroom._checkpoints.pretrained import is_pretrained
from elbowroom._checkpoints.safetensors_writer import write_safetensors
from elbowroom._checkpoints.shards import check_shards
from elbowroom._parts import Framework, loaded_class, parts_of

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
    check_shards(obj, parts)
    if model is None:
        return str(path), _write_torch(path, obj.state_dict())
    _require_data(model)
    if framework == "lightning" and path.suffix != ".safetensors":
        size = _write_lightning(obj, path, action)
    elif not _is_writer(obj, framework):
        size = 0
    elif path.suffix == ".safetensors":
        state = model.state_dict() if action == "save" else _unwrapped_state(model)
        size = write_file(path, lambda file: write_safetensors(state, file))
    elif framework == "fastai":
        size = _save_learner(obj, path) if action == "save" else _export_learner(obj, path)
    elif (framework == "transformers" or is_pretrained(model)) and path.suffix not in paths.FILE_SUFFIXES:
        size = write_directory(path, lambda draft: _fill_directory(obj, draft, action))
    elif action == "export":
        size = _write_torch(path, _unwrapped_state(model))
    elif framework == "transformers":
        size = _write_torch(path, {"model": model.state_dict(), **_training_state(obj)})
    else:
        size = _write_torch(path, model.state_dict())
    return str(path), size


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


def _training_state(trainer: Any) -> dict[str, Any]:
    holders = {"optimizer": trainer.optimizer, "scheduler": trainer.lr_scheduler}
    return {name: holder.state_dict() for name, holder in holders.items() if holder is not None}


def _fill_directory(obj: Any, directory: Path, action: Action) -> None:
    """`obj` is a Transformers Trainer or model."""
    logging = importlib.import_module("transformers.utils.logging")
    shows_progress = logging.is_progress_bar_enabled()
    try:
        logging.disable_progress_bar()
        if isinstance(obj, nn.Module):
            model: Any = obj
            model.save_pretrained(str(directory))
            return
        obj.save_model(str(directory), _internal_call=True)  # Or it would also push to the Hub.
    finally:
        if shows_progress:
            logging.enable_progress_bar()
    if action == "export":
        (directory / "training_args.bin").unlink(missing_ok=True)
        return
    for name, state in _training_state(obj).items():
        with (directory / f"{name}.pt").open("wb") as file:
            write_through(file, functools.partial(torch.save, state))
    obj._save_scaler(str(directory))
    obj._save_rng_state(str(directory))
    obj.state.save_to_json(str(directory / "trainer_state.json"))
