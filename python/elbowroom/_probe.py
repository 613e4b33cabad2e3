"""The child process of `doctor` and `devices`. Each finding is printed at once, as the next stage may crash."""

import json
import sys

from elbowroom import _native, install, stats

_TRIAL_BYTES = 64 * 2**20


def _report(name: str, finding: str) -> None:
    print("elbowroom-finding", name, finding, flush=True)


def _device_type() -> str:
    return "cuda" if _native.manages("cuda") else "cpu"


def _import_torch() -> object:
    import torch

    return {"version": str(torch.__version__), "cuda": torch.version.cuda, "has_gpu": torch.cuda.is_available()}


def _load_shim() -> object:
    install()
    return _device_type()


def _allocate() -> object:
    import torch

    tensor = torch.full((_TRIAL_BYTES,), 90, dtype=torch.uint8, device=_device_type())
    return {
        "device": str(tensor.device),
        "requested_bytes": _TRIAL_BYTES,
        "counted_bytes": sum(device["live_bytes"] for device in stats()["devices"]),
        "is_intact": tensor.min().item() == tensor.max().item() == 90,
    }


def _check_patches() -> object:
    from elbowroom._patches.registry import PATCHES

    return [patch.check() for patch in PATCHES]


def _try_torch() -> None:
    stages = {"torch": _import_torch, "shim": _load_shim, "allocation": _allocate, "patches": _check_patches}
    for name, stage in stages.items():
        try:
            _report(name, json.dumps({"Ok": stage()}))
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0]
            _report(name, json.dumps({"Err": f"{type(error).__name__}: {first_line}"}))
            return


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["order"]:
            _report("order", _native.cuda_order())
        case ["driver"]:
            _report("driver", _native.probe_driver())
        case ["torch"]:
            _try_torch()
