"""Lets a process that has not installed elbowroom receive CUDA tensors from one that has."""

import functools
import io
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

Receive = Callable[[bytes], bytes]


class _Handle:
    """Pickles as a call of `receive`, which runs before torch opens the handle."""

    def __init__(self, handle: bytes, receive: Receive) -> None:
        self._call = receive, (handle,)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def register_reducers(receive: Receive) -> None:
    """Makes the receiving process pass each of elbowroom's memory handles through `receive`."""
    reducers = ForkingPickler(io.BytesIO()).dispatch_table
    for kind in (torch.Tensor, torch.nn.Parameter):
        ForkingPickler.register(kind, functools.partial(_reduce, reducers[kind], receive))


def _reduce(original: Callable[[Any], Any], receive: Receive, tensor: torch.Tensor) -> Any:
    return _with_handles(original(tensor), receive) if tensor.is_cuda else original(tensor)


def _with_handles(value: Any, receive: Receive) -> Any:
    """A sparse or nested tensor has a handle for each of its parts, in nested tuples."""
    if type(value) is tuple:
        return tuple(_with_handles(item, receive) for item in value)
    return _Handle(value, receive) if type(value) is bytes and value.startswith(b"elbowroom") else value
