"""Which communication libraries may be using a device's tensors."""

import os

import torch


def backends(device_type: str) -> set[str]:
    """The backends of every process group, not only of the default one."""
    distributed = torch.distributed
    if not (distributed.is_available() and distributed.is_initialized()):
        return set()
    configs = list(distributed.distributed_c10d._world.pg_backend_config.values())
    entries = (entry.partition(":") for config in configs for entry in config.split(","))
    names = {backend for device, _, backend in entries if device == device_type}
    if "gloo" in names and os.environ.get("GLOO_DEVICE_TRANSPORT") == "IBVERBS":
        names.add("ibverbs")
    return names
