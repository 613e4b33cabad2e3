"""`recover`."""

from __future__ import annotations

import functools
import sys

from elbowroom import _native

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, TypeVar, overload

    _Function = TypeVar("_Function", bound=Callable[..., Any])

_OUT_OF_MEMORY = ("CUDA out of memory.", "DefaultCPUAllocator: can't allocate memory")


def is_out_of_memory(error: BaseException) -> bool:
    """Also knows the plain RuntimeError of TorchScript and the CPU. It avoids `str(error)`, which scans the heap."""
    if isinstance(error, getattr(sys.modules.get("torch"), "OutOfMemoryError", ())):
        return True
    text = error.args[0] if isinstance(error, RuntimeError) and error.args else None
    return isinstance(text, str) and any(words in text for words in _OUT_OF_MEMORY)


def is_out_of_memory_or_interrupt(error: BaseException) -> bool:
    """Whether the error, or any error chained to it, is an out-of-memory error or an interrupt."""
    related = _native.related_errors(error)
    return any(isinstance(part, KeyboardInterrupt | MemoryError) or is_out_of_memory(part) for part in related)


def release(error: BaseException) -> None:
    """Releases the error's finished frames, and the batch of any fastai Learner that it stopped."""
    if "fastai.learner" not in sys.modules:
        _native.release_frames(error)
        return
    from elbowroom._frameworks.fastai.learner import release_frames_and_batches

    release_frames_and_batches(error)


def _start_unseen(generator: Any) -> Any:
    """Starts an async generator without the event loop's hooks, since its wrapper closes it and the loop must not."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda _: None)
    try:
        return generator.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)


class Recovery:
    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error is not None and not isinstance(error, GeneratorExit):
            release(error)

    def __call__(self, function: _Function) -> _Function:
        import inspect

        # Each wrapper's own frame joins the traceback, so it must not keep the arguments.
        def call(*args: Any, **kwargs: Any) -> Any:
            with self:
                try:
                    return function(*args, **kwargs)
                finally:
                    del args, kwargs

        async def wait(*args: Any, **kwargs: Any) -> Any:
            with self:
                try:
                    return await function(*args, **kwargs)
                finally:
                    del args, kwargs

        def generate(*args: Any, **kwargs: Any) -> Any:
            with self:
                try:
                    return (yield from function(*args, **kwargs))
                finally:
                    del args, kwargs

        # An async generator has no `yield from`, so what is sent, thrown and closed is passed on by hand.
        async def stream(*args: Any, **kwargs: Any) -> Any:
            with self:
                inner = function(*args, **kwargs)
                del args, kwargs
                step = _start_unseen(inner)
                try:
                    while True:
                        item = [await step]
                        try:
                            step = inner.asend((yield item.pop()))
                        except BaseException as error:
                            step = inner.athrow(error)
                except StopAsyncIteration:
                    return
                finally:
                    del step

        if inspect.isasyncgenfunction(function):
            return functools.wraps(function)(stream)  # type: ignore[return-value]
        plain = generate if inspect.isgeneratorfunction(function) else call
        return functools.wraps(function)(wait if inspect.iscoroutinefunction(function) else plain)  # type: ignore[return-value]


if TYPE_CHECKING:

    @overload
    def recover() -> Recovery: ...
    @overload
    def recover(function: _Function, /) -> _Function: ...


def recover(function: Any = None, /) -> Any:
    """On an exception, release the local variables of its finished frames, and raise it again unchanged.

    Use it as `with recover():`, or as a decorator, which releases the function's own variables too. The traceback still
    prints in full, but a debugger finds its frames empty.
    """
    if function is not None and not callable(function):
        raise TypeError(
            f"recover takes a function, not a {type(function).__name__}. Write `with recover():` or `@recover`."
        )
    return Recovery() if function is None else Recovery()(function)
