"""What it costs to report on a large snapshot, and on a long recording."""

import importlib.util
import json
import pickle
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import elbowroom
import torch
from harness import MIB, once, table, verdict

# The frames in a stack, and the blocks that make a pickle of about 500 MB.
STACKS = {"Python": (24, 1_290_000), "Python and C++": (120, 375_000)}
BLOCKS_A_STEP = 1000

# A child's peak starts at its parent's, so the command's parent must be small.
_MEASURE = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024, time.perf_counter() - start, file=sys.stderr)
"""


def _write_snapshot(path: Path, depth: int, blocks: int) -> Iterator[int]:
    """Yields the peak of live bytes. As in torch's, each entry has its own list of frames that are shared."""
    random.seed(0)
    frames = [{"name": "forward", "filename": f"/home/me/layer{line % 50}.py", "line": line} for line in range(200)]
    stacks = [random.choices(frames, k=depth) for _ in range(BLOCKS_A_STEP)]
    sizes = [512 * random.randint(1, 4096) for _ in range(BLOCKS_A_STEP)]
    base, slot = 2**46, 2 * MIB
    trace: list[dict[str, Any]] = []

    def add(action: str, index: int, size: int) -> None:
        place = {"action": action, "addr": base + index * slot, "size": size, "stream": 0}
        trace.append(place | {"time_us": 2**50 + len(trace), "frames": list(stacks[index])})

    add("segment_alloc", 0, BLOCKS_A_STEP * slot)
    for _ in range(blocks // BLOCKS_A_STEP):
        for actions in (["alloc"], ["free_requested", "free_completed"]):
            for index, size in enumerate(sizes):
                for action in actions:
                    add(action, index, size)
    segment = {"device": 0, "address": base, "total_size": BLOCKS_A_STEP * slot, "stream": 0, "blocks": []}
    with path.open("wb") as file:
        pickle.dump({"segments": [segment], "device_traces": [trace]}, file)
    yield sum(sizes)


def _measure(*arguments: str) -> tuple[str, float, float]:
    """Python's output, peak resident bytes and seconds."""
    command = [sys.executable, "-c", _MEASURE, sys.executable, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    memory, seconds = map(float, result.stderr.split()[-2:])
    return result.stdout, memory, seconds


def snapshot(names: list[str]) -> None:
    def row(stacks: str) -> list[Any]:
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "snapshot.pickle")
            peak = once(_write_snapshot, path, *STACKS[stacks])
            report, ours, our_seconds = _measure("-m", "elbowroom", "report", str(path), "--format", "json")
            _, theirs, their_seconds = _measure("-c", f"import pickle; pickle.load(open({str(path)!r}, 'rb'))")
            megabytes = (f"{size / 1e6:.0f}" for size in (path.stat().st_size, ours, theirs))
        met = ours < theirs and json.loads(report)["peak_live_bytes"] == peak
        return [stacks, *megabytes, f"{our_seconds:.1f}", f"{their_seconds:.1f}", verdict(met)]

    header = ["Stacks", "File, MB", "report, MB", "pickle.load, MB", "report, s", "pickle.load, s", "Target"]
    table("A 500 MB snapshot: reported in less memory than Python needs to unpickle it", header, map(row, STACKS))


def _record(path: Path, events: int) -> Iterator[None]:
    """A loop whose steps each make and free 2000 tensors."""
    elbowroom.install(device="cpu")
    torch.set_num_threads(1)
    tensors = [torch.ones(1 + index % 97) for index in range(1000)]
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))])
    with elbowroom.record(path):
        for _ in range(events // 4000):
            torch._foreach_neg(torch._foreach_neg(tensors))
            optimizer.step()
    yield None


def _seconds_to_open(page: Path) -> float | None:
    """Until the timeline has been drawn, in a browser that is running already."""
    if not (importlib.util.find_spec("playwright") and (chromium := shutil.which("chromium"))):
        return None
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=chromium).new_page()
        start = time.perf_counter()
        tab.goto(page.as_uri())
        tab.wait_for_selector("canvas")
        return time.perf_counter() - start


def report(names: list[str]) -> None:
    def row(millions: int) -> list[Any]:
        with tempfile.TemporaryDirectory() as directory:
            path, page = Path(directory, "run.elbow"), Path(directory, "run.html")
            once(_record, path, millions * 10**6)
            _, memory, seconds = _measure("-m", "elbowroom", "report", str(path), "-o", str(page))
            size, opening = page.stat().st_size, _seconds_to_open(page)
        met = seconds < millions / 2 and memory < 500e6 and size < 5e6
        opens = "not measured: no browser" if opening is None else f"{opening:.2f}, {verdict(opening < 1)}"
        return [millions, f"{seconds:.1f}", f"{memory / 1e6:.0f}", f"{size / 1e6:.1f}", verdict(met), opens]

    header = ["Million events", "Seconds", "Memory, MB", "Page, MB", "Targets", "Opens in, s"]
    title = "A recording's report: 5 s for each ten million events, 500 MB, and a page of 5 MB that opens in 1 s"
    table(title, header, map(row, (10, 100)))
