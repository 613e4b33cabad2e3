"""Finds the memory of models, optimizers and containers of tensors."""

from collections.abc import Iterator, Mapping

import torch
from torch import nn

SUPPORTED_TYPES = (torch.Tensor, nn.Module, torch.optim.Optimizer, Mapping, list, tuple, set)


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    """A module gives its parameters, their gradients and its buffers. An optimizer gives its state."""
    if isinstance(value, torch.Tensor) and value.is_sparse:
        yield from (value._indices(), value._values())
    elif isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, nn.Module):
        yield from _with_gradients([*nn.Module.parameters(value), *nn.Module.buffers(value)])
    elif isinstance(value, torch.optim.Optimizer):
        yield from tensors_in(value.state)
    elif isinstance(value, Mapping):
        yield from tensors_in(list(value.values()))
    elif isinstance(value, list | tuple | set):
        for item in value:
            yield from tensors_in(item)


def _with_gradients(tensors: list[torch.Tensor]) -> Iterator[torch.Tensor]:
    for tensor in tensors:
        yield tensor
        if tensor.is_leaf and tensor.grad is not None:
            yield tensor.grad


def _unwrapped(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """The plain tensors inside a subclass such as DTensor or a quantised weight."""
    if (flatten := getattr(type(tensor), "__tensor_flatten__", None)) is None:
        yield tensor
        return
    for inner in tensors_in([getattr(tensor, name) for name in flatten(tensor)[0]]):
        yield from _unwrapped(inner)


def each_storage(value: object) -> Iterator[torch.UntypedStorage]:
    with torch._C.DisableTorchFunction():
        for tensor in (part for whole in tensors_in(value) for part in _unwrapped(whole)):
            try:
                storage = tensor.untyped_storage()
                address = storage.data_ptr()
            except (RuntimeError, NotImplementedError, ValueError):
                continue  # Compressed, opaque or not yet initialised: no single block.
            if address:
                yield storage


def storages_in(value: object) -> dict[int, tuple[int, torch.device]]:
    """The size and device of each storage, by its address."""
    return {storage.data_ptr(): (storage.nbytes(), storage.device) for storage in each_storage(value)}


def blocks_of(value: object) -> list[int]:
    return list(storages_in(value))
