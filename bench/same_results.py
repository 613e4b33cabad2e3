"""Checks that every workload's losses and weights equal the stock allocator's, bit for bit."""

import contextlib
import os
import random
from collections.abc import Iterator
from typing import Any

import elbowroom
import torch
import torch.nn.functional as F
import workloads
from harness import WORKLOADS, Job, card, once, peak_live, table, together, use
from more_workloads import COMPILED

STEPS = 5
SHARES = (0.8, 0.5)


def _use_deterministic_unet_kernels() -> None:
    """CUDA has none for the backward of 3D pooling, or for a loss over voxels."""
    cross_entropy = F.cross_entropy

    def pool(x: torch.Tensor, _: int) -> torch.Tensor:
        return x.unflatten(4, (-1, 2)).unflatten(3, (-1, 2)).unflatten(2, (-1, 2)).amax((3, 5, 7))

    F.max_pool3d = pool
    F.cross_entropy = lambda scores, labels: cross_entropy(scores.movedim(1, -1).flatten(0, -2), labels.flatten())


def _outcome(name: str, allocator: str, budget: int | None = None) -> Iterator[tuple[list[float], int, bool]]:
    """The losses with a checksum of the weights' bits, the peak, and whether anything left the device."""
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    use(allocator, budget=budget)
    torch.use_deterministic_algorithms(True)
    if name == "unet3d":
        _use_deterministic_unet_kernels()
    models, train = [], workloads.train
    workloads.train = lambda model, loss, **options: (models.append(model), train(model, loss, **options))[1]
    random.seed(0)
    torch.manual_seed(0)
    losses = (WORKLOADS | COMPILED)[name]()
    found = [next(losses) for _ in range(STEPS)]
    peak = torch.cuda.max_memory_allocated()
    found += [
        weight.detach().flatten().view(torch.int16).sum().item() for model in models for weight in model.parameters()
    ]
    yield found, peak, any(it["peak_spilled_bytes"] or it["recomputed_bytes"] for it in elbowroom.stats()["devices"])


def results(names: list[str]) -> None:
    free = once(card)[1]

    def outcomes(name: str, *runs: tuple[Any, ...]) -> list[Any]:
        # A compiled workload has no trace, and none needs more than `gpt_fixed`.
        if 1.5 * len(runs) * peak_live("gpt_fixed" if name in COMPILED else name) > free:
            return [once(_outcome, name, *run) for run in runs]
        with contextlib.ExitStack() as stack:
            return together([stack.enter_context(Job(_outcome, name, *run)) for run in runs])

    def row(name: str) -> list[str]:
        (stock, peak, _), *others = outcomes(name, ("stock",), ("stock",), ("elbowroom",))
        tight = outcomes(name, *(("elbowroom", int(share * peak)) for share in SHARES))
        assert all(spilled for _, _, spilled in tight)
        return [name, *("equal" if found == stock else "DIFFERENT" for found, _, _ in others + tight)]

    header = ["Workload", "stock again", "elbowroom", *(f"at {share:.0%}" for share in SHARES)]
    table(f"Results of {STEPS} steps under deterministic settings, against stock", header, map(row, names))
