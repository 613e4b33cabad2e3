"""Has elbowroom told whenever a tensor's memory leaves torch's operators."""

from __future__ import annotations

import functools

from elbowroom import _native

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def follow_exports() -> None:
    import torch

    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        sample = torch.empty(0, device="cpu")
        # A graph's replay and `torch.save` use memory without the GIL, and outside any operator.
        _native.watch_exports(sample, [torch.cuda.graphs.__file__, torch.serialization.__file__])
    if (runtime := getattr(torch._C, "_cudart", None)) is not None:
        _follow_pinning(runtime)


def _follow_pinning(runtime: Any) -> None:
    pin = runtime.cudaHostRegister

    @functools.wraps(pin)
    def note_and_pin(address: int, size: int, flags: int) -> Any:
        _native.note_registered(address, size)
        return pin(address, size, flags)

    runtime.cudaHostRegister = note_and_pin
