"""Saves a program's training state and restores it, so that `fit_batch` and `summary` change nothing."""

from __future__ import annotations

import gc
import itertools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from elbowroom._api.recover import is_out_of_memory, release
from elbowroom._freeing.gradients import save_undecided
from elbowroom._rollback.containers import Container, Contents
from elbowroom._rollback.generators import save_default_generators, save_generator
from elbowroom._rollback.interrupts import call_then
from elbowroom._rollback.search import StateSearch, gradient_of, holds_state
from elbowroom._rollback.tensors import SavedStorages, SavedTensor, storages_of

_Result = TypeVar("_Result")


class _SavedContainer(NamedTuple):
    container: Container
    # With a `SavedTensor` for each value that is a tensor.
    contents: Contents
    is_state: bool


class SavedState:
    """A copy of all that a search has found, and of the default random generators. It takes no tensor memory.

    The values in a storage of more than `most_bytes` are saved only when `save_values` is called for it.
    """

    def __init__(self, found: StateSearch, most_bytes: float = float("inf")) -> None:
        self._storages, self._restore_undecided = SavedStorages(), save_undecided()
        with torch._C.DisableTorchFunction():
            self._generators = [*save_default_generators(), *map(save_generator, found.generators.values())]
            self._arrays = [(array, array.copy()) for array in found.arrays.values()]
            tensors = {key: SavedTensor(tensor, self._storages) for key, (tensor, _) in found.tensors.items()}
            for key, (tensor, is_owned) in found.tensors.items():
                tensors[key].gradient = tensors.get(id(gradient_of(tensor)))
                for storage in storages_of(tensor):
                    if storage.nbytes() <= most_bytes:
                        self._storages.save_values(storage, is_owned or tensor.requires_grad)
        self._tensors = list(tensors.values())
        self._containers = []
        for container, is_owned in found.containers.values():
            keys, values = contents = container.read()
            saved = Contents(keys, [tensors.get(id(value), value) for value in values])
            self._containers.append(_SavedContainer(container, saved, is_owned or holds_state(contents)))

    def save_values(self, tensor: torch.Tensor) -> None:
        """Call it before the tensor is written. Only the first call for a storage counts."""
        with torch._C.DisableTorchFunction():
            for storage in storages_of(tensor):
                self._storages.save_values(storage, is_owned=True)

    def save_generator(self, generator: torch.Generator) -> None:
        self._generators.append(save_generator(generator))

    def run_and_restore(self, work: Callable[[], _Result]) -> _Result:
        """Calls `work`, and then restores the state, also after an error. It can be called only once."""
        return call_then(work, self._restore)

    def drop_new_gradients(self) -> None:
        with torch._C.DisableTorchFunction():
            for tensor in self._tensors:
                if tensor.gradient is None:
                    tensor.restore_gradient(is_final=False)

    def _restore(self) -> None:
        with torch._C.DisableTorchFunction(), torch.inference_mode(False), torch.no_grad():
            torch.clear_autocast_cache()
            # Drop new tensors first, to make room for those that must be allocated again.
            self._restore_objects(may_allocate=False)
            for array, values in self._arrays:
                if array.shape != values.shape:
                    array.resize(values.shape, refcheck=False)
                array[...] = values
            for undo in reversed(self._generators):
                undo()
            if not all(storage.is_whole for storage in self._storages.all):
                self._restore_freed()
            for tensor in self._tensors:
                tensor.restore_gradient(is_final=True)
        self._restore_undecided()
        # A traceback may keep this object.
        vars(self).clear()

    def _restore_freed(self) -> None:
        try:
            self._restore_objects(may_allocate=True)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            # The error that stopped the work is chained to this one, and its frames hold the step's tensors.
            release(error)
            gc.collect()
            self._restore_objects(may_allocate=True)

    def _restore_objects(self, may_allocate: bool) -> None:
        for tensor in self._tensors:
            tensor.restore_gradient(is_final=False)
        for storage in self._storages.all:
            if not (may_allocate and storage.is_whole):
                storage.restore(may_allocate)
        for tensor in self._tensors:
            tensor.restore(may_allocate)
        for container, (keys, values), is_state in self._containers:
            now = container.read()
            then = Contents(keys, [value.get() if type(value) is SavedTensor else value for value in values])
            if not _are_same(now, then) and (is_state or holds_state(now)):
                container.write(then)


def _are_same(first: Contents, second: Contents) -> bool:
    flat: list[list[Any]] = [list(itertools.chain(*contents)) for contents in (first, second)]
    return len(flat[0]) == len(flat[1]) and all(map(operator.is_, *flat))
