"""One forward and backward pass, rehearsed."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from elbowroom._rollback.search import Search
from elbowroom._summary.storage_tracker import Ledger, Moment
from elbowroom._summary.substitutes import lend, tensors_of, with_tensors
from elbowroom._summary.tracing import Rehearsal

# No layer has this name, since the dots in a layer's name stand between its parts.
LOSS = ".loss"


@dataclasses.dataclass
class Step:
    model: nn.Module
    # Positional inputs, keyword inputs, and what the loss takes after the output.
    batch: tuple[tuple[Any, ...], dict[str, Any], tuple[Any, ...]]
    loss: Callable[..., torch.Tensor] | None
    # Where meta tensors are taken to be.
    device: torch.device


@dataclasses.dataclass
class Pass:
    weight_bytes: int = 0
    input_bytes: int = 0
    gradient_bytes: int = 0
    # What the pass allocated and still holds when the optimizer steps.
    left_bytes: int = 0
    heights: dict[Moment, int] = dataclasses.field(default_factory=dict)
    results: dict[Moment, tuple[torch.Size, int]] = dataclasses.field(default_factory=dict)
    # These three are by layer, and `calls` is in the order of first calls.
    calls: dict[str, int] = dataclasses.field(default_factory=dict)
    shapes: dict[str, list[list[int]]] = dataclasses.field(default_factory=dict)
    saved: dict[str | None, int] = dataclasses.field(default_factory=dict)
    # The parameters that got a gradient, by id, and whether it was sparse.
    trained: dict[int, bool] = dataclasses.field(default_factory=dict)


def rehearse(step: Step, is_dry: bool, stated_sizes: Mapping[Moment, int] | None = None) -> Pass:
    global_hooks = [table for name, table in vars(nn.modules.module).items() if name.startswith("_global_")]
    reachable = Search().add([step.model, step.batch], are_owned=True).add([step.loss, *global_hooks])
    rehearsal = Rehearsal(reachable, is_dry, stated_sizes)
    return rehearsal.snapshot.undoing(lambda: _run(step, rehearsal, reachable))


def _run(step: Step, rehearsal: Rehearsal, reachable: Search) -> Pass:
    result, model = Pass(), step.model
    ledger = rehearsal.ledger
    doubles: dict[int, torch.Tensor] = {}

    def stand_in(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in doubles:
            doubles[id(tensor)] = rehearsal.stand_in(tensor, step.device)
        return doubles[id(tensor)]

    def pack(tensor: torch.Tensor) -> torch.Tensor:
        for block in ledger.blocks_of([kept := tensor.detach()]):
            if not block.is_saved:
                block.is_saved, block.layer = True, ledger.layer
        return kept

    parameters = {id(parameter): stand_in(parameter) for parameter in model.parameters()}
    result.weight_bytes = ledger.find([*parameters.values(), *map(stand_in, model.buffers())], is_weight=True)
    rehearsal.forget_values(list(parameters.values()))
    batch = inputs, keywords, targets = with_tensors(step.batch, stand_in)
    ledger.find(tensors_of(batch))
    try:
        saving = torch.autograd.graph.saved_tensors_hooks(pack, _unpack)
        lend([model, step.loss if isinstance(step.loss, nn.Module) else None], reachable, stand_in)
        with rehearsal.running(), saving:
            # A model that is training already may have layers in evaluation mode on purpose.
            if not getattr(model, "training", True):
                model.train()
            with _following_layers(model, ledger, result):
                output = model(*inputs, **keywords)
            ledger.layer = LOSS
            loss = _checked((step.loss or _default_loss)(output, *targets))
            del output
            with _after_autocast(step.device):
                for block in list(ledger.blocks.values()):
                    if (block.is_saved or block.is_new) and not block.is_weight:
                        result.saved[block.layer] = result.saved.get(block.layer, 0) + block.size
                ledger.layer, rehearsal.in_backward = None, True
                if loss.requires_grad:
                    loss.backward()  # type: ignore[no-untyped-call]
            gradients = {key: one.grad for key, one in parameters.items() if one.grad is not None}
            result.gradient_bytes = sum(block.size for block in ledger.blocks_of(gradients.values()))
            result.left_bytes = ledger.new_bytes
    finally:
        torch.clear_autocast_cache()
        doubles.clear()
    result.trained = {key: gradient.is_sparse for key, gradient in gradients.items()}
    result.input_bytes = ledger.found_bytes - result.weight_bytes
    result.heights, result.results = ledger.heights, ledger.results
    return result


def _unpack(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


@contextlib.contextmanager
def _following_layers(model: nn.Module, ledger: Ledger, result: Pass) -> Iterator[None]:
    callers: list[str | None] = []

    def enter(name: str, *_: object) -> None:
        callers.append(ledger.layer)
        ledger.layer = name
        result.calls[name] = result.calls.get(name, 0) + 1

    def leave(name: str, _module: nn.Module, _inputs: object, output: object) -> None:
        ledger.layer = callers.pop()
        result.shapes.setdefault(name, [list(tensor.shape) for tensor in tensors_of(output) if not tensor.is_nested])

    ledger.layer = ""
    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(functools.partial(enter, name), prepend=True))
                hooks.enter_context(module.register_forward_hook(functools.partial(leave, name), always_call=True))
        yield


@contextlib.contextmanager
def _after_autocast(device: torch.device) -> Iterator[None]:
    """As in a real step, whose autocast block ends before backward."""
    torch.clear_autocast_cache()
    with torch.autocast(device.type, enabled=False):
        yield


def _default_loss(output: Any) -> torch.Tensor:
    """The model's own loss. Failing that, one with the memory of a cross-entropy over each output."""
    own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if isinstance(own, torch.Tensor):
        return own if own.numel() == 1 else own.mean()
    outputs = [tensor for tensor in tensors_of(output) if tensor.requires_grad]
    if not tensors_of(output):
        raise TypeError(f"the model returns a {type(output).__name__} with no tensor to train on. Pass loss=.")
    losses = [tensor for tensor in outputs if tensor.dim() == 0] or map(_cross_entropy, outputs)
    return sum(losses, torch.zeros(()))


def _cross_entropy(output: torch.Tensor) -> torch.Tensor:
    scores = (output.abs() if output.is_complex() else output).reshape(1, -1)
    if not scores.numel():
        return scores.sum()
    return nn.functional.cross_entropy(scores, torch.zeros(1, dtype=torch.long, device=scores.device))


def _checked(loss: object) -> torch.Tensor:
    if not isinstance(loss, torch.Tensor):
        raise TypeError(f"loss must return a tensor, not a {type(loss).__name__}.")
    if loss.numel() != 1:
        raise ValueError(f"loss must return one number, not a tensor of shape {list(loss.shape)}. Take its mean.")
    return loss
