"""Replaces an optimizer's state without holding both in memory. Any failure leaves the old state or the new one."""

import contextlib
import traceback
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch

from elbowroom._checkpoints.loading.optimizer_check import OptimizerState, groups_of
from elbowroom._checkpoints.trees import mapped, owned, tensors
from elbowroom._frameworks.fastai import optimizer as fastai_optimizer
from elbowroom._patches.temporary import load_state_without_hooks
from elbowroom._torch.tensors import storages_in


class OptimizerFiller:
    """Loads one optimizer's state. `wrapper` is what the user holds, which may have state of its own."""

    def __init__(self, checked: OptimizerState, wrapper: Any, drop_gradients: Callable[[], None]) -> None:
        self._optimizer, self._saved = checked.optimizer, checked.saved
        self._in_file = storages_in(self._saved["state"]).keys()
        self._is_torch = isinstance(self._optimizer, torch.optim.Optimizer)
        self._slow_weights = fastai_optimizer.SlowWeights(wrapper)
        self._groups = groups_of(self._optimizer)
        self._parameters = [parameter for group in self._groups for parameter in group]
        self._drop_gradients = drop_gradients
        self._has_lost_state = False

    def present(self) -> list[torch.Tensor]:
        """The tensors of the state that the optimizer has now."""
        return [*tensors(list(self._optimizer.state.values())), *self._slow_weights]

    def fill(self) -> None:
        """Drops the old state as late as possible. A later error is raised only once the load has finished."""
        try:
            self._fill_torch() if self._is_torch else self._fill_fastai()
            self._copy_out_of_file()
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # They hold the part of the new state that was copied.
            if self._has_lost_state and not self._optimizer.state:
                self._refill()
            with contextlib.suppress(Exception):  # Without memory for a copy, the file's tensors are still right.
                self._copy_out_of_file()
            raise

    def _drop(self) -> None:
        self._drop_gradients()
        self._has_lost_state |= bool(self._optimizer.state)
        self._optimizer.state.clear()

    def _fill_torch(self) -> None:
        optimizer, saved = self._optimizer, mapped(self._saved, lambda tensor: tensor)
        for group, own in zip(saved["param_groups"], optimizer.param_groups, strict=True):
            for name, value in group.items():
                if isinstance(value, torch.Tensor) and isinstance(own.get(name), torch.Tensor):
                    group[name] = value.to(own[name].device, copy=True)

        def last_hook(_: object, state: Mapping[str, Any]) -> None:
            self._saved = {**self._saved, **state}  # As the program's own hooks have left it.
            self._drop()

        # Torch moves each entry to its device and type. If both are right already, it keeps the file's tensor.
        with contextlib.ExitStack() as hooks:
            with contextlib.suppress(AttributeError):  # A wrapper that skips `Optimizer.__init__` takes no hooks.
                hooks.enter_context(optimizer.register_load_state_dict_pre_hook(last_hook))
            optimizer.load_state_dict(saved)
        self._drop_gradients()
        self._fill_lookahead()

    def _fill_fastai(self) -> None:
        self._drop()
        self._set_fastai(_placed)
        self._fill_lookahead()

    def _set_fastai(self, place: Callable[[Any, torch.Tensor], Any]) -> None:
        states = [place(*pair) for pair in zip(self._saved["state"], self._parameters, strict=True)]
        fastai_optimizer.load_state(self._optimizer, states, owned(self._saved[fastai_optimizer.SETTINGS_KEY]))

    def _fill_lookahead(self) -> None:
        self._slow_weights.load(self._saved, self._groups, _placed)

    def _refill(self) -> None:
        """Tries once more, without the program's hooks. If that fails too, the new state stays in host memory."""
        try:
            if self._is_torch:
                load_state_without_hooks(self._optimizer, self._saved)
            else:
                self._set_fastai(_placed)
        except BaseException:  # The first error is the one to raise.
            self._set_torch_as_saved() if self._is_torch else self._set_fastai(lambda state, _: state)
        self._fill_lookahead()

    def _set_torch_as_saved(self) -> None:
        saved, own = self._saved["param_groups"], self._optimizer.param_groups
        parameters = dict(zip((key for group in saved for key in group["params"]), self._parameters, strict=True))
        state = defaultdict(dict, {parameters.get(key, key): value for key, value in self._saved["state"].items()})
        groups = [{**new, "params": old["params"]} for new, old in zip(saved, own, strict=True)]
        self._optimizer.__setstate__({"state": state, "param_groups": groups})

    def _copy_out_of_file(self) -> None:
        """Copies the tensors that are still views of the mapped file, which may be overwritten at any time."""

        def own_copy(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.clone() if tensor.is_cpu and not self._in_file.isdisjoint(storages_in(tensor)) else tensor

        for key, state in self._optimizer.state.items():
            self._optimizer.state[key] = mapped(state, own_copy)


def _placed(state: Any, parameter: torch.Tensor) -> Any:
    def place(tensor: torch.Tensor) -> torch.Tensor:
        converts = tensor.is_floating_point() and parameter.is_floating_point()
        return tensor.detach().to(parameter.device, parameter.dtype if converts else tensor.dtype, copy=True)

    return mapped(state, place)
