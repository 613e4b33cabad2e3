"""Writes safetensors one tensor at a time. The library's own writer first copies the whole model to the host."""

import ctypes
import json
from collections.abc import Mapping
from typing import IO, Any

import torch

from elbowroom._checkpoints.results import listed
from elbowroom._checkpoints.state_names import view_of

_TYPE_NAMES = {
    torch.bool: "BOOL",
    torch.bfloat16: "BF16",
    torch.complex64: "C64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e4m3fnuz: "F8_E4M3FNUZ",
    torch.float8_e5m2: "F8_E5M2",
    torch.float8_e5m2fnuz: "F8_E5M2FNUZ",
    **{getattr(torch, f"float{bits}"): f"F{bits}" for bits in (16, 32, 64)},
    **{getattr(torch, f"int{bits}"): f"I{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): f"U{bits}" for bits in (8, 16, 32, 64)},
}


def write_safetensors(state: Mapping[str, Any], file: IO[bytes]) -> None:
    """Tied weights are stored once, under their first name."""
    if unfit := [name for name, value in state.items() if not _is_storable(value)]:
        raise ValueError(
            f"safetensors holds only dense tensors of plain types, unlike {listed(unfit)}. Use a .pt file."
        )
    first_names: dict[object, str] = {}
    metadata = {"format": "pt"}
    for name, tensor in state.items():
        if (first := first_names.setdefault(view_of(tensor), name)) != name:
            metadata.setdefault(name, first)
    # The format allows no padding, so the widest types go first to keep every tensor aligned.
    names = sorted(first_names.values(), key=lambda name: -state[name].itemsize)
    header: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for name in names:
        tensor = state[name]
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": _TYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for name in names:
        if state[name].numel():
            _write_tensor(state[name], file)


def _is_storable(value: object) -> bool:
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.dtype not in _TYPE_NAMES:
        return False
    # A subclass that wraps other tensors has no data at its own address.
    return type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def _write_tensor(tensor: torch.Tensor, file: IO[bytes]) -> None:
    # Copy the whole span that a strided tensor covers. Copying only its elements would first pack it on the device.
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    on_host = tensor.as_strided((span,), (1,)).cpu().as_strided(tensor.shape, tensor.stride())
    packed = on_host.resolve_conj().resolve_neg().contiguous()
    file.write((ctypes.c_char * packed.nbytes).from_address(packed.data_ptr()))
