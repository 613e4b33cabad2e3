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
    """TorchScript and the CPU's stock allocator raise a plain RuntimeError. `str(error)` might walk the heap."""
    if isinstance(error, getattr(sys.modules.get("torch"), "OutOfMemoryError", ())):
        return True
    text = error.args[0] if isinstance(error, RuntimeError) and error.args else None
    return isinstance(text, str) and any(words in text for words in _OUT_OF_MEMORY)


def is_out_of_memory_or_interrupt(error: BaseException) -> bool:
    """Whether running out of memory, or an interrupt, is any part of the error."""
    related = _native.related_errors(error)
    return any(isinstance(part, KeyboardInterrupt | MemoryError) or is_out_of_memory(part) for part in related)


def release(error: BaseException) -> None:
    """Lets go of the error's finished frames, and of the batch of any fastai learner that it stopped."""
    if "fastai.learner" not in sys.modules:
        _native.release_frames(error)
        return
    from elbowroom._frameworks.fastai.learner import release_frames_and_batches

    release_frames_and_batches(error)


def _start_unseen(generator: Any) -> Any:
    """An event loop closes every async generator that it has seen start, but this one's wrapper will close it."""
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
    """When an exception passes, release the local variables of its finished frames, and raise it on unchanged.

    Use it as `with recover():`, or as a decorator, which releases the function's own variables too. The traceback still
    prints in full, but a debugger finds its frames empty.
    """
    if function is not None and not callable(function):
        raise TypeError(f"recover takes no {type(function).__name__}. Write `with recover():` or `@recover`.")
    return Recovery() if function is None else Recovery()(function)
