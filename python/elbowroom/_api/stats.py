"""`stats`, and bringing the allocator's figures up to date."""

from __future__ import annotations

import sys

from elbowroom import _native

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def stats() -> dict[str, Any]:
    """The figures that `--summary` writes: `{"version": 1, "devices": [{"device": "cuda:0", ...}]}`.

    A device is listed from its first use under elbowroom.
    """
    import json

    _native.finish_collecting()
    sync_stock_allocator()
    figures: dict[str, Any] = json.loads(_native.summary_json())
    return figures


def sync_stock_allocator() -> None:
    """Counts the latest frees of tensors from before the install, which show only when torch's stats are read."""
    torch = sys.modules.get("torch")
    if torch is not None and _native.serves("cuda") and torch.cuda.is_initialized():
        for index in range(torch.cuda.device_count()):
            torch.cuda.memory_stats_as_nested_dict(index)
