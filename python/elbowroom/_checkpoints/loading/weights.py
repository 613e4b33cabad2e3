"""Checks a checkpoint against a model, and then fills the model's tensors."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from elbowroom._checkpoints.loading.dry_run import dry_run_load
from elbowroom._checkpoints.loading.state_choice import find_state
from elbowroom._checkpoints.reading.files import Checkpoint
from elbowroom._checkpoints.results import CheckpointError, listed
from elbowroom._checkpoints.shards import shard_problems
from elbowroom._checkpoints.state_names import State, add_tied, renamed, view_of
from elbowroom._checkpoints.trees import owned, tensors, unreadable
from elbowroom._frameworks import peft
from elbowroom._frameworks.transformers.models import from_pretrained, is_pretrained
from elbowroom._torch.tensors import storages_in


class Weights:
    """A checkpoint's weights, checked against a model. Making one changes nothing."""

    def __init__(
        self, model: nn.Module, checkpoint: Checkpoint, key: str | None, read_again: Callable[[], Checkpoint]
    ) -> None:
        self._model = model
        own = model.state_dict()
        if on_meta := [name for name, value in own.items() if isinstance(value, torch.Tensor) and value.is_meta]:
            raise CheckpointError(
                f"the model has no memory to fill: {listed(on_meta)} on the meta device. Build it on a real device, or "
                "call model.to_empty(device=...) and tie its shared weights again."
            )
        self._state, optional = _state_for(model, own, checkpoint, key)
        problems, had_dry_run = _problems(model, own, self._state, optional)
        if problems:
            raise CheckpointError(
                f"{checkpoint.path} does not fit this {type(model).__name__}, which is unchanged.\n  "
                + "\n  ".join(problems)
                + "\nBuild the model as it was when saved. To load a part of the file, name it with key=."
            )
        if had_dry_run:  # A hook may have changed the tensors in place, and must not do so twice.
            self._state, _ = _state_for(model, own, read_again(), key)
        self._complete = not optional

    def fill(self) -> int:
        """Returns the bytes of the file's tensors."""
        model, state = self._model, self._state
        size = sum({view_of(tensor): tensor.numel() * tensor.itemsize for tensor in tensors(state)}.values())
        for name, value in state.items():
            if name.endswith("_extra_state") or not isinstance(value, torch.Tensor):
                state[name] = owned(value)
        try:
            # Straight from the mapped file, so a copy needs a temporary only to convert its type or layout.
            model.load_state_dict(state) if self._complete else model.load_state_dict(state, strict=False)
        finally:
            _copy_out_of_file(model, state)
        return size


def _state_for(
    model: nn.Module, own: Mapping[str, Any], checkpoint: Checkpoint, key: str | None
) -> tuple[State, set[str]]:
    """The saved state under the model's names, and the names that may be absent."""
    state = renamed(find_state(checkpoint, own, key), model, own)
    add_tied(state, own)
    if state.keys() == own.keys() or not (translation := _translated(state, model, checkpoint)):
        return state, set()
    state = renamed(translation[0], model, own)
    add_tied(state, own)
    return state, translation[1]


def _translated(state: State, model: nn.Module, checkpoint: Checkpoint) -> tuple[dict[str, Any], set[str]] | None:
    if peft.is_peft_model(model):
        states = checkpoint.adapters or {peft.active_adapter(model): state}
        return peft.from_adapters(states, model) if peft.is_adapter_file(checkpoint.path) else None
    return from_pretrained(state, model) if is_pretrained(model) else None


def _problems(model: nn.Module, own: Mapping[str, Any], state: State, optional: set[str]) -> tuple[list[str], bool]:
    """Returns what does not fit, and whether a dry run of the model's load hooks was needed."""
    missing = [name for name in own if name not in state and name not in optional]
    unexpected = [name for name in state if name not in own]
    pairs = [(name, own[name], saved) for name, saved in state.items() if isinstance(own.get(name), torch.Tensor)]
    pairs = [pair for pair in pairs if not pair[0].endswith("_extra_state")]
    reshaped = [problem for pair in pairs for problem in _shape_problems(*pair)]
    differs = bool(missing or unexpected or reshaped)
    if differs and (outcome := dry_run_load(model, state)):
        (missing, unexpected), reshaped = outcome, []
    missing = [name for name in missing if name not in optional]
    kinds = {
        "Missing from the file": missing,
        "Not in the model": unexpected,
        "Different": reshaped + [problem for pair in pairs for problem in _copy_problems(*pair)],
        "The file": unreadable(state),
    }
    return [f"{kind}: {listed(items)}" for kind, items in kinds.items() if items], differs


def _shape_problems(name: str, own: torch.Tensor, saved: object) -> Iterator[str]:
    if not isinstance(saved, torch.Tensor) or nn.parameter.is_lazy(saved):
        yield f"{name} is not a tensor in the file"
    elif not nn.parameter.is_lazy(own) and saved.shape != own.shape:
        yield f"{name} has shape {list(saved.shape)} in the file and {list(own.shape)} in the model"


def _copy_problems(name: str, own: torch.Tensor, saved: object) -> Iterator[str]:
    """The problems on which `copy_` would fail halfway through the model, or lose data."""
    if not isinstance(saved, torch.Tensor) or nn.parameter.is_lazy(own):
        return
    yield from shard_problems(name, own, saved)
    if saved.layout != own.layout:
        yield f"{name} is {saved.layout} in the file and {own.layout} in the model"
    elif saved.is_quantized != own.is_quantized or (saved.is_complex() and not own.is_complex()):
        yield f"{name} is {saved.dtype} in the file and {own.dtype} in the model"
    elif own.layout == torch.strided and own.numel() and (0, True) in _strides(own):
        yield f"{name} is an expanded view in the model, which cannot be written to"


def _strides(tensor: torch.Tensor) -> Iterator[tuple[int, bool]]:
    """Each stride, and whether its dimension has more than one element."""
    return ((stride, size > 1) for stride, size in zip(tensor.stride(), tensor.shape, strict=True))


def _copy_out_of_file(model: nn.Module, state: State) -> None:
    """Copies any tensor that still lies in the mapped file. A module with its own loading code may have kept one."""
    plain = nn.Module._load_from_state_dict
    if all(type(it)._load_from_state_dict is plain and not it._load_state_dict_pre_hooks for it in model.modules()):
        return
    in_file = storages_in(state).keys()
    for module in model.modules():
        for value in (*module._parameters.values(), *module._buffers.values(), *vars(module).values()):
            if isinstance(value, torch.Tensor) and value.is_cpu and not in_file.isdisjoint(storages_in(value)):
                value.data = value.data.clone()
