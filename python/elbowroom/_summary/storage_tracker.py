"""Tracks when each storage of a traced step is allocated and freed."""

from __future__ import annotations

import collections
import dataclasses
import weakref
from collections.abc import Iterable, Iterator, Mapping

import torch

from elbowroom._torch.tensors import tensors_in

# A phase or a layer's name, an operator, and a count of that operator's calls there.
OperatorCall = tuple[str | None, object, int]


@dataclasses.dataclass
class Block:
    size: int
    # Whether the step allocated it. If not, it existed before.
    is_new: bool
    # The layer that saved it for backward, or else the one that made it.
    layer: str | None = None
    is_saved: bool = False
    is_weight: bool = False
    # Whether its real bytes are the ones that the step would see.
    is_known: bool = True
    # The operator call that made it, if it is new.
    source: OperatorCall | None = None
    watch: object = None


class StorageTracker:
    def __init__(self, stated_sizes: Mapping[OperatorCall, int]) -> None:
        """A result in `stated_sizes` counts as that many bytes, whatever its real size."""
        self.blocks: dict[int, Block] = {}
        self.new_bytes = 0
        self.found_bytes = 0
        # The layer that is running.
        self.layer: str | None = None
        # `new_bytes` at the peak of each operator.
        self.peaks: dict[OperatorCall, int] = {}
        # The shape and the bytes of each new result. A workspace is one, with no dimensions.
        self.results: dict[OperatorCall, tuple[torch.Size, int]] = {}
        self._stated_sizes = stated_sizes
        self._call_counts: collections.Counter[tuple[str | None, object]] = collections.Counter()
        self._result_counts: collections.Counter[tuple[str | None, object]] = collections.Counter()

    def find(self, tensors: Iterable[torch.Tensor], is_weight: bool = False) -> int:
        """Records tensors from before the step, and returns their bytes. A slice of a data set counts as the slice."""
        views: dict[torch.UntypedStorage, dict[object, int]] = {}
        for storage, tensor in _parts(tensors):
            if id(storage) not in self.blocks:
                views.setdefault(storage, {})[tensor.storage_offset(), tensor.shape, tensor.stride()] = tensor.nbytes
        before = self.found_bytes
        for storage, sizes in views.items():
            size = max(*sizes.values(), min(sum(sizes.values()), storage.nbytes()))
            self._enter(storage, Block(size, is_new=False, is_weight=is_weight))
            self.found_bytes += size
        return self.found_bytes - before

    def make(self, operator: object, tensors: Iterable[torch.Tensor]) -> None:
        """Records an operator's results. They may be views of its arguments, or arguments resized in place."""
        for storage, tensor in _parts(tensors):
            if (block := self.blocks.get(id(storage))) is None:
                self._result_counts[self.layer, operator] += 1
                source = self.layer, operator, self._result_counts[self.layer, operator]
                self.results[source] = tensor.shape, storage.nbytes()
                block = self._enter(storage, Block(0, is_new=True, layer=self.layer, source=source))
            if block.source:
                size = self._stated_sizes.get(block.source, storage.nbytes())
                self.new_bytes += size - block.size
                block.size = size

    def note_peak(self, operator: object, workspace: int) -> None:
        self._call_counts[self.layer, operator] += 1
        count = self._call_counts[self.layer, operator]
        if workspace:
            source = self.layer, (operator, "workspace"), count
            self.results[source] = torch.Size(), workspace
            workspace = self._stated_sizes.get(source, workspace)
        self.peaks[self.layer, operator, count] = self.new_bytes + workspace

    def blocks_of(self, tensors: Iterable[torch.Tensor]) -> list[Block]:
        storages = {id(storage) for storage, _ in _parts(tensors)}
        return [self.blocks[storage] for storage in storages if storage in self.blocks]

    def _enter(self, storage: torch.UntypedStorage, block: Block) -> Block:
        # Torch keeps a storage's Python object for as long as the storage lives.
        key, tracker = id(storage), weakref.ref(self)

        def release(_: object) -> None:
            if (this := tracker()) and (freed := this.blocks.pop(key)).is_new:
                this.new_bytes -= freed.size

        block.watch = weakref.ref(storage, release)
        self.blocks[key] = block
        return block


def is_wrapper(kind: type[torch.Tensor]) -> bool:
    """Whether it is a subclass that runs its operators on other tensors, which it holds."""
    plain = (torch.Tensor.__torch_dispatch__, torch._subclasses.FakeTensor.__torch_dispatch__)
    return kind.__torch_dispatch__ not in plain


def _parts(tensors: Iterable[torch.Tensor]) -> Iterator[tuple[torch.UntypedStorage, torch.Tensor]]:
    for tensor in tensors:
        if hasattr(tensor, "__tensor_flatten__"):
            yield from _parts(getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        elif tensor.is_sparse:
            yield from _parts(tensors_in(tensor))
        elif tensor.layout is torch.strided and not tensor.is_nested:
            yield tensor.untyped_storage(), tensor
