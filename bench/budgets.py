"""Training under a budget, beside the same job with room, and beside methods that need a change of code."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import large_workloads
import more_workloads
import torch
import workloads
from harness import MIB, Figures, Job, card, once, peak_live, quietly, steps, table, together, verdict
from spilling import GIB, bus_speed, host_page_seconds_per_byte

Workload = Callable[[], Iterator[float]]

# For each share of the peak, the target as a multiple of the time with room, if there is one.
TARGETS: dict[str, dict[float, float | None]] = {
    "gpt_fixed": {0.8: 1.05, 0.66: 1.08, 0.5: 1.15, 0.4: 1.25},
    "gpt_varlen": {0.66: None, 0.5: 1.25},
    "lora_checkpointed": {0.66: None},
    "resnet_resize": {0.8: None, 0.66: None, 0.5: 1.25},
    "unet3d": {0.8: None, 0.66: 1.15, 0.5: 1.8},
    "small_ops": {0.66: 1.6},
    "full_finetune": {0.4: 5.9},
    **{name: {0.5: 1.3} for name in more_workloads.WORKLOADS},
}
COMPILED_SHARES, COMPILED_TARGET = (0.8, 0.66, 0.5), 1.15
WORKLOADS: dict[str, Workload] = (
    workloads.WORKLOADS | large_workloads.WORKLOADS | more_workloads.WORKLOADS | more_workloads.COMPILED
)
# Only some of these workloads' steps exceed a budget. `resnet_resize` goes twice through its four shapes.
STEPS = {"gpt_varlen": 20, "lora_checkpointed": 14, "resnet_resize": 40, "small_ops": 20}
# Checkpointing leaves nothing to drop, so these show what looking for something costs.
ALSO_WITHOUT_RECOMPUTATION = {"lora_checkpointed"}
USUAL_STEPS = 10
WARM_UP = 3
MOST_EXTRA_SECONDS = 2
GPT_LAYERS = 24


def _built_first(workload: Workload, allocator: str, **settings: Any) -> Iterator[Figures]:
    """As `steps`, after one empty item that is ready once CUDA has started."""
    items = steps(workload, allocator, **settings)
    torch.cuda.init()
    yield {}
    yield from items


def _in_turns(programs: list[Iterator[Figures]], count: int, untimed: int = 0) -> list[list[Figures]]:
    """After the `untimed` steps, the programs take turns, so that they share whatever else slows the machine."""
    with contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(Job(quietly, program)) for program in programs]
        together(jobs)
        rounds = (together(jobs) if step < untimed else [job.next() for job in jobs] for step in range(count))
        return [list(run) for run in zip(*rounds, strict=True)]


def _seconds(run: list[Figures], chosen: range | list[int]) -> float:
    return float(sum(run[index]["seconds"] for index in chosen))


def _milliseconds(run: list[Figures]) -> str:
    return " ".join(f"{step['seconds'] * 1e3:.0f}" for step in run)


@functools.cache
def _peak(name: str) -> int:
    if name in workloads.WORKLOADS:
        return peak_live(name)
    return int(_in_turns([_built_first(WORKLOADS[name], "stock")], 2)[0][-1]["live"])


def _rows(name: str, free: int, seconds_per_host_byte: float) -> Iterator[list[Any]]:
    budgets = {share: int(share * _peak(name)) for share in TARGETS[name]}
    modes = ["auto", "off"] if name in ALSO_WITHOUT_RECOMPUTATION else ["auto"]
    cases = [(share, mode) for share in budgets for mode in modes]
    at_once = 1.2 * _peak(name) + len(modes) * sum(budgets.values()) + 8 * GIB < free
    for group in [cases] if at_once else [[case] for case in cases]:
        programs = [
            _built_first(WORKLOADS[name], "elbowroom", budget=budgets[share], recompute=mode) for share, mode in group
        ]
        roomy, *tight = _in_turns([_built_first(WORKLOADS[name], "stock"), *programs], STEPS.get(name, USUAL_STEPS))
        for (share, mode), run in zip(group, tight, strict=True):
            over = [index for index, step in enumerate(roomy) if step["live"] > budgets[share]]
            # The first such step makes the host pages, whenever it comes.
            over = [index for index in over[1:] if index >= WARM_UP]
            ratio, target = _seconds(run, over) / _seconds(roomy, over), TARGETS[name][share]
            host_pages = run[WARM_UP - 1]["peak_spill_reserved_bytes"] * seconds_per_host_byte
            extra = _seconds(run, range(WARM_UP)) - _seconds(roomy, range(WARM_UP)) - host_pages
            last = {
                key: (run[over[-1]][key] - run[over[-1] - 1][key]) // MIB
                for key in ("recomputed_bytes", "spill_moved_bytes")
            }
            yield [
                name if mode == "auto" else f"{name}, `--recompute off`",
                f"{share:.0%}",
                len(over),
                f"{_seconds(roomy, over) / len(over) * 1e3:.0f}",
                f"{ratio:.2f}",
                "" if target is None else f"{target}, {verdict(ratio <= target)}",
                *last.values(),
                f"{extra:.1f}, {verdict(extra <= MOST_EXTRA_SECONDS)}",
                f"{host_pages:.1f}",
                _milliseconds(roomy[:WARM_UP]),
                _milliseconds(run),
            ]


def budgets(names: list[str]) -> None:
    seconds_per_host_byte, free = host_page_seconds_per_byte(), once(card)[1]
    header = [
        "Workload",
        "Budget",
        "Steps compared",
        "Step ms with room",
        "× with room",
        "Target ×",
        "Last step: MiB recomputed",
        "Last step: MiB copied",
        "First three steps: extra s, without host pages",
        "Host pages, s",
        "First three steps with room, ms",
        "Each step, ms",
    ]
    rows = (row for name in names for row in _rows(name, free, seconds_per_host_byte))
    table(f"Training under a budget, with host pages at {seconds_per_host_byte * GIB:.2f} s a GiB", header, rows)


def _compiled_rows(name: str, speed: float) -> Iterator[list[Any]]:
    peak, later = _peak(name), range(WARM_UP, USUAL_STEPS)
    programs = [_built_first(WORKLOADS[name], "elbowroom", budget=int(share * peak)) for share in COMPILED_SHARES]
    roomy, *tight = _in_turns([_built_first(WORKLOADS[name], "stock"), *programs], USUAL_STEPS, untimed=1)
    with_room = _seconds(roomy, later) / len(later)
    for share, run in zip(COMPILED_SHARES, tight, strict=True):
        seconds, floor = _seconds(run, later) / len(later), max(with_room, 2 * (1 - share) * peak / speed)
        yield [
            name,
            peak // MIB,
            f"{share:.0%}",
            f"{with_room * 1e3:.0f}",
            f"{seconds / with_room:.2f}",
            f"{seconds / floor:.2f}, {verdict(seconds / floor <= COMPILED_TARGET)}",
            *(
                (run[-1][key] - run[-2][key]) // MIB
                for key in ("recomputed_bytes", "spill_moved_bytes", "overflow_bytes")
            ),
            _milliseconds(run),
        ]


def compiled(names: list[str]) -> None:
    speed = once(bus_speed)
    last = [f"Last step: MiB {what}" for what in ("recomputed", "copied", "spilled")]
    header = [
        "Workload",
        "Peak MiB",
        "Budget",
        "Step ms with room",
        "× with room",
        "× the floor",
        *last,
        "Each step, ms",
    ]
    rows = (row for name in names for row in _compiled_rows(name, speed))
    table(f"Compiled training under a budget, with a bus of {speed / 1e9:.0f} GB/s", header, rows)


def _saved_on_cpu() -> Iterator[float]:
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        yield from workloads.gpt_fixed()


def _checkpointed(layers: int) -> Iterator[float]:
    from transformers import GPT2LMHeadModel

    build = GPT2LMHeadModel.__init__

    def build_with_checkpoints(model: Any, config: Any) -> None:
        build(model, config)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        for layer in model.transformer.h[layers:]:
            layer.gradient_checkpointing = False

    GPT2LMHeadModel.__init__ = build_with_checkpoints
    return workloads.gpt_fixed()


def peers(names: list[str]) -> None:
    if "gpt_fixed" not in names:
        return
    count, later = WARM_UP + 3, range(WARM_UP, WARM_UP + 3)
    by_hand = lambda layers: _built_first(functools.partial(_checkpointed, layers), "stock")  # noqa: E731
    plain, everything, on_cpu = _in_turns(
        [_built_first(workloads.gpt_fixed, "stock"), by_hand(GPT_LAYERS), _built_first(_saved_on_cpu, "stock")], count
    )
    peak, shares = plain[-1]["live"], list(TARGETS["gpt_fixed"])
    enough = [math.ceil(GPT_LAYERS * (1 - share) * peak / (peak - everything[-1]["live"])) for share in shares]
    enough = [layers for layers in enough if layers < GPT_LAYERS]
    offloading = [
        _built_first(workloads.gpt_fixed, "elbowroom", budget=int(share * peak), recompute="off")
        for share in shares[::2]
    ]
    programs = [*map(by_hand, enough), *offloading]
    groups = [programs] if 5 * peak < once(card)[1] else [[program] for program in programs]
    runs = [run for group in groups for run in _in_turns(group, count)]
    methods = [f"checkpointing {layers} layers" for layers in enough] + ["`--recompute off`"] * len(offloading)
    named = [
        *zip(methods, runs, strict=True),
        (f"checkpointing {GPT_LAYERS} layers", everything),
        ("`save_on_cpu`", on_cpu),
    ]
    rows = (
        [
            method,
            f"{min(run[-1]['live'], run[-1].get('budget_bytes') or peak) / peak:.0%}",
            f"{_seconds(run, later) / _seconds(plain, later):.2f}",
        ]
        for method, run in named
    )
    table("gpt_fixed by other methods", ["Method", "Peak", "× with room"], rows)
