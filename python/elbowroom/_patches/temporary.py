"""Patches that are in place only while a feature needs them."""

import contextlib
import dis
import functools
import itertools
import os
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import nn

OnParameters = Callable[[Iterable[torch.Tensor]], None]

_OWN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_ZEROING_METHODS = frozenset({"zero_", "fill_", "_foreach_zero_"})
# Enough for the body of a `zero_grad` that is written by hand.
_MOST_INSTRUCTIONS = 100


class ZeroGrad(NamedTuple):
    """A class that has a `zero_grad` method."""

    kind: Any
    parameters: Callable[[Any], Iterable[torch.Tensor]]
    sets_to_none: bool  # What it does without an argument.


def watch_gradient_resets(
    undo: contextlib.ExitStack, classes: list[ZeroGrad], on_replace: OnParameters, on_zero: OnParameters
) -> None:
    """Reports how the program resets gradients, until `undo` is closed. It does nothing if it is watching already.

    `on_replace` gets the parameters whose `grad` is assigned, and `on_zero` those whose `grad` is about to be zeroed.
    Code that clears gradients by hand skips those that are None, so `on_zero` is also called when such code reads one.
    """
    if "__setattr__" in vars(nn.Parameter):
        return

    def set_attribute(parameter: nn.Parameter, name: str, value: object) -> None:
        super(nn.Parameter, parameter).__setattr__(name, value)
        if name == "grad":
            on_replace([parameter])

    plain: Any = torch.Tensor.grad

    def read_gradient(parameter: nn.Parameter) -> Any:
        if (gradient := plain.__get__(parameter)) is None:
            reader = sys._getframe(1)
            if _goes_on_to_clear(reader.f_code, reader.f_lasti):
                on_zero([parameter])
                return plain.__get__(parameter)
        return gradient

    def delete_gradient(parameter: nn.Parameter) -> None:
        plain.__delete__(parameter)
        on_replace([parameter])

    _replace(undo, nn.Parameter, "__setattr__", set_attribute)
    _replace(undo, nn.Parameter, "grad", property(read_gradient, plain.__set__, delete_gradient))
    for watched in classes:
        _replace(undo, watched.kind, "zero_grad", _reporting_zero_grad(watched, on_replace, on_zero))


@functools.lru_cache(256)
def _goes_on_to_clear(code: CodeType, offset: int) -> bool:
    """Whether the code soon after `offset` zeroes a tensor, or assigns or deletes a gradient."""
    if code.co_filename.startswith(_OWN_FOLDER):
        return False
    later = (step for step in dis.get_instructions(code) if step.offset > offset)
    for step in itertools.islice(later, _MOST_INSTRUCTIONS):
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval in _ZEROING_METHODS:
            return True
        if step.opname in ("STORE_ATTR", "DELETE_ATTR") and step.argval == "grad":
            return True
    return False


def _reporting_zero_grad(watched: ZeroGrad, on_replace: OnParameters, on_zero: OnParameters) -> Callable[..., Any]:
    original = watched.kind.zero_grad

    @functools.wraps(original)
    def zero_grad(self: Any, *args: Any, **kwargs: Any) -> Any:
        sets_to_none = args[0] if args else kwargs.get("set_to_none", watched.sets_to_none)
        (on_replace if sets_to_none else on_zero)(watched.parameters(self))
        return original(self, *args, **kwargs)

    return zero_grad


def _replace(undo: contextlib.ExitStack, kind: type, name: str, replacement: object) -> None:
    earlier = vars(kind).get(name)

    def restore() -> None:
        # Another library may have put its own function over this one.
        if vars(kind).get(name) is replacement:
            delattr(kind, name) if earlier is None else setattr(kind, name, earlier)

    undo.callback(restore)
    setattr(kind, name, replacement)


def load_state_without_hooks(optimizer: torch.optim.Optimizer, state: Mapping[str, Any]) -> None:
    fields = vars(optimizer)
    hooks = {name: fields[name] for name in (f"_optimizer_load_state_dict_{it}_hooks" for it in ("pre", "post"))}
    try:
        fields.update({name: OrderedDict() for name in hooks})
        torch.optim.Optimizer.load_state_dict(optimizer, dict(state))
    finally:
        fields.update(hooks)


def save_queued_seeds() -> Callable[[], None]:
    """Returns a function that restores the seeding calls which torch has queued until CUDA starts."""
    cuda: Any = torch.cuda
    queued, tracked = list(cuda._queued_calls), dict(vars(cuda._lazy_seed_tracker))
    calls = [entry[0] for entry in (*queued, *cuda._lazy_seed_tracker.get_calls()) if entry]

    def undo() -> None:
        if cuda.is_initialized():
            for call in filter(_sets_a_generator, calls):
                call()
        else:
            cuda._queued_calls[len(queued) :] = [
                entry for entry in cuda._queued_calls[len(queued) :] if not _sets_a_generator(entry[0])
            ]
            vars(cuda._lazy_seed_tracker).update(tracked)

    return undo


def _sets_a_generator(call: object) -> bool:
    return getattr(call, "__module__", None) == torch.cuda.random.__name__


class ErrorGuard:
    """Replaces a method of one trainer until `remove` is called, and reports the errors that pass through it."""

    def __init__(self, trainer: Any, name: str, on_error: Callable[[BaseException], None]) -> None:
        ErrorGuard.remove(trainer, name)
        self._earlier, self._on_error = vars(trainer).get(name), on_error
        self.__wrapped__: Any = getattr(trainer, name, None)
        if self.__wrapped__ is not None:
            vars(trainer)[name] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.__wrapped__(*args, **kwargs)
        except BaseException as error:
            del args, kwargs
            self._on_error(error)
            raise

    @staticmethod
    def remove(trainer: Any, name: str) -> None:
        if isinstance(guard := vars(trainer).get(name), ErrorGuard):
            del vars(trainer)[name]
            if guard._earlier is not None:
                vars(trainer)[name] = guard._earlier
