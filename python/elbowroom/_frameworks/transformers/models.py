"""Transformers' models, whose files store some weights under other names and leave some out."""

import re
import sys
from collections.abc import Mapping
from typing import Any

from elbowroom._checkpoints.state_names import meta_state, original_names
from elbowroom._optional import loaded_class


def is_pretrained(model: object) -> bool:
    return isinstance(model, loaded_class("transformers.modeling_utils", "PreTrainedModel"))


def gathers_own_shards(model: object) -> bool:
    """Whether Transformers divided the model among the ranks. Only then does `save_pretrained` gather the weights."""
    return getattr(getattr(model, "config", None), "distributed_config", None) is not None


def from_pretrained(state: Mapping[str, Any], model: Any) -> tuple[dict[str, Any], set[str]]:
    """The state under the model's names, and the names that the model's class says may be absent."""
    own = meta_state(model)
    names = original_names(_as_stored(model, own), own)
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
    """Adds or removes `prefix`, so that a model with a head and its base model can load each other's files."""
    if any(name.startswith(prefix) for name in names):
        return {name.removeprefix(prefix): own_name for name, own_name in names.items()}
    return {prefix + name: own_name for name, own_name in names.items()}


def _without_old_norm_name(name: str) -> str:
    """The first BERT files kept TensorFlow's names."""
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")


def _ending(name: str) -> tuple[str, ...]:
    return tuple(name.split(".")[-2:])


def _as_stored(model: Any, own: Mapping[str, Any]) -> Mapping[str, Any]:
    """The state under the names that a file has. Transformers converts names only since version 5."""
    revert = getattr(sys.modules.get("transformers.core_model_loading"), "revert_weight_conversion", None)
    return own if revert is None else revert(model, dict(own))
