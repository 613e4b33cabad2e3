"""Transformers and PEFT store some weights under other names than the model's, and leave some out."""

import importlib
import re
import sys
from collections.abc import Mapping
from typing import Any

import torch

from elbowroom._frameworks.detection import loaded_class


def is_pretrained(model: object) -> bool:
    return isinstance(model, loaded_class("transformers.modeling_utils", "PreTrainedModel")) or is_adapted(model)


def is_adapted(model: object) -> bool:
    return isinstance(model, loaded_class("peft.peft_model", "PeftModel"))


def from_adapters(states: Mapping[str, Mapping[str, Any]], model: Any) -> tuple[dict[str, Any], set[str]]:
    """The adapters' states under the model's names, and the names that may be absent: the rest of the model's."""
    own = _placeholders(model)
    result, optional = {}, set(own)
    for adapter, state in states.items():
        stored = importlib.import_module("peft").get_peft_model_state_dict(
            model, dict(own), adapter_name=adapter, save_embedding_layers=False
        )
        names = _own_names(stored, own)
        result.update({names.get(name, name): value for name, value in state.items()})
        optional -= set(names.values())
    return result, optional


def from_pretrained(state: Mapping[str, Any], model: Any) -> tuple[dict[str, Any], set[str]]:
    """The state under the model's names, and the names that the model's class says may be absent."""
    own = _placeholders(model)
    names = _own_names(_as_stored(model, own), own)
    names = _with_or_without_head(names, f"{model.base_model_prefix}.") | names | {name: name for name in own}
    patterns = model._keys_to_ignore_on_load_unexpected or ()
    # Older versions saved buffers that the model now computes, and some of them once for each layer.
    computed = {_ending(name) for name, _ in model.named_buffers() if name not in own}
    result = {}
    for name, value in state.items():
        if own_name := names.get(name) or names.get(_without_old_norm_name(name)):
            result[own_name] = state.get(own_name, value)
        elif _ending(name) not in computed and not any(re.search(pattern, name) for pattern in patterns):
            result[name] = value
    return result, set(model._keys_to_ignore_on_save or ())


def _with_or_without_head(names: Mapping[str, str], prefix: str) -> dict[str, str]:
    """A model with a head keeps its base model under `prefix`, and each takes the other's file."""
    if any(name.startswith(prefix) for name in names):
        return {name.removeprefix(prefix): own_name for name, own_name in names.items()}
    return {prefix + name: own_name for name, own_name in names.items()}


def _without_old_norm_name(name: str) -> str:
    """The first BERT files kept TensorFlow's names."""
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")


def _ending(name: str) -> tuple[str, ...]:
    return tuple(name.split(".")[-2:])


def _as_stored(model: Any, own: Mapping[str, Any]) -> Mapping[str, Any]:
    """Transformers has had a table of conversions only since version 5."""
    revert = getattr(sys.modules.get("transformers.core_model_loading"), "revert_weight_conversion", None)
    return own if revert is None else revert(model, dict(own))


def _placeholders(model: Any) -> dict[str, torch.Tensor]:
    """Without data, so that a conversion that splits or joins tensors takes no memory."""
    own = {name: value for name, value in model.state_dict().items() if isinstance(value, torch.Tensor)}
    return {name: torch.empty(value.shape, dtype=value.dtype, device="meta") for name, value in own.items()}


def _own_names(stored: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, str]:
    names = {id(tensor): name for name, tensor in own.items()}
    return {name: names[id(tensor)] for name, tensor in stored.items() if id(tensor) in names}
