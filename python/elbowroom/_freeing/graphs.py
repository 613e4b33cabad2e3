"""Frees the memory of the autograd graphs that a model keeps in its attributes."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from elbowroom._torch.host_copies import HostCopies, new_storage
from elbowroom._torch.tensors import each_storage

_DEEPEST = 4
_SAVED = "_raw_saved_"


class GraphRelease:
    """Drops a graph whose backward pass has run. Any other graph may still be used, so its tensors go to a file."""

    def __init__(self, staying: Iterable[torch.Tensor]) -> None:
        """The tensors in `staying` have other holders, so copying them would free nothing."""
        self._staying = {storage.data_ptr() for storage in each_storage(list(staying))}
        self._copies = HostCopies()
        self._packed: dict[int, _SavedStorage] = {}
        self.failure: OSError | None = None

    def apply(self, value: Any, depth: int = 0) -> Any:
        """Returns what to keep in place of `value`. Lists and dicts are changed in place, as others may share them."""
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            return value.detach() if self._release(value) else value
        if depth < _DEEPEST and issubclass(kind, list | dict):
            for key, item in list(dict.items(value) if issubclass(kind, dict) else enumerate(value)):
                if (plain := self.apply(item, depth + 1)) is not item:
                    value[key] = plain
        elif depth < _DEEPEST and issubclass(kind, tuple):
            items = [self.apply(item, depth + 1) for item in value]
            if any(new is not old for new, old in zip(items, value, strict=True)):
                return getattr(kind, "_make", kind)(items)
        return value

    def _release(self, tensor: torch.Tensor) -> bool:
        """Returns whether backward has already freed its graph."""
        attributes = list(_saved_attributes(tensor))
        if any(_is_freed(node, name) for node, name in attributes):
            return True
        for node, name in attributes:
            for one in _slots(node, name):
                # Torch refuses if the saved tensor is None, or has hooks already.
                with contextlib.suppress(RuntimeError):
                    one.register_hooks(self._pack, _unpack)
        return False

    def _pack(self, tensor: torch.Tensor) -> "_Packed":
        is_plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided
        is_plain = is_plain and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
        storage = next(each_storage(tensor), None) if is_plain else None
        # Do not copy a large storage, such as a data set, for a slice of less than 12.5% of it.
        if storage is None or storage.data_ptr() in self._staying or storage.nbytes() > 8 * tensor.nbytes:
            return _InMemory(tensor)
        try:
            if storage._cdata not in self._packed:
                self._packed[storage._cdata] = _SavedStorage(storage, self._copies)
        except OSError as error:
            self.failure = error.with_traceback(None)
            return _InMemory(tensor)
        return _OnDisk(tensor, self._packed[storage._cdata])


class _SavedStorage:
    def __init__(self, storage: torch.UntypedStorage, copies: HostCopies) -> None:
        self._copies, self._copy = copies, copies.save(storage)
        self._size, self._device = storage.nbytes(), storage.device
        # It keeps the storage's key from being used again, and holds none of its memory.
        self._key = StorageWeakRef(storage)  # type: ignore[no-untyped-call]

    def load(self) -> torch.UntypedStorage:
        storage = new_storage(self._size, self._device)
        self._copies.fill(storage, self._copy)
        return storage


class _OnDisk:
    def __init__(self, tensor: torch.Tensor, storage: _SavedStorage) -> None:
        self._storage, self._dtype = storage, tensor.dtype
        self._view = tensor.storage_offset(), tensor.shape, tensor.stride()

    def load(self) -> torch.Tensor:
        storage = self._storage.load()
        return torch.empty(0, dtype=self._dtype, device=storage.device).set_(storage, *self._view)


class _InMemory:
    """A saved tensor that stays in memory. It checks the version, which autograd skips for a tensor with hooks."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor, self._version = tensor.detach(), tensor._version

    def load(self) -> torch.Tensor:
        if self._tensor._version != self._version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation. "
                "Run backward before changing it, or detach what the model keeps from one step to the next."
            )
        return self._tensor


_Packed = _OnDisk | _InMemory


def _unpack(packed: _Packed) -> torch.Tensor:
    return packed.load()


def _saved_attributes(tensor: torch.Tensor) -> Iterator[tuple[Any, str]]:
    try:
        stack: list[Any] = [tensor.grad_fn]
    except RuntimeError:  # A view of a weight that has changed since. FSDP keeps such views.
        return
    seen = set()
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            stack.extend(following for following, _ in node.next_functions)
            yield from ((node, name) for name in dir(node) if name.startswith(_SAVED))


def _slots(node: Any, name: str) -> list[Any]:
    saved = getattr(node, name)
    return [one for one in (saved if isinstance(saved, tuple) else [saved]) if one is not None]


def _is_freed(node: Any, name: str) -> bool:
    """Whether backward would refuse this saved tensor: it was freed, or has been changed in place."""
    try:
        # Unpacking one that has hooks could run a checkpoint's forward pass again.
        if all(getattr(one, "unpack_hook", None) is None for one in _slots(node, name)):
            getattr(node, "saved_tensors" if name == _SAVED + "tensors" else name.removeprefix("_raw"))
    except RuntimeError:
        return True
    return False
