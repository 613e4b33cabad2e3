"""Jobs that do not fit, beside the same jobs with room to spare."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import elbowroom
import torch
import workloads
from harness import (
    MIB,
    WORKLOADS,
    Figures,
    Job,
    card,
    in_rotation,
    once,
    peak_live,
    quietly,
    steps,
    table,
    take,
    verdict,
)
from torch import nn

SHARES = (0.9, 0.8, 0.66)
GPT_FIXED_TARGETS = {0.9: 1.4, 0.8: 2.0, 0.66: 3.2}
# Under a third of gpt_varlen's steps exceed 80% of its peak, so it needs more.
STEPS = {"gpt_fixed": 20, "gpt_varlen": 30, "unet3d": 12, "generate": 12, "small_ops": 20}
GIB = 2**30


def _timed(action: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    action()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def bus_speed() -> Iterator[float]:
    """A pinned copy's bytes per second, as the mean of both directions."""
    host, device = (
        torch.empty(GIB // 2, dtype=torch.uint8, pin_memory=True),
        torch.empty(GIB // 2, dtype=torch.uint8, device="cuda"),
    )
    yield GIB / min(_timed(lambda: (host.copy_(device, True), device.copy_(host, True))) for _ in range(4))


def _runs(name: str, budgets: list[int | None], free: int) -> list[list[Figures]]:
    """The budgets take turns if the card has room for them all, and otherwise run one after another."""
    at_once = len(budgets) * peak_live(name) + 16 * GIB < free
    runs = []
    for group in [budgets] if at_once else [[budget] for budget in budgets]:
        with contextlib.ExitStack() as stack:
            jobs = [
                stack.enter_context(Job(quietly, steps(WORKLOADS[name], "elbowroom", budget=budget)))
                for budget in group
            ]
            runs += in_rotation(jobs, STEPS.get(name, 20))
    return runs


def budgets(names: list[str]) -> None:
    bandwidth, free = once(bus_speed), once(card)[1]

    def rows() -> Iterator[list[Any]]:
        for name in names:
            limits = [int(share * peak_live(name)) for share in SHARES]
            roomy, *tight = _runs(name, [None, *limits], free)
            for share, budget, run in zip(SHARES, limits, tight, strict=True):
                over = [index for index, step in enumerate(roomy) if step["live"] > budget][1:]
                fitting = sum(roomy[index]["seconds"] for index in over)
                floor = sum(max(roomy[i]["seconds"], 2 * (roomy[i]["live"] - budget) / bandwidth) for i in over)
                seconds = sum(run[index]["seconds"] for index in over)
                targets = [seconds <= 1.25 * floor] if share == 0.8 and name not in ("generate", "small_ops") else []
                targets += [seconds <= GPT_FIXED_TARGETS[share] * fitting] if name == "gpt_fixed" else []
                ratios = [f"{seconds / base:.2f}" if over else "" for base in (fitting, floor)]
                last = f"{run[over[-1]]['seconds'] / roomy[over[-1]]['seconds']:.2f}" if over else ""
                spilled = run[-1]["peak_spilled_bytes"] // MIB
                yield [
                    name,
                    f"{share:.0%}",
                    len(over),
                    *ratios,
                    last,
                    spilled,
                    verdict(all(targets)) if targets else "finished",
                ]

    header = [
        "Workload",
        "Budget",
        "Steps compared",
        "× when it fits",
        "× floor",
        "Last step: × when it fits",
        "Peak spilled MiB",
        "Targets",
    ]
    table(f"Past the budget, with a bus of {bandwidth / 1e9:.0f} GB/s", header, rows())


def _saved_on_cpu() -> Iterator[float]:
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        yield from workloads.gpt_fixed()


def _checkpointed() -> Iterator[float]:
    from transformers import GPT2LMHeadModel

    build = GPT2LMHeadModel.__init__

    def build_with_checkpoints(model: Any, config: Any) -> None:
        build(model, config)
        model.gradient_checkpointing_enable({"use_reentrant": False})

    GPT2LMHeadModel.__init__ = build_with_checkpoints
    return workloads.gpt_fixed()


def _median_ms(run: list[Figures]) -> float:
    return float(statistics.median(step["seconds"] for step in run) * 1e3)


def peers(names: list[str]) -> None:
    if "gpt_fixed" not in names:
        return
    methods = {
        "as written": workloads.gpt_fixed,
        "`save_on_cpu`": _saved_on_cpu,
        "gradient checkpointing": _checkpointed,
    }
    runs = {name: once(take, 5, steps(method, "stock"))[2:] for name, method in methods.items()}
    plain = runs["as written"]
    rows = (
        [
            name,
            f"{run[-1]['live'] / plain[-1]['live']:.0%}",
            f"{_median_ms(run):.0f}",
            f"{_median_ms(run) / _median_ms(plain):.2f}",
        ]
        for name, run in runs.items()
    )
    table(
        "gpt_fixed with a change of code, on the stock allocator", ["Method", "Peak", "Step ms", "× as written"], rows
    )


def _mlp(layers: int, rows: Callable[[int], int]) -> Callable[[], Iterator[float]]:
    """A workload of 64 MiB of weights a layer."""

    def workload() -> Iterator[float]:
        with torch.device("cuda"):
            model = nn.Sequential(
                *(nn.Sequential(nn.Linear(4096, 4096), nn.GELU(), nn.LayerNorm(4096)) for _ in range(layers))
            )
        return workloads.train(model, lambda step: model(torch.randn(rows(step), 4096, device="cuda")).square().mean())

    return workload


def _with_ballast(workload: Callable[[], Iterator[float]], left: int) -> Iterator[float]:
    ballast = torch.empty(torch.cuda.mem_get_info()[0] - left, dtype=torch.uint8, device="cuda")
    yield from workload()
    del ballast


def _hold_the_card(left: int) -> Iterator[None]:
    ballast = torch.empty(torch.cuda.mem_get_info()[0] - left, dtype=torch.uint8, device="cuda")
    yield
    del ballast


def parking() -> Iterator[list[float]]:
    """The bytes, the seconds of the first park, and those of a later park and resume."""
    elbowroom.install()
    with torch.device("cuda"):
        model = nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(64)))
    moved = []
    first = _timed(lambda: moved.append(elbowroom.park(model).moved_bytes))
    rounds = [(_timed(lambda: elbowroom.resume(model)), _timed(lambda: elbowroom.park(model))) for _ in range(3)]
    yield [moved[0], first, *map(statistics.median, zip(*rounds, strict=True))]


