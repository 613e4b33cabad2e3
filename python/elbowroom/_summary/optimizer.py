"""Measures an optimizer's state and temporaries, by stepping a copy of it on fake gradients."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from elbowroom._rollback.search import StateSearch
from elbowroom._summary.step import Step
from elbowroom._summary.substitutes import with_tensors
from elbowroom._summary.tracing import TracingMode
from elbowroom._torch.tensors import tensors_in

Given = Optimizer | Callable[[list[Any]], Any]


def optimizer_bytes(step: Step, given: Given, trained: dict[int, bool]) -> tuple[int, int]:
    """Returns the bytes of its state, and the most that a later step needs on top of that."""
    # A wrapper such as Lookahead steps an inner optimizer that is not copied, so its state must be restored.
    tracing = TracingMode(StateSearch().add([given]), is_fake=True)
    return tracing.saved_state.run_and_restore(lambda: _run(step, tracing, given, trained))


def _run(step: Step, tracing: TracingMode, given: Given, trained: dict[int, bool]) -> tuple[int, int]:
    tracker = tracing.tracker
    while isinstance(inner := getattr(given, "optimizer", None), Optimizer):
        given = inner
    parameters = [parameter for parameter in step.model.parameters() if parameter.requires_grad]
    if isinstance(given, Optimizer):
        parameters = [parameter for group in given.param_groups for parameter in group["params"]]
    substitutes = {id(parameter): tracing.substitute(parameter, step.device) for parameter in parameters}
    # Step counters keep their values, which optimizers read.
    unknown = [*substitutes.values(), *(tensor for tensor in tensors_in(given) if tensor.dim())]
    tracker.find(unknown)
    tracing.forget_values(unknown)
    with tracing.running(), torch.autocast(step.device.type, enabled=False):
        for key in trained.keys() & substitutes.keys():
            substitutes[key].grad = _gradient(substitutes[key], is_sparse=trained[key])
        gradient_bytes = tracker.new_bytes
        optimizer = _copy(given, substitutes) if isinstance(given, Optimizer) else given(list(substitutes.values()))
        # Skip the global step hooks, which would count these as steps of the program.
        method: Any = type(optimizer).step
        update = method.__wrapped__ if getattr(method, "hooked", False) else method
        update(optimizer)
        kept = tracker.new_bytes
        tracker.peaks.clear()
        update(optimizer)
    return kept - gradient_bytes, max([kept, *tracker.peaks.values()]) - kept


def _gradient(parameter: torch.Tensor, is_sparse: bool) -> torch.Tensor:
    if not is_sparse:
        return torch.empty_like(parameter)
    no_rows = torch.empty(1, 0, dtype=torch.long, device=parameter.device)
    values = torch.empty(0, *parameter.shape[1:], dtype=parameter.dtype, device=parameter.device)
    return torch.sparse_coo_tensor(no_rows, values, parameter.shape, check_invariants=False)


def _copy(optimizer: Optimizer, substitutes: dict[int, torch.Tensor]) -> Optimizer:
    """A copy with its settings and state, but without its hooks and the `step` that a scheduler puts on it."""

    def copied(value: Any) -> Any:
        return with_tensors(
            value, lambda tensor: substitutes[id(tensor)] if id(tensor) in substitutes else tensor.clone()
        )

    own = {name: value for name, value in vars(optimizer).items() if name != "step" and not name.endswith("_hooks")}
    state = {copied(parameter): copied(values) for parameter, values in own.pop("state").items()}
    twin = object.__new__(type(optimizer))
    Optimizer.__setstate__(twin, copied(own) | {"state": collections.defaultdict(dict, state)})
    return twin
