"""Frees what a failed cell's traceback holds, once it has been shown."""

import gc
import sys
from typing import Any

from elbowroom import _native
from elbowroom._api.holders import Holder, Holders
from elbowroom._api.recover import is_out_of_memory_or_interrupt, release
from elbowroom._freeing.freed import live_bytes

# Sizes under 64 KiB are not mentioned.
_NOTABLE = 2**16


def after_cell(result: Any) -> None:
    free_traceback(getattr(result, "error_in_exec", None))


def free_traceback(error: BaseException | None) -> None:
    if error is None:
        return
    if not is_out_of_memory_or_interrupt(error):
        _native.release_when_needed(_release_last_error)
        return
    before = live_bytes()
    release(error)
    gc.collect()
    freed = before - live_bytes()
    found = Holders(_native.nearby_holders())
    sentences = [f"freed {_native.size_text(freed)} that the traceback held."] if freed >= _NOTABLE else []
    sentences += _what_stays([row for row in found.holders + found.outside if row.live_bytes >= _NOTABLE])
    if sentences:
        print("elbowroom:", *sentences)


def _what_stays(rows: list[Holder]) -> list[str]:
    sentences = []
    if gradients := [row for row in rows if row.kind == "gradients"]:
        size, path = _native.size_text(sum(row.live_bytes for row in gradients)), gradients[0].path
        owner = path.removesuffix(".model").removesuffix(".param_groups")
        sentences.append(
            f"{size} of gradients is still in {path}, and a retry would add to them: "
            f"elbowroom.purge({owner}) drops them."
        )
    if variables := [row for row in rows if row.kind in ("activations", "input")]:
        size = _native.size_text(sum(row.live_bytes for row in variables))
        names = ", ".join(dict.fromkeys(row.path.partition(".grad_fn")[0] for row in variables[:4]))
        sentences.append(f"Your variables still hold {size} of the step ({names}): del drops them.")
    return sentences


def _release_last_error() -> None:
    """Frees the last error's frames when memory is short, unless `%debug` is showing them."""
    debugger = getattr(sys.modules.get("bdb"), "Bdb", None)
    if debugger is None or not _native.running_instances(debugger):
        _native.release_when_needed(None)
        if (error := getattr(sys, "last_value", None)) is not None:
            release(error)
