"""Transformers and PEFT store some weights under other names than the model's, and leave some out."""

import importlib
import re
import sys
from collections.abc import Mapping
from typing import Any

import torch

from elbowroom._parts import loaded_class


def is_pretrained(model: object) -> bool:
    return isinstance(model, loaded_class("transformers.modeling_utils", "PreTrainedModel")) or is_adapted(model)


def is_adapted(model: object) -> bool:
    return isinstance(model, loaded_class("peft.peft_model", "PeftModel"))


def from_adapter(state: Mapping[str, Any], model: Any) -> tuple[dict[str, Any], set[str]]:
    """The state under the model's names, and the names that may be absent: those of the base model."""
    own = _placeholders(model)
    stored = importlib.import_module("peft").get_peft_model_state_dict(
        model, dict(own), adapter_name=model.active_adapter, save_embedding_layers=False
    )
    names = _own_names(stored, own)
    return {names.get(name, name): value for name, value in state.items()}, own.keys() - names.values()


def from_pretrained(state: Mapping[str, Any], model: Any) -> tuple[dict[str, Any], set[str]]:
    """The state under the model's names, and the names that the model's class says may be absent."""
    own = _placeholders(model)
    names = _own_names(_as_stored(model, own), own)
    # The weights of a base model also go into the same model with a head.
    prefix = f"{model.base_model_prefix}."
    names = {name.removeprefix(prefix): own_name for name, own_name in names.items()} | names
    obsolete = model._keys_to_ignore_on_load_unexpected or ()
    result = {name if name in own else names.get(name, name): value for name, value in state.items()}
    kept = {
        name: value
        for name, value in result.items()
        if name in own or not any(re.search(pattern, name) for pattern in obsolete)
    }
    return kept, set(model._keys_to_ignore_on_save or ())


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
