"""`devices` and `freest_device`."""

from __future__ import annotations

import sys

from elbowroom import _native
from elbowroom._api.stats import sync_stock_allocator
from elbowroom._results import Record, Result

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any


class Process(Record):
    """A process on a GPU. Unknown figures are None. Only your own elbowroom processes have more than `used_bytes`."""

    pid: int
    user: str | None
    command: str | None
    used_bytes: int | None
    live_bytes: int | None
    cached_bytes: int | None
    spilled_bytes: int | None
    context_bytes: int | None
    idle_seconds: int | None
    orphaned: bool
    idle: bool


class Device(Record):
    """One GPU. `device` is torch's name for it in this process, and `index` is its number in `nvidia-smi`."""

    device: str
    index: int
    uuid: str
    name: str
    total_bytes: int | None
    used_bytes: int | None
    free_bytes: int | None

    @property
    def processes(self) -> list[Process]:
        return [Process(fields) for fields in self._fields["processes"]]


class Devices(Result):
    """The GPUs, as a sequence. If there are none, `reason` says why."""

    reason: str | None

    @property
    def devices(self) -> list[Device]:
        return [Device(fields) for fields in self._fields["devices"]]

    def __iter__(self) -> Iterator[Device]:
        return iter(self.devices)

    def __len__(self) -> int:
        return len(self._fields["devices"])

    def __getitem__(self, index: Any) -> Any:
        return self.devices[index]


def devices() -> Devices:
    """The GPUs that this process can use, in CUDA's order, with their memory and processes.

    It is empty if there is no GPU or driver. It does not import torch or start CUDA.
    """
    sync_stock_allocator()
    return Devices(_native.device_status(sys.executable or ""))


def freest_device() -> str:
    """The GPU with the most room for this process, such as "cuda:1", or "cpu" if there is none.

    It does not import torch or start CUDA.
    """
    build = sys.modules.get("torch.version")
    if build is not None and build.cuda is None:
        return "cpu"
    return _native.freest_device(sys.executable or "")
