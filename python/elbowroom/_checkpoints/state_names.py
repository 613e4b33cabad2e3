"""Translates the names in a saved state to the model's own."""

from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

State = OrderedDict[str, Any]

_WRAPPERS = ("module", "_orig_mod")


def bare_path(path: str) -> str:
    return ".".join(part for part in path.split(".") if part not in _WRAPPERS)


def bare(name: str) -> str:
    """The name without the parts that DistributedDataParallel and `torch.compile` add."""
    if "mod" not in name:
        return name
    path, _, last = name.rpartition(".")
    return f"{bare_path(path)}.{last}".removeprefix(".")


def renamed(state: Mapping[str, Any], model: nn.Module, own: Mapping[str, Any]) -> State:
    """Adds and removes wrappers' prefixes. A name that fits as it is stays, since a real child may be `module`."""
    paths = [path for path, _ in model.named_modules(remove_duplicate=False)]
    innermost = {bare_path(path): path for path in paths}
    exact = {name for name in state if name in own}
    # Children that differ only by `module` have one bare name, and keep their order under any prefix.
    candidates = defaultdict(list)
    for name in own:
        candidates[bare(name)].append(name)
    sources = defaultdict(list)
    for name in state:
        sources[bare(name)].append(name)

    def own_name(name: str) -> str:
        plain = bare(name)
        if len(sources[plain]) == len(candidates[plain]):
            return sorted(candidates[plain], key=len)[sorted(sources[plain], key=len).index(name)]
        if name in exact or candidates[plain]:
            return name
        # The model has no such name, but a load hook of the nearest module may know it.
        parts = plain.split(".")
        cut = next(cut for cut in reversed(range(len(parts))) if ".".join(parts[:cut]) in innermost)
        return ".".join([innermost[".".join(parts[:cut])], *parts[cut:]]).removeprefix(".")

    same = len(exact) == len(state)
    result = State(state) if same else State((own_name(name), value) for name, value in state.items())
    vars(result)["_metadata"] = _versions(state, paths)
    return result


def _versions(state: Mapping[str, Any], paths: list[str]) -> dict[str, dict[str, Any]]:
    """Each module's saved metadata, without the flag that would make it keep the file's tensors."""
    saved = getattr(state, "_metadata", None) or {}
    by_bare_path = {bare_path(path): entry for path, entry in saved.items()}
    entries = {path: by_bare_path.get(bare_path(path), {}) for path in paths}
    if saved.keys() == entries.keys():
        entries = saved
    return {
        path: {key: value for key, value in entry.items() if key != "assign_to_params_buffers"}
        for path, entry in entries.items()
    }


def view_of(tensor: torch.Tensor) -> object:
    """A key that is equal for tied tensors."""
    if nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided:
        return id(tensor)
    place = tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.shape, tensor.stride()
    return place, tensor.dtype, tensor.is_conj(), tensor.is_neg()


def add_tied(state: State, own: Mapping[str, Any]) -> None:
    """Adds the missing names of tied weights, since safetensors stores only one of them."""
    if own.keys() <= state.keys():
        return
    views = {name: view_of(value) for name, value in own.items() if isinstance(value, torch.Tensor)}
    present = {view: state[name] for name, view in views.items() if name in state}
    state.update({name: present[view] for name, view in views.items() if name not in state and view in present})


def meta_state(model: Any) -> dict[str, torch.Tensor]:
    """The model's state as meta tensors, so that a conversion that splits or joins them takes no memory."""
    own = {name: value for name, value in model.state_dict().items() if isinstance(value, torch.Tensor)}
    return {name: torch.empty(value.shape, dtype=value.dtype, device="meta") for name, value in own.items()}


def original_names(stored: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, str]:
    """For each name in `stored`, the name of the same tensor in `own`."""
    names = {id(tensor): name for name, tensor in own.items()}
    return {name: names[id(tensor)] for name, tensor in stored.items() if id(tensor) in names}
