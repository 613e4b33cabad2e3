"""`fit_batch`."""

from __future__ import annotations

from elbowroom._install import install

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


def fit_batch(step: Callable[[int], object], *, largest: int = 2**24) -> int:
    """The largest n, up to `largest`, for which `step(n)` runs without spilling.

    `step` really runs, about six times, and some runs end halfway in an out-of-memory error. However the search ends,
    models, gradients, optimizers, schedulers, scalers, random generators and the other tensors that `step` can reach
    are put back as they were. Their copies are kept in a temporary file. elbowroom is installed first if need be.

    Raises:
        torch.OutOfMemoryError: Not even `step(1)` fits.
        OSError: The disk has no room for the copies. `step` has not run.
    """
    if not callable(step):
        raise TypeError(f"step is {step!r}. Pass a function of the batch size, as in fit_batch(lambda n: train(n)).")
    if not isinstance(largest, int) or not 1 <= largest < 2**63:
        raise ValueError(f"largest is {largest!r}. Give a whole number from 1 up.")
    install()
    from elbowroom._api.fit_batch_trials import BatchTrials

    return BatchTrials(step).search(largest)
