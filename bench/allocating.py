"""The allocator beside its peers, on jobs that fit."""

import contextlib
import ctypes
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from harness import (
    ALLOCATORS,
    MIB,
    WORKLOADS,
    Figures,
    Job,
    card,
    in_rotation,
    memory,
    once,
    peak_live,
    steps,
    table,
    together,
    trace,
    use,
    verdict,
)

HERE = Path(__file__).parent
FIXED_SHAPES = ("gpt_fixed", "unet3d")
# Steps that wait for the CPU are noisy: over a dozen, two stock processes can differ by a tenth.
STEPS = {"small_ops": 120, "unet3d": 12, "gpt_fixed": 60, "gpt_varlen": 150, "generate": 60, "lora_checkpointed": 80}


def _groups(name: str, free: int) -> list[tuple[str, ...]]:
    """The allocators that can hold the card at once."""
    return [ALLOCATORS] if 3.8 * peak_live(name) + 2**34 < free else [(allocator,) for allocator in ALLOCATORS]


def _replay(name: str, allocator: str) -> Iterator[tuple[float, float]]:
    """Peak reserved, and the lowest of a series of caps that the trace finishes under, as multiples of peak live."""
    use(allocator)
    live, total = peak_live(name), torch.cuda.mem_get_info()[1]

    def finishes(cap: float) -> bool:
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(min(1.0, cap / total))
        blocks = {}
        with contextlib.suppress(torch.OutOfMemoryError):
            for key, size in trace(name):
                if size < 0:
                    del blocks[key]
                else:
                    blocks[key] = torch.UntypedStorage(size, device="cuda")
            return True
        return False

    finishes(total)
    reserved = memory()["reserved"]
    caps = (share for share in (1.005, 1.01, 1.02, 1.03, 1.06, 1.1, 1.2, 1.5) if finishes(share * live + 16 * MIB))
    yield reserved / live, next(caps, float("inf"))


def traces(names: list[str]) -> None:
    free = once(card)[1]

    def row(name: str) -> list[Any]:
        results, live = [], peak_live(name)
        for group in _groups(name, free):
            with contextlib.ExitStack() as stack:
                results += together([stack.enter_context(Job(_replay, name, allocator)) for allocator in group])
        met = results[-1][0] <= 1.04 + 16 * MIB / live and results[-1][1] <= 1.01
        return [name, live // MIB, *(f"{r[0]:.3f}" for r in results), *(r[1] for r in results), verdict(met)]

    header = [
        "Trace",
        "Live MiB",
        *(f"{measure}: {name}" for measure in ("Reserved", "Cap") for name in ALLOCATORS),
        "Targets",
    ]
    table("Traces: peak reserved ≤ 1.04 × live + 16 MiB, smallest cap ≤ 1.01 × live + 16 MiB", header, map(row, names))


def in_turns(name: str, group: tuple[str, ...], count: int) -> list[list[Figures]]:
    """`count` steps of a workload under each allocator of `group`."""
    with contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(Job(steps, WORKLOADS[name], allocator)) for allocator in group]
        return in_rotation(jobs, count)


def workloads(names: list[str]) -> None:
    free = once(card)[1]

    def row(name: str) -> list[Any]:
        runs = [run for group in _groups(name, free) for run in in_turns(name, group, STEPS.get(name, 20))]
        live = [max(step["live"] for step in run) for run in runs]
        reserved = [max(step["reserved"] for step in run) for run in runs]
        times = [statistics.median(step["seconds"] for step in run[1:]) * 1e3 for run in runs]
        ratio = times[-1] / min(times[:-1])
        calls = runs[-1][-1]["mapping_calls"] - runs[-1][2]["mapping_calls"] if name in FIXED_SHAPES else None
        met = reserved[-1] <= 1.04 * live[-1] + 16 * MIB and ratio <= (1 if name == "small_ops" else 1.01) and not calls
        multiples = (f"{held / used:.3f}" for held, used in zip(reserved, live, strict=True))
        return [
            name,
            *multiples,
            *(f"{ms:.1f}" for ms in times),
            f"{ratio:.3f}",
            "" if calls is None else calls,
            verdict(met),
        ]

    columns = [f"{measure}: {name}" for measure in ("Reserved", "Step ms") for name in ALLOCATORS]
    header = ["Workload", *columns, "× faster peer", "Steady mapping calls", "Targets"]
    table("Workloads: peak reserved as above, median step ≤ 1.01 × the faster peer", header, map(row, names))


