"""Permanent patches for the CPU storages that torch makes without its allocator: mapped files and bare storages."""

from __future__ import annotations

import contextvars
import functools
import sys

from elbowroom import _native
from elbowroom._patches import permanent

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, ParamSpec, TypeVar

    _Parameters = ParamSpec("_Parameters")
    _Result = TypeVar("_Result")

_is_counting = contextvars.ContextVar("is_counting", default=True)


def uncounted_mappings(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Decorates a function that maps files only to copy from them, so that they do not count as live memory."""

    @functools.wraps(function)
    def call(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        # In a context of its own, so that no interrupt can leave counting off.
        context = contextvars.copy_context()
        context.run(_is_counting.set, False)
        return context.run(function, *args, **kwargs)

    return call


@permanent
def count_mapped_files() -> None:
    import torch
    from torch.jit._builtins import _register_builtin

    storage: Any = torch.UntypedStorage
    storage.from_file = staticmethod(_counting_mappings(storage.from_file))
    storage.__getitem__ = _counting_slices(storage.__getitem__)
    torch.from_file = _counting_mappings(torch.from_file)
    # TorchScript finds an operator by its function object.
    _register_builtin(torch.from_file, "aten::from_file")


@permanent
def allocate_bare_storages() -> None:
    import torch

    storage: Any = torch.UntypedStorage
    storage.__new__ = staticmethod(_from_our_allocator(storage.__new__))


def _from_our_allocator(new: Callable[..., Any]) -> Callable[..., Any]:
    def make(cls: type, *args: Any, device: Any = None, **kwargs: Any) -> Any:
        if "allocator" not in kwargs and (device is None or str(device) == "cpu"):
            return new(cls, *args, allocator=_native.cpu_allocator(), **kwargs)
        return new(cls, *args, device=device, **kwargs)

    return make


def _counting_mappings(from_file: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(from_file)
    def map_and_count(*args: Any, **kwargs: Any) -> Any:
        mapping = from_file(*args, **kwargs)
        caller = sys._getframe().f_back
        # `torch.load` then takes a slice for each tensor, and the slices are counted instead.
        if _is_counting.get() and not (caller and caller.f_globals.get("__name__") == "torch.serialization"):
            _native.count_mapping(mapping)
        return mapping

    return map_and_count


def _counting_slices(get_item: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(get_item)
    def cut_and_count(storage: object, index: object) -> Any:
        item = get_item(storage, index)
        if isinstance(index, slice) and _is_counting.get():
            _native.count_slice(storage, item)
        return item

    return cut_and_count
