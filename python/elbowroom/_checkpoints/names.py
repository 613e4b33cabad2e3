"""Finds a model's state in a checkpoint, and gives it the model's own names."""

from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from elbowroom._checkpoints.outcomes import CheckpointError, listed
from elbowroom._checkpoints.reading import Checkpoint
from elbowroom._checkpoints.stand_ins import Unread
from elbowroom._checkpoints.trees import Route, mappings_in, route_text

State = OrderedDict[str, Any]

_WRAPPERS = ("module", "_orig_mod")
# These win over an equally good match beside them, such as a moving average of the weights.
_USUAL_KEYS = ["state_dict", "model", "model_state_dict", "model_state", "module", "net", "network", "weights"]


def _bare_path(path: str) -> str:
    return ".".join(part for part in path.split(".") if part not in _WRAPPERS)


def _bare(name: str) -> str:
    """Without the parts that DistributedDataParallel and `torch.compile` add."""
    if "mod" not in name:
        return name
    path, _, last = name.rpartition(".")
    return f"{_bare_path(path)}.{last}".removeprefix(".")


def find_state(checkpoint: Checkpoint, own: Mapping[str, Any]) -> Mapping[str, Any]:
    """The mapping that has the most of the model's names."""
    wanted = set(map(_bare, own))

    def merit(route: Route, state: Mapping[Any, Any]) -> tuple[int, bool, int, int]:
        matches = {_bare(name) for name, value in state.items() if not isinstance(value, dict)} & wanted
        usual = sum(_USUAL_KEYS.index(key) if key in _USUAL_KEYS else len(_USUAL_KEYS) for key in route)
        return len(matches), any(isinstance(value, torch.Tensor) for value in state.values()), -len(route), -usual

    found = [
        (merit(route, state), route, state)
        for route, state in mappings_in(checkpoint.contents)
        if all(isinstance(name, str) for name in state)
    ]
    best = max((score for score, _, _ in found), default=(0, False))
    if not found or (not best[0] and not best[1] and not all(name.endswith("_extra_state") for name in own)):
        raise CheckpointError(_no_state(checkpoint))
    winners = [(route, state) for score, route, state in found if score == best]
    if len(winners) > 1 and best[0]:
        raise CheckpointError(
            f"{checkpoint.path} holds several states that suit this model: "
            f"{listed([route_text(route) for route, _ in winners])}. Save the one that you want by itself."
        )
    state = winners[0][1]
    return _submodule(state, wanted) if not best[0] and "pytorch-lightning_version" in checkpoint.contents else state


def _no_state(checkpoint: Checkpoint) -> str:
    if isinstance(checkpoint.contents, Unread):
        return (
            f"{checkpoint.path} holds a whole pickled {checkpoint.contents.name}, which cannot be read without running "
            "code. If you trust it, open it with torch.load(weights_only=False) or load_learner, and save its state."
        )
    return f"{checkpoint.path} holds no model weights. Pass a file written from a state_dict(), or by elbowroom.save."


def _submodule(state: Mapping[str, Any], wanted: set[str]) -> Mapping[str, Any]:
    """A LightningModule keeps its network in an attribute, and the network is what inference loads."""
    children: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, value in state.items():
        child, _, rest = _bare(name).partition(".")
        children[child][rest] = value
    fitting = [child for child in children.values() if child.keys() == wanted]
    return fitting[0] if len(fitting) == 1 else state


def renamed(state: Mapping[str, Any], model: nn.Module, own: Mapping[str, Any]) -> State:
    """Adds and removes wrappers' prefixes. A name that fits as it is stays, since a real child may be `module`."""
    paths = [path for path, _ in model.named_modules(remove_duplicate=False)]
    innermost = {_bare_path(path): path for path in paths}
    exact = {name for name in state if name in own}
    # Children that differ only by `module` have one bare name, and keep their order under any prefix.
    candidates = defaultdict(list)
    for name in own:
        candidates[_bare(name)].append(name)
    sources = defaultdict(list)
    for name in state:
        sources[_bare(name)].append(name)

    def own_name(name: str) -> str:
        bare = _bare(name)
        if len(sources[bare]) == len(candidates[bare]):
            return sorted(candidates[bare], key=len)[sorted(sources[bare], key=len).index(name)]
        if name in exact or candidates[bare]:
            return name
        # Not the model's, but a hook of the module that it falls under may know it.
        parts = bare.split(".")
        cut = next(cut for cut in reversed(range(len(parts))) if ".".join(parts[:cut]) in innermost)
        return ".".join([innermost[".".join(parts[:cut])], *parts[cut:]]).removeprefix(".")

    same = len(exact) == len(state)
    result = State(state) if same else State((own_name(name), value) for name, value in state.items())
    vars(result)["_metadata"] = _versions(state, paths)
    return result


def _versions(state: Mapping[str, Any], paths: list[str]) -> dict[str, dict[str, Any]]:
    """What each module recorded about itself, less the flag that would make it adopt the file's tensors."""
    saved = getattr(state, "_metadata", None) or {}
    by_bare_path = {_bare_path(path): entry for path, entry in saved.items()}
    entries = {path: by_bare_path.get(_bare_path(path), {}) for path in paths}
    if saved.keys() == entries.keys():
        entries = saved
    return {
        path: {key: value for key, value in entry.items() if key != "assign_to_params_buffers"}
        for path, entry in entries.items()
    }


def view_of(tensor: torch.Tensor) -> object:
    """Equal for tied tensors."""
    if nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided:
        return id(tensor)
    return tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def add_tied(state: State, own: Mapping[str, Any]) -> None:
    """safetensors keeps tied weights under one of their names."""
    if own.keys() <= state.keys():
        return
    views = {name: view_of(value) for name, value in own.items() if isinstance(value, torch.Tensor)}
    present = {view: state[name] for name, view in views.items() if name in state}
    state.update({name: present[view] for name, view in views.items() if name not in state and view in present})