def scenarios(_: list[str]) -> None:
    def run(workload: Callable[[], Iterator[float]], count: int, **settings: Any) -> list[Figures]:
        figures: list[Figures] = once(quietly, take(count, steps(workload, "elbowroom", **settings)))
        return figures

    def slowdown(tight: list[Figures], roomy: list[Figures]) -> str:
        milliseconds = _median_ms(tight[-3:])
        return f"{milliseconds:.0f} ms a step, {milliseconds / _median_ms(roomy[-3:]):.1f} × when it fits"

    def rows() -> Iterator[list[Any]]:
        heavy = _mlp(24, lambda _: 4096)
        tight = run(heavy, 9, budget=int(24 * 3 * 64 * MIB / 1.3))
        yield ["Weights and Adam state are 1.3 × the budget", slowdown(tight, run(heavy, 5)), "finished"]

        steady = _mlp(12, lambda _: 32768)
        roomy = run(steady, 5)
        spiky = run(
            _mlp(12, lambda step: 32768 * (3 if step == 8 else 2) // 2), 16, budget=int(1.02 * roomy[-1]["live"])
        )
        ratio = spiky[11]["seconds"] * 1e3 / _median_ms(spiky[3:8])
        later = _median_ms(spiky[11:]) / _median_ms(spiky[3:8])
        outcome = f"it takes {spiky[8]['seconds']:.1f} s; 3 steps later {ratio:.3f} ×, then {later:.3f} ×"
        yield ["One batch 1.5 × too large", outcome, verdict(ratio <= 1.02)]

        left = int(0.8 * roomy[-1]["live"]) + GIB
        tight = run(lambda: _with_ballast(steady, left), 7)
        yield ["A ballast tensor fills the card", slowdown(tight, roomy), verdict(tight[-1]["peak_spilled_bytes"] > 0)]
        with Job(_hold_the_card, left) as other:
            other.next()
            tight = run(steady, 7)
        yield ["Another process fills the card", slowdown(tight, roomy), verdict(tight[-1]["peak_spilled_bytes"] > 0)]

        bandwidth, (size, first, resume, park) = once(bus_speed), once(parking)
        for name, seconds, note in (("park", park, f"; the first call {first:.2f} s"), ("resume", resume, "")):
            share = size / seconds / bandwidth
            yield [
                f"`{name}` of {size / GIB:.1f} GiB",
                f"{seconds:.3f} s, {share:.0%} of a pinned copy{note}",
                verdict(share >= 0.8),
            ]

    table("Scenarios", ["Case", "Outcome", "Target"], rows())
