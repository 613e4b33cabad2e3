"""What it costs to read a large PyTorch snapshot."""

import json
import pickle
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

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
