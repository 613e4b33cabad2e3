"""`reclaim`."""

import gc

import torch

from elbowroom import _native
from elbowroom._api.holders import holders
from elbowroom._freeing.freed import (
    Freed,
    describe_freed,
    gpus_in_use,
    has_cuda_graphs,
    is_capturing,
    live_bytes,
    reserved_bytes,
)


class Reclaimed(Freed):
    tracebacks_bytes: int
    garbage_bytes: int
    caches_bytes: int
    returned_bytes: int


def reclaim() -> Reclaimed:
    """Free all memory that is safe to free, and report where it came from and what is still held.

    It frees the variables in stored tracebacks, garbage, libraries' caches and workspaces, and idle pages. No variable
    of a running or suspended function changes.
    """
    notes: list[str] = []
    reserved, levels = reserved_bytes(), [live_bytes()]
    for stage in (_native.release_tracebacks, gc.collect, lambda: notes.extend(_empty_library_caches())):
        # Pause the collector, so that garbage from one stage is not attributed to the next.
        with _native.NoCollection():
            stage()
            levels.append(live_bytes())
    if not is_capturing():
        if gpus_in_use():
            torch.cuda.empty_cache()
            torch._C._host_emptyCache()
        _native.release_idle_pages()
    freed = [max(before - after, 0) for before, after in zip(levels, levels[1:], strict=False)]  # noqa: RUF007
    returned = max(reserved - reserved_bytes(), 0)
    names = ["stored tracebacks", "garbage", "library caches and workspaces", "idle pages, given back"]
    table = [
        ["Size", "From"],
        *([_native.size_text(size), name] for size, name in zip([*freed, returned], names, strict=True)),
    ]
    figures = dict(zip(["tracebacks_bytes", "garbage_bytes", "caches_bytes"], freed, strict=True))
    return Reclaimed(describe_freed(sum(freed), holders(), notes, table, returned_bytes=returned, **figures))


def _empty_library_caches() -> list[str]:
    """Returns the reasons why any cache was kept."""
    gpus = gpus_in_use()
    if has_cuda_graphs():
        return ["Library workspaces and plans were kept, since a CUDA graph may use them."]
    torch.clear_autocast_cache()
    if gpus and not _native.call_with_threads_stopped(torch._C._cuda_clearCublasWorkspaces):
        return ["Library workspaces and plans were kept, since another thread may be using them."]
    for index in gpus:
        torch.cuda.synchronize(index)
        torch.backends.cuda.cufft_plan_cache[index].clear()
    return []
