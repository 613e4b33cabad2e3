"""Passes small values between ranks through their store.

A program may call `save` on some ranks only, or on one after another. A collective would then wait for ever.
"""

import time
from collections.abc import Callable
from typing import Any

import torch

_WAIT_SECONDS = 5.0


def this_rank() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    distributed = torch.distributed
    if not (distributed.is_available() and distributed.is_initialized()):
        return 0, 1
    return distributed.get_rank(), distributed.get_world_size()


def exchange(value: bytes) -> list[bytes]:
    """The values of all the ranks that call this at about the same time."""
    (rank, count), store = this_rank(), _store()
    turn = store.add("elbowroom/turn", 0)
    keys = [f"elbowroom/{turn}/{other}" for other in range(count)]
    store.set(keys[rank], value)
    _wait_until(lambda: store.check(keys))
    store.compare_set("elbowroom/turn", str(turn), str(turn + 1))
    return [store.get(key) for key in keys if store.check([key])]


def post(step: int, value: bytes) -> None:
    """Offers a value to `collect`, in place of this rank's last one. It does not wait."""
    _store().set(f"elbowroom/posted/{this_rank()[0]}", b"%d " % step + value)


def collect(step: int) -> dict[int, bytes]:
    """What each of the other ranks has posted for `step`."""
    (rank, count), store, start = this_rank(), _store(), b"%d " % step
    found: dict[int, bytes] = {}

    def has_all() -> bool:
        for other in set(range(count)) - {rank} - found.keys():
            if store.check([key := f"elbowroom/posted/{other}"]) and (value := store.get(key)).startswith(start):
                found[other] = value.removeprefix(start)
        return len(found) == count - 1

    _wait_until(has_all)
    return found


def _store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def _wait_until(is_done: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _WAIT_SECONDS
    while not is_done() and time.monotonic() < deadline:
        time.sleep(0.01)
