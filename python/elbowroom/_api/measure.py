"""`measure`."""

from __future__ import annotations

import functools

from elbowroom import _native
from elbowroom._api.stats import sync_stock_allocator
from elbowroom._install import install_to_watch
from elbowroom._results import Record, shown

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any, TypeVar, overload

    _Function = TypeVar("_Function", bound=Callable[..., Any])


class Measurement(Record):
    """The change in live bytes since the start, over all devices. Inside the block, it gives the figures so far."""

    net_bytes: int
    peak_bytes: int
    devices: dict[str, dict[str, int]]

    def __init__(self) -> None:
        self._open: list[_native.Meter] = []
        self._last: _native.Meter | None = None

    def __enter__(self) -> Measurement:
        self._open.append(start_meter())
        return self

    def __exit__(self, *_: object) -> None:
        self._last = stop_meter(self._open.pop())

    def __call__(self, function: _Function) -> _Function:
        """Measures each call of the function. The last call's figures are at `function.measurement`."""
        import contextlib
        import inspect

        @contextlib.contextmanager
        def one_call() -> Iterator[None]:
            # Not through `self`, since calls on several threads need not end in order.
            meter = start_meter()
            try:
                yield
            finally:
                self._last = stop_meter(meter)

        def call(*args: Any, **kwargs: Any) -> Any:
            with one_call():
                return function(*args, **kwargs)

        async def wait(*args: Any, **kwargs: Any) -> Any:
            with one_call():
                return await function(*args, **kwargs)

        def generate(*args: Any, **kwargs: Any) -> Any:
            with one_call():
                return (yield from function(*args, **kwargs))

        if inspect.isasyncgenfunction(function):
            raise TypeError("measure cannot decorate an async generator. Put `with measure():` around its loop.")
        plain = generate if inspect.isgeneratorfunction(function) else call
        wrapper: Any = functools.wraps(function)(wait if inspect.iscoroutinefunction(function) else plain)
        wrapper.measurement = self
        return wrapper  # type: ignore[no-any-return]

    @property
    def _fields(self) -> dict[str, Any]:  # type: ignore[override]
        meter = self._open[-1] if self._open else self._last
        if self._open:
            sync_stock_allocator()
        readings = meter.read() if meter else {}
        figures = {name: {"net_bytes": net, "peak_bytes": peak} for name, (net, peak) in readings.items()}
        return figures.pop("", {"net_bytes": 0, "peak_bytes": 0}) | {"devices": figures}

    def __repr__(self) -> str:
        def text(figures: dict[str, Any]) -> str:
            return (
                f"net {_native.size_text(figures['net_bytes'], True)}, peak {_native.size_text(figures['peak_bytes'])}"
            )

        fields = self._fields
        used = [f"{name}: {text(own)}" for name, own in fields["devices"].items() if any(own.values())]
        return text(fields) + (f" ({'; '.join(used)})" if len(used) > 1 else "")

    def _repr_html_(self) -> str:
        return shown({}, repr(self)).html


def start_meter(limit: int | None = None, code: object = None) -> _native.Meter:
    """Starts a meter. Above `limit` it records the holders, and keeps the frame that runs `code` so as to name them."""
    install_to_watch()
    sync_stock_allocator()
    return _native.Meter(limit, code)


def stop_meter(meter: _native.Meter) -> _native.Meter:
    try:
        sync_stock_allocator()
    finally:
        meter.stop()
    return meter


if TYPE_CHECKING:

    @overload
    def measure() -> Measurement: ...
    @overload
    def measure(function: _Function, /) -> _Function: ...


def measure(function: Any = None, /) -> Any:
    """Measure the CPU and GPU tensor memory that a block or a function takes: `with measure() as m:`.

    It nests, counts every thread, and leaves torch's own peak counters alone.
    """
    if function is not None and not callable(function):
        raise TypeError(
            f"measure takes a function, not a {type(function).__name__}. Write `with measure() as m:` or `@measure`."
        )
    return Measurement() if function is None else Measurement()(function)
