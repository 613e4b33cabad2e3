"""Puts the allocator under torch. Torch is imported only when asked, so that `import elbowroom` stays light."""

from __future__ import annotations

import atexit
import functools
import os
import sys

from elbowroom import _native

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class TorchBuild:
    """What the shim is built against."""

    def __init__(self) -> None:
        import torch

        self.root = os.path.dirname(torch.__file__)
        self.version = str(torch.__version__)
        self.commit = torch.version.git_version
        self.cxx11_abi = torch.compiled_with_cxx11_abi()
        self.has_cuda = torch.version.cuda is not None
        self.site_directories = [entry for entry in sys.path if isinstance(entry, str) and entry]


def install(budget: int | str | None = None, *, spill: int | str | None = None, device: str | None = None) -> None:
    """Serve this process's new tensors from elbowroom, before or after CUDA has started.

    Calling it again is safe: it changes the settings given and keeps the others.

    Args:
        budget: The most memory to reserve on each device: bytes, or a size such as "8GiB" or "80%".
        spill: How much of what does not fit may be kept off the device: "auto", "off" or a size.
        device: Whose tensors to manage: "cuda", "cpu", "all", or "auto" for the GPU if there is one.

    Raises:
        ValueError: A setting makes no sense. Nothing has changed.
        RuntimeError: The shim cannot be built or loaded. The message gives the remedy.
    """
    install_with(_native.Settings(_as_text(budget), _as_text(spill), _as_text(device)))


def install_with(settings: _native.Settings) -> None:
    _native.install(settings, TorchBuild())
    _review_after_backward()
    if _native.manages("cuda"):
        _narrow_mem_get_info()


def stats() -> dict[str, Any]:
    """The figures that `--summary` writes: `{"version": 1, "devices": [{"device": "cuda:0", ...}]}`.

    A device is listed from its first use under elbowroom.
    """
    import json

    follow_stock_allocator()
    figures: dict[str, Any] = json.loads(_native.summary_json())
    return figures


def follow_stock_allocator() -> None:
    """Counts the latest frees of tensors from before the install, which elbowroom hears of only when torch asks."""
    torch = sys.modules.get("torch")
    if torch is not None and _native.manages("cuda") and torch.cuda.is_initialized():
        for index in range(torch.cuda.device_count()):
            torch.cuda.memory_stats_as_nested_dict(index)


def _as_text(setting: object) -> str | None:
    return None if setting is None else str(setting)


@functools.cache
def _review_after_backward() -> None:
    import torch

    from elbowroom._pressure import review

    autograd: Any = torch.autograd
    autograd._engine_run_backward = _native.ReviewedBackward(autograd._engine_run_backward, review)
    atexit.register(_native.prepare_for_exit)


@functools.cache
def _narrow_mem_get_info() -> None:
    """`device_map="auto"` plans from `mem_get_info`, which asks the driver and would overlook the budget."""
    import torch

    runtime: Any = torch._C._cudart  # type: ignore[attr-defined]
    from_driver = runtime.cudaMemGetInfo

    def within_budget(device: int) -> tuple[int, int]:
        free, total = from_driver(device)
        return _native.within_budget(free, total, torch.cuda.memory_reserved(device))

    runtime.cudaMemGetInfo = within_budget
