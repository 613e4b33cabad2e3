"""Runs `fit_batch`'s trials, and undoes them."""

import gc
from collections.abc import Callable
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler

from elbowroom import _native
from elbowroom._api.no_spill import no_spill
from elbowroom._api.recover import is_out_of_memory
from elbowroom._frameworks.optimizers import all_optimizers
from elbowroom._rollback import SavedState
from elbowroom._rollback.search import StateSearch
from elbowroom._torch.grad_scaler import reset_grad_scaler


class BatchTrials:
    """One search. Optimizer state and lazy layers stay between trials, since they take memory in every later step."""

    def __init__(self, step: Callable[[int], object]) -> None:
        gc.collect()
        found = StateSearch().add([step]).add_program()
        self._step, self._saved_state = step, SavedState(found)
        self._optimizers = [optimizer for optimizer in all_optimizers() if found.has(optimizer)]
        self._scalers = [scaler for scaler in _native.instances(GradScaler) if found.has(scaler)]
        schedulers = filter(found.has, _native.instances(torch.optim.lr_scheduler.LRScheduler))
        self._schedules = [(vars(scheduler), dict(vars(scheduler))) for scheduler in schedulers]

    def search(self, largest: int) -> int:
        best = self._saved_state.run_and_restore(lambda: self._run(_native.BatchSearch(largest)))
        _native.release_idle_pages()
        return best

    def _run(self, search: _native.BatchSearch) -> int:
        failure = ""
        with no_spill():
            while (batch := search.start_trial()) is not None:
                had_state = list(map(_keys_with_state, self._optimizers))
                try:
                    self._step(batch)
                    search.end_trial(batch, True)
                except RuntimeError as error:
                    if not is_out_of_memory(error):
                        raise
                    failure = str(error.args[0]) if error.args else ""
                    search.end_trial(batch, False)
                    self._drop_new_state(had_state)
                self._prepare_next()
        if search.best == 0:
            raise torch.OutOfMemoryError(f"{failure}\nfit_batch found that not even step(1) fits.")
        return search.best

    def _drop_new_state(self, had_state: list[set[int]]) -> None:
        """Drops the optimizer state that a failed trial made, which may be incomplete."""
        for optimizer, kept in zip(self._optimizers, had_state, strict=True):
            for key in [key for key in optimizer.state if id(key) not in kept]:
                del optimizer.state[key]

    def _prepare_next(self) -> None:
        self._saved_state.drop_new_gradients()
        for scaler in self._scalers:
            reset_grad_scaler(scaler)
        # A schedule near its end would refuse further steps.
        for attributes, saved in self._schedules:
            attributes.update(saved)
        gc.collect()


def _keys_with_state(optimizer: Any) -> set[int]:
    return {id(key) for key, entry in optimizer.state.items() if not isinstance(entry, dict) or entry}
