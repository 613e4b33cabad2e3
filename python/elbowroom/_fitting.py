"""`no_spill` and `fit_batch`."""

from __future__ import annotations

import contextlib
import functools
import gc

from elbowroom import _native
from elbowroom._install import install
from elbowroom._recovering import is_out_of_memory

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


class _NoSpill(contextlib.ContextDecorator):
    """Entering and leaving run no Python code, so Ctrl-C cannot come between them and the `with` statement."""

    __enter__ = staticmethod(functools.partial(_native.suspend_spilling, True))
    __exit__ = staticmethod(functools.partial(_native.suspend_spilling, False))


def no_spill() -> _NoSpill:
    """Within this block, on every thread, what does not fit raises `torch.OutOfMemoryError`."""
    return _NoSpill()


def fit_batch(step: Callable[[int], object], *, largest: int = 2**24) -> int:
    """The largest n, up to `largest`, for which `step(n)` runs without spilling.

    `step` really runs, about six times, and some runs end halfway in an out-of-memory error. Whatever it changes stays
    changed, weights and random state included, except that gradients which it leaves on parameters that had none are
    dropped. elbowroom is installed first if need be.

    Raises:
        torch.OutOfMemoryError: Not even `step(1)` fits.
    """
    import torch

    if not callable(step):
        raise TypeError(f"step is {step!r}. Pass a function of the batch size, as in fit_batch(lambda n: train(n)).")
    if not isinstance(largest, int) or not 1 <= largest < 2**63:
        raise ValueError(f"largest is {largest!r}. Give a whole number from 1 up.")
    install()
    parameters = [found for found in _native.instances(torch.nn.Parameter) if found.is_leaf and found.grad is None]
    search, failure = _native.BatchSearch(largest), ""
    with no_spill():
        while (batch := search.start_trial()) is not None:
            try:
                step(batch)
                search.end_trial(batch, True)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                failure = str(error.args[0])
                search.end_trial(batch, False)
            finally:
                for parameter in parameters:
                    parameter.grad = None
            gc.collect()
    if search.best == 0:
        raise torch.OutOfMemoryError(f"{failure}\nfit_batch found that not even step(1) fits.")
    return search.best
