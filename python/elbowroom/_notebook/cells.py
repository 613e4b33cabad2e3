"""Measures each cell, and prints one line for it."""

import dataclasses
import os
import time
from typing import Any

from elbowroom import _native
from elbowroom._api.measure import stop_meter
from elbowroom._api.stats import sync_stock_allocator
from elbowroom._native import size_text

_NOTABLE = 2**17


@dataclasses.dataclass
class _Start:
    number: int
    live: dict[str, int]
    meter: _native.Meter
    resident: int
    time: float


class Cells:
    def __init__(self, shell: Any, is_quiet: bool) -> None:
        self.is_quiet = is_quiet
        # For each device: each cell's number, the live bytes after it, and its peak.
        self.history: dict[str, list[tuple[int, int, int]]] = {}
        self._shell = shell
        self._starts: list[_Start | None] = []
        for file, number in getattr(shell.compile, "_filename_map", {}).items():
            _native.name_file(file, f"In[{number}]")

    def before(self, info: Any) -> None:
        # A magic such as %%capture runs a cell inside a cell.
        if self._starts:
            self._starts.append(None)
            return
        number = self._shell.displayhook.prompt_count
        code = getattr(info, "transformed_cell", None) or self._shell.transform_cell(info.raw_cell)
        _native.name_file(self._shell.compile.get_code_name(info.raw_cell, code, number), f"In[{number}]")
        sync_stock_allocator()
        live = {name: room.live_bytes for name, room in _native.device_usage().items()}
        self._starts.append(_Start(number, live, _native.Meter(), _resident_bytes(), time.perf_counter()))

    def after(self, _result: Any) -> None:
        if not self._starts or (start := self._starts.pop()) is None:
            return
        seconds, readings = time.perf_counter() - start.time, stop_meter(start.meter).read()
        parts = []
        for name, room in _native.device_usage().items():
            net, rise = readings.get(name, (0, 0))
            peak = start.live.get(name, 0) + rise
            self.history.setdefault(name, []).append((start.number, room.live_bytes, peak))
            is_new_gpu = name not in start.live and name != "cpu"
            if max(abs(net), rise) >= _NOTABLE or is_new_gpu:
                spilled = f", {size_text(room.spilled_bytes)} spilled" if room.spilled_bytes else ""
                parts.append(
                    f"{name} {size_text(net, True)}, peak {size_text(peak)}, {size_text(room.free_bytes)} free{spilled}"
                )
            if is_new_gpu and (context := _native.context_bytes(int(name.partition(":")[2]))):
                parts.append(f"CUDA context {size_text(context)}, once")
        if parts and not self.is_quiet:
            parts += [f"CPU memory {size_text(_resident_bytes() - start.resident, True)}", f"{seconds:.1f} s"]
            print("elbowroom:", " | ".join(parts))

    def close(self) -> None:
        self._starts.clear()


def _resident_bytes() -> int:
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
