"""How near `summary` comes to a real step, and what `TokenStream` adds to its tokens."""

import time
from collections.abc import Iterator
from typing import Any

import elbowroom
import numpy as np
import torch
import torch.nn.functional as F
from harness import MIB, WORKLOADS, once, steps, table, take, verdict

# For each shape that a workload trains on: a step that has it, and the shapes of the inputs and the labels.
SHAPES = {
    "resnet_resize": [
        (5 * stage + 2, (batch, 3, side, side), (batch,))
        for stage, (side, batch) in enumerate([(128, 256), (224, 128), (320, 80), (512, 32)])
    ],
    "unet3d": [(2, (1, 4, 160, 192, 192), (1, 160, 192, 192))],
}
TOKENS = 10**8


def _predict(name: str, shape: tuple[int, ...], label_shape: tuple[int, ...]) -> Iterator[tuple[int, str, float]]:
    model = WORKLOADS[name]().gi_frame.f_locals["model"]
    layout = torch.channels_last if len(shape) == 4 else torch.contiguous_format
    inputs = torch.empty(shape, device="cuda", memory_format=layout)
    labels = torch.zeros(label_shape, dtype=torch.long, device="cuda")
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    start = time.perf_counter()
    with torch.autocast("cuda", torch.bfloat16):
        result = elbowroom.summary(model, inputs, loss=F.cross_entropy, target=labels, optimizer=optimizer)
    yield result.peak_bytes, result.method, time.perf_counter() - start


def summary(names: list[str]) -> None:
    def rows() -> Iterator[list[Any]]:
        for name in filter(SHAPES.__contains__, names):
            real = once(take, SHAPES[name][-1][0] + 1, steps(WORKLOADS[name], "stock"))
            for step, shape, label_shape in SHAPES[name]:
                (peak, method, seconds), live = once(_predict, name, shape, label_shape), real[step]["live"]
                error = peak / live - 1
                figures = [peak // MIB, live // MIB, f"{error:+.1%}", method, f"{seconds:.1f}"]
                yield [name, "×".join(map(str, shape)), *figures, verdict(abs(error) <= 0.05)]

    header = ["Workload", "Input", "Predicted MiB", "Measured MiB", "Error", "Method", "Seconds", "Target"]
    table("summary(): within 5% of a step's peak of live bytes", header, rows())


def _status_bytes(field: str) -> int:
    with open("/proc/self/status") as file:
        return next(int(line.split()[1]) << 10 for line in file if line.startswith(field))


def _stream(each: int) -> Iterator[tuple[int, float, float]]:
    next(iter(elbowroom.TokenStream([[1, 2]], 1, 1)))
    texts = list(np.ones((TOKENS // each, each), np.uint16))
    before, start = _status_bytes("RssAnon"), time.perf_counter()
    batches = iter(elbowroom.TokenStream(texts, 1024, 16))
    ready, most, count = time.perf_counter(), 0, 0
    for number, (inputs, _) in enumerate(batches):
        count += inputs.numel()
        if number % 100 == 0:
            most = max(most, _status_bytes("RssAnon"))
    yield most - before, ready - start, count / (time.perf_counter() - ready)


def tokens(_: list[str]) -> None:
    def row(each: int) -> list[Any]:
        added, seconds, rate = once(_stream, each)
        share = added / (2 * TOKENS)
        figures = [f"{added / MIB:.1f}", f"{share:.2%}", f"{seconds:.2f}", f"{rate / 1e6:.0f}"]
        return [f"{TOKENS // each:,}", f"{each:,}", *figures, verdict(share < 0.05)]

    header = ["Texts", "Tokens each", "Added MiB", "Of the tokens", "Start, s", "Million tokens a second", "Target"]
    table("TokenStream, an epoch of 100 million uint16 tokens: adds under 5%", header, map(row, (10**6, 1000, 100, 20)))
