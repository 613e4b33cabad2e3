"""Lets a process that has not installed elbowroom receive CUDA tensors from one that has."""

from __future__ import annotations

from elbowroom import _native

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class _Handle(bytes):
    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, (bytes(self),)


def _receive(handle: bytes) -> bytes:
    from elbowroom._install import install_to_watch

    if not _native.serves("cuda"):
        install_to_watch()
    return handle


def follow_sent_tensors() -> None:
    import torch

    storage: Any = torch.UntypedStorage
    share = storage._share_cuda_

    def _share_cuda_(self: Any) -> tuple[Any, ...]:
        device, handle, *rest = share(self)
        return device, _Handle(handle) if handle and handle.startswith(b"elbowroom") else handle, *rest

    storage._share_cuda_ = _share_cuda_
