"""Saves tensors: their bytes, and the shape, class, gradient and version under which a program sees them.

A plain tensor and its storage are held weakly. If the program drops one, its memory is freed as it would have been, and
restoring makes an equal one.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.utils._mode_utils import no_dispatch
from torch.utils.weak import TensorWeakRef

from elbowroom._process.file_mappings import FileMapping, file_mappings, mapping_at
from elbowroom._rollback.search import gradient_of, has_no_graph, hooks_of
from elbowroom._torch.host_copies import Copy, HostCopies, new_storage

_PARTS_OF_LAYOUT = {
    torch.sparse_coo: ("_indices", "_values"),
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}


class SavedStorage:
    def __init__(self, storage: torch.UntypedStorage, copies: HostCopies) -> None:
        self._reference, self._copies = weakref.ref(storage), copies
        self._size, self._device = storage.nbytes(), storage.device
        self._copy: Copy | None = None
        # Keeps the storage alive until it has been copied.
        self._storage: torch.UntypedStorage | None = storage

    def get(self) -> torch.UntypedStorage | None:
        storage = self._reference()
        # As `TensorWeakRef` does: older torches do not know that Python holds the object again.
        if storage is not None and hasattr(storage, "_fix_weakref"):
            storage._fix_weakref()
        return storage

    def save_values(self) -> None:
        if self._copy is None and self._storage is not None:
            self._copy = self._copies.save(self._storage)
            if _is_replaceable(self._storage):
                self._storage = None

    def revive(self) -> torch.UntypedStorage:
        if (storage := self.get()) is None:
            storage = self._storage = new_storage(self._size, self._device)
            self._reference = weakref.ref(storage)
            self.restore()
        return storage

    def restore(self, may_allocate: bool = True) -> None:
        if self._copy is None or (storage := self.get()) is None:
            return
        if storage.nbytes() != self._size:
            if storage.nbytes() < self._size and not may_allocate:
                return
            storage.resize_(self._size)
        self._copies.restore(storage, self._copy)

    @property
    def is_whole(self) -> bool:
        return (storage := self.get()) is not None and storage.nbytes() == self._size


class SavedStorages:
    def __init__(self) -> None:
        self._copies = HostCopies()
        self._by_id: dict[int, SavedStorage] = {}
        self.all: list[SavedStorage] = []

    def add(self, storage: torch.UntypedStorage) -> SavedStorage:
        # Torch keeps a storage's Python object for as long as the storage lives.
        saved = self._by_id.get(id(storage))
        if saved is None or saved.get() is not storage:
            saved = self._by_id[id(storage)] = SavedStorage(storage, self._copies)
            self.all.append(saved)
        return saved

    def save_values(self, storage: torch.UntypedStorage, is_owned: bool) -> None:
        """Saves its bytes, unless it is read-only, or is shared memory that no model owns."""
        if storage.device.type == "meta" or (storage.nbytes() and not storage.data_ptr()):
            return
        if storage.device.type == "cpu" and not storage.resizable():
            mapping = mapping_at(self._mappings, storage.data_ptr(), storage.data_ptr() + storage.nbytes())
            is_shared = storage.is_shared() if mapping is None else mapping.is_shared
            if (mapping is not None and not mapping.is_writable) or (is_shared and not is_owned):
                return
        self.add(storage).save_values()

    @functools.cached_property
    def _mappings(self) -> list[FileMapping]:
        return file_mappings()


class SavedTensor:
    def __init__(self, tensor: torch.Tensor, storages: SavedStorages) -> None:
        self.gradient: SavedTensor | None = None
        self.is_leaf = has_no_graph(tensor)
        self._reference: Any = TensorWeakRef(tensor)
        self._class, self._attributes, self._requires_grad = type(tensor), vars(tensor), tensor.requires_grad
        self._had_hooks = [hooks is not None for hooks in hooks_of(tensor)]
        self._version = None if tensor.is_inference() else tensor._version
        self._storage = storages.add(tensor.untyped_storage()) if _is_dense(tensor) else None
        self._view = _view(tensor) if self._storage else None
        # A sparse or quantised tensor's parts, as they are now.
        self._alias = None if self._storage or is_wrapper(tensor) else _alias(tensor)
        is_plain = self._class is torch.Tensor and not self._requires_grad and tensor._base is None
        self._tensor = None if is_plain and self._storage else tensor
        if self._tensor is not None:
            self._reference = None  # `swap_tensors` refuses a tensor that has a weak reference.

    def get(self) -> torch.Tensor | None:
        return self._reference() if self._tensor is None else self._tensor

    def restore(self, may_allocate: bool) -> None:
        """Restores all but the gradient. Without `may_allocate`, one with a freed storage waits for a second call."""
        if (tensor := self.get()) is not None:
            self._restore_autograd(tensor)
        if self._storage is not None and (may_allocate or self._storage.is_whole):
            storage = self._storage.revive()
            if tensor is None:
                tensor = self._tensor = self._on(storage)
                tensor.__dict__ = self._attributes
            elif not _is_dense(tensor) or tensor.untyped_storage() is not storage or _view(tensor) != self._view:
                self._set_data(tensor, self._on(storage))
        elif tensor is not None and self._alias is not None:
            if tensor.is_sparse or tensor.is_quantized:
                self._set_data(tensor, self._alias)
            elif _places(tensor) != _places(self._alias):
                tensor.resize_as_sparse_(self._alias).copy_(self._alias)
        if tensor is not None and self._version is not None and tensor._version != self._version:
            # The values are the old ones again, so a graph that saved them is still good.
            torch._C._autograd._unsafe_set_version_counter((tensor,), (self._version,))

    def restore_gradient(self, is_final: bool) -> None:
        """Until the final call, a gradient is only dropped: the tensor may not have its old shape yet."""
        if (tensor := self.get()) is None:
            return
        gradient = None if self.gradient is None else self.gradient.get()
        if gradient_of(tensor) is not gradient:
            tensor.grad = gradient if is_final else None

    def _restore_autograd(self, tensor: torch.Tensor) -> None:
        if type(tensor) is not self._class:
            tensor.__class__ = self._class
        if self.is_leaf and not has_no_graph(tensor) and tensor._base is None:
            tensor.detach_()
        if tensor.requires_grad != self._requires_grad and has_no_graph(tensor):
            tensor.requires_grad_(self._requires_grad)
        for hooks, had_hooks in zip(hooks_of(tensor), self._had_hooks, strict=True):
            if hooks and not had_hooks:
                hooks.clear()

    def _on(self, storage: torch.UntypedStorage) -> torch.Tensor:
        assert self._view is not None
        dtype, offset, shape, strides = self._view
        with torch.inference_mode(self._version is None):
            return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)

    def _set_data(self, tensor: torch.Tensor, data: torch.Tensor) -> None:
        with torch.inference_mode(self._version is None):
            _DATA.__set__(tensor, data)


# Torch's own `data` descriptor, which a subclass may have overridden.
_DATA: Any = vars(torch._C.TensorBase)["data"]


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it is a subclass with no memory of its own, which keeps its real tensors in attributes."""
    if type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        return False
    try:
        return isinstance(tensor, FakeTensor) or not tensor.untyped_storage().data_ptr()
    except RuntimeError:
        return True


