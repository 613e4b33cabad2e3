"""`leaks`."""

from __future__ import annotations

import contextlib

from elbowroom import _native
from elbowroom._api.holders import Holder
from elbowroom._api.stats import sync_stock_allocator
from elbowroom._install import install_to_watch, recording_origins
from elbowroom._results import Result

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

STEPS = 40
TOLERANCE = "1KiB"
_FEWEST_STEPS = 4


class GrowingHolder(Holder):
    bytes_per_step: int


class Leaks(Result):
    leaking: bool
    bytes_per_step: int
    tolerance_bytes: int
    live_bytes: list[int]

    @property
    def holders(self) -> list[GrowingHolder]:
        return [GrowingHolder(fields) for fields in self._fields["holders"]]


class LeakCheck:
    """The checks of `leaks`. The caller runs the loop, so that a step may also be awaited."""

    def __init__(self, steps: int, tolerance: float | str) -> None:
        if not isinstance(steps, int) or not _FEWEST_STEPS <= steps < 2**32:
            raise ValueError(f"steps is {steps!r}. Give a whole number from {_FEWEST_STEPS} up, such as {STEPS}.")
        self._steps = steps
        self._native = _native.LeakSearch(steps, _native.parse_size("tolerance", str(tolerance)))

    @contextlib.contextmanager
    def watching(self) -> Iterator[range]:
        install_to_watch()
        # Pause the collector, so that the result does not depend on when it happens to run.
        with recording_origins(), _native.NoCollection():
            yield range(self._steps)
            self.result = Leaks(self._native.finish())

    def note_step(self) -> None:
        sync_stock_allocator()
        self._native.note_step()


def leaks(step: Callable[[], object], steps: int = STEPS, tolerance: float | str = TOLERANCE) -> Leaks:
    """Call `step()` repeatedly, and tell whether CPU or GPU tensor memory keeps growing, and where.

    Args:
        step: One step of the program. What it returns is dropped.
        steps: How often to call it. A cache that is still filling at the end looks like a leak.
        tolerance: The growth per step that is no leak: bytes, or a size such as "1MiB".
    """
    import inspect

    if not callable(step) or inspect.iscoroutinefunction(step) or inspect.isgeneratorfunction(step):
        raise TypeError(
            f"step is {step!r}. Pass a plain function that runs one step, as in leaks(lambda: train(batch))."
        )
    search = LeakCheck(steps, tolerance)
    with search.watching() as turns:
        for _ in turns:
            if inspect.iscoroutine(value := step()):
                value.close()
                raise TypeError("step returned a coroutine, and so did no work. Pass lambda: asyncio.run(step()).")
            del value
            search.note_step()
    return search.result
