"""Failures and interrupts in a real Jupyter kernel, with and without the extension."""

import ast
import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any

SETUP = """
import time, elbowroom, torch
from fastai.basics import Callback, DataLoaders, Learner, MSELossFlat
from torch import nn

elbowroom.install(budget="400MiB", spill="off")
torch.set_num_threads(1)
device = "cuda" if torch.cuda.is_available() else "cpu"
rows = torch.utils.data.TensorDataset(torch.randn(64, 64), torch.randn(64, 64))
data = DataLoaders.from_dsets(rows, rows, bs=32, device=device, num_workers=0)

class Wide(nn.Module):
    copies = 16
    def forward(self, x):
        return x[None].repeat(self.copies, 1, 1).tanh().sin().cos().mean(0)

class Announce(Callback):
    def after_pred(self):
        if self.n_epoch > 1 and self.epoch == self.iter == 0 and self.training:
            print("fitting", flush=True)

model = nn.Sequential(nn.Linear(64, 64), Wide(), nn.Linear(64, 64)).to(device)
learn = Learner(data, model, MSELossFlat(), cbs=Announce())
learn.remove_cbs([cb for cb in learn.cbs if cb.name == "progress"])
learn.logger = lambda *_: None
get_ipython().run_line_magic("xmode", "Plain")
"""
# Each of its activations takes 117 MiB, and the fourth does not fit.
TOO_BIG = "Wide.copies = 15000; learn.fit(1)"
ENDLESS = "Wide.copies = 1000; learn.fit(10**6)"
CLEAN = "Wide.copies = 16; learn.fit(1)"
LIVE = "print(elbowroom.stats()['devices'][-1]['live_bytes'])"


class Kernel:
    def __init__(self) -> None:
        from jupyter_client.manager import start_new_kernel

        self._manager, self._client = start_new_kernel(startup_timeout=300, env=dict(os.environ))

    def run(self, code: str) -> tuple[str | None, str]:
        """The name of the cell's error, and what it printed. It is interrupted when it prints "fitting"."""
        printed, has_ended = [], threading.Event()

        def press_stop() -> None:
            # Python drops an interrupt that lands in a finalizer, and so does a bare `except`.
            self._manager.interrupt_kernel()
            while not has_ended.wait(10):
                self._manager.interrupt_kernel()

        def read(message: dict[str, Any]) -> None:
            printed.append(text := message["content"].get("text", ""))
            if "fitting" in text:
                threading.Thread(target=press_stop).start()

        try:
            reply = self._client.execute_interactive(code, output_hook=read, timeout=300, stop_on_error=False)
        finally:
            has_ended.set()
        return reply["content"].get("ename"), "".join(printed)

    def live(self) -> int:
        return int(ast.literal_eval(self.run(LIVE)[1].splitlines()[0]))

    def close(self) -> None:
        self._client.stop_channels()
        self._manager.shutdown_kernel(now=True)


def rounds(count: int, has_extension: bool) -> dict[str, Any]:
    """Live bytes after each kind of failure and after a clean step, and the errors that the cells ended in."""
    with contextlib.closing(Kernel()) as kernel:
        for code in (SETUP, *["%load_ext elbowroom"] * has_extension, CLEAN):
            error, printed = kernel.run(code)
            assert error is None, f"{error} in {code}\n{printed}"
        figures: dict[str, Any] = {"first": kernel.live(), TOO_BIG: [], ENDLESS: [], "errors": []}
        for _ in range(count):
            for code in (TOO_BIG, ENDLESS):
                figures["errors"].append(kernel.run(code)[0])
                figures[code].append(kernel.live())
        return figures | {"retry": kernel.run(CLEAN)[0], "last": kernel.live()}


def notebook(_: list[str]) -> None:
    from concurrent.futures import ThreadPoolExecutor

    from harness import MIB, table, verdict

    def rows() -> Iterator[list[Any]]:
        with ThreadPoolExecutor() as pool:
            for has_extension, run in zip((True, False), pool.map(rounds, [100, 100], [True, False]), strict=True):
                held = (f"{(max(run[code]) - run['first']) / MIB:.1f}" for code in (TOO_BIG, ENDLESS))
                counts = [run["errors"].count(name) for name in ("OutOfMemoryError", "KeyboardInterrupt")]
                met = verdict(run["last"] == run["first"] and counts == [100, 100]) if has_extension else ""
                yield ["on" if has_extension else "off", *counts, *held, run["first"], run["last"], met]

    header = [
        "Extension",
        "Out of memory",
        "Interrupts",
        "MiB held after one",
        "After an interrupt",
        "Live first",
        "Live last",
        "Target",
    ]
    table("100 rounds in a Jupyter kernel: live bytes end where they began", header, rows())