def storages_of(tensor: torch.Tensor) -> list[torch.UntypedStorage]:
    if is_wrapper(tensor):
        return []
    if tensor.layout in _PARTS_OF_LAYOUT:
        return [part.untyped_storage() for part in _parts(tensor)]
    return [tensor.untyped_storage()] if torch._C._has_storage(tensor) else []


def _is_dense(tensor: torch.Tensor) -> bool:
    """Whether its storage and `_view` fully describe its values."""
    if is_wrapper(tensor) or tensor.layout is not torch.strided or not torch._C._has_storage(tensor):
        return False
    return not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())


def _view(tensor: torch.Tensor) -> tuple[torch.dtype, int, torch.Size, tuple[int, ...]]:
    return tensor.dtype, int(tensor.storage_offset()), tensor.size(), tensor.stride()


def _alias(tensor: torch.Tensor) -> torch.Tensor | None:
    if tensor.is_sparse or tensor.is_quantized:
        return _DATA.__get__(tensor)  # type: ignore[no-any-return]
    if tensor.layout not in _PARTS_OF_LAYOUT:
        return None
    # A compressed tensor resizes its parts in place, and `data` would share them.
    compressed, plain, values = (part.detach() for part in _parts(tensor))
    options: dict[str, Any] = {"layout": tensor.layout, "device": tensor.device, "check_invariants": False}
    return torch.sparse_compressed_tensor(compressed, plain, values, tensor.size(), **options)


def _parts(sparse: torch.Tensor) -> list[torch.Tensor]:
    return [getattr(sparse.detach(), name)() for name in _PARTS_OF_LAYOUT[sparse.layout]]


def _places(sparse: torch.Tensor) -> list[tuple[int, torch.Size]]:
    return [(part.data_ptr(), part.size()) for part in _parts(sparse)]


def _is_replaceable(storage: torch.UntypedStorage) -> bool:
    """Whether a new storage with the same bytes would do. That is false for pinned, shared or borrowed memory."""
    if storage.device.type != "cpu" or not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return storage.resizable()
    with no_dispatch():
        return storage.resizable() and not torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).is_pinned()