def _time_pairs(library: str, allocator: str, blocks: int, logarithmic: bool) -> Iterator[float]:
    use(allocator)
    torch.empty(1, device="cuda")
    timer = ctypes.CDLL(library).nanoseconds_per_pair
    timer.restype = ctypes.c_double
    while True:
        yield timer(blocks, logarithmic, 100_000, 500_000)


def _median_times(library: str, blocks: int, logarithmic: bool) -> list[float]:
    """The allocators take turns, so that the machine's changes of speed reach all of them."""
    with contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(Job(_time_pairs, library, name, blocks, logarithmic)) for name in ALLOCATORS]
        rounds = [[job.next() for job in jobs] for _ in range(5)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def allocate(_: list[str]) -> None:
    root = Path(torch.__file__).parent
    includes = [
        root / "include",
        *root.parent.glob("nvidia/cu*/include"),
        root.parent / "triton/backends/nvidia/include",
    ]
    with tempfile.TemporaryDirectory() as directory:
        library = f"{directory}/allocate.so"
        flags = ["-std=c++20", "-O2", "-w", "-shared", "-fPIC", *(f"-I{path}" for path in includes), f"-L{root}/lib"]
        subprocess.run(["c++", *flags, HERE / "allocate.cpp", "-lc10", "-lc10_cuda", "-o", library], check=True)

        def rows() -> Iterator[list[Any]]:
            for sizes, counts in (("log-uniform", (512, 5120)), ("uniform", (512,))):
                for count in counts:
                    times = _median_times(library, count, sizes != "uniform")
                    met = times[-1] * (4 if count == 512 else 1) <= times[0]
                    yield [sizes, count, *(f"{ns:.0f}" for ns in times), f"{times[0] / times[-1]:.1f}", verdict(met)]

        header = ["Sizes", "Live blocks", *(f"ns: {name}" for name in ALLOCATORS), "× faster than stock", "Target"]
        table("Allocate and free, 512 B to 16 MiB: 4 × faster than stock", header, rows())


def _install_and_allocate(allocator: str) -> Iterator[float]:
    start = time.perf_counter()
    use(allocator)
    installing = time.perf_counter() - start
    torch.cuda.synchronize()
    start = time.perf_counter()
    torch.empty(1, device="cuda")
    yield installing + time.perf_counter() - start


def startup(_: list[str]) -> None:
    """In parts, because importing torch and starting CUDA vary by more than the whole of what is added."""

    def seconds(*command: str) -> float:
        start = time.perf_counter()
        subprocess.run(command, check=True)
        return time.perf_counter() - start

    def added(ours: Any, theirs: Any, repeats: int) -> float:
        return float(statistics.median(ours() - theirs() for _ in range(repeats)) * 1e3)

    python = [sys.executable, "-c"]
    imports = "import elbowroom._autoload, elbowroom._process.exit_report"
    shared = "import pathlib, typing, threading, multiprocessing.util, contextlib"
    parts = [
        added(lambda: seconds(sys.executable, "-m", "elbowroom", "run", "--", "true"), lambda: seconds("true"), 9),
        added(lambda: seconds(*python, f"{shared}; {imports}"), lambda: seconds(*python, shared), 9),
        added(lambda: once(_install_and_allocate, "elbowroom"), lambda: once(_install_and_allocate, "stock"), 2),
    ]
    bare = added(lambda: seconds(*python, "pass"), lambda: seconds("true"), 9)
    header = ["A bare Python", "The command", "Imports", "Install and first tensor", "Total", "Target"]
    table(
        "Start-up, in ms added: ≤ 100",
        header,
        [[*(f"{ms:.0f}" for ms in (bare, *parts, sum(parts))), verdict(sum(parts) <= 100)]],
    )
