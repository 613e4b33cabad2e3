"""What it costs to know who holds memory, and where it came from."""

import gc
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import elbowroom
import torch
from allocating import in_turns
from harness import RECORDING, card, once, peak_live, table, verdict

# The most that origins may add to a step, and the steps to time.
ORIGINS = {"gpt_fixed": (0.03, 100), "small_ops": (0.15, 150)}
RECORDINGS = {"gpt_fixed": (0.03, 100), "small_ops": (0.2, 150)}


class _Item:
    def __init__(self, link: object) -> None:
        self.link = link


def _chain(count: int, end: object) -> object:
    for _ in range(count):
        end = _Item(end)
    return end


HEAPS: dict[str, Callable[[int, list[torch.Tensor]], object]] = {
    "apart from the tensors": lambda count, tensors: (tensors, [_Item([]) for _ in range(count // 2)]),
    "each leading to the tensors": lambda count, tensors: {number: _Item(tensors) for number in range(count)},
    "a linked list that ends in them": _chain,
}


def _time_holders(heap: str, scale: int) -> Iterator[tuple[float, float]]:
    elbowroom.install()
    gc.disable()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    _kept = HEAPS[heap](scale * 10**6, [torch.empty(4, device=device) for _ in range(scale * 10**4)])

    def seconds(call: Callable[[], object]) -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    yield seconds(elbowroom.holders), seconds(gc.collect)


def holders(_: list[str]) -> None:
    def row(heap: str) -> list[Any]:
        (small, collection), (large, _) = (once(_time_holders, heap, scale) for scale in (1, 10))
        figures = (f"{seconds:.2f}" for seconds in (collection, small, large))
        return [heap, *figures, f"{large / small:.1f}", verdict(small < 1 and large <= 12 * small)]

    header = ["The objects are", "gc.collect(), s", "holders(), s", "Ten times as many, s", "Ratio", "Targets"]
    table("holders(), a million objects and 10,000 tensors: under 1 s, and linear", header, map(row, HEAPS))


def overhead(names: list[str], mode: str, targets: dict[str, tuple[float, int]]) -> Iterator[list[Any]]:
    """What `mode` adds to elbowroom's step, beside what PyTorch's history adds to stock's."""
    free = once(card)[1]
    for name in filter(targets.__contains__, names):
        pairs = [("elbowroom", mode), ("stock", "history")]
        groups = [pairs[0] + pairs[1]] if 4.5 * peak_live(name) + 2**33 < free else pairs
        runs = [run[1:] for group in groups for run in in_turns(name, group, targets[name][1])]
        times = [statistics.median(step["seconds"] for step in run) * 1e3 for run in runs]
        # Step by step, since each has the same shapes in every process.
        ours, theirs = (
            statistics.median(slow["seconds"] / fast["seconds"] for fast, slow in zip(*pair, strict=True)) - 1
            for pair in (runs[:2], runs[2:])
        )
        met = ours <= targets[name][0] and ours < theirs
        yield [name, *(f"{ms:.1f}" for ms in times), f"{ours:+.1%}", f"{theirs:+.1%}", verdict(met)]


def origins(names: list[str]) -> None:
    header = ["Workload", "Step ms", "With origins", "Stock", "With history", "Origins add", "History adds", "Targets"]
    table("Origins: at most 3% and 15%, and less than PyTorch's history", header, overhead(names, "origins", ORIGINS))


def recording(names: list[str]) -> None:
    def with_size(row: list[Any]) -> list[Any]:
        command = [sys.executable, "-m", "elbowroom", "replay", RECORDING, "--format", "json"]
        size = RECORDING.stat().st_size / json.loads(subprocess.check_output(command))["events"]
        RECORDING.unlink()
        return [*row[:-1], f"{size:.2f}", verdict(row[-1] == "met" and size <= 8)]

    header = ["Workload", "Step ms", "Recording", "Stock", "With history", "Recording adds", "History adds"]
    title = "Recording: at most 3% and 20%, less than PyTorch's history, and at most 8 bytes an event"
    table(title, [*header, "Bytes an event", "Targets"], map(with_size, overhead(names, "recording", RECORDINGS)))
