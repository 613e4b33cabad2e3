"""Saves a tensor's values before code outside torch is given its address."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from elbowroom._rollback import SavedState

_EXPORTS = frozenset({"numpy", "__array__", "__dlpack__", "data_ptr"})


class SaveBeforeExport(TorchFunctionMode):
    """NumPy or a Triton kernel may write there, which no operator would show."""

    def __init__(self, saved_state: SavedState) -> None:
        super().__init__()
        self._saved_state = saved_state

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_cuda_export = getattr(func, "__self__", None) is torch.Tensor.__cuda_array_interface__
        if is_cuda_export or getattr(func, "__name__", None) in _EXPORTS:
            self._saved_state.save_values(args[0])
        return func(*args, **(kwargs or {}))
