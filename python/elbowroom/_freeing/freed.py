"""Measures what a call frees, with or without elbowroom installed."""

from typing import Any

import torch

from elbowroom import _native
from elbowroom._api.holders import Holder, Holders, holders
from elbowroom._install import adopt_cpu_tensors
from elbowroom._results import Result, shown

_ROWS = 5


class Freed(Result):
    freed_bytes: int
    notes: list[str]

    @property
    def held(self) -> list[Holder]:
        """The holders of the memory that could not be freed."""
        return [Holder(fields) for fields in self._fields["held"]]


def gpus_in_use() -> list[int]:
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0  # type: ignore[no-untyped-call]
    return [index for index in range(count) if torch.cuda.max_memory_reserved(index)]


def is_capturing() -> bool:
    return bool(gpus_in_use()) and torch.cuda.is_current_stream_capturing()


def has_cuda_graphs() -> bool:
    """Whether any CUDA graph exists. One that C++ owns has no Python object, so this also looks for memory pools."""
    if not gpus_in_use():
        return False
    if is_capturing():
        return True
    torch.cuda.empty_cache()  # Frees the pools of deleted graphs.
    graphs = _native.instances(torch._C._CUDAGraph)
    return bool(graphs) or any(any(segment["segment_pool_id"]) for segment in torch.cuda.memory_snapshot())  # type: ignore[no-untyped-call]


def live_bytes() -> int:
    """Live tensor bytes, to compare before and after. With a GPU, CPU tensors count only if elbowroom serves them."""
    gpus = gpus_in_use()
    live = sum(torch.cuda.memory_stats(index)["requested_bytes.all.current"] for index in gpus)
    if _native.serves("cpu"):
        adopt_cpu_tensors()
        return int(live + _native.device_usage()["cpu"].live_bytes)
    if gpus:
        return int(live)
    found = holders()
    return found.live_bytes + sum(holder.live_bytes for holder in found.outside)


def reserved_bytes() -> int:
    cpu = _native.device_usage().get("cpu")
    return sum(map(torch.cuda.memory_reserved, gpus_in_use())) + (cpu.reserved_bytes if cpu else 0)


def describe_freed(
    freed: int, held: Holders | None, notes: list[str], *parts: str | list[list[str]], **fields: Any
) -> _native.Shown:
    rows = [] if held is None else sorted(held.holders + held.outside, key=lambda row: -row.live_bytes)
    total = sum(row.live_bytes for row in rows)
    table = [[_native.size_text(row.live_bytes), row.kind, row.path] for row in rows[:_ROWS]]
    still = [f"Still held: {_native.size_text(total)}", [["Live", "Kind", "Holder"], *table]] if rows else []
    fields |= {"freed_bytes": max(freed, 0), "held_bytes": total, "notes": notes}
    fields["held"] = [row.to_dict() for row in rows]
    return shown(fields, f"Freed {_native.size_text(max(freed, 0))}.", *parts, *notes, *still)  # type: ignore[arg-type]
