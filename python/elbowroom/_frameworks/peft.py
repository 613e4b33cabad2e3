"""PEFT's models and files. Here "adapter" has PEFT's meaning: a small set of trained weights, such as LoRA's."""

import importlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from elbowroom._checkpoints.paths import first_present
from elbowroom._checkpoints.state_names import meta_state, original_names
from elbowroom._optional import loaded_class

# Where PEFT looks for weights, in its order of preference.
ADAPTER_FILES = ["adapter_model.safetensors", "adapter_model.bin"]
ADAPTER_CONFIG = "adapter_config.json"


def is_peft_model(model: object) -> bool:
    return isinstance(model, loaded_class("peft.peft_model", "PeftModel"))


def is_adapter_file(path: Path) -> bool:
    return path.name.startswith("adapter_model.")


def active_adapter(model: Any) -> str:
    name: str = model.active_adapter
    return name


def adapter_files(model: Any, directory: Path) -> dict[str, Path]:
    """Each adapter's file, by name. PEFT keeps "default" in the directory itself, and the others in subdirectories."""
    if not is_peft_model(model):
        return {}
    named = {name: file for name in model.peft_config if (file := first_present(directory / name, ADAPTER_FILES))}
    if not (top := first_present(directory, ADAPTER_FILES)):
        return named
    if not named:
        return {model.active_adapter: top}
    return {**named, "default": top} if "default" in model.peft_config else named


def from_adapters(states: Mapping[str, Mapping[str, Any]], model: Any) -> tuple[dict[str, Any], set[str]]:
    """The adapters' states under the model's names, and the names that may be absent: the rest of the model's."""
    own = meta_state(model)
    result, optional = {}, set(own)
    for adapter, state in states.items():
        stored = importlib.import_module("peft").get_peft_model_state_dict(
            model, dict(own), adapter_name=adapter, save_embedding_layers=False
        )
        names = original_names(stored, own)
        result.update({names.get(name, name): value for name, value in state.items()})
        optional -= set(names.values())
    return result, optional
