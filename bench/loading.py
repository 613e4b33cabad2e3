"""What loading a checkpoint takes, beside reading it whole and then calling `load_state_dict`."""

import ctypes
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import elbowroom
import safetensors.torch
import torch
import torchvision
from harness import MIB, Job, once, table, verdict
from torch import nn

ROUNDS = 7
MODELS: dict[str, Callable[[], nn.Module]] = {
    "ResNet-50": torchvision.models.resnet50,
    "12 transformer layers": lambda: nn.Sequential(*(nn.TransformerEncoderLayer(1024, 16, 4096) for _ in range(12))),
}
LOADERS: dict[str, Callable[[nn.Module, Path], object]] = {
    "elbowroom": lambda model, path: elbowroom.load(model, path),
    "torch": lambda model, path: model.load_state_dict(torch.load(path)),
    "safetensors": lambda model, path: model.load_state_dict(safetensors.torch.load_file(path, _device())),
}


def _device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def _build(name: str) -> nn.Module:
    with torch.device(_device()):
        return MODELS[name]()


def _write(name: str, paths: list[Path]) -> Iterator[tuple[int, int]]:
    """The bytes of the state, and of its largest tensor."""
    state = _build(name).state_dict()
    torch.save(state, paths[0])
    safetensors.torch.save_file(state, paths[1])
    sizes = [tensor.nbytes for tensor in state.values()]
    yield sum(sizes), max(sizes)


def _anonymous(process: int | str) -> int:
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("RssAnon"))


def _loads(name: str, loader: str, path: Path) -> Iterator[tuple[float, int, int]]:
    """For each load its seconds, its device peak, and the anonymous memory that the next one starts from."""
    model, on_gpu = _build(name), _device() == "cuda"
    while True:
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        LOADERS[loader](model, path)
        if on_gpu:
            torch.cuda.synchronize()
        seconds = time.perf_counter() - start
        peak = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() if on_gpu else 0
        ctypes.CDLL(None).malloc_trim(0)  # Or the next load would hide its peak in memory that this one freed.
        yield seconds, peak, _anonymous("self")


def _host_peak(job: Job) -> int:
    """The kernel keeps no peak of anonymous memory, so it is sampled from outside, in a load that is not timed."""
    peak = before = job.next()[2]
    job.ask()
    while not job._pipe.poll():
        peak = max(peak, _anonymous(job._process.pid))
    job.answer()
    return peak - before


def _rows() -> Iterator[list[Any]]:
    for name in MODELS:
        with tempfile.TemporaryDirectory() as directory:
            paths = [Path(directory, "model.pt"), Path(directory, "model.safetensors")]
            size, largest = once(_write, name, paths)
            for peer, path in zip(("torch", "safetensors"), paths, strict=True):
                with Job(_loads, name, "elbowroom", path) as ours, Job(_loads, name, peer, path) as theirs:
                    host = [_host_peak(job) for job in (ours, theirs)]
                    runs = list(zip(*((ours.next(), theirs.next()) for _ in range(ROUNDS)), strict=True))
                times = [statistics.median(seconds for seconds, _, _ in run) for run in runs]
                device = [max(peak for _, peak, _ in run) for run in runs]
                if peer == "torch":
                    torch_time = times[1]
                met = times[0] <= torch_time and device[0] <= largest and host[0] <= largest
                yield [
                    name,
                    peer,
                    f"{size / MIB:.0f}, {largest / MIB:.0f}",
                    *(f"{seconds * 1e3:.0f}" for seconds in times),
                    *(f"{peak / MIB:.1f}" for peak in device + host),
                    verdict(met),
                ]


def loading(names: list[str]) -> None:
    """`names` are workloads, which this does not use."""
    header = ["Model", "Format and peer", "State, largest MiB", "load ms", "Peer ms", "Device peak MiB", "Peer's"]
    header += ["Anonymous host peak MiB", "Peer's", "Targets"]
    table("load: no more than the largest tensor above the final state, and no slower than torch.load", header, _rows())
